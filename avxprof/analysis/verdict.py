"""Does wide code cost this workload anything? `avxprof report` and `annotate` open with this.

The harm is scalar code that runs at a lowered frequency, so the loss is the exposed share of CPU
time multiplied by the drop. Wide code's own time does not count: it would be slower if narrow.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from avxkit.console.units import counted, describe_duration, percent
from avxkit.host.cpu_models import cpu_model, cpu_name
from avxkit.host.frequencies import Frequencies
from avxkit.host.slowdown import SKYLAKE_SP, Slowdown
from avxprof.analysis.amounts import total
from avxprof.analysis.event_meanings import (
    LEVELS,
    LOWERED_LEVELS,
    NOT_OUR_RECORDING,
    NOTABLE_SHARE,
    is_notable,
)
from avxprof.analysis.findings import BurstFindings, Findings, findings_of
from avxprof.profile.model import Exposure, Profile

Answer = Literal["costs", "nothing", "unknown"]

_COMPARE = "`avxprof compare --remedies -- COMMAND`"
_CANNOT_TELL = "Cannot tell what wide code costs here"
# With this much of the workload unjudged, finding nothing in the rest is no answer. The kernel
# seldom has wide code, and servers spend most of their time in it.
_MOST_UNJUDGED, _MOST_IN_KERNEL = 0.1, 0.9
_MOST_NOISE = 0.03
_FEW_SAMPLES, _IDLE_SHARE = 100, 0.02


@dataclass(frozen=True)
class Verdict:
    answer: Answer
    text: str
    loss: float | None = None
    """The estimated share of CPU time that a lowered frequency costs."""
    slowdown: Slowdown | None = None
    """The frequencies and the recovery time that it went by."""
    advisable: bool = False
    """Whether narrowing or marking may be advised: this CPU drops, and such code runs."""


def verdict_on(profile: Profile, ghz: Frequencies | None = None) -> Verdict:
    """`ghz` replaces what is known of the recorded host's frequencies."""
    return verdict_from(findings_of(profile, ghz))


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
    mixed = len({row.slowdown for row in findings.fleet}) > 1
    if mixed and verdict.loss and slowdown and slowdown.origin != "given":
        verdict = _across_hosts(findings, verdict)
    drops = slowdown.drops if slowdown else cpu_model(findings.host.cpu_id).penalty == "small"
    return replace(
        verdict,
        text="In this simulated recording: " * findings.caveats.simulated + verdict.text,
        slowdown=slowdown,
        advisable=(drops or bool(findings.slowdowns)) and bool(findings.suspects()),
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
    return Verdict("costs", text, loss)


def _best_known(findings: Findings) -> Slowdown | None:
    """A drop that was read during the recording beats all but --ghz.

    Reading none proves less, since a neighbor may have held the core down all along, unless the
    core ran at the full speed that `avxprof clock` measured.
    """
    clock, known = findings.clock, findings.slowdown
    if clock and clock.after_wide and not clock.drop and known and known.origin == "measured":
        full = known.ghz.l0 if known.ghz and known.drops else 0
        if math.isclose(clock.after_wide.median, full, rel_tol=min(_MOST_NOISE, known.drop(2) / 3)):
            return Slowdown("recorded", Frequencies(full, full, full), known.recovery_seconds)
    if not (clock and clock.after_wide and clock.otherwise and clock.noise):
        return known
    if known and (known.origin == "given" or not clock.drop):
        return known
    if not clock.drop and clock.noise > _MOST_NOISE:
        return None
    full = round(clock.otherwise.median, 2)
    lowered = round(clock.after_wide.median, 2) if clock.drop else full
    ghz = Frequencies(full, lowered, lowered)
    return replace(known or SKYLAKE_SP, origin="recorded", ghz=ghz, noise=clock.noise)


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
        return Verdict("nothing", f"Wide code costs nothing here: {none}.", 0.0)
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
    exposure = Exposure(0, first + second, second)
    return _priced(findings, exposure, slowdown, "was outside wide code, but at a lowered license")


def _without_a_drop(findings: Findings, slowdown: Slowdown) -> Verdict:
    host = findings.host
    shown = f", where one of {slowdown.noise:.1%} would have shown" if slowdown.noise else ""
    reason = {
        "measured": f"`avxprof clock` measured no drop in frequency on this host{shown}",
        "recorded": f"the recording read no drop in frequency after it{shown}",
        "given": "--ghz gives no drop in frequency",
        "published": f"{cpu_name(host)} is not known to lose frequency to it. A virtual machine "
        "may name another model than its real one, so check with `avxprof clock`",
    }[slowdown.origin]
    text = f"Wide code costs nothing here: {reason}."
    if slowdown.origin == "measured" and cpu_model(host.cpu_id).penalty == "large":
        text += " This CPU model usually drops, and a busy neighbor can hide that, so run it again."
    elsewhere = findings.bursts.exposure.loss(SKYLAKE_SP) if findings.bursts else 0
    if elsewhere >= NOTABLE_SHARE:
        text += f" With a Skylake-SP's published drop, it would cost an estimated {elsewhere:.0%}"
        text += " or more." if findings.bursts and findings.bursts.recorded.undercount else "."
    return Verdict("nothing", text, 0.0)


def _by_bursts(findings: Findings, bursts: BurstFindings, slowdown: Slowdown | None) -> Verdict:
    exposure = bursts.exposure
    after = f"within {describe_duration(exposure.recovery_us * 1e3)} after a burst of wide code"
    if not slowdown and exposure.after_any >= NOTABLE_SHARE:
        return Verdict(
            "unknown",
            f"{_CANNOT_TELL}: {percent(exposure.after_any)} of the {findings.whole} is exposed, "
            f"that is, {after}, but {_drop_unknown(findings)}",
        )
    verdict = _priced(findings, exposure, slowdown or SKYLAKE_SP, f"is exposed, that is, {after}")
    if verdict.answer == "nothing" and (blind := _blind_spot(findings, bursts)):
        return Verdict("unknown", f"{_CANNOT_TELL}: {blind}")
    if verdict.answer == "costs" and (reason := bursts.recorded.undercount):
        verdict = replace(verdict, text=f"{verdict.text} More may be exposed, because {reason}.")
    if verdict.answer == "costs" and findings.clock and findings.clock.drop == 0:
        return Verdict(
            "unknown",
            f"{_CANNOT_TELL}: the estimate is {verdict.loss:.0%} of the {findings.whole}, but the "
            f"recording read no measurable drop in frequency. {_COMPARE} would settle it.",
            verdict.loss,
        )
    if verdict.answer == "costs" and slowdown and slowdown.origin != "recorded":
        check = _COMPARE if findings.clock else "`avxprof record --clock`"
        hedge = f" Short or sparse bursts may cost less, which {check} would show."
        return replace(verdict, text=verdict.text + hedge)
    return verdict if slowdown else replace(verdict, loss=None)


def _priced(findings: Findings, exposure: Exposure, slowdown: Slowdown, exposed: str) -> Verdict:
    loss = exposure.loss(slowdown)
    share = f"{percent(exposure.after_any)} of the {findings.whole} {exposed}"
    if not exposure.after_any and findings.bursts and not findings.bursts.recorded.functions:
        text = "Wide code costs nothing here: no watched code that can lower a license was entered."
        return Verdict("nothing", text, loss)
    if exposure.after_any < NOTABLE_SHARE:
        return Verdict("nothing", f"Wide code costs next to nothing here: {share}.", loss)
    inputs = f"{share}, {_frequencies(slowdown, exposure)}"
    if loss < NOTABLE_SHARE:
        text = f"Wide code costs next to nothing here, an estimated {percent(loss)}: {inputs}"
        return Verdict("nothing", text, loss)
    return Verdict("costs", f"Wide code costs you about {loss:.0%}, by estimate: {inputs}", loss)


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


def _blind_spot(findings: Findings, bursts: BurstFindings) -> str | None:
    """Why the bursts that were seen may not be all that matter, and what would tell."""
    main, seen = findings.main, {row.function for row in bursts.recorded.functions}
    missed = total(
        amount
        for code, amount in main.functions.items()
        if main.license_of[code] and code.function not in seen
    )
    used = main.classes.whole.weight / 1e9
    if main.classes.whole.samples < _FEW_SAMPLES and used < _IDLE_SHARE * findings.seconds:
        samples = counted(main.classes.whole.samples, "sample")
        return f"the workload was nearly idle, and gave {samples}. Record it under its usual load."
    # Time inside wide code is not exposed, so where that is nearly all, no burst could matter.
    if 1 - main.share(findings.costly) < NOTABLE_SHARE:
        return None
    if is_notable(missed, main.classes.whole):
        return (
            f"{percent(main.share(missed))} of the {findings.whole} is in code "
            "that can lower a license, but whose bursts were not seen, as in JIT or kernel code. "
            f"{_COMPARE} would measure it."
        )
    if reason := bursts.recorded.undercount:
        return f"bursts may have been missed, because {reason}. {_COMPARE} would measure it."
    if bursts.recorded.unwatched:
        return (
            f"the recording ended before {counted(bursts.recorded.unwatched, 'wide function')} "
            "could be watched for bursts. The others cost next to nothing. A longer "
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
    can_watch = (
        findings.why_no_bursts == NOT_OUR_RECORDING or "--no-bursts" in findings.why_no_bursts
    )
    if can_watch:
        text += " A plain `avxprof record` watches for them."
    if findings.suspects() or not can_watch:
        text += f" {_COMPARE} would measure the cost."
    if not slowdown:
        text += f" Also, {_drop_unknown(findings)}"
    return Verdict("unknown", text)


def _drop_unknown(findings: Findings) -> str:
    return (
        f"it is not known how much frequency {cpu_name(findings.host)} loses. "
        "`avxprof clock` on that host would tell."
    )
