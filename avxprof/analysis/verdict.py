"""Does wide code cost this workload anything? `avxprof report` and `annotate` open with this.

The loss comes from the best source there is: counted cycles at each license, the frequency that was
read during the recording, or an estimate. The estimate is the exposed share of CPU time multiplied
by the drop. Wide code's own time does not count in it, since that work would be slower if narrow.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from avxkit.console.units import counted, describe_duration, percent
from avxkit.host.cpu_models import cpu_model, cpu_name
from avxkit.host.frequencies import Frequencies
from avxkit.host.slowdown import SKYLAKE_SP, Slowdown
from avxprof.analysis.event_meanings import LEVELS, LOWERED_LEVELS, NOTABLE_SHARE
from avxprof.analysis.exposure import ExposureRange
from avxprof.analysis.findings import BurstFindings, Findings
from avxprof.analysis.live_clock import ClockLoss
from avxprof.analysis.trials import HITS_TO_BE_SURE, STANDARD_ERRORS
from avxprof.profile.model import Exposure, Profile

Origin = Literal["counters", "clock", "estimate"]
Answer = Literal["costs", "nothing", "unknown"]

_COMPARE = "`avxprof compare --remedies -- COMMAND`"
_CANNOT_TELL = "Cannot tell what wide code costs here"
# With this much of the workload unjudged, finding nothing in the rest is no answer. The kernel
# seldom has wide code, and servers spend most of their time in it.
_MOST_UNJUDGED, _MOST_IN_KERNEL = 0.1, 0.9
# A loss is "next to nothing" only if its whole range lies below this.
_MOST_NEGLIGIBLE = 0.03
_FEW_SAMPLES, _IDLE_SHARE = 100, 0.02


@dataclass(frozen=True)
class Verdict:
    answer: Answer
    text: str
    loss: float | None = None
    """The share of CPU time that a lowered frequency costs."""
    loss_low: float | None = None
    loss_high: float | None = None
    loss_origin: Origin | None = None
    slowdown: Slowdown | None = None
    """The frequencies and the recovery time that it went by."""
    advisable: bool = False
    """Whether narrowing or marking may be advised: this CPU drops, and such code runs."""


def verdict_on(profile: Profile, ghz: Frequencies | None = None) -> Verdict:
    """`ghz` replaces what is known of the recorded host's frequencies."""
    return verdict_from(Findings(profile, ghz))


def verdict_from(findings: Findings) -> Verdict:
    slowdown = _best_known(findings)
    if findings.source == "license":
        verdict = _by_counters(findings, slowdown)
    elif slowdown and not slowdown.drops:
        verdict = _without_a_drop(findings, slowdown)
    elif findings.bursts:
        verdict = _by_bursts(findings, findings.bursts, slowdown)
    else:
        verdict = _by_samples_alone(findings, slowdown)
    # --ghz asks about another CPU, of which this one's clock says nothing.
    is_given = slowdown and slowdown.origin == "given"
    if (
        findings.clock
        and findings.clock.loss
        and verdict.loss_origin != "counters"
        and not is_given
    ):
        verdict = _by_clock(findings, findings.clock.loss, verdict)
    if len({row.slowdown for row in findings.fleet}) > 1 and verdict.loss and not is_given:
        verdict = _across_hosts(findings, verdict)
    drops = slowdown.drops if slowdown else cpu_model(findings.host.cpu_id).penalty == "small"
    if verdict.loss_origin == "clock":
        drops = verdict.answer == "costs"
    return replace(
        verdict,
        text="In this simulated recording: " * findings.caveats.simulated + verdict.text,
        slowdown=slowdown,
        advisable=(drops or bool(findings.slowdowns)) and bool(findings.suspects()),
    )


def _best_known(findings: Findings) -> Slowdown | None:
    """The host's frequencies. Readings just after wide code may show its drop, with no baseline."""
    clock, known = findings.clock, findings.slowdown
    if not (clock and clock.drop and clock.otherwise) or (known and known.origin == "given"):
        return known
    full = clock.otherwise.median
    ghz = (round(each, 2) for each in (full, *[full * (1 - clock.drop)] * 2))
    return replace(known or SKYLAKE_SP, origin="recorded", ghz=Frequencies(*ghz))


