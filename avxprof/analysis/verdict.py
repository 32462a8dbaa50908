"""Does wide code cost this workload anything? `avxprof report` and `annotate` open with this.

The loss comes from the best source there is: counted cycles at each license, the frequency that was
read during the recording, or an estimate. The estimate is the exposed share of CPU time multiplied
by the drop. Wide code's own time does not count in it, since that work would be slower if narrow.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

from avxkit.console.units import counted, describe_duration, percent
from avxkit.host.cpu_models import cpu_model, cpu_name
from avxkit.host.frequencies import Frequencies
from avxkit.host.slowdown import SKYLAKE_SP, Slowdown
from avxprof.analysis.amounts import Estimate
from avxprof.analysis.event_meanings import LEVELS, LOWERED_LEVELS, NOTABLE_SHARE, why_no_bursts
from avxprof.analysis.exposure import HITS_TO_BE_SURE, STANDARD_ERRORS, ExposureRange
from avxprof.analysis.findings import BurstFindings, Findings
from avxprof.analysis.live_clock import LiveClock
from avxprof.profile.model import Exposure, Profile

Origin = Literal["counters", "clock", "estimate"]
Answer = Literal["costs", "nothing", "unknown"]

_OPENINGS = {
    "costs": "Wide code costs you about",
    "nothing": "Wide code costs next to nothing here,",
    "unknown": "Cannot tell what wide code costs here:",
}
_FREQUENCIES_FROM = {
    "measured": ", as `avxprof clock` measured on this host.",
    "recorded": ", as read during the recording.",
    "given": ", as --ghz gives.",
    "published": ". Those are a Xeon Gold 6130's published figures; `avxprof clock` measures "
    "this host's.",
}
_COMPARE = "`avxprof compare --remedies -- COMMAND`"
# With this much of the workload unjudged, finding nothing in the rest is no answer. The kernel
# seldom has wide code, and servers spend most of their time in it.
_MOST_UNJUDGED, _MOST_IN_KERNEL = 0.1, 0.9
# A loss is "next to nothing" only if its whole range lies below this.
_MOST_NEGLIGIBLE = 0.03
_FEW_SAMPLES, _IDLE_SHARE = 100, 0.02


class Verdict(NamedTuple):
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

    def adding(self, sentence: str) -> "Verdict":
        return self._replace(text=f"{self.text} {sentence}")


def verdict_on(profile: Profile, ghz: Frequencies | None = None) -> Verdict:
    """`ghz` replaces what is known of the recorded host's frequencies."""
    return verdict_from(Findings(profile, ghz))


def verdict_from(findings: Findings) -> Verdict:
    # --ghz asks about another CPU, of which this one's clock says nothing.
    clock, slowdown = None if findings.ghz else findings.clock, findings.slowdown
    # Readings just after wide code may show the host's drop, with no baseline.
    if clock and clock.drop and clock.otherwise:
        ghz = (clock.otherwise.median * (1 - drop) for drop in (0, clock.drop, clock.drop))
        read = Frequencies(*(round(each, 2) for each in ghz))
        slowdown = replace(slowdown or SKYLAKE_SP, origin="recorded", ghz=read)
    if findings.profile.source == "license":
        verdict = _by_counters(findings, slowdown)
    elif slowdown and not slowdown.drops:
        verdict = _without_a_drop(findings, slowdown)
    elif findings.bursts:
        verdict = _by_bursts(findings, findings.bursts, slowdown, clock)
    else:
        verdict = _by_samples_alone(findings, slowdown)
    if clock and clock.loss and verdict.loss_origin != "counters":
        verdict = _by_clock(findings, clock, clock.loss, verdict)
    if len({row.slowdown for row in findings.fleet}) > 1 and verdict.loss and not findings.ghz:
        verdict = _across_hosts(findings, verdict)
    drops = slowdown.drops if slowdown else cpu_model(findings.host.cpu_id).penalty == "small"
    if verdict.loss_origin == "clock":
        drops = verdict.answer == "costs"
    text = "In this simulated recording: " * findings.profile.simulated + verdict.text
    advisable = bool((drops or findings.slowdowns) and findings.suspects)
    return verdict._replace(text=text, slowdown=slowdown, advisable=advisable)


def _measured(answer: Answer, text: str, loss: Estimate, origin: Origin) -> Verdict:
    return Verdict(answer, f"{_OPENINGS[answer]} {text}", *loss, origin)


def _unknown(why: str) -> Verdict:
    return Verdict("unknown", f"{_OPENINGS['unknown']} {why}")


def _drop_unknown(findings: Findings) -> str:
    unknown = f"it is not known how much frequency {cpu_name(findings.host)} loses."
    return f"{unknown} `avxprof clock` on that host would tell."


