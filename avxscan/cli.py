"""The avxscan command. What only some options need is imported when they are given."""

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from avxkit.console.boundary import ANY_PATH, CONTEXT_SETTINGS, run, version_option
from avxkit.console.terminal import PIPE, printable, stdout_screen, tell
from avxkit.console.units import counted
from avxkit.host.sysroot import Sysroot
from avxscan.model import Function, Scan
from avxscan.reports.notes import comparison_notes, gap_notes, naming_notes
from avxscan.reports.table import render_table
from avxscan.scanner import Hinter, run_scan
from avxscan.targets.inventory import ScanRequest

if TYPE_CHECKING:
    from avxscan.baseline.changes import Change, Comparison
    from avxscan.baseline.side import Side

__all__ = ["main"]

_DEFAULT_TOP = 20
_LEVELS = {"x86-64": 1} | {f"{p}v{n}": n for p in ("x86-64-", "") for n in range(1, 5)}
_SORT_KEYS: dict[str, Callable[[Function], float]] = {
    "ratio": lambda function: function.ratio,
    "count": lambda function: function.ymm + function.zmm,
    "heavy": lambda function: function.heavy,
}


class _Options(NamedTuple):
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


def _choice(choices: Iterable[str]) -> click.Choice[str]:
    return click.Choice(tuple(choices), case_sensitive=False)