def span(low: float | None, high: float | None) -> str:
    """A range in percent, rounded outwards, as it is printed after its figure."""
    if low is None or high is None:
        return ""
    return f" ({math.floor(low * 100)} to {min(math.ceil(high * 100), 100)}%)"


def _by_clock(findings: Findings, loss: ClockLoss, otherwise: Verdict) -> Verdict:
    """`otherwise` is the verdict without the clock."""
    measured = (
        f"{percent(loss.figure)}{span(loss.low, loss.high)}, by the clock: the cores ran at "
        f"{loss.mean_ghz:.2f} GHz on average, and at {loss.baseline_ghz:.2f} when kept scalar."
    )
    figures = loss.figure, loss.low, loss.high
    if loss.low >= NOTABLE_SHARE:
        text = f"Wide code costs you about {measured}"
        if not findings.suspects():
            text += " No culprit was seen, so look to the kernel, or to another process."
        return Verdict("costs", text, *figures, "clock")
    if loss.high >= _MOST_NEGLIGIBLE:
        if otherwise.answer == "nothing":
            return otherwise
        text = f"{_CANNOT_TELL}: the loss was {measured} A longer recording would narrow that."
        return Verdict("unknown", text, *figures, "clock")
    # Wide code on the core's other thread keeps it slow even while ours is held scalar.
    ghz = findings.slowdown.ghz if findings.slowdown and findings.slowdown.drops else None
    halfway = (ghz.l0 + (ghz.l1 if ghz.l1 < ghz.l0 else ghz.l2)) / 2 if ghz else 0
    if ghz and loss.baseline_ghz < halfway and otherwise.answer != "nothing":
        return Verdict(
            "unknown",
            f"{_CANNOT_TELL}: the cores ran at {loss.baseline_ghz:.2f} GHz even when kept scalar, "
            f"not at {ghz.l0:g}, so another thread may hold them down. {_COMPARE} would settle it.",
        )
    return Verdict(
        "nothing", f"Wide code costs next to nothing here, {measured}", *figures, "clock"
    )


def _across_hosts(findings: Findings, worst: Verdict) -> Verdict:
    """`worst` prices all hosts' time at the largest drop, which is too high for mixed CPUs."""
    known = {row.host.name: (row.loss, row) for row in findings.fleet if row.loss is not None}
    if len(known) < len(findings.fleet) or not findings.bursts:
        return replace(
            worst,
            text=f"{worst.text} That prices every host at the drop of {findings.host.name}, so "
            "report on each host for its own figure.",
        )
    loss = sum(loss * findings.main.share(row.classes.whole) for loss, row in known.values())
    name = max(known, key=lambda name: known[name][0])
    text = (
        f"Wide code costs these {len(known)} hosts about {percent(loss)}, by estimate: each host's "
        f"exposed share of its CPU time, at its own drop in frequency. {name} loses most, "
        f"{percent(known[name][0])}."
    )
    # Scale the worst host's range down to the mean loss.
    part = loss / (worst.loss or 1)
    low, high = (bound and bound * part for bound in (worst.loss_low, worst.loss_high))
    return Verdict("costs", text, loss, low, high, "estimate")


