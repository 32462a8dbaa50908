"""The binaries in an unpacked archive, by their paths through it and the archives it holds."""

from collections.abc import Iterator
from typing import NamedTuple

from avxkit.binary.kinds import NATIVE, OTHER, Kind
from avxkit.binary.loader import Binary
from avxkit.console.errors import AvxkitError
from avxscan.targets.images import stack_images
from avxscan.targets.listing import SYSTEM_SIGNS, Omissions
from avxscan.targets.tree import Document, Folder, Node, Stored, Tree, Unread


class Member(NamedTuple):
    binary: Binary
    image: Tree | None
    """The container image that holds it, in which its libraries must be."""


def list_members(archive: Binary, contents: Node, omissions: Omissions) -> list[Member]:
    """All of them, or if the target was a path into the archive, those at or under that."""
    walk = _Walk(archive)
    members = []
    for binary, image, node in walk.leaves(archive._replace(member=None), None, contents):
        if isinstance(node, Unread):
            omissions.fail(binary, AvxkitError(node.cause))
        elif isinstance(node, Stored) and node.kind == NATIVE:
            level = image.level if image else 1
            members.append(Member(binary._replace(file=node.file, lowest_level=level), image))
        else:
            omissions.pass_over(binary, node if isinstance(node, Kind) else OTHER)
    if archive.member and not walk.has_found:
        raise AvxkitError(
            f"{archive.path} has no member {archive.member}. Scan all of it to see the paths."
        )
    return members


_Leaf = tuple[Binary, Tree | None, Node]


class _Walk:
    def __init__(self, archive: Binary) -> None:
        self._wanted = f"{archive.path}/{archive.member}" if archive.member else archive.path
        self.has_found = False

    def leaves(self, place: Binary, image: Tree | None, node: Node) -> Iterator[_Leaf]:
        is_inside = f"{place.path}/".startswith(f"{self._wanted}/")
        if not (is_inside or self._wanted.startswith(f"{place.path}/")):
            return
        self.has_found |= is_inside or isinstance(node, Unread)
        if isinstance(node, Tree):
            yield from self._in_tree(place, image, node)
        elif isinstance(node, Folder):
            yield from self._in_folder(place, image, node)
        elif isinstance(node, Unread) or (is_inside and isinstance(node, Stored | Kind | Document)):
            yield place, image, node

    def _in_tree(self, place: Binary, image: Tree | None, tree: Tree) -> Iterator[_Leaf]:
        tree.path = place.path
        if tree.unconfirmed_digest:
            yield place, image, Unread("it is cut short. Build or download it again.")
        # As from `docker export`: an image with no layers.
        tree.is_system |= any(map(tree.real_path, SYSTEM_SIGNS[1:])) and all(
            map(tree.real_path, (SYSTEM_SIGNS[0], "usr"))
        )
        if real := tree.real_path(self._wanted[len(tree.path) :]):
            self._wanted = (tree.path + real).rstrip("/") if real != "/" else self._wanted
        if tree.appendix:
            yield from self.leaves(place, image, tree.appendix)
        top = place._replace(root=tree, inner_path="")
        yield from self._in_folder(top, tree if tree.is_system else image, tree.top)

    def _in_folder(self, place: Binary, image: Tree | None, folder: Folder) -> Iterator[_Leaf]:
        images, parts = stack_images(folder)
        for name, stacked in images.items():
            path = f"{place.path}/{name}" if len(images) > 1 else place.path
            yield from self.leaves(place._replace(path=path), image, stacked)
        for name, node in folder.items():
            if name not in parts:
                inner_path = f"{place.inner_path}/{name}"
                member = Binary(f"{place.path}/{name}", "", place.root, inner_path)
                yield from self.leaves(member._replace(member=inner_path[1:]), image, node)
