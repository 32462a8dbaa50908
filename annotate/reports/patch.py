"""What `annotate` says on stderr about a patch."""

import shlex
from collections.abc import Iterator

from annotate.plan import Plan
from annotate.rewrite import Call, Patch
from avxkit.console.terminal import printable
from avxkit.console.units import counted
from avxprof.profile.model import is_program

SourcePosition = tuple[str, int, int]


def place(call: Call) -> SourcePosition:
    return call.path, call.line, call.column


def outcomes(patch: Patch | None) -> dict[SourcePosition, str]:
    """A line for each call that the patch was asked to wrap."""
    if patch is None:
        return {}
    words = {
        **dict.fromkeys(patch.wrapped, "wrap"),
        **dict.fromkeys(patch.already_marked, "already marked"),
        **{call: f"refused: {call.refusal}" for call in patch.refused},
    }
    return {
        place(c): printable(f"{c.path}:{c.line}:{c.column}: {word}") for c, word in words.items()
    }


def named_calls(plan: Plan) -> Iterator[str]:
    """The calls that only --call asked for."""
    patch = plan.patch
    if patch is None:
        return
    lines, shown = outcomes(patch), {place(call) for site in plan.chosen for call in site.calls}
    calls = sorted((*patch.wrapped, *patch.already_marked, *patch.refused), key=place)
    for target in plan.named:
        if target in patch.unmatched:
            yield f"warning: the source tree has no call to {target.callee}"
        elif own := [call for call in calls if target.matches(call) and place(call) not in shown]:
            yield f"{target.callee}, named by --call"
            yield from (f"  {lines[place(call)]}{_surroundings(call)}" for call in own)


def conclusion(plan: Plan, *, applied: bool) -> Iterator[str]:
    """What the patch does, then the command that sets the same marks without it."""
    if plan.patch and (unplaced := [site for site in plan.chosen if not site.calls]):
        yield f"warning: {counted(len(unplaced), 'site')} not found in the source; see above"
    yield _summary(plan.patch, applied)
    if internal := dict.fromkeys(site.callee or "" for site in plan.chosen if not site.symbol):
        names = printable(", ".join(internal))
        yield f"Not in a shared library, so out of reach of `avxsched run --wrap`: {names}."
    if qualified := [name for name in plan.symbols if "::" in name]:
        names = ", ".join(qualified)
        yield f"`avxsched run --wrap` needs the mangled symbol, from `nm -D PROGRAM`, of: {names}."
    if symbols := [name for name in plan.symbols if "::" not in name]:
        callers = (site.object for site in plan.chosen if site.object)
        program = next((caller.path for caller in callers if is_program(caller)), "PROGRAM")
        command = ["avxsched", "run", "--wrap", ",".join(symbols), "--", program]
        yield "Calls into shared libraries can also be marked with no patch:"
        yield f"  {printable(shlex.join(command))}"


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
    for path, line in patch.kept:
        yield printable(f"{path}:{line}: kept: this mark was written or changed by hand")
    for path, reason in patch.kept_headers:
        yield printable(f"{path}: kept: {reason}")
    files = counted(len(patch.changes), "file")
    yield f"Reverted {files}." if patch.changes else "Nothing to revert."


def _surroundings(call: Call) -> str:
    loop = ", in a loop" if call.in_loop else ""
    return printable(f" (in {call.caller}{loop})") if call.caller else ""


def _summary(patch: Patch | None, applied: bool) -> str:
    if patch is None:
        return "No C or C++ source here, so no patch. Run in the source tree, or name it."
    files = counted(len({call.path for call in patch.wrapped}), "file")
    amount = f"{counted(len(patch.wrapped), 'call')} in {files}"
    refused = f" {counted(len(patch.refused), 'call')} refused." if patch.refused else ""
    if not patch.wrapped:
        return f"Nothing to wrap.{refused}"
    if applied:
        return f"Wrapped {amount}; --revert undoes it.{refused}"
    return f"The patch wraps {amount}; --apply applies it.{refused}"
