"""The binaries in an unpacked archive, by their paths through it and the archives it holds."""

from avxkit.binary.kinds import OTHER, Kind
from avxkit.binary.loader import Binary
from avxkit.console.errors import AvxkitError
from avxscan.targets.images import stack_images
from avxscan.targets.listing import SYSTEM_SIGNS, Omissions, with_level
from avxscan.targets.tree import Folder, Link, Node, Stored, Tree, Unread


def list_members(archive: Binary, top: Node, omissions: Omissions) -> dict[Binary, Tree | None]:
    """All of them, or if the target was a path into the archive, those at or under that.

    Each comes with the container image that holds it, in which its libraries must be.
    """
    wanted = f"{archive.path}/{archive.member}" if archive.member else archive.path
    members: dict[Binary, Tree | None] = {}
    has_found = False

    def visit(place: Binary, image: Tree | None, node: Node) -> None:
        nonlocal has_found, wanted
        is_inside = f"{place.path}/".startswith(f"{wanted}/")
        if not (is_inside or wanted.startswith(f"{place.path}/")):
            return
        has_found |= is_inside or isinstance(node, Unread)
        if isinstance(node, Tree):
            node.path = place.path
            if node.unconfirmed_digest:
                omissions.fail(place, Unread("it is cut short. Build or download it again."))
            # As from `docker export`: an image with no layers.
            release, *loaders = map(node.exists, SYSTEM_SIGNS)
            node.is_system |= release and any(loaders) and node.exists("usr")
            if (real := node.real_path(wanted[len(node.path) :])) and real != "/":
                wanted = node.path + real
            if node.starter:
                visit(place, image, node.starter)
            place = place._replace(root=node, inner_path="")
            image, node = node if node.is_system else image, node.top
        if isinstance(node, Folder):
            images, parts = stack_images(node)
            for name, stacked in images.items():
                path = f"{place.path}/{name}" if len(images) > 1 else place.path
                visit(place._replace(path=path), image, stacked)
            for name in (name for name in node if name not in parts):
                path, inner = f"{place.path}/{name}", f"{place.inner_path}/{name}"
                visit(Binary(path, "", place.root, inner, member=inner[1:]), image, node[name])
        elif isinstance(node, Unread):
            omissions.fail(place, node)
        elif is_inside and isinstance(node, Stored) and node.is_code:
            members[with_level(place._replace(file=node.file), image.level if image else 1)] = image
        elif is_inside and not isinstance(node, Link):
            omissions.pass_over(place, node if isinstance(node, Kind) else OTHER)

    visit(archive._replace(member=None), None, top)
    if archive.member and not has_found:
        raise AvxkitError(
            f"{archive.path} has no member {archive.member}. Scan all of it to see the paths."
        )
    return members
