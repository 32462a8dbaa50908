"""All that `avxprof report` prints: the verdict, a few sentences of evidence, and remedies."""

from collections.abc import Sequence
from dataclasses import dataclass

from avxkit.console.units import counted, percent
from avxkit.host.frequencies import Frequencies
from avxkit.host.slowdown import SKYLAKE_SP
from avxprof.analysis.amounts import regroup, total
from avxprof.analysis.breakdown import FunctionPart
from avxprof.analysis.changes import Changes, changes_between
from avxprof.analysis.event_meanings import CAUSE_NAMES, LOWERED_LEVELS, NOTABLE_SHARE
from avxprof.analysis.findings import Findings, findings_of
from avxprof.analysis.missed import Missed, missed_in
from avxprof.analysis.remedies import Remedy, fitting_switches, remedies
from avxprof.analysis.selection import Selection
from avxprof.analysis.switches import Switch
from avxprof.analysis.verdict import Verdict, verdict_from
from avxprof.analysis.whereabouts import brief
from avxprof.profile.model import WIDE_CLASSES, Profile, display_name

# Above this share, unscanned code could change the answer.
_NOTABLE_UNSCANNED = 0.05
_SHARE_WORTH_A_REMARK = 0.1
_MOST_HOSTS_NAMED = 5
# If an event with probability p is missed in n tries, then p < 3 / n, with 95% confidence.
_RULE_OF_THREE = 3


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    evidence: str
    scope: str
    """What part of the recording was selected, if not all."""
    missed: Sequence[Missed] | None
    """None if the profile holds nothing about the binaries."""
    remedies: Sequence[Remedy]
    """Empty unless the verdict makes them advisable."""
    switches: Sequence[Switch]
    """Those that fit the suspects, advisable or not."""
    skylake_loss: float | None
    """What the same bursts would cost with a Skylake-SP's published drop."""
    notes: Sequence[str]
    """What was not seen, and how to see it."""
    findings: Findings
    changes: Changes | None

    @property
    def conclusion(self) -> str:
        return f"{self.verdict.text} {self.evidence}"


def report_on(
    profile: Profile,
    baseline: Profile | None = None,
    ghz: Frequencies | None = None,
    selection: Selection | None = None,
) -> Report:
    """`ghz` replaces what is known of the recorded host's frequencies."""
    findings = findings_of(profile, ghz)
    verdict, switches = verdict_from(findings), fitting_switches(profile, findings)
    advice = remedies(switches, findings) if verdict.advisable else []
    scope = ""
    if selection:
        whole, profile = findings.main.classes.whole, selection.of(profile)
        baseline, findings = baseline and selection.of(baseline), findings_of(profile, ghz)
        scope = (
            f"Shares are of {selection}: {percent(findings.main.classes.whole.share_of(whole))} of "
            "the recording. The verdict and the bursts are of all of it."
        )
    return Report(
        verdict=verdict,
        evidence=_evidence(findings, verdict),
        scope=scope,
        missed=missed_in(profile),
        remedies=advice,
        switches=switches,
        skylake_loss=findings.bursts.loss_on(SKYLAKE_SP) if findings.bursts else None,
        notes=[*_why_unscanned(findings), *_python_frames(profile), *findings.caveats.notes],
        findings=findings,
        changes=changes_between(baseline, profile, findings) if baseline else None,
    )


def _evidence(findings: Findings, verdict: Verdict) -> str:
    if findings.slowdowns:
        sentences = [_licenses(findings), _throttling(findings)]
    else:
        sentences = [_wide_share(findings), _packed_share(findings), _unscanned(findings)]
    sentences += [
        _main_suspect(findings, verdict),
        _sparse(findings),
        _clock(findings, verdict),
        _spinning(findings),
        _odd_hosts(findings),
    ]
    return " ".join(filter(None, sentences))


def _wide_share(findings: Findings) -> str:
    split = findings.main.classes
    if split.amount(*WIDE_CLASSES).samples:
        return (
            f"Wide code took {percent(split.share(*WIDE_CLASSES))} of the {findings.whole}: "
            f"{percent(split.share('zmm'))} in zmm code and {percent(split.share('ymm'))} in ymm."
        )
    if not (samples := split.amount("scalar").samples):
        return ""
    judged = split.share("scalar") * (1 - (findings.caveats.unseen or 0))
    return (
        f"No sample landed in wide code, in the {percent(judged)} of the {findings.whole} that was "
        f"judged; {counted(samples, 'sample')} could miss a share of up to "
        f"{percent(min(1, _RULE_OF_THREE / samples))}."
    )


def _packed_share(findings: Findings) -> str:
    share = findings.main.xmm_share
    return f"Packed 128-bit code took {percent(share)}." if share else ""


def _unscanned(findings: Findings) -> str:
    main = findings.main
    if main.classes.share("unscanned") < _NOTABLE_UNSCANNED:
        return ""
    several = len(main.unscanned) > 1
    causes = (
        f"{percent(main.share(amount))} " * several + CAUSE_NAMES[cause]
        for cause, amount in main.unscanned.items()
    )
    return (
        f"{percent(main.classes.share('unscanned'))} of the {findings.whole} went to unscanned "
        f"code, which may or may not be wide: {', '.join(causes)}."
    )


