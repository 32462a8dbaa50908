"""The avxscan command. What only some options need is imported when they are given."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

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
    from avxscan.baseline.changes import Comparison
    from avxscan.baseline.side import Side

_DEFAULT_TOP = 20
_LEVELS = {"x86-64": 1} | {f"{p}v{n}": n for p in ("x86-64-", "") for n in range(1, 5)}
_SORT_KEYS: dict[str, Callable[[Function], float]] = {
    "ratio": lambda function: function.ratio,
    "count": lambda function: function.ymm + function.zmm,
    "heavy": lambda function: function.heavy,
}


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


def _choice(choices: Iterable[str]) -> click.Choice[str]:
    return click.Choice(tuple(choices), case_sensitive=False)


_file_option = partial(click.option, type=ANY_PATH, metavar="FILE")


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
@click.option("--sort", type=_choice(_SORT_KEYS), default="ratio", help="What to rank by.")
@click.option(
    "--format",
    type=_choice(("table", "json", "csv", "sarif")),
    default="table",
    help="How to print the result.",
)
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
    deps = not options.no_deps
    request = ScanRequest(targets, options.pid, deps, options.sysroot, shows_progress=True)
    if options.disasm is not None:
        return _disassemble(request, options.disasm, options.cpu)
    if options.check:
        return _check(request, options)
    old = _old_side(request, options, partial(run_scan, hinter=Hinter(0)))
    _report(run_scan(request, hinter=_hinter(options)), options, old)
    return 0


def _check_usage(options: _Options) -> None:
    checks, gates = "--cpu, --max-level, --forbid or --lint", "--cpu, --max-level or --forbid"
    has_limits, has_allow_file = (
        options.max_level or options.forbid,
        options.allow or options.write_allow,
    )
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


def _hinter(options: _Options) -> Hinter:
    if options.format == "json" or options.baseline is not None:
        return Hinter()
    shows_functions = options.format == "csv" or not options.check
    return Hinter(options.rows if shows_functions else 0, _SORT_KEYS[options.sort])


def _disassemble(request: ScanRequest, wanted: str, specs: tuple[str, ...]) -> int:
    from avxkit.binary import cpu_spec
    from avxscan.disassembly import disassemble
    from avxscan.reports.listing import render_listing

    cpu = cpu_spec.parse(specs[0]) if specs else None
    for listing in disassemble(request, wanted, is_crash=bool(cpu)):
        _print(render_listing(listing, cpu, stdout_screen()))
    return 0


def _old_side(
    request: ScanRequest, options: _Options, scanner: Callable[[ScanRequest], Scan]
) -> "Side | None":
    if options.baseline is None:
        return None
    from avxscan.baseline.old import old_side

    def scan(old_request: ScanRequest) -> Scan:
        found = scanner(old_request)
        _tell(f"baseline: {note}" for note in gap_notes(found))
        return found

    return old_side(request, options.baseline, scan)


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
    plain = partial(run_scan, hinter=Hinter(0))
    old = _old_side(
        request, options, (lambda old: check.scan(old, Hinter(0))[0]) if options.new_only else plain
    )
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
        tell("The baseline was saved without this check, so its findings may count as new.")
    elif known and (features := known.unjudged(verdict.scan.findings)):
        tell(f"The baseline was not checked for {', '.join(features)}, so old uses count as new.")
    _tell(verdict_notes(verdict, limits, runs))
    return check.exit_status(verdict)


def _report(scan: Scan, options: _Options, old: "Side | None") -> None:
    ranked = sorted(scan.functions, key=_SORT_KEYS[options.sort], reverse=True)
    comparison, notes = None, [*gap_notes(scan)]
    if old is not None:
        from avxscan.baseline.changes import compare
        from avxscan.baseline.side import Side

        comparison = compare(old, new := Side(scan, deps=not options.no_deps))
        notes += comparison_notes(old, new, comparison)
    _print(_rendered(scan, ranked, comparison, options))
    if options.check and options.format in ("table", "csv"):
        from avxscan.reports.findings import render_findings

        # With nothing found, stdout stays empty: it may be closed, or hold an allow file.
        if scan.findings and options.format == "table":
            _print(render_findings(scan, stdout_screen()))
        else:
            _tell(filter(None, render_findings(scan, PIPE)))
    shown = [finding.function for finding in scan.findings] if options.check else scan.functions
    _tell([*notes, *naming_notes(scan, shown, Sysroot(options.sysroot))])


def _rendered(
    scan: Scan, ranked: list[Function], comparison: "Comparison | None", options: _Options
) -> Iterable[str]:
    if options.format == "json":
        from avxscan.reports.json import render_json

        return render_json(scan, ranked, comparison)
    if options.format == "sarif":
        from avxscan.reports.sarif import render_sarif

        return [render_sarif(scan)]
    if options.format == "csv":
        from avxscan.reports.csv import render_changes_csv, render_functions_csv

        if comparison:
            return [render_changes_csv(comparison.changes[: options.rows])]
        return [render_functions_csv(ranked[: options.rows])]
    if comparison:
        from avxscan.reports.changes import render_changes

        return render_changes(comparison, options.top or None, stdout_screen())
    return [] if options.check else render_table(scan, ranked[: options.rows], stdout_screen())


def _print(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()  # Notes on stderr come after, also when both go to one log.


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        tell(printable(note))  # A newline in a name must not start a line of its own.


def main() -> None:
    run(command)
