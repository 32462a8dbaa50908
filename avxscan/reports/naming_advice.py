"""Which package or debuginfod server would name the nameless functions."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from shlex import quote

from avxkit.console.terminal import printable
from avxkit.host.sysroot import Sysroot
from avxscan.model import Function, Scan

# By the ID in /etc/os-release.
_DEBUGINFOD_SERVERS = {
    "debian": "https://debuginfod.debian.net",
    "ubuntu": "https://debuginfod.ubuntu.com",
    "fedora": "https://debuginfod.fedoraproject.org",
    "centos": "https://debuginfod.centos.org",
    "arch": "https://debuginfod.archlinux.org",
    "opensuse-tumbleweed": "https://debuginfod.opensuse.org",
}
_DPKG_LISTS = "/var/lib/dpkg/info"
_SYSTEM_FOLDERS = ("/usr/lib", "/usr/bin/", "/usr/sbin/", "/lib", "/bin/", "/sbin/")
_MOST_OBJECTS = 3


def naming_advice(scan: Scan, shown: Iterable[Function], root: Sysroot) -> str | None:
    """Advice on the objects that have the most nameless functions among those shown."""
    debugged = {
        scanned.path
        for scanned in scan.objects
        if scanned.has_debug_file or scanned.format != "elf"
    }
    counts = Counter(f.object for f in shown if f.symbol is None and f.object not in debugged)
    if not counts:
        return None
    paths = [path for path, _ in counts.most_common(_MOST_OBJECTS)]
    files = printable(", ".join(map(os.path.basename, paths))) + (
        " and others" if len(counts) > len(paths) else ""
    )
    inner_paths = [path for path in map(root.inner_path, paths) if path]
    ways = _ways_to_names([path for path in inner_paths if path.startswith(_SYSTEM_FOLDERS)], root)
    return (
        f"sub_ADDRESS is a function with no symbol, in {files}.\nFor names, {', or '.join(ways)}."
    )


def _ways_to_names(system_files: Sequence[str], root: Sysroot) -> list[str]:
    if packages := _debian_packages(system_files, root):
        ways = [f"install {' '.join(map(_debug_package, packages))}"]
    elif system_files and root.locate("/usr/bin/rpm"):
        ways = [f"install the -debuginfo package of `rpm -qf {quote(system_files[0])}`"]
    else:
        ways = ["scan an unstripped build or put its debug file in /usr/lib/debug/.build-id"]
    if not os.environ.get("DEBUGINFOD_URLS"):
        server = _DEBUGINFOD_SERVERS.get(_distribution(root)) if system_files else None
        ways.append(f"set DEBUGINFOD_URLS={server}" if server else "set DEBUGINFOD_URLS")
    return ways


def _debug_package(package: str) -> str:
    return "libc6-dbg" if package == "libc6" else f"{package}-dbgsym"


def _debian_packages(files: Sequence[str], root: Sysroot) -> list[str]:
    """The owners of these files, read from dpkg's lists: `dpkg -S` takes longer than the scan."""
    folder = root.real_path(_DPKG_LISTS)
    if not files or not folder or not os.access(root.host_path(folder), os.R_OK):
        return []
    owners = (_owner(root.real_path(file) or file, root.host_path(folder)) for file in files)
    return list(dict.fromkeys(filter(None, owners)))


def _owner(file: str, folder: str) -> str | None:
    # A package may list /lib/x for what is really /usr/lib/x.
    spellings = {file, file.removeprefix("/usr")}
    entries = [b"\n" + os.fsencode(spelling) + b"\n" for spelling in spellings]
    for candidate in _lists_by_likelihood(os.path.basename(file).lower(), folder):
        try:
            with open(f"{folder}/{candidate}", "rb", buffering=0) as stream:
                content = stream.read()
        except OSError:
            continue
        if any(entry in content for entry in entries):
            return candidate.removesuffix(".list").partition(":")[0]
    return None


def _lists_by_likelihood(name: str, folder: str) -> Iterator[str]:
    # Debian names most libraries' packages after them: libssl.so.3 is in libssl3.
    stem, _, version = name.replace("-", "").partition(".so.")
    major = version.partition(".")[0]
    yield from (f"{package}:amd64.list" for package in (stem + major, f"{stem}-{major}", stem))
    lists = [each for each in os.listdir(folder) if each.endswith(".list")]
    yield from sorted(lists, key=lambda each: (each[:5] != name[:5], each[:3] != name[:3]))


def _distribution(root: Sysroot) -> str:
    if file := root.locate("/etc/os-release"):
        with open(file, errors="replace") as release:
            for line in release:
                if line.startswith("ID="):
                    return line[3:].strip().strip("\"'")
    return ""