def _by_counters(findings: Findings, slowdown: Slowdown | None) -> Verdict:
    lowered, cycles = findings.weight_of(*LOWERED_LEVELS), findings.cycles
    if not cycles or not cycles.weight:
        return Verdict(
            "unknown",
            f"{_CANNOT_TELL}: the recording lacks some of the three license levels. "
            "`avxprof record` samples them all.",
        )
    if not lowered.samples:
        none = f"none of {counted(cycles.samples, 'sample')} was at a lowered license"
        high = HITS_TO_BE_SURE / cycles.samples * (slowdown or SKYLAKE_SP).drop(2)
        return Verdict("nothing", f"Wide code costs nothing here: {none}.", 0, 0, high, "counters")
    if slowdown and not slowdown.drops:
        return _without_a_drop(findings, slowdown)
    if not slowdown or not slowdown.ghz:
        return Verdict(
            "unknown",
            f"{_CANNOT_TELL}: {percent(lowered.share_of(cycles))} of the cycles ran at a lowered "
            f"license, but {_drop_unknown(findings)}",
        )
    # Cycles at a lower frequency last longer.
    levels = [
        (findings.events[e].classes, ghz) for e, ghz in zip(LEVELS, slowdown.ghz, strict=True)
    ]
    time = sum(split.whole.weight / ghz for split, ghz in levels)
    _, first, second = (s.amount("scalar", "unscanned").weight / ghz / time for s, ghz in levels)
    share = first + second
    margin = STANDARD_ERRORS * math.sqrt(max(1 - share, 0) / (share * cycles.samples or 1))
    scales = (1, max(1 - margin, 0), 1 + margin)
    exposure = ExposureRange(*(Exposure(0, share * scale, second * scale) for scale in scales))
    what = "was outside wide code, but at a lowered license"
    return _priced(findings, exposure, slowdown, what, "counters")


def _without_a_drop(findings: Findings, slowdown: Slowdown) -> Verdict:
    host = findings.host
    over = f" of over {slowdown.noise:.1%}" if slowdown.noise else ""
    reason = {
        "measured": f"`avxprof clock` measured no drop in frequency{over}",
        "given": "--ghz gives no drop in frequency",
        "published": f"{cpu_name(host)} is not known to drop, which `avxprof clock` would confirm",
    }[slowdown.origin]
    text = f"Wide code costs nothing here: {reason}."
    if slowdown.origin == "measured" and cpu_model(host.cpu_id).penalty == "large":
        text += " This CPU model usually drops, and a busy neighbor can hide that, so run it again."
    elsewhere = findings.bursts.exposure.loss(SKYLAKE_SP) if findings.bursts else 0
    if elsewhere >= NOTABLE_SHARE:
        text += f" A Skylake-SP would lose about {elsewhere:.0%}"
        text += " or more." if findings.bursts and findings.bursts.recorded.undercount else "."
    origin: Origin = "clock" if slowdown.origin == "measured" else "estimate"
    return Verdict("nothing", text, 0, 0, slowdown.noise, origin)


def _by_bursts(findings: Findings, bursts: BurstFindings, slowdown: Slowdown | None) -> Verdict:
    exposure = ExposureRange(bursts.exposure, bursts.low, bursts.high)
    recovery = describe_duration(bursts.exposure.recovery_us * 1e3)
    what = f"is exposed, that is, within {recovery} after a burst of wide code"
    is_exposed = (bursts.low or bursts.exposure).after_any >= NOTABLE_SHARE
    if not slowdown and is_exposed:
        share = _share(findings, exposure, what)
        return Verdict("unknown", f"{_CANNOT_TELL}: {share}, but {_drop_unknown(findings)}")
    verdict = _priced(findings, exposure, slowdown or SKYLAKE_SP, what, "estimate")
    if verdict.answer == "nothing" or not is_exposed:
        if blind := _blind_spot(findings, bursts, verdict):
            return Verdict("unknown", f"{_CANNOT_TELL}: {blind}")
        return verdict if slowdown else Verdict("nothing", verdict.text)
    clock, is_given = findings.clock, slowdown and slowdown.origin == "given"
    if clock and clock.drop == 0 and not (clock.loss or is_given):
        text = "the recording read no drop in frequency, though the estimate is"
        return Verdict(
            "unknown", f"{_CANNOT_TELL}: {text} {verdict.loss:.0%}. {_COMPARE} would tell."
        )
    if reason := bursts.recorded.undercount:
        return replace(verdict, text=f"{verdict.text} More may be exposed, because {reason}.")
    return verdict


def _share(findings: Findings, exposure: ExposureRange, what: str) -> str:
    figure, low, high = (each and each.after_any for each in exposure)
    return f"{percent(figure or 0)}{span(low, high)} of the {findings.whole} {what}"


