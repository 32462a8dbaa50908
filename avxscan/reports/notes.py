"""What goes to stderr: the gaps in a scan or in a comparison, and how to get missing names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from avxkit.console.units import counted, examples
from avxkit.host.sysroot import Sysroot
from avxscan.model import Function, Scan

if TYPE_CHECKING:
    from avxscan.baseline.changes import Comparison
    from avxscan.baseline.side import Side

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
    for name, needed_by in scan.missing.items():
        remedy = "Install it, or set LD_LIBRARY_PATH or --sysroot."
        yield (
            needed_by,
            f"{name}, needed by {needed_by}, was not found and so not scanned. {remedy}",
        )
    for path, cause in scan.unscanned.items():
        yield path, f"not scanned: {path}: {cause}"
    undecoded = defaultdict(list)
    for function in scan.undecoded:
        undecoded[function.object].append(function.name)
    for scanned in scan.objects:
        if names := undecoded.get(scanned.path):
            text = (
                f"{scanned.path} has {counted(scanned.undecoded_bytes, 'byte')} that "
                f"could not be decoded, in {examples(names)}. They may be data, or newer "
                "instructions that the counts miss; see them with --disasm."
            )
            yield scanned.path, text


def comparison_notes(old: "Side", new: "Side", comparison: "Comparison") -> Iterator[str]:
    if comparison.uncompared:
        yield f"Not compared, as only one side scanned them: {_file_names(comparison.uncompared)}"
    if shared := new.shared_with(old):
        yield (
            f"Both builds load the very same {_file_names(shared)}, so no change can show there. "
            "To compare libraries too, give --baseline a --format json scan of the old system."
        )
    if not old.features:
        yield "The baseline does not list its CPU features, so new ones do not show. Save it again."
    if old.lacks_the_libraries_of(new):
        yield "The baseline holds no libraries. If it was saved with --no-deps, give that here too."


def naming_notes(scan: Scan, shown: Iterable[Function], root: Sysroot) -> Iterator[str]:
    lacking = {o.path for o in scan.objects if o.format == "elf" and not o.has_debug_file}
    counts = Counter(f.object for f in shown if f.symbol is None and f.object in lacking)
    if not counts:
        return
    paths = [path for path, _ in counts.most_common()]
    yield f"sub_ADDRESS is a function with no symbol, in {_file_names(paths)}."
    ways = "scan an unstripped build, or install its debug package (-dbgsym or -debuginfo)"
    system = re.search(rb"(?m)^ID=\W?([\w-]+)", root.read("/etc/os-release") or b"")
    domain = system and _DEBUGINFOD_DOMAINS.get(system[1].decode())
    if domain and not os.environ.get("DEBUGINFOD_URLS"):
        ways += f", or set DEBUGINFOD_URLS=https://debuginfod.{domain}"
    yield f"For names, {ways}."


def _file_names(paths: list[str]) -> str:
    return examples([os.path.basename(path) for path in paths])
