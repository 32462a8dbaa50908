"""The annotate command."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import click

from annotate import _report
from annotate._option_values import parse_names, parse_pair_cost, parse_source_dir
from annotate._plan import Plan, Wishes, no_source, plan_binary, plan_source
from annotate._rewrite import Patch, SourceTree, exclusive, plan_revert
from avxscan._boundary import CONTEXT_SETTINGS, run, version_option
from avxscan._errors import AvxkitError
from avxscan._sysroot import Sysroot
from avxscan._terminal import tell, warn
from avxsched._ghz import Frequencies, parse_ghz

__all__ = ["main"]

_EXAMPLES = """\b
Examples:
  annotate > marks.patch                        from ./avxprof.profile, for the current directory
  annotate ~/src/nginx -i web1.profile --apply
  annotate --call SSL_read --call SSL_write     with no profile
  annotate --ghz 2.8,2.4,1.9 --pair-cost 50us   would it pay?
  annotate --binary /usr/sbin/nginx -o nginx-marked --call SSL_write
"""
_PATH = click.Path(path_type=Path)


@dataclass(frozen=True)
class _Request:
    source_dir: Path
    inputs: tuple[Path, ...]
    calls: tuple[str, ...]
    skips: tuple[str, ...]
    apply: bool
    revert: bool
    check: bool
    ghz: Frequencies | None
    pair_cost: float | None
    sysroot: Path | None
    binary: Path | None
    output: Path | None


@click.command("annotate", context_settings=CONTEXT_SETTINGS, epilog=_EXAMPLES)
@click.argument(
    "source_dir",
    default=".",
    type=click.Path(exists=True, path_type=Path),
    callback=parse_source_dir,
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
    callback=parse_names,
    metavar="NAME",
    help="Wrap every call to this function.",
)
@click.option(
    "--skip",
    "skips",
    multiple=True,
    callback=parse_names,
    metavar="NAME",
    help="Wrap no call to this function.",
)
@click.option("--apply", is_flag=True, help="Change the files, in place of printing the patch.")
@click.option("--revert", is_flag=True, help="Undo --apply, for all functions or those of --call.")
@click.option("--check", is_flag=True, help="Exit 1 if a call is unmarked, refused or not found.")
@click.option(
    "--ghz",
    type=parse_ghz,
    metavar="L0,L1,L2",
    help="Frequency under each license, from `avxprof clock`. Default: 2.8,2.4,1.9.",
)
@click.option(
    "--pair-cost",
    type=parse_pair_cost,
    metavar="TIME",
    help="Cost of a pair of marks, from `avxsched bench`. Default: 450ns.",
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
def _command(**options: Any) -> int:
    """Print a patch that puts with_avx() and without_avx() around the calls into wide code.

    The table of sites, with reasons, refusals and an estimate of the gain, goes to stderr.
    """
    request = _Request(**options)
    _check_usage(request)
    if request.revert:
        return _revert(request)
    if request.binary and request.output:
        return _mark_binary(request, request.binary, request.output)
    return _mark_source(request)


def _check_usage(request: _Request) -> None:
    if sum(map(bool, (request.apply, request.revert, request.check, request.binary))) > 1:
        raise click.UsageError("Give only one of --apply, --revert, --check and --binary.")
    if bool(request.binary) != bool(request.output):
        raise click.UsageError("--binary PROGRAM and -o COPY go together. A patch goes to stdout.")
    if request.calls and not request.inputs and (request.ghz or request.pair_cost):
        warn("the estimate needs a profile, which with --call has to be named: -i avxprof.profile")


def _mark_source(request: _Request) -> int:
    wishes = _wishes(request)
    with exclusive(request.source_dir) if request.apply else nullcontext():
        plan = plan_source(request.source_dir, wishes)
        _tell_sites(request, plan)
        if plan.patch is None:
            if request.apply or request.check:
                raise no_source(request.source_dir)
        elif request.apply:
            plan.patch.apply()
        elif not request.check:
            _print(plan.patch)
    tell("\n".join(_report.conclusion(plan, applied=request.apply)))
    if request.check and (failure := _report.check_failure(plan)):
        tell(failure)
        return 1
    return 0


def _mark_binary(request: _Request, program: Path, copy: Path) -> int:
    from annotate._binary import write_marked_copy

    plan = plan_binary(program, _wishes(request))
    _tell_sites(request, plan)
    if not plan.symbols:
        raise AvxkitError("no library call was chosen, so there is none to mark. Use --call NAME.")
    write_marked_copy(program, copy, plan.symbols)
    tell(f"Wrote {copy}, which marks its calls to {', '.join(plan.symbols)}.")
    return 0


def _revert(request: _Request) -> int:
    if request.inputs:
        warn("--revert reads no profile. Only --call and --skip narrow it.")
    wishes = Wishes(request.calls, request.skips)
    with exclusive(request.source_dir):
        named = wishes.named if request.calls else None
        patch = plan_revert(SourceTree(request.source_dir), named, wishes.skipped)
        # First, so that nothing is removed unless the means to put it back were written.
        _print(patch)
        patch.apply()
    tell("\n".join(_report.reverted(patch)))
    return 0


def _print(patch: Patch) -> None:
    sys.stdout.buffer.write(patch.diff())
    sys.stdout.flush()


def _wishes(request: _Request) -> Wishes:
    profile = None
    if request.inputs or not request.calls:
        from avxprof import load

        profile = load(request.inputs, sysroot=request.sysroot)
    return Wishes(request.calls, request.skips, profile, Sysroot(request.sysroot))


def _tell_sites(request: _Request, plan: Plan) -> None:
    if plan.sites is not None:
        from annotate._estimate import estimate
        from annotate._site_table import site_table

        figures = estimate(plan.sites, request.ghz, request.pair_cost)
        outcomes = _report.outcomes(plan.patch)
        tell("\n".join([*site_table(plan.sites, figures, outcomes, _repeated(request)), ""]))
    if lines := list(_report.named_calls(plan)):
        tell("\n".join([*lines, ""]))


def _repeated(request: _Request) -> list[str]:
    """This command's arguments, with the profile named, so that a --call can be added."""
    return [*sys.argv[1:], *([] if request.inputs else ["-i", "avxprof.profile"])]


def main() -> NoReturn:
    run(_command)
