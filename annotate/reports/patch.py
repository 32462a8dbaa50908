"""What `annotate` says on stderr about a patch."""

import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from annotate.plan import Plan
from annotate.rewrite import Call, Patch
from avxkit.console.terminal import printable
from avxkit.console.units import counted
from avxprof.profile.model import is_program

if TYPE_CHECKING:
    from annotate.cost import Estimate


def outcomes(patch: Patch | None) -> dict[str, str]:
    """A line for each call that the patch was asked to wrap, by its place."""
    lines = {}
    for call in patch.calls if patch else ():
        refused = call.refusal and f"refused: {call.refusal}"
        word = "already marked" if call.marked else refused or "wrap"
        lines[call.place] = printable(f"{call.place}: {word}")
    return lines


def named_calls(plan: Plan) -> Iterator[str]:
    """The calls that only --call asked for."""
    patch = plan.patch
    if patch is None:
        return
    lines, shown = outcomes(patch), {call.place for site in plan.chosen for call in site.calls}
    for target in plan.named:
        if target in patch.unmatched:
            yield f"warning: the source tree has no call to {target.callee}"
        elif own := [c for c in patch.calls if target.matches(c) and c.place not in shown]:
            yield f"{target.callee}, named by --call"
            yield from (f"  {lines[call.place]}{_surroundings(call)}" for call in own)


def conclusion(
    plan: Plan, arguments: Sequence[str], *, applied: bool, estimate: "Estimate | None"
) -> Iterator[str]:
    """What the patch does, then the next command.

    `arguments` are this command's.
    """
    unplaced = [site for site in plan.chosen if site.is_missing_from_source]
    if plan.patch and unplaced:
        yield f"warning: {counted(len(unplaced), 'site')} not found in the source; see above"
    if paths := printable(", ".join(plan.unchecked or ())):
        yield f"warning: --verify never compiled {paths}, so the marks there are not checked"
    if plan.sites and plan.chosen and (names := plan.sites.suggestions):
        command = _command("annotate", *arguments, "--call", ",".join(names))
        yield f"To add related calls that were not seen in wide code: {command}"
    if not plan.language:
        yield _summary(plan, applied)
    lacking = (s for s in plan.chosen if estimate and estimate.backends and s not in estimate.rates)
    if uncounted := dict.fromkeys(site.counted_as for site in lacking if site.counted_as):
        command = _command("avxprof", "record", "--count", ",".join(uncounted))
        yield f"For a figure, count the calls: {command} -- COMMAND"
    is_futile = plan.sites and plan.sites.verdict.answer == "nothing"
    lead = "To mark them all the same" if is_futile or (estimate and estimate.loses) else "Next"
    if plan.patch and plan.patch.wrapped:
        if applied:
            yield "Next: rebuild, and start the program with `avxsched run -- PROGRAM`."
        else:
            kept = (word for word in arguments if word != "--check")
            yield f"{lead}: {_command('annotate', *kept, '--apply')}"
    yield from _without_patch(plan, lead)


def _without_patch(plan: Plan, lead: str) -> Iterator[str]:
    if qualified := [name for name in plan.symbols if "::" in name]:
        names = ", ".join(qualified)
        yield f"`avxsched run --wrap` needs the mangled symbol, from `nm -D PROGRAM`, of: {names}."
    if symbols := [name for name in plan.symbols if "::" not in name]:
        callers = (site.call.object for site in plan.chosen if site.call and site.symbol)
        program = next((caller.path for caller in callers if is_program(caller)), "PROGRAM")
        command = _command("avxsched", "run", "--wrap", ",".join(symbols), "--", program)
        lead = "Or, with no patch" if plan.patch and plan.patch.wrapped else lead
        internal = ", ".join(dict.fromkeys(s.callee or "" for s in plan.chosen if not s.symbol))
        yield f"{lead}{printable(f' (it misses {internal})') if internal else ''}: {command}"


def _command(*words: str) -> str:
    return printable(shlex.join(words))


def check_failure(plan: Plan) -> str | None:
    """What keeps a requested call from being marked, if anything does."""
    assert plan.patch is not None
    missing = len(plan.patch.unmatched) + sum(not site.calls for site in plan.chosen)
    counts = {
        "to wrap": len(plan.patch.wrapped),
        "refused": len(plan.patch.refused),
        "not found": missing,
    }
    faults = [f"{counted(count, 'call')} {state}" for state, count in counts.items() if count]
    if plan.patch.changes and not plan.patch.wrapped:
        faults.append("an --apply was killed half way")
    return f"The check fails: {', '.join(faults)}." if faults else None


def reverted(patch: Patch) -> Iterator[str]:
    for target in patch.unmatched:
        yield f"warning: no call to {target.callee} has a mark that annotate wrote"
    yield from (printable(f"{where}: kept: {reason}") for where, reason in patch.kept)
    files = counted(len(patch.changes), "file")
    yield f"Reverted {files}." if patch.changes else "Nothing to revert."


def _surroundings(call: Call) -> str:
    loop = ", in a loop" if call.in_loop else ""
    return printable(f" (in {call.caller}{loop})") if call.caller else ""


def _summary(plan: Plan, applied: bool) -> str:
    patch = plan.patch
    if patch is None:
        return "No C or C++ source here, so no patch. Run in the source tree, or name it."
    files = counted(len({call.path for call in patch.wrapped}), "file")
    amount = f"{counted(len(patch.wrapped), 'call')} in {files}"
    refused = f" {counted(len(patch.refused), 'call')} refused." if patch.refused else ""
    if not patch.wrapped:
        return f"Nothing to wrap.{refused}"
    if plan.unchecked == []:
        amount += ", all verified"
    if applied:
        return f"Wrapped {amount}; --revert undoes it.{refused}"
    return f"The patch wraps {amount}.{refused}"
