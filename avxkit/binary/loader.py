"""Finds the libraries of a binary by the rules of ld.so(8), without running anything."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from avxkit.binary.hwcaps import SUBFOLDER_ROOTS, Cpu, cpus_of
from avxkit.binary.kinds import is_foreign_elf
from avxkit.binary.ld_cache import Entry, cached_path, read_ld_cache
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.host.sysroot import HOST, Sysroot

_MULTIARCH = "lib/x86_64-linux-gnu"
# Each distribution builds its own choice of these into ld.so.
GLIBC_FOLDERS = (
    f"/{_MULTIARCH}",
    f"/usr/{_MULTIARCH}",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
)
_GLIBC_LOADER = "/lib64/ld-linux-x86-64.so.2"
MUSL_LOADER = "/lib/ld-musl-x86_64.so.1"
# Alpine's name for musl, and musl's own. glibc is always libc.so.6.
_MUSL_NAMES = {"libc.musl-x86_64.so.1", "libc.so"}
_MOST_SETTINGS_BYTES = 1 << 20
_MUSL_PATH = "/lib:/usr/local/lib:/usr/lib"
_MUSL_ITSELF = r"lib(c|m|dl|rt|pthread|util|xnet)\."
_TOKEN = r"\$(ORIGIN|LIB|PLATFORM)\b|\$\{(ORIGIN|LIB|PLATFORM)\}"


class Binary(NamedTuple):
    path: str
    """What reports call it."""
    file: str
    """What this process opens."""
    root: Sysroot
    inner_path: str
    """Where it lies in `root`, which decides $ORIGIN and the place of its debug file."""
    named: bool = False
    """The user named this very file, so a failure to scan it is an error."""
    needed_by: str | None = None
    member: str | None = None
    """Its name in the archive that holds it. For an archive, the one member that is wanted."""
    lowest_level: int = 1
    """Above 1 for a library that ld.so picks only on CPUs of that x86-64 level or more."""


def identity(file: str) -> tuple[int, int]:
    """Equal for all the names of one file."""
    status = os.stat(file)
    return status.st_dev, status.st_ino


class Links(NamedTuple):
    """The fields of a CodeFile that the loader reads. Unlike that, it keeps no file mapped."""

    kind: str = "shared"
    format: str = "elf"
    interpreter: str | None = None
    soname: str | None = None
    rpath: str | None = None
    runpath: str | None = None
    nodeflib: bool = False
    needed: Sequence[str] = ()
    filters: Sequence[str] = ()
    auxiliaries: Sequence[str] = ()
    auditors: Sequence[str] = ()


def read_links(file: str) -> Links:
    try:
        return Links(*attrgetter(*Links._fields)(CodeFile(file)))
    except (CodeFileError, OSError):
        return Links()  # Scanning it reports the damage.


class Missing(NamedTuple):
    name: str
    needed_by: str


_RootedPath = tuple[Sysroot, str]
"""A path in a root. $ORIGIN of a file outside the sysroot leads outside it too."""


class _Loaded(NamedTuple):
    binary: Binary
    links: Links
    origin: _RootedPath


_Chain = tuple[_Loaded, ...]
"""An object, the one that asked for it, and so on up to the target."""


class Loader:
    """The dynamic loader of one root, on every kind of CPU."""

    def __init__(
        self, root: Sysroot, level: int | None, environment: Mapping[str, str] = os.environ
    ) -> None:
        """CPUs of `level` and above must find each library. With no level, any one CPU must."""
        self._root = root
        self._level = level
        self._environment = environment
        self._links: dict[str, Links] = {}
        self._cpus: dict[str, list[Cpu]] = {}
        self._has_subfolders: dict[_RootedPath, bool] = {}
        self._cpu_mattered = False

    def links(self, binary: Binary) -> Links:
        if binary.file not in self._links:
            self._links[binary.file] = read_links(binary.file)
        return self._links[binary.file]

    def libraries(self, target: Binary) -> Iterator[Binary | Missing]:
        """What loading `target` brings in on each CPU in turn, so a file may come again."""
        ld_so = self.links(target).interpreter or _GLIBC_LOADER
        if ld_so not in self._cpus:
            self._cpus[ld_so] = cpus_of(self._root.locate(ld_so))
        self._cpu_mattered = False
        found_from: dict[str, int] = {}
        missing: list[tuple[Missing, int]] = []
        for cpu in self._cpus[ld_so]:
            for name, library in self._load_all(target, cpu):
                if isinstance(library, Missing):
                    missing.append((library, cpu.level))
                else:
                    found_from.setdefault(name, cpu.level)
                    yield library._replace(lowest_level=cpu.level)
            if not self._cpu_mattered:
                yield from (library for library, _ in missing)
                return
        for library, level in missing:
            if level >= (self._level or 1):
                by_level = level if self._level else cpu.level
                if found_from.get(library.name, by_level + 1) > by_level:
                    yield library

    def _load_all(self, target: Binary, cpu: Cpu) -> Iterator[tuple[str, Binary | Missing]]:
        """Each name that is asked for on one CPU and its library, in the order of loading."""
        main = self._load(target, is_target=True)
        musl = _uses_musl(main.links)
        names, files = {main.links.soname}, {identity(target.file)}
        queue: deque[_Chain] = deque([(main,)])
        while queue:
            chain = queue.popleft()
            for name, required in self._requests(chain, musl):
                if name in names or (musl and re.match(_MUSL_ITSELF, name)):
                    continue
                library = self._find(name, chain, cpu, musl)
                if library is None:
                    if required:
                        yield name, Missing(name, chain[0].binary.path)
                    continue
                names.add(name)
                if (file := identity(library.file)) not in files:
                    loaded = self._load(library, is_target=False)
                    files.add(file)
                    names.add(loaded.links.soname)
                    queue.append((loaded, *chain))
                    yield name, library

    def _requests(self, chain: _Chain, musl: bool) -> Iterator[tuple[str, bool]]:
        """What an object has the loader bring in, and whether it fails to load without that."""
        links = chain[0].links
        if len(chain) == 1 and links.interpreter:
            yield links.interpreter, True
            if links.kind == "executable":
                preloads = self._environment.get("LD_PRELOAD", "")
                if not musl:
                    preloads = " ".join([*links.auditors, preloads])
                    preloads += " " + re.sub("#.*", "", self._setting("/etc/ld.so.preload") or "")
                yield from ((name, False) for name in preloads.replace(":", " ").split())
        elif len(chain) == 1 and musl:
            yield MUSL_LOADER, False  # The program that loads this library brings its own.
        yield from ((name, True) for name in links.needed)
        if not musl:
            yield from ((name, True) for name in links.filters)
            yield from ((name, False) for name in links.auxiliaries)

    def _load(self, binary: Binary, *, is_target: bool) -> _Loaded:
        links, path = self.links(binary), binary.inner_path
        if is_target and links.kind == "executable":
            path = binary.root.real_path(path) or path  # ld.so asks /proc/self/exe.
        return _Loaded(binary, links, (binary.root, os.path.dirname(path)))

    def _find(self, name: str, chain: _Chain, cpu: Cpu, musl: bool) -> Binary | None:
        if "/" in name:
            places: Iterable[_RootedPath] = [self._expand(name, chain[0].origin, cpu)]
        else:
            places = (self._musl_places if musl else self._glibc_places)(name, chain, cpu)
        if not (package := chain[-1].binary.root).is_system:
            # What a package installs takes the place of the system's copy.
            places = list(places)
            places = [*((package, path) for _, path in places), *places]
        for root, path in places:
            file = root.locate(path)
            # Whoever runs the program may be allowed to read what this user is not.
            if file and not (os.access(file, os.R_OK) and is_foreign_elf(file)):
                return Binary(root.label(path), file, root, path, needed_by=chain[0].binary.path)
        return None

    def _glibc_places(self, name: str, chain: _Chain, cpu: Cpu) -> Iterator[_RootedPath]:
        links = chain[0].links
        folders = []
        if links.runpath is None:
            for loaded in chain:
                if loaded.links.runpath is None:
                    folders += self._folders(loaded.links.rpath, loaded, cpu)
        library_path = self._environment.get("LD_LIBRARY_PATH", "").replace(";", ":")
        folders += self._folders(library_path, chain[-1], cpu)
        folders += self._folders(links.runpath, chain[0], cpu)
        yield from self._with_subfolders(folders, name, cpu)
        entries = self._cache.get(os.fsencode(name), [])
        self._cpu_mattered |= any(folder or legacy_bits for _, folder, legacy_bits in entries)
        cached = cached_path(entries, cpu)
        if cached and not (links.nodeflib and cached.startswith(GLIBC_FOLDERS)):
            yield (self._root, cached)
        if not links.nodeflib:
            defaults = [(self._root, folder) for folder in GLIBC_FOLDERS]
            yield from self._with_subfolders(defaults, name, cpu)

    def _musl_places(self, name: str, chain: _Chain, cpu: Cpu) -> Iterator[_RootedPath]:
        folders = self._folders(self._environment.get("LD_LIBRARY_PATH"), chain[-1], cpu)
        for loaded in chain:
            folders += self._folders(loaded.links.runpath or loaded.links.rpath, loaded, cpu)
        listed = self._setting("/etc/ld-musl-x86_64.path")
        system_path = _MUSL_PATH if listed is None else ":".join(listed.split())
        folders += self._folders(system_path, chain[-1], cpu)
        return ((root, f"{folder}/{name}") for root, folder in folders)

    def _with_subfolders(
        self, folders: list[_RootedPath], name: str, cpu: Cpu
    ) -> Iterator[_RootedPath]:
        for place in folders:
            root, folder = place
            if place not in self._has_subfolders:
                tops = (f"{folder}/{top}" for top in SUBFOLDER_ROOTS)
                self._has_subfolders[place] = any(map(root.exists, tops))
            self._cpu_mattered |= self._has_subfolders[place]
            for subfolder in cpu.subfolders() if self._has_subfolders[place] else [""]:
                yield (root, f"{folder}/{subfolder}{name}")

    def _folders(self, search_path: str | None, owner: _Loaded, cpu: Cpu) -> list[_RootedPath]:
        entries = search_path.split(":") if search_path else []
        return [self._expand(entry, owner.origin, cpu) for entry in entries]

    def _expand(self, entry: str, origin: _RootedPath, cpu: Cpu) -> _RootedPath:
        def value(token: re.Match[str]) -> str:
            if "ORIGIN" in token[0]:
                return origin[1]
            if "PLATFORM" in token[0]:
                self._cpu_mattered = True
                return cpu.platform
            return _MULTIARCH if self._root.real_path(f"/usr/{_MULTIARCH}") else "lib64"

        path = re.sub(_TOKEN, value, entry) if "$" in entry else entry
        root = origin[0] if entry.startswith(("$ORIGIN", "${ORIGIN}")) else self._root
        if not path.startswith("/"):
            path = os.path.join(os.getcwd() if root.is_host else "/", path)
        return (root, path)

    @cached_property
    def _cache(self) -> dict[bytes, list[Entry]]:
        file = self._root.locate("/etc/ld.so.cache")
        return read_ld_cache(file) if file else {}

    def _setting(self, inner_path: str) -> str | None:
        if not (file := self._root.locate(inner_path)):
            return None
        with open(file, "rb") as stream:
            return os.fsdecode(stream.read(_MOST_SETTINGS_BYTES))


def program_files(program: str) -> list[str]:
    """The program and the libraries that ld.so may load for it on this machine."""
    target = Binary(program, program, HOST, os.path.abspath(program))
    libraries = Loader(HOST, None).libraries(target)
    return [program, *(library.file for library in libraries if isinstance(library, Binary))]


def _uses_musl(links: Links) -> bool:
    if links.interpreter:
        return "ld-musl" in links.interpreter
    return not _MUSL_NAMES.isdisjoint(links.needed)
