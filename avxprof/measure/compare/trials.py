"""`compare --remedies`: the switches that fit a command, and whether each really narrows it."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from avxkit.console.scratch import temporary_folder
from avxkit.start import command_line
from avxprof.analysis.findings import Findings, findings_of
from avxprof.analysis.remedies import fitting_switches
from avxprof.analysis.switches import Switch, SwitchFinder
from avxprof.importing.load import load
from avxprof.measure.compare.runs import Runner, Variant, variant_of
from avxprof.profile.model import Profile

# A switch has worked if less than this share of its code is left.
_MOST_LEFT = 0.1
_LEAST_PRESENCE = (0.01, 10)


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
    switches = fitting_switches(*plain)
    settable = [switch for switch in switches if switch.kind == "environment"]
    groups = [[switch] for switch in settable]
    # One culprit's bursts can keep the core slow when another's have gone.
    if len({switch.culprit for switch in settable}) > 1:
        groups.append(settable)
    tried = []
    for group in groups:
        variant = variant_of(_prefix(group))
        under = profiled(variant)
        tried.append(Trial(variant, max(_left(switch, plain, under) for switch in group)))
    untried = [switch for switch in switches if switch not in settable]
    return Trials(tried, untried, plain[1])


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
    time = sum(
        main.share(amount)
        for code, amount in main.functions.items()
        if main.license_of[code] and finder.switch_for(*code) == switch
    )
    bursts = findings.bursts.functions if findings.bursts else ()
    return time, sum(row.per_second for code, row in bursts if finder.switch_for(*code) == switch)
