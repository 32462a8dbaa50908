"""One event's samples, summed every way that the report shows them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from avxprof.analysis.amounts import NOTHING, Amount, regroup, tally, total
from avxprof.analysis.caveats import is_cut_short
from avxprof.analysis.event_meanings import license_of
from avxprof.analysis.whereabouts import Whereabouts, whereabouts_of
from avxprof.profile.model import (
    BITS,
    WIDE_CLASSES,
    Cause,
    CodeClass,
    Function,
    Process,
    Profile,
    Samples,
    Stack,
    is_nameless,
    unscanned_cause,
)

Key = TypeVar("Key")

# A small SIMD loop can have one wide instruction beside two adds, a compare and a branch.
_LOW_DENSITY, _LOOP_OVERHEAD = 1 / 3, 4
_LEAST_SURE_SHARE = 0.1


@dataclass(frozen=True)
class Split:
    """Some samples, by class."""

    amounts: Mapping[CodeClass, Amount]

    @property
    def whole(self) -> Amount:
        return total(self.amounts.values())

    def amount(self, *classes: CodeClass) -> Amount:
        return total(self.amounts.get(code_class, NOTHING) for code_class in classes)

    def share(self, *classes: CodeClass) -> float:
        return self.amount(*classes).share_of(self.whole)


class FunctionPart(NamedTuple):
    """The part of a function that is of one class. Timer samples can split one function."""

    function: Function
    code_class: CodeClass

    @property
    def is_wide(self) -> bool:
        return self.code_class in WIDE_CLASSES


class Caller(NamedTuple):
    name: str
    uncertain: bool


class Density(NamedTuple):
    share: float
    """Of the sampled blocks' instructions, weighted by samples."""
    is_low: bool


class CpuKey(NamedTuple):
    host: str
    cpu: int


class ProcessKey(NamedTuple):
    host: str
    pid: int
    name: str


class SpinLoop(NamedTuple):
    function: Function
    rule: str


@dataclass(frozen=True)
class Breakdown:
    """Mappings run from the heaviest down, but `cpus`, which is in order."""

    unit: str
    classes: Split
    licenses: Mapping[int, Amount]
    """Scanned samples, by the highest license that their code can ask for."""
    unscanned: Mapping[Cause, Amount]
    cpus: Mapping[CpuKey, Split]
    processes: Mapping[ProcessKey, Split]
    functions: Mapping[FunctionPart, Amount]
    packed: Mapping[FunctionPart, Amount] | None
    """The part of scalar code that works on whole 128-bit vectors. None if not recorded."""
    license_of: Mapping[FunctionPart, int]
    """The highest among the blocks that were sampled."""
    density: Mapping[FunctionPart, Density]
    """Of wide instructions, where the sampled blocks were recorded."""
    whereabouts: Mapping[FunctionPart, Whereabouts]
    """Of wide code."""
    callers: Mapping[FunctionPart, Caller]
    """The most common nearest named caller."""
    spin_loops: Mapping[SpinLoop, Amount]
    uncertain: Amount
    cut_short: Amount

    def share(self, amount: Amount) -> float:
        return amount.share_of(self.classes.whole)

    @property
    def xmm_share(self) -> float | None:
        return None if self.packed is None else self.share(total(self.packed.values()))

    def widths(self, code: FunctionPart) -> dict[int | None, Amount]:
        """Its samples by width in bits, the heaviest first. The width is None where unknown."""
        amount = self.functions[code]
        if code.code_class != "scalar" or self.packed is None:
            return {BITS.get(code.code_class): amount}
        packed = self.packed.get(code, NOTHING)
        rest = Amount(amount.samples - packed.samples, amount.weight - packed.weight)
        return regroup(pair for pair in ((128, packed), (0, rest)) if pair[1].samples)

    def unscanned_share(self, cause: Cause) -> float:
        return self.share(self.unscanned.get(cause, NOTHING))


