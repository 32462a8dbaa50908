"""What a check holds a build to: a CPU that it must run on, or features that it may not hold."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from avxkit.binary import cpu_spec
from avxkit.binary.features import WIDTHS, above_level, family, feature, in_level, unknown_feature
from avxkit.binary.native import Cpu


class Limits(NamedTuple):
    """With none, there is no gate, and only the linter runs."""

    level: int | None = None
    """The x86-64 level from which CPUs must be able to load the build."""
    features: frozenset[str] = frozenset()
    """Features and widths that are forbidden by name."""
    cpus: Sequence[Cpu] = ()
    """A finding is judged on those of these that lack its feature."""
    spec: str = ""
    """How to name such a CPU to `avxprof run`."""
    must_run: bool = False
    """The question is whether the build runs on `cpus`, and not what it holds."""

    def forbidden(self, lowest_level: int = 1) -> frozenset[str]:
        """In a file that is loaded only on CPUs of `lowest_level` or more."""
        if self.must_run:
            loading = (cpu for cpu in self.cpus if _level_of(cpu) >= lowest_level)
            return frozenset[str]().union(*map(lacked_by, loading))
        if self.level is None:
            return self.features
        return self.features | above_level(max(self.level, lowest_level))


def running_on(spec: str) -> Limits:
    """For --cpu."""
    cpus = cpu_spec.covered_by(spec)
    return Limits(min(map(_level_of, cpus)), cpus=cpus, spec=cpus[0].name, must_run=True)


def holding_at_most(max_level: int | None, forbid: Sequence[str]) -> Limits:
    """For --max-level and --forbid."""
    # An empty option stays an error: in CI, it is a variable that nobody set.
    words = [word for option in forbid for word in option.replace(",", " ").split() or [""]]
    if not (max_level or words):
        return Limits()
    level = f"x86-64-v{max_level or 1}"
    features, cpus = frozenset[str](), cpu_spec.covered_by(level)
    for word in words:
        # The family comes first: a CPU without avx has nothing that builds on it.
        if not (names := family(word) or feature(word)):
            raise unknown_feature(word)
        features |= names
        # A hypervisor can hide any one feature, though no model lacks just that one.
        cpus.append(cpu_spec.with_everything_but(sorted(names)))
    spec = ",-".join([level if max_level else "host", *words])
    return Limits(max_level, features, cpus, spec)


@cache
def lacked_by(cpu: Cpu) -> frozenset[str]:
    """Widths are left out, since an instruction of that width needs a feature too."""
    return frozenset(cpu.lacks) - WIDTHS


def _level_of(cpu: Cpu) -> int:
    lacks = lacked_by(cpu)
    return max(level for level in range(1, 5) if lacks.isdisjoint(in_level(level)))
