"""Opens an archive and all those in it, within limits, and writes out only what a scan reads."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from avxkit.binary import kinds
from avxkit.binary.kinds import HEAD_BYTES, ISO_9660_BYTES, Kind
from avxkit.console.errors import AvxkitError
from avxkit.console.scratch import temporary_folder
from avxscan.targets import archives, native
from avxscan.targets.archives import DAMAGE, MIB, Readable, Source
from avxscan.targets.tree import Document, Folder, Link, Node, Stored, Tree, Unread

_MOST_NESTING = 8
_MOST_DOCUMENT_BYTES = 4 * MIB
_LOADER_SETTINGS = re.compile(r"(^|/)etc/(ld\.so\.(cache|preload)|ld-musl-x86_64\.path)$")
_DOCUMENTS = re.compile(r"(^|/)(manifest\.json|index\.json|[0-9a-f]{64,128}(\.json)?)$")
_LAYERS = re.compile(r"(^|/)[0-9a-f]{64}(\.tar|/layer\.tar)?$")
_INSTALLER = Kind("a script with binary data after its text", kinds.UNPACK, hides_code=True)


class _OverLimit(Exception):
    """Ends the unpacking of the outermost archive."""


class _Limit:
    """It grows with the size of the file, so that a small one cannot take long."""

    def __init__(self, wording: str, unit: int, *, least: int, scaled: int, most: int) -> None:
        self._left = limit = min(max(least, scaled), most)
        self._refusal = (
            f"{wording.format(f'{limit // unit:,}')}, the limit for a file of its size. "
            "If you trust it, unpack it yourself and scan the result."
        )

    def expect(self, amount: int) -> None:
        if amount > self._left:
            raise _OverLimit(self._refusal)

    def spend(self, amount: int) -> None:
        self.expect(amount)
        self._left -= amount


@contextmanager
def unpacked(file: str, name: str, tick: Callable[[], None]) -> Iterator[tuple[Node, list[str]]]:
    """What the file, or the folder of a container image, holds, and the files written out."""
    with ExitStack() as cleanup:
        unpacker = _Unpacker(_size_of(file), tick, cleanup)
        yield unpacker.open_outermost(file, name), unpacker.written_files


def _size_of(path: str) -> int:
    files = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
    return os.path.getsize(path) + sum(os.lstat(file).st_size for file in files)


class _Unpacker:
    def __init__(self, size: int, tick: Callable[[], None], cleanup: ExitStack) -> None:
        self.tick = tick
        self.members = _Limit(
            "has more than {} members", 1, least=50_000, scaled=size // 32, most=5_000_000
        )
        self.expanded = _Limit(
            "expands to more than {} MiB", MIB, least=1 << 30, scaled=200 * size, most=512 << 30
        )
        # Machine code packs about 4 to 1.
        self._written = _Limit(
            "has more than {} MiB of code", MIB, least=64 * MIB, scaled=100 * size, most=64 << 30
        )
        self._cleanup = cleanup
        self.written_files: list[str] = []

    @cached_property
    def _folder(self) -> Path:
        return self._cleanup.enter_context(temporary_folder())

    def open_outermost(self, file: str, name: str) -> Node:
        try:
            if os.path.isdir(file):
                archives.read_folder(file, builder := _Builder(self, 1))
                return builder.tree
            with open(file, "rb") as stream:
                return self.open(Source(stream), name, 0, on_disk=file)
        except _OverLimit as error:
            return Unread(str(error))

    def open(self, source: Source, name: str, depth: int, on_disk: str | None = None) -> Node:
        try:
            return self._open(source, name, depth, on_disk)
        except AvxkitError as error:
            return Unread(str(error))
        except (*DAMAGE, OSError) as error:
            cause = str(error) or "out of memory"
            return Unread(f"cannot be unpacked ({cause}). Build or download it again.")

    def _open(self, source: Source, name: str, depth: int, on_disk: str | None) -> Node:
        kind = kinds.kind_of(source.peek(HEAD_BYTES), name)
        is_compressed = kind == kinds.COMPRESSED
        while kind == kinds.COMPRESSED and depth < _MOST_NESTING:
            source, on_disk = Source(archives.decompressed(source), self._note_expanded), None
            name = re.sub(r"\.(gz|bz2|xz|lzma|zst)$", "", name)
            kind = kinds.kind_of(source.peek(HEAD_BYTES), name)
            depth += kind == kinds.COMPRESSED
        if kind == kinds.NATIVE:
            return self._open_program(on_disk or self.write_out(source), depth)
        if kind == kinds.SCRIPT:
            chunks = iter(lambda: source.read(MIB), b"")
            return _INSTALLER if any(b"\0" in chunk for chunk in chunks) else kind
        if kind in (kinds.OTHER, kinds.BLANK) and kinds.is_iso_9660(source.peek(ISO_9660_BYTES)):
            return kinds.ISO_9660
        if kind not in kinds.CONTAINERS:
            return kind
        builder = _Builder(self, depth + 1)
        if kind == kinds.TAR:
            digest = source.start_digest() if _LAYERS.search(name) and not is_compressed else None
            # Some tools leave the mark out. A compressed stream shows a cut by itself.
            if not (archives.read_tar(source, builder) or is_compressed):
                if digest is None or depth == 0:
                    raise ValueError("it is cut short")
                builder.tree.unconfirmed_digest = digest.hexdigest()
        elif on_disk:
            self._read_file(kind, on_disk, builder)
        else:
            self._read_file(kind, copy := self.write_out(source), builder)
            os.truncate(copy, 0)  # That frees its room, and leaves `written_files` true.
        return builder.tree

    def _read_file(self, kind: Kind, file: str, builder: "_Builder") -> None:
        """These kinds are not read in order, and so must be on disk."""
        if kind == kinds.ZIP:
            archives.read_zip(file, builder)
        elif kind == kinds.SQUASHFS:
            native.read_squashfs(file, 0, builder)
        elif kind == kinds.DEB:
            native.read_deb(file, builder)
            if not any(name.startswith("data.tar") for name in builder.tree.top):
                raise ValueError("it is cut short")
        else:
            with open(file, "rb") as stream:
                stream.seek(offset := native.rpm_payload_offset(file))
                payload = Source(stream)
                if kinds.kind_of(payload.peek(HEAD_BYTES), "") == kinds.COMPRESSED:
                    payload = Source(archives.decompressed(payload), self._note_expanded)
                native.read_rpm(file, offset, payload, builder)
                payload.seek(1 << 62)  # The checksum comes last.

    def _open_program(self, file: str, depth: int) -> Node:
        if (offset := kinds.appimage_offset(file)) is None:
            return Stored(file, kinds.NATIVE)
        native.read_squashfs(file, offset, builder := _Builder(self, depth + 1))
        with open(file, "rb") as stream:
            builder.tree.appendix = Stored(self.write_out(stream, offset), kinds.NATIVE)
        return builder.tree

    def write_out(self, source: Readable, size: int = 1 << 62) -> str:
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

    def _note_expanded(self, size: int) -> None:
        self.expanded.spend(size)
        self.tick()


class _Builder:
    """The Visitor that makes a Tree of one archive."""

    def __init__(self, unpacker: _Unpacker, depth: int) -> None:
        if depth > _MOST_NESTING:
            raise AvxkitError(f"nested more than {_MOST_NESTING} deep. {kinds.UNPACK}")
        self.tree = Tree()
        self._unpacker, self._depth = unpacker, depth

    def file(self, name: str, size: int, contents: Readable) -> None:
        unpacker = self._unpacker
        unpacker.expanded.expect(size)
        source = Source(contents, unpacker.expanded.spend)
        node: Node
        if size <= _MOST_DOCUMENT_BYTES and _DOCUMENTS.search(name) and _is_json(source):
            node = Document(source.read(size))
        else:
            node = unpacker.open(source, name, self._depth)
            if node == kinds.OTHER and _LOADER_SETTINGS.search(name):
                node = Stored(unpacker.write_out(source), kinds.OTHER)
        self._put(name, node)

    def link(self, name: str, target: str) -> None:
        self._put(name, Link(target))

    def hard_link(self, name: str, original: str) -> None:
        node = self.tree.find(original)
        is_file = isinstance(node, Stored | Kind)
        self._put(name, node if node and is_file else Link(f"/{original}", is_hard=True))

    def folder(self, name: str) -> None:
        self._put(name, Folder())

    def count(self) -> None:
        self._unpacker.members.spend(1)
        self._unpacker.tick()

    def _put(self, name: str, node: Node) -> None:
        self.count()
        self.tree.put(name, node)


def _is_json(source: Source) -> bool:
    head = source.peek(HEAD_BYTES)
    return head.lstrip().startswith((b"{", b"[")) and b"\0" not in head