def break_down(profile: Profile, samples: Samples) -> Breakdown:
    stacks = [
        (profile.stacks[index], amount)
        for index, amount in tally(samples.stacks, samples.weights).items()
    ]
    by_code: dict[FunctionPart, list[tuple[Stack, Amount]]] = {}
    for stack, amount in stacks:
        by_code.setdefault(_code(stack), []).append((stack, amount))
    functions = regroup((code, total(a for _, a in group)) for code, group in by_code.items())
    class_of = [stack.code_class for stack in profile.stacks].__getitem__
    keys = zip(samples.processes, samples.cpus, map(class_of, samples.stacks), strict=True)
    places = tally(keys, samples.weights).items()
    processes = _process_keys(profile.processes)
    cpus = _splits((CpuKey(processes[p].host, cpu), c, amount) for (p, cpu, c), amount in places)
    return Breakdown(
        unit=samples.unit,
        classes=Split(regroup((stack.code_class, amount) for stack, amount in stacks)),
        licenses=regroup(
            (license_of(stack), amount)
            for stack, amount in stacks
            if stack.code_class != "unscanned"
        ),
        unscanned=regroup(
            (unscanned_cause(code.function.object), amount)
            for code, amount in functions.items()
            if code.code_class == "unscanned"
        ),
        cpus=dict(sorted(cpus.items())),
        processes=_splits((processes[p], c, amount) for (p, _, c), amount in places),
        functions=functions,
        packed=regroup((_code(s), a) for s, a in stacks if s.is_packed)
        if profile.inspection
        else None,
        license_of={code: max(license_of(s) for s, _ in group) for code, group in by_code.items()},
        density={c: d for c, group in by_code.items() if (d := _density(group))},
        whereabouts={code: whereabouts_of(by_code[code]) for code in functions if code.is_wide},
        callers=_callers(stacks, functions),
        spin_loops=regroup((loop, a) for stack, a in stacks if (loop := _spin_loop(stack))),
        uncertain=total(amount for stack, amount in stacks if stack.uncertain),
        cut_short=total(amount for stack, amount in stacks if is_cut_short(stack)),
    )


def _code(stack: Stack) -> FunctionPart:
    return FunctionPart(stack.frames[0].function, stack.code_class)


def _density(stacks: Sequence[tuple[Stack, Amount]]) -> Density | None:
    blocks = [(stack.block, amount.weight) for stack, amount in stacks if stack.block]
    whole = sum(weight for _, weight in blocks)
    wide = sum(weight * block.wide / max(block.instructions, 1) for block, weight in blocks)
    others = sum(weight * (block.instructions - block.wide) for block, weight in blocks)
    if not whole:
        return None
    return Density(wide / whole, wide / whole < _LOW_DENSITY and others / whole > _LOOP_OVERHEAD)


def _splits(amounts: Iterable[tuple[Key, CodeClass, Amount]]) -> dict[Key, Split]:
    groups: dict[Key, list[tuple[CodeClass, Amount]]] = {}
    for key, code_class, amount in amounts:
        groups.setdefault(key, []).append((code_class, amount))
    splits = {key: Split(regroup(group)) for key, group in groups.items()}
    return dict(sorted(splits.items(), key=lambda item: -item[1].whole.weight))


def _process_keys(threads: Sequence[Process]) -> list[ProcessKey]:
    """Threads go under the last name of their main thread, if that was sampled."""
    names = {(t.host, t.pid): t.name for t in threads if t.pid == t.tid and t.pid > 0}
    return [ProcessKey(t.host.name, t.pid, names.get((t.host, t.pid), t.name)) for t in threads]


def _callers(
    stacks: Iterable[tuple[Stack, Amount]], wholes: Mapping[FunctionPart, Amount]
) -> dict[FunctionPart, Caller]:
    seen = regroup(((_code(s), caller), a) for s, a in stacks if (caller := _named_caller(s)))
    sure = regroup(
        (code, amount) for (code, caller), amount in seen.items() if not caller.uncertain
    )
    callers: dict[FunctionPart, Caller] = {}
    # Sure callers beat uncertain ones, unless they speak for only a few of the samples.
    for code, caller in seen:
        is_vouched = sure.get(code, NOTHING).weight >= _LEAST_SURE_SHARE * wholes[code].weight
        if not (is_vouched and caller.uncertain):
            callers.setdefault(code, Caller(caller.name, not is_vouched))
    return callers


def _named_caller(stack: Stack) -> Caller | None:
    for frame in stack.frames[1:]:
        if not is_nameless(frame.function):
            return Caller(frame.function.name, stack.uncertain)
    return None


def _spin_loop(stack: Stack) -> SpinLoop | None:
    """A yield loop spends its time in the calls it makes, so callers count too."""
    return next((SpinLoop(f.function, f.spin) for f in stack.frames if f.spin), None)
