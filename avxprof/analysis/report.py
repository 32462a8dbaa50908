"""All that `avxprof report` prints: the verdict, a few sentences of evidence, and remedies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from avxkit.console.units import counted, examples, percent
from avxkit.host.frequencies import Frequencies
from avxprof.analysis.amounts import regroup
from avxprof.analysis.changes import Changes
from avxprof.analysis.event_meanings import CAUSE_NAMES, LOWERED_LEVELS, NOTABLE_SHARE
from avxprof.analysis.exposure import HITS_TO_BE_SURE
from avxprof.analysis.findings import Findings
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


class Report(NamedTuple):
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
    findings = Findings(profile, ghz)
    verdict, switches = verdict_from(findings), fitting_switches(profile, findings)
    advice = remedies(switches, findings) if verdict.advisable else []
    scope = ""
    if selection:
        whole, findings = findings.main, Findings(selection.of(profile), ghz)
        baseline, part = baseline and selection.of(baseline), whole.share(findings.main.whole)
        scope = f"Shares are of {selection}: {percent(part)} of the recording."
        scope += " The verdict and the bursts are of all of it."
    shares = _licenses(findings) if findings.slowdowns else _widths(findings)
    evidence = " ".join((*shares, *_suspect(findings, verdict), *_remarks(findings, verdict)))
    notes = [*_notes(findings), *findings.caveats.notes]
    changes = Changes(Findings(baseline), findings) if baseline else None
    missed = missed_in(findings.profile)
    return Report(verdict, evidence, scope, missed, advice, switches, notes, findings, changes)


def _widths(findings: Findings) -> Iterator[str]:
    main, split, whole = findings.main, findings.main.classes, findings.whole
    if split.amount(*WIDE_CLASSES).samples:
        yield (
            f"Wide code took {percent(split.share(*WIDE_CLASSES))} of the {whole}: "
            f"{percent(split.share('zmm'))} in zmm code and {percent(split.share('ymm'))} in ymm."
        )
    elif samples := split.amount("scalar").samples:
        judged = split.share("scalar") * (1 - (findings.caveats.unseen or 0))
        yield (
            f"No sample landed in wide code. Scanned code had {counted(samples, 'sample')}, for "
            f"{percent(judged)} of the {whole}, and that many could miss a share of up to "
            f"{percent(min(1, HITS_TO_BE_SURE / samples / main.worth))}."
        )
    if main.xmm_share:
        yield f"Packed 128-bit code took {percent(main.xmm_share)}."
    if (share := split.share("unscanned")) >= _NOTABLE_UNSCANNED:
        causes = (
            f"{percent(main.share(amount))} " * (len(main.unscanned) > 1) + CAUSE_NAMES[cause]
            for cause, amount in main.unscanned.items()
        )
        yield (
            f"{percent(share)} of the {whole} went to unscanned code, which may or may not be "
            f"wide: {', '.join(causes)}."
        )


def _licenses(findings: Findings) -> Iterator[str]:
    lowered, cycles = findings.weight_of(*LOWERED_LEVELS), findings.cycles
    victims = percent(findings.victims.whole.share_of(lowered))
    if lowered.samples and cycles:
        mode = "user-mode " * findings.profile.user_only
        lvl1, lvl2 = (percent(findings.weight_of(e).share_of(cycles)) for e in ("lvl1", "lvl2"))
        yield (
            f"{percent(lowered.share_of(cycles))} of the {mode}cycles ran at a lowered license: "
            f"{lvl1} at license 1 and {lvl2} at license 2. Of those, {victims} were in scalar "
            "code, the victims."
        )
    elif lowered.samples:
        yield f"Of the cycles at a lowered license, {victims} were in scalar code, the victims."
    if (throttled := findings.weight_of("throttle")).samples:
        # With branch records, throttle counts phases, not cycles.
        if cycles and cycles.weight and findings.events["throttle"].unit == "cycles":
            yield f"The core was throttled for {percent(throttled.share_of(cycles))} of the cycles."
        else:
            yield f"The core was throttled in {counted(throttled.samples, 'sample')}."


def _suspect(findings: Findings, verdict: Verdict) -> Iterator[str]:
    if code := next(iter(findings.suspects), None):
        role = "culprit" if findings.slowdowns else "suspect"
        if verdict.answer == "nothing":
            role = "function that can lower a license"
        caller = findings.caller_of(code)
        under = f", {'perhaps ' * caller.uncertain}under {brief(caller.name)}" if caller else ""
        rows = (row for _, row in findings.burst_functions if row.function == code.function)
        rate = sum(row.per_second for row in rows if row.at_least is None)
        bursts = f", with about {rate:,.0f} bursts a second" * (rate >= 1)
        yield f"The main {role} is {brief(display_name(code.function))}{under}{bursts}."
    elif costly := findings.costly.samples:
        yield f"Code that can lower a license had {counted(costly, 'sample')}, too few to blame."
    elif findings.slowdowns:
        yield (
            "No scanned code that can lower a license was sampled then. The cause may be unscanned "
            "code, or another process on the same core, which `avxprof record -a` would show."
        )
    elif findings.culprits:
        yield "All the wide code that was sampled is light 256-bit code, which lowers no license."


def _remarks(findings: Findings, verdict: Verdict) -> Iterator[str]:
    main, hosts = findings.main, len(findings.fleet)
    for code in main.functions:
        if main.sampled[code].is_sparse and main.functions.share(code) >= _SHARE_WORTH_A_REMARK:
            yield (
                f"The density of {display_name(code.function)} is low: only "
                f"{main.sampled[code].density:.0%} of the instructions that ran there are wide, so "
                "it is mostly scalar work, and not a full SIMD loop."
            )
            break
    if (clock := findings.clock) and not (clock.loss and verdict.loss_origin == "clock"):
        if clock.after_wide and clock.otherwise:
            drop = f"a drop of {percent(clock.drop)}" if clock.drop else "no measurable drop"
            yield (
                f"The cores ran at {clock.after_wide.median:.2f} GHz just after wide code and at "
                f"{clock.otherwise.median:.2f} GHz otherwise: {drop}."
            )
        else:
            yield f"The cores ran at {clock.overall.median:.2f} GHz at the median."
    if main.spin_loops:
        yield f"Spin loops took {percent(main.share(main.spin_loops.whole))} of the samples."
    odd = [
        f"{row.host.name} ({name} {percent(value)}, against {percent(usual)} on the median host)"
        for row in findings.fleet
        for name, (value, usual) in [*row.oddities.items()][:1]
    ]
    if odd:
        verb = "stand" if odd[1:] else "stands"
        yield f"Of the {hosts} hosts, {len(odd)} {verb} out: {examples(odd, _MOST_HOSTS_NAMED)}."
    elif hosts > 2:
        yield f"None of the {hosts} hosts stands out."


def _notes(findings: Findings) -> Iterator[str]:
    main = findings.main
    for reason, amount in regroup((file.reason, a) for file, a in main.unscanned_files).items():
        if reason and (share := main.share(amount)) >= NOTABLE_SHARE:
            yield f"{percent(share)} of the {findings.whole} is unscanned: {reason.rstrip('.')}."
    wide = (stack for stack in findings.profile.stacks if stack.code_class in WIDE_CLASSES)
    names = {frame.function.name for stack in wide for frame in stack.frames}
    if "_PyEval_EvalFrameDefault" in names and not any(name.startswith("py::") for name in names):
        yield "To see Python's functions among the callers, run Python 3.12 or later with -X perf."
