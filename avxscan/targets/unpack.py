"""Opens an archive and all those in it, within limits, and writes out only what a scan reads."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

from avxkit.binary import kinds
from avxkit.binary.kinds import HEAD_BYTES, ISO_9660_BYTES, Kind
from avxkit.binary.loader import Binary
from avxkit.console.errors import AvxkitError
from avxkit.console.scratch import temporary_folder
from avxscan.targets import archives, native
from avxscan.targets.archives import DAMAGE, MIB, Add, Member, Readable, Source
from avxscan.targets.images import stack_images
from avxscan.targets.listing import SYSTEM_SIGNS, Omissions, with_level
from avxscan.targets.tree import Folder, Link, Node, Stored, Tree, Unread

_MOST_NESTING = 8
_MOST_JSON_BYTES = 4 * MIB
_LOADER_SETTINGS = re.compile(r"(^|/)etc/(ld\.so\.(cache|preload)|ld-musl-x86_64\.path)$")
_IMAGE_JSON = re.compile(r"(^|/)(manifest\.json|index\.json|[0-9a-f]{64,128}(\.json)?)$")
_LAYERS = re.compile(r"(^|/)[0-9a-f]{64}(\.tar|/layer\.tar)?$")
_INSTALLER = Kind("a script with binary data after its text", kinds.UNPACK, hides_code=True)


class _OverLimit(Exception):
    """Ends the unpacking of the outermost archive."""


class _Limit:
    def __init__(self, limit: int, excess: str) -> None:
        self._left, self._excess = limit, excess

    def expect(self, amount: int) -> None:
        if amount > self._left:
            remedy = "If you trust it, unpack it yourself and scan the result."
            raise _OverLimit(f"{self._excess}, the limit for a file of its size. {remedy}")

    def spend(self, amount: int) -> None:
        self.expect(amount)
        self._left -= amount


class Unpacker(ExitStack):
    """Its exit removes the files that it wrote. It calls `tick` often, to show progress."""

    def __init__(self, tick: Callable[[], None]) -> None:
        super().__init__()
        self._tick = tick
        self.written_files: list[str] = []

    @cached_property
    def _folder(self) -> Path:
        return self.enter_context(temporary_folder())

    def unpack(self, file: str, name: str) -> Node:
        """What a file, or the folder of a container image, holds."""
        inside = (f"{folder}/{each}" for folder, _, names in os.walk(file) for each in names)
        size = os.path.getsize(file) + sum(os.lstat(each).st_size for each in inside)
        # The limits grow with the size, so that a small file cannot take long. Code packs 4 to 1.
        members = min(max(50_000, size // 32), 5_000_000)
        expanded = min(max(1 << 30, 200 * size), 512 << 30)
        written = min(max(64 * MIB, 100 * size), 64 << 30)
        self._members = _Limit(members, f"has more than {members:,} members")
        self._expanded = _Limit(expanded, f"expands to more than {expanded // MIB:,} MiB")
        self._written = _Limit(written, f"has more than {written // MIB:,} MiB of code")
        try:
            if os.path.isdir(file):
                archives.read_folder(file, self._adding_to(tree := Tree(), 1))
                return tree
            with open(file, "rb") as stream:
                return self._open_or_explain(Source(stream), name, 0, on_disk=file)
        except _OverLimit as error:
            return Unread(str(error))

    def _open_or_explain(self, source: Source, name: str, depth: int, on_disk: str = "") -> Node:
        try:
            return self._open(source, name, depth, on_disk)
        except AvxkitError as error:
            return Unread(str(error))
        except (*DAMAGE, OSError) as error:
            cause = str(error) or "out of memory"
            return Unread(f"cannot be unpacked ({cause}). Build or download it again.")

    def _open(self, source: Source, name: str, depth: int, on_disk: str) -> Node:
        kind = kinds.kind_of(source.peek(HEAD_BYTES), name)
        is_compressed = kind == kinds.COMPRESSED
        while kind == kinds.COMPRESSED and depth < _MOST_NESTING:
            source, on_disk = Source(archives.decompressed(source), self._note_expanded), ""
            name = re.sub(r"\.(gz|bz2|xz|lzma|zst)$", "", name)
            kind = kinds.kind_of(source.peek(HEAD_BYTES), name)
            depth += kind == kinds.COMPRESSED
        if kind == kinds.NATIVE:
            return self._open_program(on_disk or self._write_out(source), depth)
        if kind == kinds.SCRIPT:
            chunks = iter(lambda: source.read(MIB), b"")
            return _INSTALLER if any(b"\0" in chunk for chunk in chunks) else kind
        if kind in (kinds.OTHER, kinds.BLANK) and kinds.is_iso_9660(source.peek(ISO_9660_BYTES)):
            return kinds.ISO_9660
        if kind not in kinds.CONTAINERS:
            return kind
        add = self._adding_to(tree := Tree(), depth + 1)
        if kind != kinds.TAR:
            self._read_file(kind, file := on_disk or self._write_out(source), add)
            if not on_disk:
                os.truncate(file, 0)  # That frees its room, and leaves `written_files` true.
            if kind == kinds.DEB and not any(each.startswith("data.tar") for each in tree.top):
                raise ValueError("it is cut short")
        # Some tools leave out a tar's end mark. Then a layer's digest can show that it is whole,
        # and a compressed stream shows a cut by itself.
        elif depth and not is_compressed and _LAYERS.search(name):
            digest = hashlib.sha256()
            if not archives.read_tar(Source(source, digest.update), add):
                tree.unconfirmed_digest = digest.hexdigest()
        elif not (archives.read_tar(source, add) or is_compressed):
            raise ValueError("it is cut short")
        return tree

    def _read_file(self, kind: Kind, file: str, add: Add) -> None:
        """These kinds are not read in order, and so must be on disk."""
        if kind == kinds.ZIP:
            archives.read_zip(file, add)
        elif kind == kinds.SQUASHFS:
            native.read_squashfs(file, 0, add)
        elif kind == kinds.DEB:
            native.read_deb(file, add)
        else:
            with open(file, "rb") as stream:
                stream.seek(offset := native.rpm_payload_offset(file))
                payload = Source(stream)
                if kinds.kind_of(payload.peek(HEAD_BYTES), "") == kinds.COMPRESSED:
                    payload = Source(archives.decompressed(payload), self._note_expanded)
                native.read_rpm(file, offset, payload, add)
                payload.seek(1 << 62)  # The checksum comes last.

    def _open_program(self, file: str, depth: int) -> Node:
        if (offset := kinds.appimage_offset(file)) is None:
            return Stored(file)
        native.read_squashfs(file, offset, self._adding_to(tree := Tree(), depth + 1))
        with open(file, "rb") as stream:
            tree.starter = Stored(self._write_out(stream, offset))
        return tree

    def _adding_to(self, tree: Tree, depth: int) -> Add:
        if depth > _MOST_NESTING:
            raise AvxkitError(f"nested more than {_MOST_NESTING} deep. {kinds.UNPACK}")
        return partial(self._add, tree, depth)

    def _add(self, tree: Tree, depth: int, name: str, size: int, member: Member) -> None:
        self._members.spend(1)
        self._tick()
        if isinstance(member, str):
            tree.put(name, Link(member))
        elif isinstance(member, Link | Folder):
            original = tree.find(member.target) if isinstance(member, Link) else None
            tree.put(name, original if isinstance(original, Stored | Kind) else member)
        elif member is not None:
            self._expanded.expect(size)
            tree.put(name, self._file(name, size, Source(member, self._note_expanded), depth))

    def _file(self, name: str, size: int, source: Source, depth: int) -> Node:
        head = source.peek(HEAD_BYTES) if _IMAGE_JSON.search(name) else b""
        if size <= _MOST_JSON_BYTES and head.lstrip().startswith((b"{", b"[")) and 0 not in head:
            return source.read(size)
        node = self._open_or_explain(source, name, depth)
        is_setting = node == kinds.OTHER and _LOADER_SETTINGS.search(name)
        return Stored(self._write_out(source), is_code=False) if is_setting else node

    def _write_out(self, source: Readable, size: int = 1 << 62) -> str:
        try:
            file = f"{self._folder}/{len(self.written_files)}"
            with open(file, "xb") as copy:
                self.written_files.append(file)
                while chunk := source.read(min(MIB, size - copy.tell())):
                    self._written.spend(len(chunk))
                    copy.write(chunk)
        except OSError as error:
            if error.errno is None:  # From a decompressor.
                raise
            raise _OverLimit(
                f"cannot be unpacked in {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a folder with more room."
            ) from None
        return file

    def _note_expanded(self, chunk: bytes) -> None:
        self._expanded.spend(len(chunk))
        self._tick()


def list_members(archive: Binary, top: Node, omissions: Omissions) -> dict[Binary, Tree | None]:
    """The binaries in an unpacked archive, or those under the path into it that was the target.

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
            omissions.pass_over(place, node if isinstance(node, Kind) else kinds.OTHER)

    visit(archive._replace(member=None), None, top)
    if archive.member and not has_found:
        raise AvxkitError(
            f"{archive.path} has no member {archive.member}. Scan all of it to see the paths."
        )
    return members