@click.command("avxscan", context_settings=CONTEXT_SETTINGS)
@click.argument("targets", nargs=-1, type=ANY_PATH, metavar="TARGET...")
@click.option("--pid", type=click.IntRange(min=1), metavar="PID", help="Scan a running process.")
@click.option("--no-deps", is_flag=True, help="Leave out the libraries that a target needs.")
@click.option(
    "--sysroot", type=ANY_PATH, metavar="DIR", help="Find targets and libraries under this root."
)
@click.option(
    "--top",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"Rows to show; 0 for all. A table shows {_DEFAULT_TOP}, and JSON always has all.",
)
@click.option("--sort", type=_choice(_SORT_KEYS), default="ratio", help="What to rank by.")
@click.option(
    "--format",
    type=_choice(("table", "json", "csv", "sarif")),
    default="table",
    help="How to print the result.",
)
@click.option("--disasm", metavar="NAME_OR_ADDRESS", help="List one function's instructions.")
@click.option(
    "--baseline", type=ANY_PATH, metavar="OLD", help="Compare with an older build or scan."
)
@click.option("--lint", is_flag=True, help="Check for missing vzeroupper and wasteful spin loops.")
@click.option(
    "--cpu",
    multiple=True,
    metavar="SPEC",
    help="Ask whether it runs on this CPU: a model (nehalem), a level (x86-64-v2), host, "
    "haswell,-bmi2, or @FILE with lscpu's output.",
)
@click.option(
    "--tested",
    multiple=True,
    type=ANY_PATH,
    metavar="RUN.json",
    help="Settle unknown findings with what `avxprof run` saw. Repeatable.",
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
@click.option("--unguarded", is_flag=True, help="Fail only on code that runs with no CPU check.")
@click.option("--new-only", is_flag=True, help="Fail only on findings that --baseline lacks.")
@click.option(
    "--allow",
    multiple=True,
    type=ANY_PATH,
    metavar="FILE",
    help="Excuse the findings that this allow file lists.",
)
@click.option(
    "--write-allow", type=ANY_PATH, metavar="FILE", help="Add every finding to this allow file."
)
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
    request = ScanRequest(
        targets, options.pid, not options.no_deps, options.sysroot, shows_progress=True
    )
    if options.disasm is not None:
        return _disassemble(request, options.disasm, options.cpu)
    if options.check:
        return _check(request, options)
    old = None if options.baseline is None else _read_baseline(request, options.baseline, _scan)
    _report(_scan(request, _hinter(options)), options, old)
    return 0


def _scan(request: ScanRequest, hinter: Hinter | None = None) -> Scan:
    return run_scan(request, hinter=hinter or Hinter(0))


def _check_usage(options: _Options) -> None:
    if options.pid and (options.targets or options.sysroot is not None):
        raise click.UsageError(
            "--pid scans what the process has loaded: drop TARGET and --sysroot."
        )
    if not (options.targets or options.pid or options.sysroot):
        raise click.UsageError("Give a TARGET, such as /usr/sbin/nginx, or --pid PID.")
    checks = "--cpu, --max-level, --forbid or --lint"
    if len(options.cpu) > 1:
        raise click.UsageError("Give one --cpu. A level, such as x86-64-v2, covers many CPUs.")
    if options.cpu and (options.max_level or options.forbid):
        raise click.UsageError(
            "--cpu asks whether a build runs, and --max-level and --forbid limit what it holds. "
            "Check each in a command of its own."
        )
    if options.tested and not options.cpu:
        raise click.UsageError("--tested needs --cpu.")
    if (options.allow or options.write_allow) and not options.check:
        raise click.UsageError(f"An allow file needs a check: add {checks}.")
    if options.unguarded and not options.gate:
        raise click.UsageError("--unguarded needs the gate: add --cpu, --max-level or --forbid.")
    if options.new_only and not (options.check and options.baseline):
        raise click.UsageError(f"--new-only needs --baseline, and {checks}.")
    if options.format == "sarif" and not options.check:
        raise click.UsageError(f"SARIF holds findings: add {checks}.")
    asks_more = (
        options._replace(cpu=()).check or options.tested or options.allow or options.write_allow
    )
    if options.disasm is not None and (asks_more or options.baseline or options.format != "table"):
        raise click.UsageError("--disasm prints only a listing: drop checks, --baseline, --format.")


def _hinter(options: _Options) -> Hinter:
    if options.format == "json" or options.baseline is not None:
        return Hinter()
    if options.format == "csv":
        return Hinter(options.top or None, _SORT_KEYS[options.sort])
    top = _DEFAULT_TOP if options.top is None else options.top or None
    return Hinter(0 if options.check else top, _SORT_KEYS[options.sort])


def _disassemble(request: ScanRequest, wanted: str, specs: tuple[str, ...]) -> int:
    from avxkit.binary import cpu_spec
    from avxscan.disassembly import disassemble
    from avxscan.reports.listing import render_listing

    cpu = cpu_spec.parse(specs[0]) if specs else None
    for listing in disassemble(request, wanted, is_crash=bool(cpu)):
        _print(render_listing(listing, cpu, stdout_screen()))
    return 0


def _read_baseline(
    request: ScanRequest, baseline: str, scanner: Callable[[ScanRequest], Scan]
) -> "Side":
    from avxscan.baseline.saved import is_saved_scan, read_saved_scan
    from avxscan.baseline.side import old_request, side_of

    if is_saved_scan(baseline):
        return read_saved_scan(baseline)
    scan = scanner(old_request(request, baseline))
    _tell(f"baseline: {note}" for note in gap_notes(scan))
    return side_of(scan, deps=request.deps)


def _check(request: ScanRequest, options: _Options) -> int:
    from avxkit.binary.allow_file import read_allowances
    from avxscan.check import Check
    from avxscan.gate.limits import holding_at_most, running_on
    from avxscan.gate.tested import read_runs
    from avxscan.gate.write_allow import can_extend, extend_allow_file
    from avxscan.reports.verdict import verdict_notes

    if options.cpu:
        limits = running_on(options.cpu[0])
    else:
        limits = holding_at_most(_LEVELS.get(options.max_level or ""), options.forbid)
    check = Check(limits, options.lint, options.unguarded)
    runs = [run for path in dict.fromkeys(options.tested) for run in read_runs(path)]
    extended = options.write_allow
    existing = [extended] if extended and can_extend(extended) else []
    allowances = read_allowances([*options.allow, *existing])
    old = None
    if options.baseline is not None:
        scanner = (lambda old: check.scan(old, Hinter(0))[0]) if options.new_only else _scan
        old = _read_baseline(request, options.baseline, scanner)
    known = old if options.new_only else None
    scan, examiner = check.scan(request, _hinter(options), runs)
    verdict = check.verdict(scan, allowances, known)
    if extended:
        added = extend_allow_file(extended, verdict.scan, undecoded=options.gate)
        count = counted(len(added), "line")
        tell(f"Added {count} to {extended}. Review it, then pass it to --allow.")
        verdict = check.verdict(scan, [*allowances, *added], known)
    is_for_people = options.format in ("table", "csv")
    _report(examiner.with_sources(verdict.scan, only_failing=is_for_people), options, old)
    if known and options.gate and not known.was_gated:
        tell("The baseline was saved without verdicts, so old findings may count as new.")
    elif known and (features := known.unjudged(verdict.scan.findings)):
        tell(f"The baseline's gate let {', '.join(features)} pass, so old uses count as new.")
    _tell(verdict_notes(verdict, limits, runs))
    return check.exit_status(verdict)


def _report(scan: Scan, options: _Options, old: "Side | None") -> None:
    ranked = sorted(scan.functions, key=_SORT_KEYS[options.sort], reverse=True)
    comparison, notes = None, [*gap_notes(scan)]
    if old is not None:
        from avxscan.baseline.changes import compare
        from avxscan.baseline.side import side_of

        new = side_of(scan, deps=not options.no_deps)
        comparison = compare(old, new)
        notes += comparison_notes(old, new, comparison)
    changes = None if comparison is None else comparison.changes
    if options.format == "json":
        from avxscan.reports.json import render_json

        _print(render_json(scan, ranked, comparison))
    elif options.format == "sarif":
        from avxscan.reports.sarif import render_sarif

        _print([render_sarif(scan)])
    elif options.format == "csv":
        _print_csv(scan, ranked, changes, options.top or None)
    else:
        _print_tables(scan, ranked, comparison, options)
    _tell(notes)
    shown = [finding.function for finding in scan.findings] if options.check else scan.functions
    _tell(naming_notes(scan, shown, Sysroot(options.sysroot)))


def _print_csv(
    scan: Scan, ranked: list[Function], changes: "list[Change] | None", top: int | None
) -> None:
    from avxscan.reports.csv import render_changes_csv, render_functions_csv
    from avxscan.reports.findings import render_findings

    text = (
        render_functions_csv(ranked[:top]) if changes is None else render_changes_csv(changes[:top])
    )
    _print([text])
    _tell(render_findings(scan, PIPE))


def _print_tables(
    scan: Scan, ranked: list[Function], comparison: "Comparison | None", options: _Options
) -> None:
    screen = stdout_screen()
    if comparison is not None:
        from avxscan.reports.changes import render_changes

        _print(render_changes(comparison, options.top or None, screen))
    if options.check:
        from avxscan.reports.findings import render_findings

        # With nothing found, stdout stays empty: it may be closed, or hold an allow file.
        if scan.findings:
            _print(render_findings(scan, screen))
        else:
            _tell(filter(None, render_findings(scan, PIPE)))
    elif comparison is None:
        top = _DEFAULT_TOP if options.top is None else options.top
        _print(render_table(scan, ranked[: top or None], screen))


def _print(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()  # Notes on stderr come after, also when both go to one log.


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        tell(printable(note))  # A newline in a name must not start a line of its own.


def main() -> None:
    run(command)
