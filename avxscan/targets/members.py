"""The binaries in an unpacked archive, by their paths through it and the archives it holds."""

from avxkit.binary.kinds import NATIVE, OTHER, Kind
from avxkit.binary.loader import Binary
from avxkit.console.errors import AvxkitError
from avxscan.targets.images import stack_images
from avxscan.targets.listing import SYSTEM_SIGNS, Omissions
from avxscan.targets.tree import Document, Folder, Node, Stored, Tree, Unread


def list_members(
    archive: Binary, contents: Node, omissions: Omissions
) -> dict[Binary, Tree | None]:
    """All of them, or if the target was a path into the archive, those at or under that.

    Each comes with the container image that holds it, in which its libraries must be.
    """
    wanted = f"{archive.path}/{archive.member}" if archive.member else archive.path
    members: dict[Binary, Tree | None] = {}
    has_found = False

    def visit(place: Binary, image: Tree | None, node: Node) -> None:
        nonlocal has_found
        is_inside = f"{place.path}/".startswith(f"{wanted}/")
        if not (is_inside or wanted.startswith(f"{place.path}/")):
            return
        has_found |= is_inside or isinstance(node, Unread)
        if isinstance(node, Tree):
            visit_tree(place, image, node)
        elif isinstance(node, Folder):
            visit_folder(place, image, node)
        elif isinstance(node, Unread):
            omissions.fail(place, AvxkitError(node.cause))
        elif is_inside and isinstance(node, Stored) and node.kind == NATIVE:
            members[place._replace(file=node.file, lowest_level=image.level if image else 1)] = (
                image
            )
        elif is_inside and isinstance(node, Stored | Kind | Document):
            omissions.pass_over(place, node if isinstance(node, Kind) else OTHER)

    def visit_tree(place: Binary, image: Tree | None, tree: Tree) -> None:
        nonlocal wanted
        tree.path = place.path
        if tree.unconfirmed_digest:
            omissions.fail(place, AvxkitError("it is cut short. Build or download it again."))
        # As from `docker export`: an image with no layers.
        release, *loaders = map(tree.exists, SYSTEM_SIGNS)
        tree.is_system |= release and any(loaders) and tree.exists("usr")
        if (real := tree.real_path(wanted[len(tree.path) :])) and real != "/":
            wanted = tree.path + real
        if tree.appendix:
            visit(place, image, tree.appendix)
        top = place._replace(root=tree, inner_path="")
        visit_folder(top, tree if tree.is_system else image, tree.top)

    def visit_folder(place: Binary, image: Tree | None, folder: Folder) -> None:
        images, parts = stack_images(folder)
        for name, stacked in images.items():
            path = f"{place.path}/{name}" if len(images) > 1 else place.path
            visit(place._replace(path=path), image, stacked)
        for name, node in folder.items():
            if name not in parts:
                path, inner = f"{place.path}/{name}", f"{place.inner_path}/{name}"
                visit(Binary(path, "", place.root, inner, member=inner[1:]), image, node)

    visit(archive._replace(member=None), None, contents)
    if archive.member and not has_found:
        raise AvxkitError(
            f"{archive.path} has no member {archive.member}. Scan all of it to see the paths."
        )
    return members
