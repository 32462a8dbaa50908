"""The annotate command."""

import os
import re
import shutil
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from annotate.languages import language_of_folder
from annotate.plan import Plan, Selection, no_source, plan_binary, plan_source, typed_names
from annotate.reports import patch as patch_report
from annotate.rewrite import Patch, SourceTree, exclusive, plan_revert
from avxkit.console.boundary import CONTEXT_SETTINGS, run, version_option
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import tell, warn
from avxkit.host.frequencies import Frequencies, parse_ghz
from avxkit.host.sysroot import Sysroot

if TYPE_CHECKING:
    from annotate.cost import Estimate

__all__ = ["main"]

# As in avxprof.profile.file, which is slow to import.
_DEFAULT_PROFILE = "avxprof.profile"
_PATH = click.Path(path_type=Path)

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6}
_SECONDS |= {"ms": 1e-3, "s": 1.0}
_LEAST_PAIR_SECONDS, _MOST_PAIR_SECONDS = 1e-10, 1.0


@dataclass(frozen=True)
class _Options:
    source_dir: Path
    inputs: tuple[Path, ...]
    calls: tuple[str, ...]
    skips: tuple[str, ...]
    apply: bool
    revert: bool
    check: bool
    verify: str | None
    ghz: Frequencies | None
    pair_cost: float | None
    sysroot: Path | None
    binary: Path | None
    output: Path | None


def _parse_source_dir(_: click.Context, __: click.Parameter, path: Path) -> Path:
    if not path.is_dir():
        raise click.BadParameter(
            f"{path} is a file. Name the tree's folder; a profile goes after -i."
        )
    return path


def _parse_names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return typed_names(values)
    except AvxkitError as error:
        raise click.BadParameter(str(error)) from None