def _licenses(findings: Findings) -> str:
    lowered, cycles = findings.weight_of(*LOWERED_LEVELS), findings.cycles
    if not lowered.samples:
        return ""
    victims = percent(total(findings.victims.values()).share_of(lowered))
    if cycles is None:
        return f"Of the cycles at a lowered license, {victims} were in scalar code, the victims."
    lvl1, lvl2 = (percent(findings.weight_of(level).share_of(cycles)) for level in ("lvl1", "lvl2"))
    return (
        f"{percent(lowered.share_of(cycles))} of the {'user-mode ' * findings.user_only}cycles ran "
        f"at a lowered license: {lvl1} at license 1 and {lvl2} at license 2. Of those, {victims} "
        "were in scalar code, the victims."
    )


def _throttling(findings: Findings) -> str:
    throttled, cycles = findings.weight_of("throttle"), findings.cycles
    if not throttled.samples:
        return ""
    # With branch records, throttle counts phases, not cycles.
    if cycles and cycles.weight and findings.events["throttle"].unit == "cycles":
        return f"The core was throttled for {percent(throttled.share_of(cycles))} of the cycles."
    return f"The core was throttled in {counted(throttled.samples, 'sample')}."


def _main_suspect(findings: Findings, verdict: Verdict) -> str:
    if code := next(iter(findings.suspects()), None):
        role = "culprit" if findings.slowdowns else "suspect"
        if verdict.answer == "nothing":
            role = "function that can lower a license"
        rows = findings.bursts.recorded.functions if findings.bursts else ()
        rates = (
            row.per_second for row in rows if row.function == code.function and row.at_least is None
        )
        bursts = f", with about {rate:,.0f} bursts a second" if (rate := sum(rates)) >= 1 else ""
        return f"The main {role} is {_located(findings, code)}{bursts}."
    if costly := findings.costly.samples:
        return f"Code that can lower a license had {counted(costly, 'sample')}, too few to blame."
    if findings.slowdowns:
        return (
            "No scanned code that can lower a license was sampled then. The cause may be unscanned "
            "code, or another process on the same core, which `avxprof record -a` would show."
        )
    if findings.culprits:
        return "All that was sampled is light 256-bit code, which lowers no license."
    return ""


def _located(findings: Findings, code: FunctionPart) -> str:
    caller = findings.caller_of(code)
    under = f", {'perhaps ' * caller.uncertain}under {brief(caller.name)}" if caller else ""
    return brief(display_name(code.function)) + under


def _sparse(findings: Findings) -> str:
    main = findings.main
    for code, amount in main.functions.items():
        density = main.density.get(code)
        if density and density.is_low and main.share(amount) >= _SHARE_WORTH_A_REMARK:
            return (
                f"The density of {display_name(code.function)} is low: only "
                f"{density.share:.0%} of the instructions that ran there are wide, so it is "
                "mostly scalar work, and not a full SIMD loop."
            )
    return ""


def _clock(findings: Findings, verdict: Verdict) -> str:
    if not (clock := findings.clock) or (clock.loss and verdict.loss_origin == "clock"):
        return ""
    if not (clock.after_wide and clock.otherwise):
        return f"The cores ran at {clock.overall.median:.2f} GHz at the median."
    drop = f"a drop of {percent(clock.drop)}" if clock.drop else "no measurable drop"
    return (
        f"The cores ran at {clock.after_wide.median:.2f} GHz just after wide code and at "
        f"{clock.otherwise.median:.2f} GHz otherwise: {drop}."
    )


def _spinning(findings: Findings) -> str:
    spinning = total(findings.main.spin_loops.values())
    if not spinning.samples:
        return ""
    return f"Spin loops took {percent(findings.main.share(spinning))} of the samples."


def _odd_hosts(findings: Findings) -> str:
    odd = [row for row in findings.fleet if row.oddities]
    if not odd:
        return f"None of the {len(findings.fleet)} hosts stands out." * (len(findings.fleet) > 2)
    named = (
        f"{row.host.name} ({first.measure} {percent(first.value)}, "
        f"against {percent(first.typical)} on the median host)"
        for row in odd[:_MOST_HOSTS_NAMED]
        for first in row.oddities[:1]
    )
    more = f", and {len(odd) - _MOST_HOSTS_NAMED} more" * (len(odd) > _MOST_HOSTS_NAMED)
    verb = "stands" if len(odd) == 1 else "stand"
    return f"Of the {len(findings.fleet)} hosts, {len(odd)} {verb} out: {', '.join(named)}{more}."


def _why_unscanned(findings: Findings) -> list[str]:
    main = findings.main
    reasons = regroup(
        (code.function.object.reason, amount)
        for code, amount in main.functions.items()
        if code.code_class == "unscanned" and code.function.object.reason
    )
    return [
        f"{percent(main.share(amount))} of the {findings.whole} is unscanned: {reason.rstrip('.')}."
        for reason, amount in reasons.items()
        if main.share(amount) >= NOTABLE_SHARE
    ]


def _python_frames(profile: Profile) -> list[str]:
    wide = (stack for stack in profile.stacks if stack.code_class in WIDE_CLASSES)
    names = {frame.function.name for stack in wide for frame in stack.frames}
    if "_PyEval_EvalFrameDefault" not in names or any(name.startswith("py::") for name in names):
        return []
    return ["To see Python's functions among the callers, run Python 3.12 or later with -X perf."]
