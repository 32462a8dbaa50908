"""An archive's folders, links and files. Only memory holds the names and links, never the disk."""

import os
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from avxkit.binary.kinds import Kind
from avxkit.console.errors import AvxkitError
from avxkit.host.sysroot import Sysroot

_MOST_FOLDERS_DEEP = 200


class Stored(NamedTuple):
    """A file that was written out."""

    file: str
    is_code: bool = True
    """If not, it is a setting of ld.so."""


class Link(NamedTuple):
    target: str
    is_hard: bool = False
    """To a file of a lower layer, which a later layer may remove."""


class Unread(AvxkitError):
    """Why a file that may hold code could not be opened."""


class Folder(dict[str, "Node"]):
    is_listed = False
    """The archive has an entry for it, and not only for what it holds."""


class Tree(Sysroot):
    """The root folder of one archive."""

    def __init__(self, top: Folder | None = None) -> None:
        self.top = top or Folder()
        self.path = ""
        """What reports call the archive."""
        self.is_host = self.is_system = False
        self.environment: Mapping[str, str] = {}
        """What an image sets for its programs."""
        self.level = 1
        """The x86-64 level that an image declares, as in linux/amd64/v3."""
        self.unconfirmed_digest: str | None = None
        """Of a layer with no end mark. It was cut short, unless its image lists this SHA-256."""
        self.starter: Stored | None = None
        """The program that an AppImage starts with."""

    def host_path(self, inner: str) -> str:
        return self.path + inner

    def locate(self, inner: str) -> str | None:
        node = self.find(inner)
        return node.file if isinstance(node, Stored) else None

    def names_in(self, inner_folder: str) -> list[str]:
        folder = self.find(inner_folder)
        return list(folder) if isinstance(folder, Folder) else []

    def label(self, inner: str) -> str:
        return self.path + (self.real_path(inner) or inner)

    def find(self, inner: str) -> "Node | None":
        """What is at a path, with links followed."""
        real = self.real_path(inner)
        return None if real is None else self._at(real)

    def put(self, name: str, node: "Node", *, keep_replaced: bool = True) -> None:
        """A later member of the same name must not hide code, so that is kept as NAME~N."""
        *folders, last = parts = os.path.normpath(f"/{name}").lstrip("/").split("/")
        if len(parts) > _MOST_FOLDERS_DEEP:
            raise ValueError(f"a member lies more than {_MOST_FOLDERS_DEEP} folders deep")
        folder = self.top
        for depth, part in enumerate(folders, 1):
            child = folder.get(part)
            if isinstance(child, Link):
                child = self.find("/".join(parts[:depth]))
            if not isinstance(child, Folder):
                _replace(folder, part, child := Folder(), keep_replaced)
            folder = child
        if not isinstance(node, Folder):
            _replace(folder, last or ".", node, keep_replaced)
        elif last:
            if not isinstance(listed := folder.get(last), Folder):
                _replace(folder, last, listed := Folder(), keep_replaced)
            listed.is_listed = True

    def _at(self, real: str) -> "Node | None":
        node: Node | None = self.top
        for part in filter(None, real.split("/")):
            node = node.get(part) if isinstance(node, Folder) else None
        return node

    def _exists(self, inner: str) -> bool:
        return self._at(inner) is not None

    def _link_target(self, inner: str) -> str | None:
        node = self._at(inner)
        return node.target if isinstance(node, Link) else None


Node: TypeAlias = Folder | Tree | Stored | Link | Unread | bytes | Kind
"""Bytes are JSON that may describe a container image. A Kind is a file that was not kept."""


def _replace(folder: Folder, name: str, node: Node, keep_replaced: bool) -> None:
    old = folder.get(name)
    may_hold_code = old.hides_code if isinstance(old, Kind) else not isinstance(old, Link | None)
    if keep_replaced and may_hold_code and old is not None:
        _replace(folder, f"{name}~{len(folder)}", old, keep_replaced)
    folder[name] = node