def _by_clock(findings: Findings, clock: LiveClock, loss: Estimate, otherwise: Verdict) -> Verdict:
    """`otherwise` is the verdict without the clock."""
    text = (
        f"{loss}, by the clock: the cores ran at {clock.mean_ghz:.2f} GHz on average, and at "
        f"{clock.baseline_ghz:.2f} when kept scalar."
    )
    if (loss.low or 0) >= NOTABLE_SHARE:
        if not findings.suspects:
            text += " No culprit was seen, so look to the kernel, or to another process."
        return _measured("costs", text, loss, "clock")
    if (loss.high or 0) >= _MOST_NEGLIGIBLE:
        text = f"the loss was {text} A longer recording would narrow that."
        is_settled = otherwise.answer == "nothing"
        return otherwise if is_settled else _measured("unknown", text, loss, "clock")
    # Wide code on the core's other thread keeps it slow even while ours is held scalar.
    ghz = findings.slowdown.ghz if findings.slowdown and findings.slowdown.drops else None
    halfway = (ghz.l0 + (ghz.l1 if ghz.l1 < ghz.l0 else ghz.l2)) / 2 if ghz else 0
    if ghz and clock.baseline_ghz < halfway and otherwise.answer != "nothing":
        return _unknown(
            f"the cores ran at {clock.baseline_ghz:.2f} GHz even when kept scalar, not at "
            f"{ghz.l0:g}, so another thread may hold them down. {_COMPARE} would settle it."
        )
    return _measured("nothing", text, loss, "clock")


def _across_hosts(findings: Findings, worst: Verdict) -> Verdict:
    """`worst` prices all hosts' time at the largest drop, which is too high for mixed CPUs."""
    losses = {row.host.name: row.loss for row in findings.fleet if row.loss is not None}
    if len(losses) < len(findings.fleet) or not findings.bursts:
        return worst.adding(
            f"That prices every host at the drop of {findings.host.name}, so report on each host "
            "for its own figure."
        )
    main, name = findings.main, max(losses, key=losses.__getitem__)
    loss = sum(own * main.share(main.hosts[host].whole) for host, own in losses.items())
    text = (
        f"Wide code costs these {len(losses)} hosts about {percent(loss)}, by estimate: each "
        f"host's exposed share of its CPU time, at its own drop in frequency. {name} loses most, "
        f"{percent(losses[name])}."
    )
    # Scale the worst host's range down to the mean loss.
    low, high = (b and b * loss / (worst.loss or 1) for b in (worst.loss_low, worst.loss_high))
    return Verdict("costs", text, loss, low, high, "estimate")


def _by_counters(findings: Findings, slowdown: Slowdown | None) -> Verdict:
    lowered, cycles = findings.weight_of(*LOWERED_LEVELS), findings.cycles
    if not cycles or not cycles.weight:
        lack = "the recording lacks some of the three license levels."
        return _unknown(f"{lack} `avxprof record` samples them all.")
    if not lowered.samples:
        none = f"none of {counted(cycles.samples, 'sample')} was at a lowered license"
        high = HITS_TO_BE_SURE / cycles.samples * (slowdown or SKYLAKE_SP).drop(2)
        return Verdict("nothing", f"Wide code costs nothing here: {none}.", 0, 0, high, "counters")
    if slowdown and not slowdown.drops:
        return _without_a_drop(findings, slowdown)
    if not slowdown or not slowdown.ghz:
        seen = f"{percent(lowered.share_of(cycles))} of the cycles ran at a lowered license"
        return _unknown(f"{seen}, but {_drop_unknown(findings)}")
    # Cycles at a lower frequency last longer.
    levels = [(findings.events[e].classes, g) for e, g in zip(LEVELS, slowdown.ghz, strict=True)]
    time = sum(split.whole.weight / ghz for split, ghz in levels)
    _, first, second = (s.amount("scalar", "unscanned").weight / ghz / time for s, ghz in levels)
    share = first + second
    margin = STANDARD_ERRORS * math.sqrt(max(1 - share, 0) / (share * cycles.samples or 1))
    scales = (1, max(1 - margin, 0), 1 + margin)
    exposure = ExposureRange(*(Exposure(0, share * scale, second * scale) for scale in scales))
    seen = f"{exposure.share} of the {findings.whole} was outside wide code"
    how = f"by the counters: {seen}, but at a lowered license"
    return _priced(exposure, slowdown, how, "counters")


