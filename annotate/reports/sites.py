"""The table of a profile's sites, with the reasons and the estimate."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from annotate.cost import Estimate, SiteEstimate
from annotate.reports.patch import SourcePosition, place
from annotate.sites.model import Site, Sites
from avxkit.console.tables import lay_out
from avxkit.console.terminal import printable
from avxkit.console.units import counted, percent

_FEW_SAMPLES = 30
_HEADER = ("Wide", "Drags", "Pays below", "Calls/s", "Verdict", "Call")
_LEGEND = """\
Wide: its share of all wide samples. Drags: the share of all samples that are not wide but
would move to the AVX cores with it. Pays below: the call rate at which marking stops paying."""
_LEFT_OUT = {
    "marked": "already under marks",
    "skipped": "named by --skip",
    "unresolved": "not wrapped",
}


def site_table(
    sites: Sites, estimate: Estimate, outcomes: Mapping[SourcePosition, str], inputs: Sequence[str]
) -> Iterator[str]:
    """`outcomes` has a line for each call of the patch. `inputs` are the flags given so far."""
    wide, whole = sites.wide_samples.samples, sites.all_samples.samples
    yield f"{wide:,} of {whole:,} {printable(sites.event)} samples are in wide code."
    if 0 < wide < _FEW_SAMPLES:
        yield "That is too few to rely on: record for longer, or under more load."
    if sites.probe_samples:
        yield f"Left out as the cost of --count: {counted(sites.probe_samples, 'sample')}."
    yield from sites.caveats
    if sites.chosen:
        yield ""
        yield from _chosen(sites, estimate, outcomes)
        yield _LEGEND
    yield from _left_out(sites)
    if sites.suggestions:
        flags = [*inputs, *(word for name in sites.suggestions for word in ("--call", name))]
        yield f"\nRelated, but not seen in wide code: {', '.join(sites.suggestions)}. To add them:"
        yield f"  annotate {shlex.join(flags)}"
    if sites.chosen:
        yield ""
        yield from _assessment(estimate)


def _chosen(
    sites: Sites, estimate: Estimate, outcomes: Mapping[SourcePosition, str]
) -> Iterator[str]:
    rows = [
        (
            percent(site.wide / sites.wide_samples.weight),
            percent(site.dragged / sites.all_samples.weight),
            *_estimate_cells(estimate.by_site.get(site), estimate.can_help),
            _title(site),
        )
        for site in sites.chosen
    ]
    filled = (column for column in zip(_HEADER, *rows, strict=True) if any(column[1:]))
    titles, *cells = zip(*filled, strict=True)
    alignment = "".join("<" if title in ("Verdict", "Call") else ">" for title in titles)
    header, *lines = lay_out([titles, *cells], alignment)
    yield header
    for site, line in zip(sites.chosen, lines, strict=True):
        yield line
        yield from (f"        {outcomes[place(call)]}" for call in site.calls)
        yield from (f"        {printable(note)}" for note in site.notes)
    yield ""


def _estimate_cells(site: SiteEstimate | None, can_help: bool) -> tuple[str, str, str]:
    if site is None:
        return "", "", ""
    limit = f"{_rounded(site.break_even_rate)}/s" if site.break_even_rate else "never"
    if site.rate is None or site.net_gain is None:
        return limit, "", ""
    verdict = f"{'yes' if site.net_gain > 0 else 'no'}, {site.net_gain:+.1%}" if can_help else "no"
    return limit, _rounded(site.rate), verdict


def _left_out(sites: Sites) -> Iterator[str]:
    others = [site for site in sites.sites if site.decision != "wrap"]
    if others or sites.libc:
        yield "\nLeft out:"
    for site in others:
        reason = _reason(site)
        share = percent(site.wide / sites.wide_samples.weight)
        yield f"{share:>6}  {_title(site)}: {printable(reason)}"
        if site.decision == "unresolved":
            yield from (f"        {printable(note)}" for note in site.notes)
    if sites.libc:
        names = ", ".join(filter(None, sites.libc))
        share = percent(sum(sites.libc.values()) / sites.wide_samples.weight)
        yield f"{share:>6}  libc's memory and string routines" + (f": {names}" if names else "")


def _reason(site: Site) -> str:
    if site.decision != "scalar":
        return _LEFT_OUT[site.decision]
    remedy = f"; --call {site.callee} adds it" if site.callee else ""
    return f"almost all scalar ({percent(site.wide / (site.wide + site.scalar))} wide){remedy}"


def _assessment(estimate: Estimate) -> Iterator[str]:
    cpu = f"the recorded CPU ({printable(estimate.cpu_name) or 'unknown'})"
    if not estimate.can_help:
        yield f"Marking will not help here: {cpu} has no known frequency penalty."
        yield "If `avxprof clock` finds one, or the code runs on another CPU, pass --ghz."
    elif estimate.penalty == "small" and estimate.ghz_assumed:
        yield f"Expect less than this: {cpu} loses little. `avxprof clock` measures --ghz."
    elif estimate.penalty not in ("large", "small"):
        yield f"This is for a CPU with the given --ghz; {cpu} has no known frequency penalty."
    if not estimate.by_site:
        yield "No estimate: the profile does not give CPU time and duration. Use `avxprof record`."
        return
    ghz = " (assumed: a Xeon Gold 6130)" if estimate.ghz_assumed else ""
    pair = " (assumed: a scheduler; affinity takes about 50us)" if estimate.pair_assumed else ""
    yield "These are estimates from a cost model, not measurements. Its inputs:"
    yield f"  --ghz {estimate.ghz}{ghz}"
    yield f"  --pair-cost {_duration(estimate.pair_seconds)}{pair}"
    if estimate.avx_cores is not None:
        load = f"{estimate.busy_cpus:.1f} busy CPUs"
        yield f"AVX cores needed: {estimate.avx_cores}, at the recorded load of {load}."
    uncounted = (site for site, each in estimate.by_site.items() if each.rate is None)
    if names := dict.fromkeys(site.counted_as for site in uncounted if site.counted_as):
        listed = printable(shlex.quote(",".join(names)))
        yield f"For a verdict, count the calls: avxprof record --count {listed}"


def _title(site: Site) -> str:
    callee = site.callee or "a nameless function"
    caller = site.caller or (site.object and f"[{PurePosixPath(site.object.path).name}]")
    return printable(f"{callee} in {caller}" if caller else callee)


def _rounded(rate: float) -> str:
    """To two digits, which is as much as an estimate has."""
    return f"{float(f'{rate:.2g}'):,.0f}" if rate >= 10 else f"{rate:.2g}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e9:g}ns" if seconds < 1e-6 else f"{seconds * 1e6:g}us"