def _parse_pair_cost(text: str) -> float:
    """In seconds."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\S+)\s*", text.lower())
    advice = "Give a time with its unit, as in 450ns or 50us; `avxsched bench` measures it."
    if not match or match[2] not in _SECONDS:
        raise click.BadParameter(f"{text!r} is not a time. {advice}")
    seconds = float(match[1]) * _SECONDS[match[2]]
    if not _LEAST_PAIR_SECONDS <= seconds <= _MOST_PAIR_SECONDS:
        raise click.BadParameter(f"{text!r} is outside 0.1ns to 1s. {advice}")
    return seconds


@click.command("annotate", context_settings=CONTEXT_SETTINGS)
@click.argument(
    "source_dir",
    default=".",
    type=click.Path(exists=True, path_type=Path),
    callback=_parse_source_dir,
)
@click.option(
    "-i",
    "--input",
    "inputs",
    multiple=True,
    type=_PATH,
    metavar="PROFILE",
    help="A profile or perf.data; several merge. Default: avxprof.profile, unless --call is given.",
)
@click.option(
    "--call",
    "calls",
    multiple=True,
    callback=_parse_names,
    metavar="NAME",
    help="Wrap every call to this function.",
)
@click.option(
    "--skip",
    "skips",
    multiple=True,
    callback=_parse_names,
    metavar="NAME",
    help="Wrap no call to this function.",
)
@click.option("--apply", is_flag=True, help="Change the files, in place of printing the patch.")
@click.option("--revert", is_flag=True, help="Undo --apply, for all functions or those of --call.")
@click.option("--check", is_flag=True, help="Exit 1 if a call is unmarked, refused or not found.")
@click.option(
    "--verify",
    is_flag=False,
    flag_value="",
    metavar="[BUILD_COMMAND]",
    help="Build a copy of the tree without the marks and with them, and drop the calls that fail. "
    "With no command, go by compile_commands.json.",
)
@click.option(
    "--ghz",
    type=parse_ghz,
    metavar="L0,L1,L2",
    help="Frequency under each license, of another CPU. Default: what `avxprof clock` measured.",
)
@click.option(
    "--pair-cost",
    type=_parse_pair_cost,
    metavar="TIME",
    help="Cost of a pair of marks, for both backends. Default: measured on this machine.",
)
@click.option("--sysroot", type=_PATH, metavar="DIR", help="Where the recorded binaries are now.")
@click.option(
    "--binary",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="PROGRAM",
    help="Mark library calls in a copy of this program.",
)
@click.option("-o", "--output", type=_PATH, metavar="COPY", help="Where --binary writes the copy.")
@version_option
def command(**arguments: Any) -> int:
    """Print a patch that puts with_avx() and without_avx() around the calls into wide code.

    \b
    Examples:
      annotate > marks.patch                    # sites from ./avxprof.profile
      annotate --call SSL_read,SSL_write        # with no profile
      annotate --verify 'make check' --apply    # only the marks that pass
      annotate --binary /usr/sbin/nginx -o nginx-marked --call SSL_write

    The verdict, a line for each site and the next command go to stderr.
    """
    options = _Options(**arguments)
    _check_usage(options)
    if options.revert:
        return _revert(options)
    if options.binary and options.output:
        return _mark_binary(options, options.binary, options.output)
    return _mark_source(options)


def _check_usage(options: _Options) -> None:
    if sum(map(bool, (options.apply, options.revert, options.check, options.binary))) > 1:
        raise click.UsageError("Give only one of --apply, --revert, --check and --binary.")
    if bool(options.binary) != bool(options.output):
        raise click.UsageError("--binary PROGRAM and -o COPY go together. A patch goes to stdout.")
    if options.verify is not None and (options.revert or options.check or options.binary):
        raise click.UsageError("--verify checks a new patch: not --revert, --check or --binary.")
    if options.verify and os.path.isdir(options.verify) and not shutil.which(options.verify):
        raise click.UsageError(f"{options.verify} is a folder. Put SOURCE_DIR before --verify.")
    if options.calls and not options.inputs and (options.ghz or options.pair_cost):
        warn("the estimate needs a profile, which with --call has to be named: -i avxprof.profile")


def _mark_source(options: _Options) -> int:
    # Or the user would be sent to record a profile, only to learn this afterwards.
    lacks_profile = not options.inputs and not os.path.exists(_DEFAULT_PROFILE)
    if (
        lacks_profile
        and language_of_folder(options.source_dir)
        and not SourceTree(options.source_dir).paths
    ):
        raise no_source(options.source_dir)
    selection = _selection(options)
    with exclusive(options.source_dir) if options.apply else nullcontext():
        plan = plan_source(options.source_dir, selection, options.verify)
        if plan.patch is None and (options.apply or options.check):
            raise no_source(options.source_dir, plan.language)
        if plan.language:
            tell(plan.language.advice)
        estimate = _tell_sites(options, plan)
        if plan.patch and options.apply:
            plan.patch.apply()
        elif plan.patch and not options.check:
            _print(plan.patch)
    lines = patch_report.conclusion(
        plan, _repeated(options), applied=options.apply, estimate=estimate
    )
    if conclusion := "\n".join(lines):
        tell(conclusion)
    if plan.verification and plan.verification.dropped and plan.patch and not plan.patch.wrapped:
        return 1
    if options.check and (failure := patch_report.check_failure(plan)):
        tell(failure)
        return 1
    return 0


def _mark_binary(options: _Options, program: Path, copy: Path) -> int:
    from annotate.rewrite.binary_copy import write_marked_copy

    plan = plan_binary(program, _selection(options))
    _tell_sites(options, plan)
    if not plan.symbols:
        raise AvxkitError("no library call was chosen, so there is none to mark. Use --call NAME.")
    write_marked_copy(program, copy, plan.symbols)
    tell(f"Wrote {copy}, which marks its calls to {', '.join(plan.symbols)}.")
    return 0


def _revert(options: _Options) -> int:
    if options.inputs:
        warn("--revert reads no profile. Only --call and --skip narrow it.")
    selection = Selection(options.calls, options.skips)
    with exclusive(options.source_dir):
        named = selection.named if options.calls else None
        patch = plan_revert(SourceTree(options.source_dir), named, selection.skipped)
        # First, so that nothing is removed unless the means to put it back were written.
        _print(patch)
        patch.apply()
    tell("\n".join(patch_report.reverted(patch)))
    return 0


def _print(patch: Patch) -> None:
    sys.stdout.buffer.write(patch.diff())
    sys.stdout.flush()


def _selection(options: _Options) -> Selection:
    profile = None
    if options.inputs or not options.calls:
        from avxprof.importing.load import load, with_kept_clocks

        profile = with_kept_clocks(load(options.inputs, sysroot=options.sysroot))
    return Selection(
        options.calls,
        options.skips,
        profile,
        Sysroot(options.sysroot),
        options.ghz,
        options.pair_cost,
    )


def _tell_sites(options: _Options, plan: Plan) -> "Estimate | None":
    lines, figures = [], None
    if plan.sites is not None:
        from annotate.cost import estimate
        from annotate.reports.sites import site_lines, verdict

        figures = estimate(plan.sites, options.pair_cost)
        lines = [*verdict(plan.sites, figures), *site_lines(plan.sites, figures, plan.patch)]
    if lines := [*lines, *patch_report.named_calls(plan)]:
        tell("\n".join(lines))
    return figures


def _repeated(options: _Options) -> list[str]:
    """This command's arguments, with the profile named, so that a --call can be added."""
    is_implied = not options.inputs and not options.calls
    return [*sys.argv[1:], *(["-i", _DEFAULT_PROFILE] if is_implied else [])]


def main() -> NoReturn:
    run(command)
