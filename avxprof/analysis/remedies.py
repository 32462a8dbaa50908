"""What to try, cheapest first."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from avxprof.analysis.findings import Findings
from avxprof.analysis.switches import PACKAGED, Switch, switches_for
from avxprof.profile.model import Profile

# A switch for less of the suspect code than this is a distraction.
_LEAST_SHARE = 0.05
# The switches hold no character that is special between double quotes.
_COMPARE = 'avxprof compare --try "env {}" -- COMMAND'


class Remedy(NamedTuple):
    action: str
    """To type as it stands."""
    effect: str
    compare: str | None
    """The command that measures it."""


_CONTAIN = Remedy(
    "annotate",
    "To keep the wide code, this proposes calls to mark, so that avxsched runs them on a few "
    "cores, and estimates whether that pays.",
    "avxprof compare --try 'avxsched run --' -- MARKED_COMMAND",
)

HIDE_AVX512 = "avxprof run --cpu host,-avx512 --"
_HIDE = Remedy(
    f"{HIDE_AVX512} COMMAND",
    "This hides AVX-512 from all of the program, so code that asks the CPU takes its AVX2 path. "
    "It runs under ptrace, so prefer a library's own switch where there is one.",
    f"avxprof compare --try '{HIDE_AVX512}' -- COMMAND",
)


def fitting_switches(
    profile: Profile, findings: Findings, for_the_rest: Switch | None = None
) -> list[Switch]:
    """For the suspects, whatever they cost on this CPU. Those that need no rebuild come first."""
    covered: dict[Switch, float] = {}
    for code, own in switches_for(profile, list(findings.suspects)).items():
        if switch := own or for_the_rest:
            covered[switch] = covered.get(switch, 0) + findings.suspects[code]
    return sorted(
        (switch for switch, share in covered.items() if share >= _LEAST_SHARE),
        key=lambda s: (s.kind != "environment", s.code_class != "zmm", -covered[s]),
    )


def remedies(switches: Sequence[Switch], findings: Findings) -> list[Remedy]:
    narrowing = [
        Remedy(s.action, s.effect, _COMPARE.format(s.action) if s.kind == "environment" else None)
        for s in switches
        if s.kind != "none"
    ]
    narrowing += [_HIDE] * any(switch.kind == "none" for switch in switches)
    # annotate marks calls in C and C++ source, which do not lead to JIT code or into a wheel.
    files = (code.function.object for code in findings.suspects)
    can_mark = any(file.scanned and not re.search(PACKAGED, file.path) for file in files)
    can_mark &= not any(switch.language for switch in switches)
    return [*narrowing, *[_CONTAIN] * can_mark]
