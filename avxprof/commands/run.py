"""avxprof run"""

import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

import click

from avxkit.binary import cpu_spec
from avxkit.binary.allow_file import AllowanceIndex, read_allowances
from avxkit.binary.native import Cpu
from avxkit.console.boundary import ANY_PATH
from avxkit.console.files import refuse_other_kind, replacing
from avxkit.console.terminal import tell, warn
from avxprof.commands.options import file_option, format_option
from avxprof.reports.run import as_json, as_sarif, as_text
from avxprof.running.launch import Tracer
from avxprof.running.outcome import Outcome

# As a shell reports a death by SIGILL.
_WOULD_CRASH = 132


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--cpu",
    "specs",
    multiple=True,
    required=True,
    metavar="SPEC",
    help="A model (ivybridge), a level (x86-64-v2), host, or @FILE with lscpu's output. Add or "
    "remove features as in host,-avx512. May be given several times.",
)
@file_option(
    "-o",
    "--output",
    dir_okay=False,
    help="Save the result: as JSON for `avxscan --tested`, unless --format is sarif.",
)
@format_option("summary", "json", "sarif")
@file_option("--allow", multiple=True, help="Excuse the functions that this allow file names.")
@click.argument("workload", nargs=-1, type=ANY_PATH, required=True, metavar="-- COMMAND...")
def command(
    specs: tuple[str, ...],
    output: Path | None,
    output_format: str,
    allow: tuple[Path, ...],
    workload: tuple[str, ...],
) -> int:
    """Run a command as an older CPU, and report each instruction which that CPU lacks.

    \b
    Examples:
      avxprof run --cpu ivybridge -- pytest
      avxprof run --cpu nehalem --cpu host -o run.json -- ctest
      avxprof run --cpu host,-avx512 -- ./server

    COMMAND runs once for each CPU, at native speed, and the summary follows on stderr. Exits with
    132 if an instruction ran that a CPU lacks, or else with COMMAND's first failure: 125 if
    tracing failed, 126 if COMMAND cannot be run, 127 if it is not found.
    """
    is_saved = bool(output) or output_format != "summary"
    output = None if str(output) == "-" else output
    cpus = [cpu_spec.parse(spec) for spec in specs]
    allowances = AllowanceIndex(read_allowances(map(str, allow)))
    if output:
        refuse_other_kind(output, "the result of a run", (b'{\n  "schema"', b'{"$schema"'))
    with replacing(output) if output else nullcontext() as draft:
        outcomes = list(_run_each(workload, cpus, allowances, is_saved))
        tell(as_text(outcomes))
        text = as_sarif(outcomes) if output_format == "sarif" else as_json(workload, outcomes)
        if draft:
            draft.write_text(text + "\n")
        elif is_saved:
            print(text)
    if any(outcome.crashes for outcome in outcomes):
        return _WOULD_CRASH
    return next((outcome.status for outcome in outcomes if outcome.status), 0)


def _run_each(
    workload: tuple[str, ...], cpus: list[Cpu], allowances: AllowanceIndex, is_saved: bool
) -> Iterator[Outcome]:
    host, start_of_input = cpu_spec.parse("host"), None
    tracer = Tracer(host, wants_sha256=is_saved)
    with suppress(OSError):
        start_of_input = os.lseek(0, 0, os.SEEK_CUR)
    for cpu in cpus:
        # Only kernels use `monitor`, and most virtual machines hide it.
        if missing := sorted(set(cpu.flags) - {*host.flags, "monitor"}):
            warn(
                f"this machine lacks {', '.join(missing)}, so the command sees {cpu.name} without "
                f"{'them' if missing[1:] else 'it'}."
            )
        if start_of_input is not None:
            os.lseek(0, start_of_input, os.SEEK_SET)
        traced = tracer.trace(workload, cpu)
        yield Outcome(cpu, missing, traced, allowances)
        if traced.was_interrupted:
            return
