"""`compare --remedies`: the switches that fit a command, and whether each really narrows it."""

import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.console.scratch import temporary_folder
from avxkit.console.terminal import tell
from avxkit.start import command_line
from avxprof.analysis.findings import Findings
from avxprof.analysis.remedies import HIDE_AVX512, fitting_switches
from avxprof.analysis.switches import Switch, switches_for
from avxprof.analysis.verdict import verdict_from
from avxprof.importing.load import load
from avxprof.measure.compare.runs import Runner, Variant, variant_of

# A switch has worked if less than this share of its code is left.
_MOST_LEFT = 0.1
_LEAST_PRESENCE = (0.01, 10)
_YMM_WITHOUT_SWITCH = Switch("", "", "ymm", kind="none")
_HIDING = {"zmm": HIDE_AVX512, "ymm": "avxprof run --cpu host,-avx --"}


class Trials(NamedTuple):
    variants: Sequence[Variant] = ()
    remarks: Sequence[str] = ()
    """On the remedies that did not work, or could not be tried."""
    why_none: str = "There is nothing to compare with. Give --try PREFIX or --remedies."


def try_remedies(command: Sequence[str]) -> Trials:
    runner = Runner(command)

    def profiled(variant: Variant) -> Findings:
        tell(f"Profiling {variant}.")
        with temporary_folder() as folder:
            path = folder / "profile"
            runner.measure(variant, (*command_line("avxprof"), "record", "-o", str(path), "--"))
            return Findings(load(path))

    plain = profiled(variant_of(""))
    switches = fitting_switches(plain.profile, plain, _YMM_WITHOUT_SWITCH)
    settable = [switch for switch in switches if switch.kind == "environment"]
    groups = [[switch] for switch in settable]
    # One culprit's bursts can keep the core slow when another's have gone.
    if len({switch.action.partition("=")[0] for switch in settable}) > 1:
        groups.append(settable)
    variants = [(variant_of(_prefix(group)), group) for group in groups]
    for code_class, prefix in _HIDING.items():
        if group := [s for s in switches if (s.kind, s.code_class) == ("none", code_class)]:
            variants.append((variant_of(prefix), group))
    tried, remarks = [], []
    for variant, group in variants:
        try:
            under = profiled(variant)
        except AvxkitError:
            if not variant.is_traced:
                raise
            remarks.append(
                f"The command failed under {variant}. Most likely its wide code runs with no CPU "
                "check, and only a rebuild can narrow it."
            )
            continue
        left = max(_left(switch, plain, under) for switch in group)
        tried.append(variant._replace(removed=left < _MOST_LEFT))
        if left >= _MOST_LEFT:
            remarks.append(
                f"{variant} did not remove the wide code: {min(left, 1):.0%} of it still ran. That "
                "code may not heed the switch, or the command may reset the variable."
            )
    options = (switch for switch in switches if switch.kind == "option")
    remarks += (f"Not tried, since no prefix can apply it: {s.action}. {s.effect}" for s in options)
    remarks += [] if tried else [verdict_from(plain).text]
    why = "Change nothing. Nothing was tried, since next to no code that can lower a license ran."
    if code := next(iter(plain.suspects), None):
        why = (
            "Change nothing yet. Nothing was timed, since no prefix is known to narrow this wide "
            f"code. The likeliest culprit is {code.function.name} in {code.function.object.path}."
        )
    return Trials(tried, remarks, why)


def _prefix(switches: Sequence[Switch]) -> str:
    """Keeps what the user has already put in a variable that holds a list."""
    settings = {}
    for switch in switches:
        for name, value in variant_of(switch.action).settings.items():
            present = os.environ.get(name) if switch.joined_by else None
            settings[name] = f"{present}{switch.joined_by}{value}" if present else value
    return " ".join(("env", *(f"{name}={shlex.quote(value)}" for name, value in settings.items())))


def _left(switch: Switch, before: Findings, after: Findings) -> float:
    """By time or by bursts, whichever has fallen less, among those that there were enough of."""
    pairs = zip(_presence(switch, before), _presence(switch, after), _LEAST_PRESENCE, strict=True)
    shares = [(was >= least, now / was) for was, now, least in pairs if was]
    return max(shares, default=(False, 1.0))[1]


def _presence(switch: Switch, findings: Findings) -> tuple[float, float]:
    """The share of the time in the code that the switch is for, and its bursts a second."""
    main, bursts = findings.main, findings.burst_functions
    costly = [code for code, sampled in main.sampled.items() if sampled.license]
    found = switches_for(findings.profile, [*costly, *(code for code, _ in bursts)])
    own = {code for code in found if (found[code] or _YMM_WITHOUT_SWITCH) == switch}
    time = main.functions.share(*own.intersection(costly))
    return time, sum(row.per_second for code, row in bursts if code in own)