def _without_a_drop(findings: Findings, slowdown: Slowdown) -> Verdict:
    host, bursts, is_measured = findings.host, findings.bursts, slowdown.origin == "measured"
    over = f" of over {slowdown.noise:.1%}" if slowdown.noise else ""
    reason = {
        "measured": f"`avxprof clock` measured no drop in frequency{over}",
        "given": "--ghz gives no drop in frequency",
        "published": f"{cpu_name(host)} is not known to drop, which `avxprof clock` would confirm",
    }[slowdown.origin]
    text = f"Wide code costs nothing here: {reason}."
    if is_measured and cpu_model(host.cpu_id).penalty == "large":
        text += " This CPU model usually drops, and a busy neighbor can hide that, so run it again."
    if bursts and (elsewhere := bursts.exposure.figure.loss(SKYLAKE_SP)) >= NOTABLE_SHARE:
        text += f" A Skylake-SP would lose about {elsewhere:.0%}"
        text += " or more." if bursts.recorded.undercount else "."
    return Verdict("nothing", text, 0, 0, slowdown.noise, "clock" if is_measured else "estimate")


def _by_bursts(
    findings: Findings, bursts: BurstFindings, slowdown: Slowdown | None, clock: LiveClock | None
) -> Verdict:
    seen = (
        f"{bursts.share} of the {findings.whole} is exposed, that is, within "
        f"{describe_duration(bursts.recovery_us * 1e3)} after a burst of wide code"
    )
    is_exposed = (bursts.exposure.low or bursts.exposure.figure).after_any >= NOTABLE_SHARE
    if not slowdown and is_exposed:
        return _unknown(f"{seen}, but {_drop_unknown(findings)}")
    verdict = _priced(bursts.exposure, slowdown or SKYLAKE_SP, f"by estimate: {seen}", "estimate")
    if verdict.answer == "nothing" or not is_exposed:
        if blind := _blind_spot(findings, bursts, verdict):
            return _unknown(blind)
        return verdict if slowdown else Verdict("nothing", verdict.text)
    if clock and clock.drop == 0 and not clock.loss:
        text = "the recording read no drop in frequency, though the estimate is"
        return _unknown(f"{text} {verdict.loss:.0%}. {_COMPARE} would tell.")
    reason = bursts.recorded.undercount
    return verdict.adding(f"More may be exposed, because {reason}.") if reason else verdict


def _priced(exposure: ExposureRange, slowdown: Slowdown, how: str, origin: Origin) -> Verdict:
    loss = Estimate(exposure.figure.loss(slowdown), *(e and e.loss(slowdown) for e in exposure[1:]))
    _, share, at_license_2 = exposure.figure
    ending = "."
    if share >= NOTABLE_SHARE and (ghz := slowdown.ghz):
        parts = (ghz.l1, share - at_license_2), (ghz.l2, at_license_2)
        lowered = " or ".join(dict.fromkeys(f"{g:g}" for g, part in parts if part >= share / 100))
        ending = f", when the core can run at {lowered} GHz in place of {ghz.l0:g}"
        ending += _FREQUENCIES_FROM[slowdown.origin]
    answer: Answer = "nothing" if loss.figure < NOTABLE_SHARE else "costs"
    return _measured(answer, f"{loss}, {how}{ending}", loss, origin)


def _blind_spot(findings: Findings, bursts: BurstFindings, verdict: Verdict) -> str | None:
    """Why the bursts that were seen may not be all that matter, and what would tell."""
    main, (count, time) = findings.main, findings.main.whole
    if count < _FEW_SAMPLES and time / 1e9 < _IDLE_SHARE * findings.profile.seconds:
        samples = counted(count, "sample")
        return f"the workload was nearly idle, and gave {samples}. Record it under its usual load."
    # Time inside wide code is not exposed, so where that is nearly all, no burst could matter.
    if 1 - main.share(findings.costly) < NOTABLE_SHARE and verdict.answer == "nothing":
        return None
    if reason := bursts.recorded.undercount:
        return f"bursts may have been missed, because {reason}. {_COMPARE} would measure it."
    high, unwatched = verdict.loss_high, bursts.recorded.unwatched
    if verdict.answer == "costs" or (high >= _MOST_NEGLIGIBLE if high else unwatched):
        text = "no loss was shown, but the recording was too short to rule one out."
        return f"{text} A longer `avxprof record` would tell."
    seen = 1 - (findings.caveats.unseen or 0)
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
        text = "every sample is in code that was not scanned."
        return _unknown(text + where * ("missing" in findings.main.unscanned))
    text = "even bursts that are too short to sample can slow a core, and they were not watched"
    text += f", because {why_no_bursts(findings.profile)}."
    if findings.suspects:
        text += f" {_COMPARE} would measure the cost."
    if not slowdown:
        text += f" Also, {_drop_unknown(findings)}"
    return _unknown(text)
