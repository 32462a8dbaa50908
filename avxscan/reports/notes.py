"""What goes to stderr: the gaps in a scan, and how to get missing names."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from avxkit.console.units import counted, examples
from avxkit.host.sysroot import Sysroot
from avxscan.model import Function, Scan, grouped

# By the ID in /etc/os-release.
_DEBUGINFOD_DOMAINS = {
    "debian": "debian.net",
    "ubuntu": "ubuntu.com",
    "fedora": "fedoraproject.org",
    "centos": "centos.org",
    "arch": "archlinux.org",
    "opensuse-tumbleweed": "opensuse.org",
}


def gap_notes(scan: Scan) -> Iterator[str]:
    if scan.passed_over:
        yield f"Skipped {counted(sum(scan.passed_over.values()), 'file')} of other kinds."
    yield from (f"warning: {text}" for _, text in gaps(scan))


def gaps(scan: Scan) -> Iterator[tuple[str, str]]:
    """All that was not scanned: the file that it concerns, and what to tell the user."""
    remedy = "Install it, or set LD_LIBRARY_PATH or --sysroot."
    for name, user in scan.missing.items():
        yield user, f"{name}, needed by {user}, was not found and so not scanned. {remedy}"
    for path, cause in scan.unscanned.items():
        yield path, f"not scanned: {path}: {cause}"
    remedy = "They may be data, or newer instructions that the counts miss; see them with --disasm."
    sizes = {scanned.path: scanned.undecoded_bytes for scanned in scan.objects}
    for path, functions in grouped(scan.undecoded, lambda function: function.object).items():
        size, names = counted(sizes[path], "byte"), examples(f.name for f in functions)
        yield path, f"{path} has {size} that could not be decoded, in {names}. {remedy}"


def naming_notes(scan: Scan, shown: Iterable[Function], root: Sysroot) -> Iterator[str]:
    lacking = {o.path for o in scan.objects if o.format == "elf" and not o.has_debug_file}
    counts = Counter(f.object for f in shown if f.symbol is None and f.object in lacking)
    if not counts:
        return
    paths = [path for path, _ in counts.most_common()]
    yield f"sub_ADDRESS is a function with no symbol, in {file_names(paths)}."
    ways = "scan an unstripped build, or install its debug package (-dbgsym or -debuginfo)"
    system = re.search(rb"(?m)^ID=\W?([\w-]+)", root.read("/etc/os-release") or b"")
    domain = system and _DEBUGINFOD_DOMAINS.get(system[1].decode())
    if domain and not os.environ.get("DEBUGINFOD_URLS"):
        ways += f", or set DEBUGINFOD_URLS=https://debuginfod.{domain}"
    yield f"For names, {ways}."


def file_names(paths: list[str]) -> str:
    return examples([os.path.basename(path) for path in paths])
