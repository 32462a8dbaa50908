"""All that `avxprof report` prints: the findings, a few plain sentences on them, and remedies."""

from collections.abc import Sequence
from dataclasses import dataclass

from avxkit.console.units import counted, percent
from avxkit.host.cpu_models import cpu_advice, cpu_model
from avxprof.analysis.amounts import total
from avxprof.analysis.event_meanings import LOWERED_LEVELS, highest_license
from avxprof.analysis.findings import Findings, findings_of
from avxprof.analysis.remedies import Remedy, remedies
from avxprof.profile.model import WIDE_CLASSES, Profile, display_name

# Above this share, unscanned code could change the answer.
_NOTABLE_UNSCANNED = 0.05


@dataclass(frozen=True)
class Report:
    conclusion: str
    remedies: Sequence[Remedy]
    findings: Findings


def report_on(profile: Profile) -> Report:
    findings = findings_of(profile)
    return Report(conclusion(findings), remedies(findings), findings)


def conclusion(findings: Findings) -> str:
    if findings.slowdowns:
        sentences = [_licenses(findings), _throttling(findings), _main_culprit(findings)]
    elif findings.source == "license":
        sentences = ["No sample was at a lowered license.", _wide_share(findings)]
    else:
        sentences = [_wide_share(findings), _main_culprit(findings), *_cpus(findings)]
    opening = "In this simulated recording:" if findings.caveats.simulated else ""
    return " ".join(filter(None, (opening, *sentences, _spinning(findings))))


def _wide_share(findings: Findings) -> str:
    split = findings.events[findings.main_event].classes
    subject = "CPU time" if findings.main_event == "time" else f"{findings.main_event} samples"
    subject = _in_mode(findings, subject)
    unscanned = split.amount("unscanned")
    if unscanned.samples == split.whole.samples:
        return (
            "No conclusion: every sample is in code that was not scanned, such as the kernel, "
            "JIT code or a missing or changed file. For perf.data or text, --sysroot says where "
            "the files are."
        )
    if split.amount(*WIDE_CLASSES).samples:
        sentence = (
            f"Wide code took {percent(split.share(*WIDE_CLASSES))} of the {subject}: "
            f"{percent(split.share('zmm'))} in zmm code and {percent(split.share('ymm'))} in ymm."
        )
    else:
        sentence = f"No wide code was seen in {counted(split.whole.samples, 'sample')}."
    if split.share("unscanned") >= _NOTABLE_UNSCANNED:
        example = "JIT code" if findings.user_only else "the kernel"
        sentence += (
            f" {percent(split.share('unscanned'))} of the {subject} went to unscanned code, "
            f"such as {example}, which may or may not be wide."
        )
    return sentence


def _in_mode(findings: Findings, whole: str) -> str:
    return f"user-mode {whole}" if findings.user_only else whole


def _licenses(findings: Findings) -> str:
    lowered, cycles = findings.weight_of(*LOWERED_LEVELS), findings.cycles
    if not lowered.samples:
        return "No sample was at a lowered license." if cycles else ""
    victims = percent(total(findings.victims.values()).share_of(lowered))
    if cycles is None:
        return f"Of the cycles at a lowered license, {victims} were in scalar code, the victims."
    lvl1, lvl2 = (percent(findings.weight_of(level).share_of(cycles)) for level in ("lvl1", "lvl2"))
    return (
        f"{percent(lowered.share_of(cycles))} of the {_in_mode(findings, 'cycles')} ran at a "
        f"lowered license: {lvl1} at license 1 and {lvl2} at license 2. Of those, {victims} were "
        "in scalar code, the victims."
    )


def _throttling(findings: Findings) -> str:
    throttled, cycles = findings.weight_of("throttle"), findings.cycles
    if not throttled.samples:
        return ""
    # With branch records, throttle counts phases, not cycles.
    if cycles and cycles.weight and findings.events["throttle"].unit == "cycles":
        return f"The core was throttled for {percent(throttled.share_of(cycles))} of the cycles."
    return f"The core was throttled in {counted(throttled.samples, 'sample')}."


def _main_culprit(findings: Findings) -> str:
    if not findings.culprits:
        return _no_culprit(findings)
    costly = [code for code in findings.culprits if highest_license(*code)]
    if costly:
        code, opening = costly[0], f"The main {'culprit' if findings.slowdowns else 'suspect'} is"
    else:
        code = next(iter(findings.culprits))
        opening = "All the wide code seen is light 256-bit code, which lowers no license, led by"
    caller = findings.caller_of(code)
    under = f", {'perhaps ' * caller.uncertain}under {caller.name}" if caller else ""
    return f"{opening} {display_name(code.function)}{under}."


def _no_culprit(findings: Findings) -> str:
    if not findings.slowdowns:
        return ""
    return (
        "No scanned wide code was sampled then. The cause may be unscanned code, bursts too short "
        "to sample, or another process on the same core, which `avxprof record -a` would show."
    )


def _cpus(findings: Findings) -> list[str]:
    if not findings.culprits:
        return []
    sentences = list(dict.fromkeys(map(cpu_advice, findings.hosts)))
    if all(cpu_model(host.cpu_id).penalty == "none" for host in findings.hosts):
        sentences.append("So a remedy is worth trying only where this runs on a CPU that does.")
    return sentences


def _spinning(findings: Findings) -> str:
    event = findings.events[findings.main_event]
    spinning = total(event.spin_loops.values())
    if not spinning.samples:
        return ""
    return f"Spin loops took {percent(spinning.share_of(event.classes.whole))} of the samples."
