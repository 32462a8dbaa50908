"""Every binary that a request covers, each once."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from avxkit.binary import kinds
from avxkit.binary.hwcaps import level_of_folder
from avxkit.binary.kinds import NATIVE, Kind
from avxkit.binary.loader import Binary, Loader, Missing, identity
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.binary.runtimes import is_of_other_system
from avxkit.console.errors import AvxkitError
from avxkit.console.progress import Progress
from avxkit.host.sysroot import Sysroot
from avxscan.targets.listing import Omissions, list_files, thin_members

if TYPE_CHECKING:
    from avxkit.binary.debuginfod import Debuginfod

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


class Inventory:
    """Visits binaries. Those from an archive are on disk only until its last has been visited."""

    def __init__(self, request: ScanRequest) -> None:
        self.omissions = Omissions()
        self.lowest_levels: dict[str, int] = {}
        """By path, the lowest `Binary.lowest_level` among all the ways to a file."""
        self._request = request
        self._progress = Progress(request.shows_progress)
        self._root = Sysroot(request.sysroot)
        self._loader = Loader(self._root, request.level)
        self._seen: dict[tuple[int, int], str] = {}

    def visit(self, visitor: Callable[[Binary, CodeFile], None]) -> None:
        self._visitor = visitor
        with self._progress as progress:
            listed = self._classify(self._list())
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

    def with_downloaded_symbols(self, binary: Binary, code_file: CodeFile) -> CodeFile:
        """The file as it is, unless a debuginfod server has its debug file."""
        if code_file.build_id and os.environ.get("DEBUGINFOD_URLS"):
            return self._debuginfod.with_symbols(code_file, binary.path)
        return code_file

    @cached_property
    def _debuginfod(self) -> "Debuginfod":
        from avxkit.binary.debuginfod import Debuginfod

        return Debuginfod()

    def _visit_file(self, binary: Binary) -> None:
        self._progress.show(binary.path)
        try:
            if os.path.getsize(binary.file) > _LARGE_BYTES:
                self._progress.wait_for(partial(self._visit_builds, binary))
            else:
                self._visit_builds(binary)
        except (CodeFileError, OSError) as error:
            self.omissions.fail(binary, error)

    def _visit_builds(self, binary: Binary) -> None:
        """A universal file may hold two x86-64 builds, and some files hold none."""
        try:
            code_file = CodeFile(binary.file)
        except CodeFileError as error:
            # Its first bytes passed for x86-64, as those of ARM64EC do.
            if error.cause != "OtherPlatform" or binary.needed_by:
                raise
            kind = kinds.for_other_cpu(str(error).removeprefix("it is "))
            return self.omissions.pass_over(binary, kind)
        if code_file.kind == "debug":
            return self.omissions.pass_over(binary, kinds.DEBUG_FILE)
        haswell = code_file.haswell_part()
        self._visitor(binary, code_file)
        if haswell:
            part = binary._replace(path=f"{binary.path}(x86_64h)", lowest_level=3)
            self.lowest_levels[part.path] = part.lowest_level
            self._visitor(part, haswell)

    def _list(self) -> Iterable[Binary]:
        if self._request.pid is not None:
            from avxscan.targets.process import mapped_binaries

            return mapped_binaries(self._request.pid, self.omissions, libraries=self._request.deps)
        targets = self._request.targets
        files = (file for name in targets for file in list_files(name, self._root, self.omissions))
        return map(_placed, files)

    def _classify(self, files: Iterable[Binary]) -> list[tuple[Binary, Kind]]:
        """Sort out every file first, so that a wrong target is refused before any long scan."""
        listed = []
        members: list[Binary] = []  # Last, so that a file is known by the name it was given.
        for binary in chain(files, members):
            self._progress.show(binary.path)
            try:
                kind = kinds.kind_of_file(binary.file, binary.path)
                is_archive = kind in kinds.CONTAINERS and not (
                    kind == kinds.SCRIPT and binary.named
                )
                if binary.member and not is_archive:
                    raise AvxkitError(f"{binary.path} is {kind.name}, so no path leads into it.")
                if kind == kinds.THIN_ARCHIVE:
                    members += self._thin_members(binary)
                elif kind != NATIVE and not (is_archive and self._request.pid is None):
                    self._pass_over(binary, kind)
                elif binary.member or self._is_new(binary):
                    listed.append((binary, kind))
            except OSError as error:
                self.omissions.fail(binary, error)
        return listed

    def _thin_members(self, archive: Binary) -> list[Binary]:
        try:
            return thin_members(archive) if self._is_new(archive) else []
        except AvxkitError as error:
            self.omissions.fail(archive, error)
            return []

    def _pass_over(self, binary: Binary, kind: Kind) -> None:
        if self._request.pid is None:
            self.omissions.pass_over(binary, kind)
        else:
            self.omissions.unscanned[binary.path] = f"it is mapped as code, but is {kind.name}."

    def _is_new(self, binary: Binary) -> bool:
        known = (key := identity(binary.file)) in self._seen
        path = self._seen.setdefault(key, binary.path)
        self.lowest_levels[path] = min(self.lowest_levels.get(path, 4), binary.lowest_level)
        return not known

    def _visit_archive(self, archive: Binary) -> None:
        from avxscan.targets.members import list_members
        from avxscan.targets.unpack import unpacked

        with ExitStack() as stack:
            try:
                unpacking = unpacked(archive.file, archive.path, self._progress.show)
                contents, written = stack.enter_context(unpacking)
                members = list_members(archive, contents, self.omissions)
            except OSError as error:
                return self.omissions.fail(archive, error)
            except RecursionError:
                problem = AvxkitError(f"its folders nest too deep. {kinds.UNPACK}")
                return self.omissions.fail(archive, problem)
            placed = {_placed(binary): image for binary, image in members.items()}
            members = {binary: image for binary, image in placed.items() if self._is_new(binary)}
            supplied, level = self._library_names(members), self._request.level
            loaders = {
                image: Loader(image, level and max(level, image.level), image.environment)
                for image in filter(None, set(members.values()))
            }
            for binary, image in members.items():
                self._visit_with_libraries(
                    binary, loaders[image] if image else self._loader, supplied
                )
            # Other files will get the inode numbers of those that are about to be deleted.
            for file in written:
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
        # Whatever loads a library may have loaded its neighbors first, or may point the way.
        # So may the script that starts a packaged program.
        is_strict = links.kind == "executable" and links.format == "elf" and target.root.is_system
        paths = {target.path: target.path}
        for library in libraries:
            needed_by = paths[library.needed_by or target.path]
            if isinstance(library, Missing):
                name = library.name if links.format == "elf" else _bare_name(library.name)
                if (is_strict or name not in supplied) and not is_of_other_system(name, links):
                    self.omissions.missing.setdefault(library.name, needed_by)
                continue
            library = library._replace(lowest_level=max(library.lowest_level, target.lowest_level))
            if self._is_new(library):
                self._visit_file(library._replace(needed_by=needed_by))
            paths[library.path] = self._seen[identity(library.file)]

    def _library_names(self, binaries: Iterable[Binary]) -> set[str]:
        names = set()
        for binary in binaries if self._request.deps else ():
            links, name = self._loader.links(binary), os.path.basename(binary.path)
            names |= {name, links.soname or name} if links.format == "elf" else {_bare_name(name)}
        return names


def _placed(binary: Binary) -> Binary:
    """A library that turns up in a glibc-hwcaps folder is there for newer CPUs."""
    level = 1 if binary.named else level_of_folder(binary.inner_path)
    return binary._replace(lowest_level=max(binary.lowest_level, level))


def _bare_name(library: str) -> str:
    """Windows and macOS ignore case."""
    return os.path.basename(library).lower()