def _priced(
    findings: Findings, exposure: ExposureRange, slowdown: Slowdown, what: str, origin: Origin
) -> Verdict:
    loss = exposure.figure.loss(slowdown)
    low, high = (each and each.loss(slowdown) for each in (exposure.low, exposure.high))
    how = "by estimate" if origin == "estimate" else "by the counters"
    text = f"{percent(loss)}{span(low, high)}, {how}: {_share(findings, exposure, what)}"
    if exposure.figure.after_any < NOTABLE_SHARE:
        text += "."
    else:
        text += f", {_frequencies(slowdown, exposure.figure)}"
    if loss < NOTABLE_SHARE:
        text = f"Wide code costs next to nothing here, {text}"
        return Verdict("nothing", text, loss, low, high, origin)
    return Verdict("costs", f"Wide code costs you about {text}", loss, low, high, origin)


def _frequencies(slowdown: Slowdown, exposure: Exposure) -> str:
    full, first, second = slowdown.ghz or (0, 0, 0)
    shares = (
        (first, exposure.after_any - exposure.after_license_2),
        (second, exposure.after_license_2),
    )
    lowered = dict.fromkeys(f"{g:g}" for g, share in shares if share >= exposure.after_any / 100)
    origin = {
        "measured": ", as `avxprof clock` measured on this host.",
        "recorded": ", as read during the recording.",
        "given": ", as --ghz gives.",
        "published": ". Those are a Xeon Gold 6130's published figures; `avxprof clock` measures "
        "this host's.",
    }[slowdown.origin]
    return f"when the core can run at {' or '.join(lowered)} GHz in place of {full:g}{origin}"


def _blind_spot(findings: Findings, bursts: BurstFindings, verdict: Verdict) -> str | None:
    """Why the bursts that were seen may not be all that matter, and what would tell."""
    main = findings.main
    used = main.classes.whole.weight / 1e9
    if main.classes.whole.samples < _FEW_SAMPLES and used < _IDLE_SHARE * findings.seconds:
        samples = counted(main.classes.whole.samples, "sample")
        return f"the workload was nearly idle, and gave {samples}. Record it under its usual load."
    # Time inside wide code is not exposed, so where that is nearly all, no burst could matter.
    if 1 - main.share(findings.costly) < NOTABLE_SHARE and verdict.answer == "nothing":
        return None
    if reason := bursts.recorded.undercount:
        return f"bursts may have been missed, because {reason}. {_COMPARE} would measure it."
    is_vague = verdict.loss_high >= _MOST_NEGLIGIBLE if verdict.loss_high else None
    if verdict.answer == "costs" or (bursts.recorded.unwatched if is_vague is None else is_vague):
        return (
            "no loss was shown, but the recording was too short to rule one out. A longer "
            "`avxprof record` would tell."
        )
    return _too_little_judged(findings)


def _too_little_judged(findings: Findings) -> str | None:
    main, seen = findings.main, 1 - (findings.caveats.unseen or 0)
    kernel = seen * main.unscanned_share("kernel")
    judged = seen * (1 - main.classes.share("unscanned"))
    if 1 - judged - kernel < _MOST_UNJUDGED and kernel < _MOST_IN_KERNEL:
        return None
    return (
        f"only {percent(judged)} of the {findings.whole} could be judged, and the rest is "
        "unscanned or unseen. `avxprof report` says why, and `avxprof doctor` what would help."
    )


def _by_samples_alone(findings: Findings, slowdown: Slowdown | None) -> Verdict:
    if findings.main.classes.share("unscanned") == 1:
        where = " For perf.data or text, --sysroot says where the files are."
        text = f"{_CANNOT_TELL}: every sample is in code that was not scanned."
        return Verdict("unknown", text + where * ("missing" in findings.main.unscanned))
    text = (
        f"{_CANNOT_TELL}: even bursts that are too short to sample can slow a core, and they were "
        f"not watched, because {findings.why_no_bursts}."
    )
    if findings.suspects():
        text += f" {_COMPARE} would measure the cost."
    if not slowdown:
        text += f" Also, {_drop_unknown(findings)}"
    return Verdict("unknown", text)


def _drop_unknown(findings: Findings) -> str:
    return (
        f"it is not known how much frequency {cpu_name(findings.host)} loses. "
        "`avxprof clock` on that host would tell."
    )
