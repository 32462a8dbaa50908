"""Every binary that a request covers, each once."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from avxkit.binary import kinds
from avxkit.binary.kinds import NATIVE, Kind
from avxkit.binary.loader import Binary, Loader, Missing, identity
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.binary.runtimes import is_of_other_system
from avxkit.console.errors import AvxkitError
from avxkit.console.progress import Progress
from avxkit.host.sysroot import Sysroot
from avxscan.targets.listing import Omissions, list_files, thin_members

_LARGE_BYTES = 16 << 20


class ScanRequest(NamedTuple):
    """What to scan."""

    targets: Sequence[str] = ()
    pid: int | None = None
    deps: bool = True
    sysroot: str | None = None
    level: int | None = None
    """The x86-64 level from which CPUs must find every library. By default, any one CPU must."""
    with_digests: bool = False
    """Fill in each `Object.sha256`."""
    shows_progress: bool = False
    hinted: int | None = None
    """Hints take time, so only this many functions get one, by the ranking `sort`. None for all."""
    sort: str = "ratio"


class Inventory(Omissions):
    """Visits each binary. One from an archive is on disk only while that archive is visited."""

    def __init__(self, request: ScanRequest, visitor: Callable[[Binary, CodeFile], None]) -> None:
        super().__init__()
        self.lowest_levels: dict[str, int] = {}
        """By path, the lowest `Binary.lowest_level` among all the ways to a file."""
        self._request, self._visitor = request, visitor
        self._progress = Progress(request.shows_progress)
        self._root = Sysroot(request.sysroot)
        self._loader = Loader(self._root, request.level)
        self._seen: dict[tuple[int, int], str] = {}

    def visit_all(self) -> None:
        with self._progress as progress:
            listed = self._classify()
            supplied = self._library_names(binary for binary, kind in listed if kind == NATIVE)
            sizes = [os.path.getsize(binary.file) for binary, _ in listed]
            total = sum(sizes) or 1
            for (binary, kind), size in zip(listed, sizes, strict=True):
                progress.show(binary.path)
                if kind == NATIVE:
                    self._visit_with_libraries(binary, self._loader, supplied)
                else:
                    self._visit_archive(binary)
                progress.share += size / total

    def _classify(self) -> list[tuple[Binary, Kind]]:
        """Sort out every file first, so that a wrong target is refused before any long scan."""
        request, root, listed = self._request, self._root, []
        files: Iterable[Binary]
        if request.pid is None:
            files = (file for name in request.targets for file in list_files(name, root, self))
        else:
            from avxscan.targets.process import mapped_binaries

            files = mapped_binaries(request.pid, self, libraries=request.deps)
        members: list[Binary] = []  # Last, so that a file is known by the name it was given.
        for binary in chain(files, members):
            self._progress.show(binary.path)
            try:
                kind = kinds.kind_of_file(binary.file, binary.path)
                opens = kind in kinds.CONTAINERS and not (kind == kinds.SCRIPT and binary.named)
                if binary.member and not opens:
                    raise AvxkitError(f"{binary.path} is {kind.name}, so no path leads into it.")
                if request.pid is not None and kind != NATIVE:
                    self.unscanned[binary.path] = f"it is mapped as code, but is {kind.name}."
                elif kind == kinds.THIN_ARCHIVE:
                    members += thin_members(binary, self) if self._is_new(binary) else ()
                elif kind != NATIVE and not opens:
                    self.pass_over(binary, kind)
                elif binary.member or self._is_new(binary):
                    listed.append((binary, kind))
            except OSError as error:
                self.fail(binary, error)
        return listed

    def _is_new(self, binary: Binary) -> bool:
        known = (key := identity(binary.file)) in self._seen
        path = self._seen.setdefault(key, binary.path)
        self.lowest_levels[path] = min(self.lowest_levels.get(path, 4), binary.lowest_level)
        return not known

    def _visit_archive(self, archive: Binary) -> None:
        from avxscan.targets.unpack import Unpacker, list_members

        with Unpacker(self._progress.show) as unpacker:
            try:
                members = list_members(archive, unpacker.unpack(archive.file, archive.path), self)
            except OSError as error:
                return self.fail(archive, error)
            except RecursionError:
                return self.fail(archive, AvxkitError(f"its folders nest too deep. {kinds.UNPACK}"))
            members = {binary: image for binary, image in members.items() if self._is_new(binary)}
            supplied, level = self._library_names(members), self._request.level
            loaders = {
                image: Loader(image, level and max(level, image.level), image.environment)
                for image in filter(None, set(members.values()))
            }
            for binary, image in members.items():
                loader = loaders[image] if image else self._loader
                self._visit_with_libraries(binary, loader, supplied)
            # Other files will get the inode numbers of those that are about to be deleted.
            for file in unpacker.written_files:
                self._seen.pop(identity(file), None)

    def _visit_with_libraries(self, target: Binary, loader: Loader, supplied: set[str]) -> None:
        self._visit_file(target)
        if not self._request.deps or self._request.pid is not None:
            return
        links = loader.links(target)
        if links.format == "elf":
            libraries = loader.libraries(target)
        else:
            from avxkit.binary.shipped import shipped_libraries

            libraries = shipped_libraries(target, loader)
        # A library that is scanned anyway is missing only for a system's own programs. A plugin's
        # host, or the script that starts a packaged program, may know where to find it.
        is_strict = links.kind == "executable" and links.format == "elf" and target.root.is_system
        paths = {target.path: target.path}
        for library in libraries:
            needed_by = paths[library.needed_by or target.path]
            if isinstance(library, Missing):
                name = library.name if links.format == "elf" else _bare_name(library.name)
                if (is_strict or name not in supplied) and not is_of_other_system(name, links):
                    self.missing.setdefault(library.name, needed_by)
                continue
            library = library._replace(lowest_level=max(library.lowest_level, target.lowest_level))
            if self._is_new(library):
                self._visit_file(library._replace(needed_by=needed_by))
            paths[library.path] = self._seen[identity(library.file)]

    def _visit_file(self, binary: Binary) -> None:
        self._progress.show(binary.path)
        try:
            if os.path.getsize(binary.file) > _LARGE_BYTES:
                self._progress.wait_for(lambda: self._visit_builds(binary))
            else:
                self._visit_builds(binary)
        except (CodeFileError, OSError) as error:
            # The first bytes of some files pass for x86-64, as those of ARM64EC do.
            if getattr(error, "cause", None) == "OtherPlatform" and not binary.needed_by:
                self.pass_over(binary, kinds.for_other_cpu(str(error).removeprefix("it is ")))
            else:
                self.fail(binary, error)

    def _visit_builds(self, binary: Binary) -> None:
        """A universal file may hold two x86-64 builds, and a debug file holds none."""
        code_file = CodeFile(binary.file)
        if code_file.kind == "debug":
            return self.pass_over(binary, kinds.DEBUG_FILE)
        haswell = code_file.haswell_part()
        self._visitor(binary, code_file)
        if haswell:
            part = binary._replace(path=f"{binary.path}(x86_64h)", lowest_level=3)
            self.lowest_levels[part.path] = part.lowest_level
            self._visitor(part, haswell)

    def _library_names(self, binaries: Iterable[Binary]) -> set[str]:
        names = set()
        for binary in binaries if self._request.deps else ():
            links, name = self._loader.links(binary), os.path.basename(binary.path)
            names |= {name, links.soname or name} if links.format == "elf" else {_bare_name(name)}
        return names


def _bare_name(library: str) -> str:
    """Windows and macOS ignore case."""
    return os.path.basename(library).lower()
