"""The annotate command."""

import os
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

import click

from annotate import reports
from annotate.languages import language_of_folder
from annotate.plan import Plan, Selection, no_source, plan_source, typed_names
from annotate.rewrite import Patch, SourceTree, exclusive, plan_revert
from avxkit.console.boundary import CONTEXT_SETTINGS, run, version_option
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import printable, tell, warn
from avxkit.host.frequencies import Frequencies, parse_ghz
from avxkit.host.sysroot import Sysroot

# As in avxprof.profile.file, which is slow to import.
_DEFAULT_PROFILE = "avxprof.profile"
_PATH = click.Path(path_type=Path)

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6}
_SECONDS |= {"ms": 1e-3, "s": 1.0}
_LEAST_PAIR_SECONDS, _MOST_PAIR_SECONDS = 1e-10, 1.0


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
@click.argument("source_dir", default=".", type=click.Path(exists=True, path_type=Path))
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
    metavar="NAME",
    help="Wrap every call to this function.",
)
@click.option(
    "--skip",
    "skips",
    multiple=True,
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
def command(
    source_dir: Path,
    inputs: tuple[Path, ...],
    calls: tuple[str, ...],
    skips: tuple[str, ...],
    apply: bool,
    revert: bool,
    check: bool,
    verify: str | None,
    ghz: Frequencies | None,
    pair_cost: float | None,
    sysroot: Path | None,
    binary: Path | None,
    output: Path | None,
) -> int:
    """Print a patch that puts with_avx() and without_avx() around the calls into wide code.

    \b
    Examples:
      annotate > marks.patch                    # sites from ./avxprof.profile
      annotate --call SSL_read,SSL_write        # with no profile
      annotate --verify 'make check' --apply    # only the marks that pass
      annotate --binary /usr/sbin/nginx -o nginx-marked --call SSL_write

    The verdict, a line for each site and the next command go to stderr.
    """
    calls, skips = typed_names(calls), typed_names(skips)
    if not source_dir.is_dir():
        raise click.UsageError(f"{source_dir} is a file. Name a folder; a profile goes after -i.")
    if sum(map(bool, (apply, revert, check, binary))) > 1:
        raise click.UsageError("Give only one of --apply, --revert, --check and --binary.")
    if bool(binary) != bool(output):
        raise click.UsageError("--binary PROGRAM and -o COPY go together. A patch goes to stdout.")
    if verify is not None and (revert or check or binary):
        raise click.UsageError("--verify checks a new patch: not --revert, --check or --binary.")
    if verify and os.path.isdir(verify) and not shutil.which(verify):
        raise click.UsageError(f"{verify} is a folder. Put SOURCE_DIR before --verify.")
    if calls and not inputs and (ghz or pair_cost):
        warn("the estimate needs a profile, which with --call has to be named: -i avxprof.profile")
    if revert:
        if inputs:
            warn("--revert reads no profile. Only --call and --skip narrow it.")
        return _revert(source_dir, Selection(calls, skips))
    # Or the user would be sent to record a profile, only to learn this afterwards.
    lacks_profile = not (binary or inputs or os.path.exists(_DEFAULT_PROFILE))
    if lacks_profile and language_of_folder(source_dir) and not SourceTree(source_dir).paths:
        raise no_source(source_dir)
    profile = None
    if inputs or not calls:
        from avxprof.importing.load import load, with_kept_clocks

        profile = with_kept_clocks(load(inputs, sysroot=sysroot))
    selection = Selection(calls, skips, profile, Sysroot(sysroot), ghz, pair_cost)
    if binary and output:
        return _mark_binary(binary, output, selection)
    with exclusive(source_dir) if apply else nullcontext():
        plan = plan_source(source_dir, selection, verify)
        if plan.patch is None and (apply or check):
            raise no_source(source_dir, plan.language)
        if plan.language:
            tell(plan.language.advice)
        _tell(reports.findings(plan))
        if plan.patch and apply:
            plan.patch.apply()
        elif plan.patch and not check:
            _print(plan.patch)
    # With the profile named, a --call can be added to these.
    arguments = [*sys.argv[1:], *([] if inputs or calls else ["-i", _DEFAULT_PROFILE])]
    _tell(reports.conclusion(plan, arguments, applied=apply))
    if check and (failure := reports.check_failure(plan)):
        tell(failure)
        return 1
    return 1 if plan.all_dropped else 0


def _mark_binary(program: Path, copy: Path, selection: Selection) -> int:
    from annotate.rewrite.binary_copy import write_marked_copy

    plan = Plan(program, selection)
    _tell(reports.findings(plan))
    if not plan.symbols:
        raise AvxkitError("no library call was chosen, so there is none to mark. Use --call NAME.")
    write_marked_copy(program, copy, plan.symbols)
    tell(f"Wrote {copy}, which marks its calls to {', '.join(plan.symbols)}.")
    return 0


def _revert(root: Path, selection: Selection) -> int:
    with exclusive(root):
        named = selection.named if selection.calls else None
        patch = plan_revert(SourceTree(root), named, selection.skipped)
        # First, so that nothing is removed unless the means to put it back were written.
        _print(patch)
        patch.apply()
    _tell(reports.reverted(patch))
    return 0


def _print(patch: Patch) -> None:
    sys.stdout.buffer.write(patch.diff())
    sys.stdout.flush()


def _tell(lines: Iterable[str]) -> None:
    for line in lines:
        tell(printable(line))


def main() -> NoReturn:
    run(command)
