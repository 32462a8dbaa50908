"""The avxscan command. What only some options need is imported when they are given."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from avxkit.console.boundary import ANY_PATH, CONTEXT_SETTINGS, version_option
from avxkit.console.terminal import PIPE, printable, stdout_screen, tell
from avxkit.console.units import counted
from avxkit.host.sysroot import Sysroot
from avxscan.model import Scan
from avxscan.reports.notes import gap_notes, naming_notes
from avxscan.reports.table import render_table
from avxscan.scanner import SORT_KEYS, run_scan
from avxscan.targets.inventory import ScanRequest

if TYPE_CHECKING:
    from avxscan.baseline import Side

_DEFAULT_TOP = 20
_LEVELS = {"x86-64": 1} | {f"{p}v{n}": n for p in ("x86-64-", "") for n in range(1, 5)}
_FORMATS = ("table", "json", "csv", "sarif")
_choice = partial(click.Choice, case_sensitive=False)
_file_option = partial(click.option, type=ANY_PATH, metavar="FILE")


class _Options(SimpleNamespace):
    targets: tuple[str, ...]
    pid: int | None
    no_deps: bool
    sysroot: str | None
    top: int | None
    sort: str
    format: str
    disasm: str | None
    baseline: str | None
    lint: bool
    cpu: tuple[str, ...]
    tested: tuple[str, ...]
    max_level: str | None
    forbid: tuple[str, ...]
    unguarded: bool
    new_only: bool
    allow: tuple[str, ...]
    write_allow: str | None

    @property
    def gate(self) -> bool:
        return bool(self.cpu or self.max_level or self.forbid)

    @property
    def check(self) -> bool:
        return self.gate or self.lint

    @property
    def rows(self) -> int | None:
        """How many functions to show. None for all."""
        return _DEFAULT_TOP if self.top is None and self.format == "table" else self.top or None


@click.command("avxscan", context_settings=CONTEXT_SETTINGS)
@click.argument("targets", nargs=-1, type=ANY_PATH, metavar="TARGET...")
@click.option("--pid", type=click.IntRange(min=1), metavar="PID", help="Scan a running process.")
@click.option("--no-deps", is_flag=True, help="Leave out the libraries that a target needs.")
@_file_option("--sysroot", metavar="DIR", help="Find targets and libraries under this root.")
@click.option(
    "--top",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"Rows to show; 0 for all. A table shows {_DEFAULT_TOP}, and JSON always has all.",
)
@click.option("--sort", type=_choice(SORT_KEYS), default="ratio", help="What to rank by.")
@click.option("--format", type=_choice(_FORMATS), default="table", help="How to print the result.")
@click.option("--disasm", metavar="NAME_OR_ADDRESS", help="List one function's instructions.")
@_file_option("--baseline", metavar="OLD", help="Compare with an older build, or a saved scan.")
@click.option("--lint", is_flag=True, help="Check for missing vzeroupper and wasteful spin loops.")
@click.option(
    "--cpu",
    multiple=True,
    metavar="SPEC",
    help="Ask whether it runs on this CPU: a model (nehalem), a level (x86-64-v2), host, "
    "haswell,-bmi2, or @FILE with lscpu's output.",
)
@_file_option(
    "--tested", multiple=True, help="Settle unknown findings by an `avxprof run -o` FILE."
)
@click.option(
    "--max-level",
    type=_choice(_LEVELS),
    metavar="x86-64-v1..v4",
    help="Fail on any instruction above this level.",
)
@click.option(
    "--forbid",
    multiple=True,
    metavar="FEATURE",
    help="Fail on a feature (avx2), a family (avx512, amx) or a width (zmm). Repeatable.",
)
@click.option("--unguarded", is_flag=True, help="Fail only on code that no CPU check guards.")
@click.option("--new-only", is_flag=True, help="Fail only on findings that --baseline lacks.")
@_file_option("--allow", multiple=True, help="Excuse the findings that this allow file lists.")
@_file_option("--write-allow", help="Add every finding to this allow file.")
@version_option
def command(**arguments: Any) -> int:
    """Find wide (ymm and zmm) vector code, and code that crashes older CPUs.

    \b
    Examples:
      avxscan /usr/sbin/nginx                   # rank it and its libraries
      avxscan app --cpu x86-64-v2               # will it crash on an older CPU?
      avxscan new/app --baseline old/app        # what an upgrade changed
      avxscan libfoo.so --disasm sub_1a2b0      # list one function

    A TARGET is an x86-64 program, library or object for Linux, Windows or macOS, or a directory,
    archive, package or container image of them. Nothing is executed. The exit status is 1 for
    a crash or another failed check, 2 for bad input or a gate that could not scan everything, and
    3 if avxscan cannot tell whether it runs on the --cpu.
    """
    options = _Options(**arguments)
    _check_usage(options)
    targets = options.targets or ("/",)
    request = ScanRequest(targets, options.pid, not options.no_deps, options.sysroot)
    request = request._replace(shows_progress=True, hinted=_hinted(options), sort=options.sort)
    if options.disasm is not None:
        return _disassemble(request, options.disasm, options.cpu)
    if options.check:
        return _check(request, options)
    old = _old_side(request, options.baseline, run_scan)
    _report(run_scan(request), options, old)
    return 0


def _check_usage(options: _Options) -> None:
    checks, gates = "--cpu, --max-level, --forbid or --lint", "--cpu, --max-level or --forbid"
    has_limits = options.max_level or options.forbid
    has_allow_file = options.allow or options.write_allow
    asks_more = has_limits or has_allow_file or options.lint or options.tested or options.baseline
    if options.pid and (options.targets or options.sysroot is not None):
        mistake = "--pid scans what the process has loaded: drop TARGET and --sysroot."
    elif not (options.targets or options.pid or options.sysroot):
        mistake = "Give a TARGET, such as /usr/sbin/nginx, or --pid PID."
    elif len(options.cpu) > 1:
        mistake = "Give one --cpu. A level, such as x86-64-v2, covers many CPUs."
    elif options.cpu and has_limits:
        mistake = (
            "--cpu asks whether a build runs, and --max-level and --forbid limit what it holds. "
            "Check each in a command of its own."
        )
    elif options.tested and not options.cpu:
        mistake = "--tested needs --cpu."
    elif has_allow_file and not options.check:
        mistake = f"An allow file needs a check: add {checks}."
    elif options.unguarded and not options.gate:
        mistake = f"--unguarded needs {gates}."
    elif options.new_only and not (options.check and options.baseline):
        mistake = f"--new-only needs --baseline, and {checks}."
    elif options.format == "sarif" and not options.check:
        mistake = f"SARIF holds only a check's findings: add {checks}."
    elif options.disasm is not None and (asks_more or options.format != "table"):
        mistake = "--disasm prints only a listing: drop the checks, --baseline and --format."
    else:
        return
    raise click.UsageError(mistake)


def _hinted(options: _Options) -> int | None:
    """How many of the top functions the report shows, and so need hints. None for all."""
    if options.format == "json" or options.baseline is not None:
        return None
    return options.rows if options.format == "csv" or not options.check else 0


def _disassemble(request: ScanRequest, wanted: str, specs: tuple[str, ...]) -> int:
    from avxkit.binary import cpu_spec
    from avxscan.disassembly import disassemble
    from avxscan.reports.listing import render_listing

    cpu = cpu_spec.parse(specs[0]) if specs else None
    for listing in disassemble(request, wanted, is_crash=bool(cpu)):
        _print(render_listing(listing, cpu, stdout_screen()))
    return 0


def _old_side(
    request: ScanRequest, baseline: str | None, scan: Callable[[ScanRequest], Scan]
) -> "Side | None":
    if baseline is None:
        return None
    from avxscan.baseline import old_side

    old = old_side(request, baseline, scan)
    _tell(f"baseline: {note}" for note in gap_notes(old.scan) if not old.is_saved)
    return old


def _check(request: ScanRequest, options: _Options) -> int:
    from avxkit.binary.allow_file import read_allowances
    from avxscan.baseline import mark_known
    from avxscan.gate.policy import Verdict, holding_at_most, judge, running_on
    from avxscan.gate.reach import Examiner
    from avxscan.gate.tested import read_runs, with_runs
    from avxscan.gate.write_allow import can_extend, extend_allow_file
    from avxscan.reports.changes import new_only_notes
    from avxscan.reports.verdict import verdict_notes

    if options.cpu:
        limits = running_on(options.cpu[0])
    else:
        limits = holding_at_most(_LEVELS.get(options.max_level or ""), options.forbid)
    runs = [run for path in dict.fromkeys(options.tested) for run in read_runs(path)]
    extended = options.write_allow
    existing = [extended] if extended and can_extend(extended) else []
    allowances = read_allowances([*options.allow, *existing])
    examining = partial(Examiner, limits, lint=options.lint)
    old = _old_side(request, options.baseline, examining().scan if options.new_only else run_scan)
    known, examiner = old if options.new_only else None, examining()
    scan = examiner.scan(request._replace(with_digests=bool(runs)))
    scan = with_runs(scan, runs, limits) if runs else scan

    def judged() -> Verdict:
        found = judge(scan, allowances, limits, lint=options.lint, only_unguarded=options.unguarded)
        return found._replace(scan=mark_known(found.scan, known)) if known else found

    verdict = judged()
    if extended:
        allowances += (added := extend_allow_file(extended, verdict.scan, undecoded=options.gate))
        count = counted(len(added), "line")
        tell(f"Added {count} to {extended}. Review it, then pass it to --allow.")
        verdict = judged()
    is_for_people = options.format in ("table", "csv")
    _report(examiner.with_sources(verdict.scan, only_failing=is_for_people), options, old)
    if known and known.is_saved and options.gate:
        _tell(new_only_notes(known, verdict.scan))
    _tell(verdict_notes(verdict, limits, runs))
    return verdict.exit_status(limits)


def _report(scan: Scan, options: _Options, old: "Side | None") -> None:
    ranked = sorted(scan.functions, key=SORT_KEYS[options.sort], reverse=True)
    comparison, notes = None, [*gap_notes(scan)]
    if old is not None:
        from avxscan.baseline import Side, compare
        from avxscan.reports.changes import comparison_notes, render_changes

        comparison = compare(old, Side(scan, deps=not options.no_deps))
        notes += comparison_notes(comparison)
    if options.format == "json":
        from avxscan.reports.records import render_json

        _print(render_json(scan, ranked, comparison))
    elif options.format == "sarif":
        from avxscan.reports.sarif import render_sarif

        _print([render_sarif(scan)])
    elif options.format == "csv":
        from avxscan.reports.records import render_csv

        _print([render_csv(ranked, comparison, options.rows)])
    elif comparison:
        _print(render_changes(comparison, options.top or None, stdout_screen()))
    elif not options.check:
        _print(render_table(scan, ranked[: options.rows], stdout_screen()))
    if options.check and options.format in ("table", "csv"):
        from avxscan.reports.findings import render_findings

        # With nothing found, stdout stays empty: it may be closed, or hold an allow file.
        if scan.findings and options.format == "table":
            _print(render_findings(scan, stdout_screen()))
        else:
            _tell(filter(None, render_findings(scan, PIPE)))
    shown = [finding.function for finding in scan.findings] if options.check else scan.functions
    _tell([*notes, *naming_notes(scan, shown, Sysroot(options.sysroot))])


def _print(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()  # Notes on stderr come after, also when both go to one log.


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        tell(printable(note))  # A newline in a name must not start a line of its own.
