"""The verdict on a profile's sites, and a line for each."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from annotate.cost import BackendEstimate, Estimate, call_rate, counted_rate
from annotate.reports.patch import outcomes
from annotate.rewrite import Patch
from annotate.sites.binaries import call_flag
from annotate.sites.model import Site, Sites
from avxkit.console.terminal import printable
from avxkit.console.units import counted, describe_duration, percent
from avxprof.analysis.caveats import caveats_of
from avxprof.analysis.event_meanings import main_event

_LEFT_OUT = {
    "marked": "it is under marks already",
    "skipped": "--skip names it",
    "light": "its wide code does not lower the frequency, so a mark would never pay",
    "gainless": "a mark would never pay: it wins less for the code outside it than it costs",
}


def verdict(sites: Sites, estimate: Estimate) -> Iterator[str]:
    """That of `avxprof report`, then what marks would do about it."""
    yield printable(sites.verdict.text)
    yield _on_marks(sites, estimate)
    yield from (f"  {each.backend}: {_on_backend(each)}" for each in estimate.backends)
    yield from caveats_of(sites.profile).sentences


def _on_marks(sites: Sites, estimate: Estimate) -> str:
    if not sites.chosen:
        wide, whole = sites.wide_samples.samples, sites.all_samples.samples
        seen = (
            f"{wide:,} of {whole:,} {printable(main_event(sites.profile))} samples are in wide code"
        )
        return f"There is no call to mark; {seen}."
    if sites.verdict.answer == "nothing":
        return "So marks will not help here, and would only cost. For another CPU, pass --ghz."
    if not estimate.workload:
        return "The profile has no CPU time or duration, so what marks would win is not known."
    known = sites.verdict.slowdown
    assumed = "" if known and known.drops else ", and if this CPU slows down as a Skylake-SP does"
    return f"By estimate{assumed}, {_summary(estimate)}:"


def _summary(estimate: Estimate) -> str:
    winners = [each for each in estimate.backends if each.may_pay]
    if not winners:
        return "marks would lose throughput under either backend"
    verb = "may pay" if winners[0].change is None else "would pay"
    if len(winners) > 1:
        return f"marks {verb} under either backend"
    (loser,) = (each.backend for each in estimate.backends if not each.may_pay)
    return f"marks {verb} with the {winners[0].backend} backend, but not with {loser}"


def _on_backend(each: BackendEstimate) -> str:
    pair = f"A pair costs {describe_duration(each.pair_seconds * 1e9)} ({each.pair_source})."
    if each.change is None or each.avx_cpus is None:
        limit = f"pays below {_rounded(each.break_even_rate)} calls a second"
        return f"{limit if each.break_even_rate else 'loses at any call rate'}. {pair}"
    change = f"{each.change:+.1%} throughput on {counted(each.avx_cpus, 'AVX CPU')}"
    if each.gives_up:
        change += " if every move is made, but at this rate `avxsched run` stops making them"
    return f"{change}. {pair}"


def site_lines(sites: Sites, estimate: Estimate, patch: Patch | None) -> Iterator[str]:
    lines = outcomes(patch)
    for site in sites.chosen:
        facts = [_share(site.wide, sites)] if site.wide else []
        facts += [_rate(site, sites)] if site in estimate.rates else []
        details = f"{_title(site)}; {printable('; '.join([', '.join(facts), *site.notes]))}"
        yield from (f"{lines[call.place]} ({details})" for call in site.calls)
        if not site.calls:
            yield f"Chosen: {details}"
    rare = [site for site in sites.sites if site.decision == "rare"]
    for site in sites.sites:
        if site.decision not in ("wrap", "rare"):
            yield f"Left out: {_title(site)} ({_size([site], sites)}): {_reason(site, sites)}"
    if rare:
        names = ", ".join(dict.fromkeys(map(_title, rare[:3]))) + (", ..." if rare[3:] else "")
        share = _size(rare, sites)
        yield f"Left out: {names} ({share}): too few samples or bursts to rely on"
    if sites.libc:
        named = ", ".join(filter(None, sites.libc))
        names = f", such as {named}" if named else ""
        share = _share(sum(sites.libc.values()), sites)
        yield f"Left out: libc's memory and string routines{names} ({share})"
    if sites.probe_samples:
        yield f"Left out: the cost of --count ({counted(sites.probe_samples, 'sample')})"


def _rate(site: Site, sites: Sites) -> str:
    basis = "" if counted_rate(site, sites) else " if each makes one burst"
    return f"about {_rounded(call_rate(site, sites) or 0)} calls a second{basis}"


def _reason(site: Site, sites: Sites) -> str:
    remedy = f"; {call_flag(site.callee)} adds it" if site.callee else ""
    if site.decision == "frequent":
        return printable(f"marks would cost more than they win at {_rate(site, sites)}{remedy}")
    if site.decision == "scalar":
        # Kernel time is left out: for small TLS records, sending takes longer than the rest.
        share = percent(site.wide / (site.wide + site.scalar))
        return printable(f"almost all scalar ({share} wide){remedy}")
    return _LEFT_OUT.get(site.decision) or printable("; ".join(site.notes))


def _size(some: Sequence[Site], sites: Sites) -> str:
    wide = sum(site.wide for site in some)
    return _share(wide, sites) if wide else counted(sum(site.bursts for site in some), "burst")


def _share(weight: int, sites: Sites) -> str:
    return f"{percent(weight / sites.wide_samples.weight)} of the wide time"


def _title(site: Site) -> str:
    callee = site.callee or "a nameless function"
    caller = site.caller or (site.call and f"[{PurePosixPath(site.call.object.path).name}]")
    return printable(f"{callee} in {caller}" if caller else callee)


def _rounded(rate: float) -> str:
    """To two digits, which is as much as an estimate has."""
    return f"{float(f'{rate:.2g}'):,.0f}" if rate >= 10 else f"{rate:.2g}"
