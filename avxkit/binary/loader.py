"""Finds the libraries of a binary by the rules of ld.so(8), without running anything."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

from avxkit.binary.glibc import SUBFOLDER_ROOTS, Cpu, cache_entries, cached_path, cpus_of
from avxkit.binary.kinds import is_foreign_elf
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.host.sysroot import HOST, Sysroot

_MULTIARCH = "lib/x86_64-linux-gnu"
# Each distribution builds its own choice of these into ld.so.
GLIBC_FOLDERS = tuple(f"{up}/{lib}" for lib in (_MULTIARCH, "lib64", "lib") for up in ("", "/usr"))
_GLIBC_LOADER = "/lib64/ld-linux-x86-64.so.2"
MUSL_LOADER = "/lib/ld-musl-x86_64.so.1"
# Alpine's name for musl, and musl's own. glibc is always libc.so.6.
_MUSL_NAMES = {"libc.musl-x86_64.so.1", "libc.so"}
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

    @property
    def real_path(self) -> str:
        """`inner_path` with its links followed."""
        return self.root.real_path(self.inner_path) or self.inner_path


def identity(file: str) -> tuple[int, int]:
    """Equal for all the names of one file."""
    status = os.stat(file)
    return status.st_dev, status.st_ino


class Links(SimpleNamespace):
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
        code_file = CodeFile(file)
    except (CodeFileError, OSError):
        return Links()  # Scanning it reports the damage.
    return Links(**{name: getattr(code_file, name) for name in Links.__annotations__})


class Missing(NamedTuple):
    name: str
    needed_by: str


_RootedPath = tuple[Sysroot, str]
"""A path in a root. $ORIGIN of a file outside the sysroot leads outside it too."""
Chain = tuple[Binary, ...]
"""An object, the one that asked for it, and so on up to the target."""


class Loader:
    """The dynamic loader of one root, on every kind of CPU."""

    def __init__(
        self, root: Sysroot, level: int | None, environment: Mapping[str, str] = os.environ
    ) -> None:
        """CPUs of `level` and above must find each library. With no level, any one CPU must."""
        self._root, self._level, self._environment = root, level, environment
        self._links, self._read = cache(read_links), cache(lambda path: root.read(path) or b"")
        self._cached = cache(lambda name: cache_entries(self._read("/etc/ld.so.cache"), name))
        self._has_subfolders = cache(_has_subfolders)
        self._cpu_mattered = False
        """Whether the last search met a choice that another CPU may make differently."""

    def links(self, binary: Binary) -> Links:
        return self._links(binary.file)

    def libraries(self, target: Binary) -> Iterator[Binary | Missing]:
        """What loading `target` brings in on each CPU in turn, so a file may come again."""
        links = self.links(target)
        if links.kind == "executable":  # For $ORIGIN, ld.so asks /proc/self/exe.
            target = target._replace(inner_path=target.real_path)
        self._cpu_mattered = False
        on_any_cpu = list(self._load_all(target, Cpu(1, "x86_64", (), ())))
        if not self._cpu_mattered:
            yield from (library for _, library in on_any_cpu)
            return
        found_from: dict[str, int] = {}
        missing: list[tuple[Missing, int]] = []
        for cpu in cpus_of(self._read(links.interpreter or _GLIBC_LOADER)):
            for name, library in self._load_all(target, cpu):
                if isinstance(library, Missing):
                    missing.append((library, cpu.level))
                else:
                    found_from.setdefault(name, cpu.level)
                    yield library._replace(lowest_level=cpu.level)
        for library, level in missing:
            first = found_from.get(library.name, 5)
            if (self._level <= level < first) if self._level else library.name not in found_from:
                yield library

    def _load_all(self, target: Binary, cpu: Cpu) -> Iterator[tuple[str, Binary | Missing]]:
        """Each name that is asked for on one CPU and its library, in the order of loading."""
        links = self.links(target)
        names, files = {links.soname}, {identity(target.file)}
        needs_musl = not _MUSL_NAMES.isdisjoint(links.needed)
        musl = "ld-musl" in links.interpreter if links.interpreter else needs_musl
        chains: list[Chain] = [(target,)]
        for chain in chains:
            for name, required in self._requests(chain, musl):
                if name in names or (musl and re.match(_MUSL_ITSELF, name)):
                    continue
                if (library := self._find(name, chain, cpu, musl)) is None:
                    if required:
                        yield name, Missing(name, chain[0].path)
                    continue
                names.add(name)
                if (file := identity(library.file)) not in files:
                    files.add(file)
                    names.add(self.links(library).soname)
                    chains.append((library, *chain))
                    yield name, library

    def _requests(self, chain: Chain, musl: bool) -> Iterator[tuple[str, bool]]:
        """What an object has the loader bring in, and whether it fails to load without that."""
        links = self.links(chain[0])
        if len(chain) == 1 and links.interpreter:
            yield links.interpreter, True
            if links.kind == "executable":
                preloads = self._environment.get("LD_PRELOAD", "")
                if not musl:
                    listed = os.fsdecode(self._read("/etc/ld.so.preload"))
                    preloads = " ".join([*links.auditors, preloads, re.sub("#.*", "", listed)])
                yield from ((name, False) for name in preloads.replace(":", " ").split())
        elif len(chain) == 1 and musl:
            yield MUSL_LOADER, False  # The program that loads this library brings its own.
        yield from ((name, True) for name in links.needed)
        if not musl:
            yield from ((name, True) for name in links.filters)
            yield from ((name, False) for name in links.auxiliaries)

    def _find(self, name: str, chain: Chain, cpu: Cpu, musl: bool) -> Binary | None:
        if "/" in name:
            places: Iterable[_RootedPath] = [self._expand(name, chain[0], cpu)]
        else:
            places = (self._musl_places if musl else self._glibc_places)(name, chain, cpu)
        if not (package := chain[-1].root).is_system:
            # What a package installs takes the place of the system's copy.
            places = list(places)
            places = [*((package, path) for _, path in places), *places]
        for root, path in places:
            file = root.locate(path)
            # Whoever runs the program may be allowed to read what this user is not.
            if file and not (os.access(file, os.R_OK) and is_foreign_elf(file)):
                return Binary(root.label(path), file, root, path, needed_by=chain[0].path)
        return None

    def _glibc_places(self, name: str, chain: Chain, cpu: Cpu) -> Iterator[_RootedPath]:
        links, folders = self.links(chain[0]), []
        for owner in chain if links.runpath is None else ():
            if self.links(owner).runpath is None:
                folders += self._folders(self.links(owner).rpath, owner, cpu)
        library_path = self._environment.get("LD_LIBRARY_PATH", "").replace(";", ":")
        folders += self._folders(library_path, chain[-1], cpu)
        folders += self._folders(links.runpath, chain[0], cpu)
        yield from self._with_subfolders(folders, name, cpu)
        entries = self._cached(name)
        self._cpu_mattered |= any(folder or legacy_bits for _, folder, legacy_bits in entries)
        cached = cached_path(entries, cpu)
        if cached and not (links.nodeflib and cached.startswith(GLIBC_FOLDERS)):
            yield self._root, cached
        if not links.nodeflib:
            yield from self._with_subfolders([(self._root, f) for f in GLIBC_FOLDERS], name, cpu)

    def _musl_places(self, name: str, chain: Chain, cpu: Cpu) -> Iterator[_RootedPath]:
        folders = self._folders(self._environment.get("LD_LIBRARY_PATH"), chain[-1], cpu)
        for owner in chain:
            links = self.links(owner)
            folders += self._folders(links.runpath or links.rpath, owner, cpu)
        listed = self._root.read("/etc/ld-musl-x86_64.path")
        system_path = _MUSL_PATH if listed is None else ":".join(os.fsdecode(listed).split())
        folders += self._folders(system_path, chain[-1], cpu)
        return ((root, f"{folder}/{name}") for root, folder in folders)

    def _with_subfolders(
        self, folders: list[_RootedPath], name: str, cpu: Cpu
    ) -> Iterator[_RootedPath]:
        for root, folder in folders:
            self._cpu_mattered |= (has_subfolders := self._has_subfolders(root, folder))
            for subfolder in cpu.subfolders() if has_subfolders else [""]:
                yield root, f"{folder}/{subfolder}{name}"

    def _folders(self, search_path: str | None, owner: Binary, cpu: Cpu) -> list[_RootedPath]:
        entries = search_path.split(":") if search_path else []
        return [self._expand(entry, owner, cpu) for entry in entries]

    def _expand(self, entry: str, owner: Binary, cpu: Cpu) -> _RootedPath:
        def value(token: re.Match[str]) -> str:
            if "ORIGIN" in token[0]:
                return os.path.dirname(owner.inner_path)
            if "PLATFORM" in token[0]:
                self._cpu_mattered = True
                return cpu.platform
            return _MULTIARCH if self._root.real_path(f"/usr/{_MULTIARCH}") else "lib64"

        path = re.sub(_TOKEN, value, entry) if "$" in entry else entry
        root = owner.root if entry.startswith(("$ORIGIN", "${ORIGIN}")) else self._root
        if not path.startswith("/"):
            path = os.path.join(os.getcwd() if root.is_host else "/", path)
        return root, path


def _has_subfolders(root: Sysroot, folder: str) -> bool:
    return any(root.exists(f"{folder}/{top}") for top in SUBFOLDER_ROOTS)


def program_files(program: str) -> list[str]:
    """The program and the libraries that ld.so may load for it on this machine."""
    target = Binary(program, program, HOST, os.path.abspath(program))
    libraries = Loader(HOST, None).libraries(target)
    return [program, *(library.file for library in libraries if isinstance(library, Binary))]
