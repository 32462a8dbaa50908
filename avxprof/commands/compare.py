"""avxprof compare"""

import re

import click

from avxkit.console.boundary import ANY_PATH
from avxkit.console.terminal import tell
from avxprof.commands.options import format_option, pattern, print_json
from avxprof.measure.compare.runs import (
    FEWEST_ROUNDS,
    MOST_ROUNDS,
    Runner,
    judge,
    run_rounds,
    variant_of,
)
from avxprof.measure.compare.trials import Trials, try_remedies
from avxprof.reports.compare import Comparison, progress_line


@click.command("compare", context_settings={"allow_interspersed_args": False})
@click.option(
    "--try",
    "prefixes",
    multiple=True,
    metavar="PREFIX",
    help="Also run COMMAND with these words before it. May be given several times.",
)
@click.option("--remedies", is_flag=True, help="Profile COMMAND, and try the remedies that fit.")
@click.option(
    "--metric",
    type=pattern,
    metavar="REGEX",
    help="Compare the number that its first group finds in the output.  [default: wall time]",
)
@click.option("--higher-is-better", is_flag=True, help="For a --metric such as throughput.")
@click.option(
    "--rounds",
    type=click.IntRange(2, 10_000),
    metavar="N",
    help=f"Timed runs of each variant.  [default: {FEWEST_ROUNDS}, and up to {MOST_ROUNDS} while "
    "the result is noisy]",
)
@format_option("table", "json")
@click.argument("workload", nargs=-1, type=ANY_PATH, required=True, metavar="-- COMMAND...")
def command(
    prefixes: tuple[str, ...],
    remedies: bool,
    metric: re.Pattern[str] | None,
    higher_is_better: bool,
    rounds: int | None,
    output_format: str,
    workload: tuple[str, ...],
) -> None:
    """Run a command plain and under each prefix, in turn, and say which is better.

    \b
    Examples:
      avxprof compare --remedies -- python3 train.py
      avxprof compare --try 'env OPENBLAS_CORETYPE=Haswell' -- ./solve
      avxprof compare --try 'avxsched run --wrap SSL_write --' \\
          --metric 'Requests/sec: +([0-9.]+)' --higher-is-better -- ./load.sh

    COMMAND runs many times, with no input. Its output is shown only if it fails.
    """
    if metric and not metric.groups:
        raise click.UsageError("Put --metric's number in parentheses, as in 'Total: +([0-9.]+)'.")
    if higher_is_better and not metric:
        raise click.UsageError("--higher-is-better goes with --metric. Wall time is better lower.")
    variants = [variant_of(prefix) for prefix in ("", *prefixes)]
    trials = try_remedies(workload) if remedies else Trials()
    variants += trials.variants
    planned = str(rounds or f"{FEWEST_ROUNDS} to {MOST_ROUNDS}")
    values: list[list[float]] = [[]]
    if variants[1:] or not remedies:
        values = run_rounds(
            variants,
            Runner(workload, metric).measure,
            rounds,
            lambda number, row: tell(progress_line(number, planned, row, timed=not metric)),
        )
    outcomes = judge(variants, values, higher_is_better=higher_is_better)
    comparison = Comparison(outcomes, metric.pattern if metric else None, higher_is_better, trials)
    if output_format == "json":
        print_json(comparison.as_json())
    else:
        print(comparison.as_text())
