"""`compare --remedies`: the switches that fit a command, and whether each really narrows it."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from avxkit.console.errors import AvxkitError
from avxkit.console.scratch import temporary_folder
from avxkit.start import command_line
from avxprof.analysis.breakdown import FunctionPart
from avxprof.analysis.findings import Findings, findings_of
from avxprof.analysis.remedies import HIDE_AVX512, fitting_switches
from avxprof.analysis.switches import Switch, SwitchFinder
from avxprof.importing.load import load
from avxprof.measure.compare.runs import Runner, Variant, variant_of
from avxprof.profile.model import Profile

# A switch has worked if less than this share of its code is left.
_MOST_LEFT = 0.1
_LEAST_PRESENCE = (0.01, 10)
_YMM_WITHOUT_SWITCH = Switch("other code", "none", "", "", "ymm")
_HIDING = {"zmm": HIDE_AVX512, "ymm": "avxprof run --cpu host,-avx --"}


@dataclass(frozen=True)
class Trial:
    variant: Variant
    left: float
    """The share of the code that it should remove that still ran under it."""

    @property
    def removed(self) -> bool:
        return self.left < _MOST_LEFT


@dataclass(frozen=True)
class Trials:
    tried: Sequence[Trial]
    untried: Sequence[Switch]
    """They fit, but no prefix can apply them."""
    failed: Sequence[Variant]
    """They hide a feature from a command that cannot do without it."""
    findings: Findings
    """Of the plain command."""


def try_remedies(command: Sequence[str], announce: Callable[[Variant], None]) -> Trials:
    runner = Runner(command)

    def profiled(variant: Variant) -> tuple[Profile, Findings]:
        announce(variant)
        with temporary_folder() as folder:
            path = folder / "profile"
            runner.measure(variant, (*command_line("avxprof"), "record", "-o", str(path), "--"))
            profile = load(path)
        return profile, findings_of(profile)

    plain = profiled(variant_of(""))
    switches = fitting_switches(*plain, _YMM_WITHOUT_SWITCH)
    settable = [switch for switch in switches if switch.kind == "environment"]
    groups = [[switch] for switch in settable]
    # One culprit's bursts can keep the core slow when another's have gone.
    if len({switch.culprit for switch in settable}) > 1:
        groups.append(settable)
    variants = [(variant_of(_prefix(group)), group) for group in groups]
    for code_class, prefix in _HIDING.items():
        if group := [s for s in switches if (s.kind, s.code_class) == ("none", code_class)]:
            variants.append((variant_of(prefix), group))
    tried, failed = [], []
    for variant, group in variants:
        try:
            under = profiled(variant)
        except AvxkitError:
            if not variant.is_traced:
                raise
            failed.append(variant)
        else:
            tried.append(Trial(variant, max(_left(switch, plain, under) for switch in group)))
    untried = [switch for switch in switches if switch.kind == "option"]
    return Trials(tried, untried, failed, plain[1])


def _prefix(switches: Sequence[Switch]) -> str:
    """Keeps what the user has already put in a variable that holds a list."""
    settings = {}
    for switch in switches:
        for name, value in variant_of(switch.action).settings.items():
            present = os.environ.get(name) if switch.joined_by else None
            settings[name] = f"{present}{switch.joined_by}{value}" if present else value
    return " ".join(("env", *(f"{name}={shlex.quote(value)}" for name, value in settings.items())))


def _left(
    switch: Switch, before: tuple[Profile, Findings], after: tuple[Profile, Findings]
) -> float:
    """By time or by bursts, whichever has fallen less, among those that there were enough of."""
    pairs = zip(_presence(switch, *before), _presence(switch, *after), _LEAST_PRESENCE, strict=True)
    shares = [(was >= least, now / was) for was, now, least in pairs if was]
    return max(shares, default=(False, 1.0))[1]


def _presence(switch: Switch, profile: Profile, findings: Findings) -> tuple[float, float]:
    """The share of the time in the code that the switch is for, and its bursts a second."""
    finder, main = SwitchFinder(profile), findings.main

    def is_for(code: FunctionPart) -> bool:
        return (finder.switch_for(*code) or _YMM_WITHOUT_SWITCH) == switch

    time = sum(
        main.share(amount)
        for code, amount in main.functions.items()
        if main.license_of[code] and is_for(code)
    )
    bursts = findings.bursts.functions if findings.bursts else ()
    return time, sum(row.per_second for code, row in bursts if is_for(code))
