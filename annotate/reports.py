"""What annotate says on stderr, line by line. The caller makes each line safe for a terminal."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from annotate.plan import Plan
from annotate.rewrite import Call, Patch
from avxkit.console.units import counted, describe_duration, percent
from avxprof.profile.model import is_program

if TYPE_CHECKING:
    from annotate.cost import Estimate
    from annotate.sites.choose import Sites
    from annotate.sites.stacks import Site

_LEFT_OUT = {
    "marked": "it is under marks already",
    "skipped": "--skip names it",
    "light": "its wide code does not lower the frequency, so a mark would never pay",
    "gainless": "a mark would never pay: it wins less for the code outside it than it costs",
}


def findings(plan: Plan) -> Iterator[str]:
    """The verdict of `avxprof report`, what marks would do about it, and a line for each call."""
    calls = plan.patch.calls if plan.patch else ()
    outcomes = {call.place: _outcome(call) for call in calls}
    if sites := plan.sites:
        from avxprof.analysis.caveats import caveats_of

        yield sites.verdict.text
        yield _on_marks(sites, plan.estimates)
        yield from (f"  {each.backend}: {_on_backend(each)}" for each in plan.estimates)
        yield from caveats_of(sites.profile).sentences
        for site in sites.chosen:
            facts = [_size([site], sites)] if site.wide else []
            facts += [_rate(site)] if site.rate else []
            details = "; ".join([_title(site), ", ".join(facts), *site.notes])
            yield from (f"{outcomes[call.place]} ({details})" for call in site.calls)
            if not site.calls:
                yield f"Chosen: {details}"
        yield from (f"Left out: {line}" for line in _left_out(sites))
    shown = {call.place for site in plan.chosen for call in site.calls}
    for target in plan.selection.named:
        if plan.patch and target in plan.patch.unmatched:
            yield f"warning: the source tree has no call to {target.callee}"
        elif own := [call for call in calls if target.matches(call) and call.place not in shown]:
            yield f"{target.callee}, named by --call"
            for call in own:
                where = f" (in {call.caller}{', in a loop' * call.in_loop})" if call.caller else ""
                yield f"  {outcomes[call.place]}{where}"


def _outcome(call: Call) -> str:
    refused = call.refusal and f"refused: {call.refusal}"
    return f"{call.place}: {'already marked' if call.marked else refused or 'wrap'}"


def _on_marks(sites: "Sites", estimates: Sequence["Estimate"]) -> str:
    if not sites.chosen:
        wide, whole = sites.wide_samples.samples, sites.all_samples.samples
        seen = f"{wide:,} of {whole:,} {sites.event} samples are in wide code"
        return f"There is no call to mark; {seen}."
    if sites.verdict.answer == "nothing":
        return "So marks will not help here, and would only cost. For another CPU, pass --ghz."
    if not estimates:
        return "The profile has no CPU time or duration, so what marks would win is not known."
    known = sites.verdict.slowdown
    assumed = "" if known and known.drops else ", and if this CPU slows down as a Skylake-SP does"
    better, other = sorted(estimates, key=lambda each: not each.may_pay)
    if not better.may_pay:
        return f"By estimate{assumed}, marks would lose throughput under either backend:"
    verb = "may pay" if better.change is None else "would pay"
    only = f"with the {better.backend} backend, but not with {other.backend}"
    backends = "under either backend" if other.may_pay else only
    return f"By estimate{assumed}, marks {verb} {backends}:"


def _on_backend(each: "Estimate") -> str:
    pair = f"A pair costs {describe_duration(each.pair_seconds * 1e9)} ({each.pair_source})."
    if each.change is None:
        limit = f"pays below {_rounded(each.break_even_rate)} calls a second"
        return f"{limit if each.break_even_rate else 'loses at any call rate'}. {pair}"
    share, avx_cpus = each.change
    change = f"{share:+.1%} throughput on {counted(avx_cpus, 'AVX CPU')}"
    if each.gives_up:
        change += " if every move is made, but at this rate `avxsched run` stops making them"
    return f"{change}. {pair}"


def _left_out(sites: "Sites") -> Iterator[str]:
    for site in sites.sites:
        if site.decision not in ("wrap", "rare"):
            yield f"{_title(site)} ({_size([site], sites)}): {_reason(site)}"
    if rare := [site for site in sites.sites if site.decision == "rare"]:
        names = ", ".join(dict.fromkeys(map(_title, rare[:3]))) + (", ..." if rare[3:] else "")
        yield f"{names} ({_size(rare, sites)}): too few samples or bursts to rely on"
    if sites.libc:
        named = ", ".join(name for name, _ in sites.libc.most_common() if name)
        share = _share(sites.libc.total(), sites)
        yield f"libc's memory and string routines{named and f', such as {named}'} ({share})"
    if sites.probe_samples:
        yield f"the cost of --count ({counted(sites.probe_samples, 'sample')})"


def _reason(site: "Site") -> str:
    remedy = f"; --call {shlex.quote(site.callee)} adds it" if site.callee else ""
    if site.decision == "frequent":
        return f"marks would cost more than they win at {_rate(site)}{remedy}"
    if site.decision == "scalar":
        # Kernel time is left out: for small TLS records, sending takes longer than the rest.
        return f"almost all scalar ({percent(site.wide / (site.wide + site.scalar))} wide){remedy}"
    return _LEFT_OUT.get(site.decision) or "; ".join(site.notes)


def _rate(site: "Site") -> str:
    basis = "" if site.is_counted else " if each makes one burst"
    return f"about {_rounded(site.rate)} calls a second{basis}"


def _size(some: Sequence["Site"], sites: "Sites") -> str:
    wide = sum(site.wide for site in some)
    return _share(wide, sites) if wide else counted(sum(site.bursts for site in some), "burst")


def _share(weight: int, sites: "Sites") -> str:
    return f"{percent(weight / sites.wide_samples.weight)} of the wide time"


def _title(site: "Site") -> str:
    callee = site.callee or "a nameless function"
    caller = site.caller or (site.call and f"[{PurePosixPath(site.call.object.path).name}]")
    return f"{callee} in {caller}" if caller else callee


def _rounded(rate: float) -> str:
    """To two digits, which is as much as an estimate has."""
    return f"{float(f'{rate:.2g}'):,.0f}" if rate >= 10 else f"{rate:.2g}"


def conclusion(plan: Plan, arguments: Sequence[str], *, applied: bool) -> Iterator[str]:
    """What the patch does, then the next command. `arguments` are this command's."""
    if plan.patch and (unplaced := sum(site.is_missing_from_source for site in plan.chosen)):
        yield f"warning: {counted(unplaced, 'site')} not found in the source; see above"
    if paths := ", ".join(plan.unchecked or ()):
        yield f"warning: --verify never compiled {paths}, so the marks there are not checked"
    if plan.sites and plan.chosen and (related := plan.sites.suggestions):
        command = shlex.join(["annotate", *arguments, "--call", ",".join(related)])
        yield f"To add related calls that were not seen in wide code: {command}"
    if not plan.language:
        yield _summary(plan, applied)
    uncounted = dict.fromkeys(s.counted_as for s in plan.chosen if s.counted_as and not s.rate)
    if uncounted and plan.estimates:
        counts = shlex.quote(",".join(uncounted))
        yield f"For a figure, count the calls: avxprof record --count {counts} -- COMMAND"
    loses = plan.estimates and not any(each.may_pay for each in plan.estimates)
    is_futile = loses or (plan.sites and plan.sites.verdict.answer == "nothing")
    lead = "To mark them all the same" if is_futile else "Next"
    if plan.patch and plan.patch.wrapped:
        if applied:
            yield "Next: rebuild, and start the program with `avxsched run -- PROGRAM`."
        else:
            kept = (word for word in arguments if word != "--check")
            yield f"{lead}: {shlex.join(['annotate', *kept, '--apply'])}"
        lead = "Or, with no patch"
    if names := ", ".join(name for name in plan.symbols if "::" in name):
        yield f"`avxsched run --wrap` needs the mangled symbol, from `nm -D PROGRAM`, of: {names}."
    if symbols := ",".join(name for name in plan.symbols if "::" not in name):
        callers = (site.call.object for site in plan.chosen if site.call and site.symbol)
        program = next((caller.path for caller in callers if is_program(caller)), "PROGRAM")
        command = shlex.join(["avxsched", "run", "--wrap", symbols, "--", program])
        internal = ", ".join(dict.fromkeys(s.callee or "" for s in plan.chosen if not s.symbol))
        yield f"{lead}{internal and f' (it misses {internal})'}: {command}"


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
    yield from (f"{where}: kept: {reason}" for where, reason in patch.kept)
    files = counted(len(patch.changes), "file")
    yield f"Reverted {files}." if patch.changes else "Nothing to revert."
