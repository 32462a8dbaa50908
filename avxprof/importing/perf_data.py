"""Reads perf.data through perf, which does the unwinding."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from fcntl import F_SETPIPE_SZ, fcntl
from functools import partial
from pathlib import Path
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.host.perf import run_perf, running_perf
from avxkit.host.sysroot import HOST
from avxprof.importing.assemble import assemble
from avxprof.importing.binaries import Binaries, is_file, is_untouched
from avxprof.importing.collector import Collector
from avxprof.importing.header import Header
from avxprof.importing.records import MappedFile
from avxprof.importing.scans import Scans
from avxprof.importing.script_text import parse_script
from avxprof.profile.model import Profile

# perf script refuses a field that an event did not record.
_FIELDS_BY_SAMPLE_TYPE = {"TID": "pid,tid", "CPU": "cpu", "TIME": "time", "REGS_USER": "uregs"}
_KERNEL_NOTES = Path("/sys/kernel/notes")
_PIPE_BYTES = 1 << 20


class PerfView(NamedTuple):
    """Where perf finds the files that it unwinds by."""

    build_id_cache: Path | None = None
    root: Path | None = None


def read_perf_data(path: Path, binaries: Binaries, view: PerfView | None = None) -> Profile:
    if view is None:
        sysroot = binaries.sysroot or HOST
        view = PerfView(root=None if sysroot.is_host else Path(sysroot.host_path("/")))
    source = ("--force", "--input", str(path.absolute()))
    listing = run_perf("evlist", "--verbose", *source)
    if listing.returncode:
        raise _unreadable(path, listing.stderr)
    cache = ["--buildid-dir", str(view.build_id_cache)] if view.build_id_cache else []
    script = [*cache, "script", *source, *_script_options(listing.stdout, view.root)]
    collector = Collector()
    with ExitStack() as cleanup:
        dropped = cleanup.enter_context(_counting_dropped_samples(source))
        with _output_of(script, path) as lines:
            if "build_id: 1" not in listing.stdout:
                binaries = replace(binaries, build_ids=_build_ids(source))
            scans = cleanup.enter_context(Scans(binaries))
            for count, record in enumerate(parse_script(lines)):
                collector.add(record)
                # Most files load early, so look for new ones ever more seldom.
                if count.bit_count() == 1:
                    scans.begin(collector.mapped_files)
        # Since perf 6.1 a full buffer is reported both ways, so these two overlap.
        collector.lost = max(collector.lost, dropped())
        return assemble(collector, scans, partial(_perf_names_it_right, path, collector.header))


def _perf_names_it_right(recording: Path, header: Header, file: MappedFile) -> bool:
    """Where it checks no build id, perf takes names from whatever is here under the same path."""
    if file.build_id is None:
        local = header.host.name == os.uname().nodename and header.kernel == os.uname().release
        # perf notes no build id for a file that only ever appears among the callers.
        return local and (
            not is_file(file.path) or is_untouched(file, recording.stat().st_mtime_ns)
        )
    # Newer perfs name any kernel by this one's symbols, whatever its build id.
    if file.path.startswith("[kernel.") and _KERNEL_NOTES.exists():
        return file.build_id in _KERNEL_NOTES.read_bytes().hex()
    return is_file(file.path) or header.kernel == os.uname().release


def _script_options(event_listing: str, root: Path | None) -> list[str]:
    recorded = [
        set(sample_type.split("|"))
        for sample_type in re.findall(r"^(?!dummy).*?\bsample_type: ([\w|]+)", event_listing, re.M)
    ]
    fields = ["comm", "period", "event", "ip", "sym", "dso"]
    fields += (
        field
        for sample_type, field in _FIELDS_BY_SAMPLE_TYPE.items()
        if all(sample_type in types for types in recorded)
    )
    if any("BRANCH_STACK" in types for types in recorded) and "CALL_STACK" not in event_listing:
        fields.append("brstack")
    # Looking up inlined functions takes perf fifty times as long as all the rest.
    options = ["--header", "--no-inline", "--ns", "--fields", ",".join(fields)]
    options += (f"--show-{kind}-events" for kind in ("mmap", "task", "lost"))
    if root:
        options += ("--symfs", str(root), "--kallsyms", "/proc/kallsyms")
    return options


@contextmanager
def _output_of(arguments: Sequence[str], path: Path) -> Iterator[Iterable[str]]:
    with (
        tempfile.TemporaryFile("w+", errors="backslashreplace") as messages,
        running_perf(
            *arguments, stdout=subprocess.PIPE, stderr=messages, errors="surrogateescape"
        ) as perf,
    ):
        assert perf.stdout is not None
        with suppress(OSError):
            fcntl(perf.stdout, F_SETPIPE_SZ, _PIPE_BYTES)
        yield perf.stdout
        if perf.wait():
            messages.seek(0)
            raise _unreadable(path, messages.read())


def _build_ids(source: Sequence[str]) -> dict[str, str]:
    listing = run_perf("buildid-list", *source).stdout
    return {path: digits for digits, path in re.findall(r"^([0-9a-f]+) +(.+)$", listing, re.M)}


@contextmanager
def _counting_dropped_samples(source: Sequence[str]) -> Iterator[Callable[[], int]]:
    """Samples lost outside the ring buffer, of which `perf script` shows nothing."""
    # Before the events' own totals comes a count of records, which has a percentage after it.
    total = re.compile(r"LOST_SAMPLES events: +(\d+)$", re.M)
    with running_perf(
        "report", "--stats", *source, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as perf:
        yield lambda: sum(map(int, total.findall(perf.communicate()[0])))


def _unreadable(path: Path, message: str) -> AvxkitError:
    reason = "; ".join(message.strip().splitlines()[-2:]) or "perf crashed on it"
    return AvxkitError(
        f"perf cannot read {path}: {reason}\nIt is damaged or cut short, or needs a newer perf. "
        "Copy or record it again."
    )
