"""One event's samples, summed every way that the report shows them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from avxprof.analysis.amounts import Amount, Key, Weighed, grouped, regroup, tally, total, weighed
from avxprof.analysis.event_meanings import license_of
from avxprof.analysis.whereabouts import call_chain, own_lines
from avxprof.profile import model
from avxprof.profile.model import BITS, Cause, CodeClass, Function, Profile, Samples

# A small SIMD loop can have one wide instruction beside two adds, a compare and a branch.
_LOW_DENSITY, _LOOP_OVERHEAD = 1 / 3, 4
_LEAST_SURE_SHARE = 0.1


class Split(dict[CodeClass, Amount]):
    """Some samples, by class."""

    @property
    def whole(self) -> Amount:
        return total(self.values())

    def amount(self, *classes: CodeClass) -> Amount:
        return total(self[code_class] for code_class in classes if code_class in self)

    def share(self, *classes: CodeClass) -> float:
        return self.amount(*classes).share_of(self.whole)


class FunctionPart(NamedTuple):
    """The part of a function that is of one class. Timer samples can split one function."""

    function: Function
    code_class: CodeClass


class Caller(NamedTuple):
    name: str
    uncertain: bool


class Sampled:
    """What the samples of one FunctionPart say. Mappings run from the heaviest down."""

    def __init__(self, stacks: Weighed, *, knows_packed: bool) -> None:
        self.amount = total(amount for _, amount in stacks)
        self.license = max(license_of(stack) for stack, _ in stacks)
        code_class = stacks[0][0].code_class
        is_known = code_class in BITS or (code_class == "scalar" and knows_packed)
        self.widths = regroup((model.width_of(s) if is_known else None, a) for s, a in stacks)
        """In bits, or None where that is unknown."""
        self.caller = _commonest_caller(stacks, self.amount)
        wide = stacks if code_class in BITS else []
        self.callers = regroup((chain, a) for s, a in wide if (chain := call_chain(s)).calls)
        self.lines = regroup((lines, a) for s, a in wide if (lines := own_lines(s.frames[0])))
        """By a line, and then each call by which it was inlined."""
        blocks = [(stack.block, amount.weight) for stack, amount in stacks if stack.block]
        whole = sum(weight for _, weight in blocks)
        dense = sum(weight * block.wide / block.instructions for block, weight in blocks)
        others = sum(weight * (block.instructions - block.wide) for block, weight in blocks)
        self.density = dense / whole if whole else None
        """The share of wide instructions in the sampled blocks, where those were recorded."""
        self.is_sparse = dense < _LOW_DENSITY * whole and others > _LOOP_OVERHEAD * whole


class Breakdown:
    """Mappings run from the heaviest down, but `cpus`, which is in order."""

    def __init__(self, profile: Profile, samples: Samples) -> None:
        self.unit, self.knows_packed = samples.unit, profile.inspection is not None
        stacks = weighed(profile, samples)
        self.classes = Split(regroup((stack.code_class, amount) for stack, amount in stacks))
        squares = sum(weight * weight for weight in samples.weights) * len(samples.weights)
        self.worth = self.classes.whole.weight**2 / squares if squares else 1.0
        """What a sample is worth as evidence, by Kish: 1 if all weigh the same, and else less."""
        scanned = (pair for pair in stacks if pair[0].code_class != "unscanned")
        self.licenses = regroup((license_of(stack), amount) for stack, amount in scanned)
        """Scanned samples, by the highest license that their code can ask for."""
        leaves = (FunctionPart(stack.frames[0].function, stack.code_class) for stack, _ in stacks)
        parts = grouped(zip(leaves, stacks, strict=True))
        self.sampled = {c: Sampled(own, knows_packed=self.knows_packed) for c, own in parts.items()}
        self.functions = regroup((code, own.amount) for code, own in self.sampled.items())
        self.unscanned = regroup(
            (model.unscanned_cause(code.function.object), amount)
            for code, amount in self.functions.items()
            if code.code_class == "unscanned"
        )
        packed = total(amount for stack, amount in stacks if stack.is_packed)
        self.xmm_share = self.share(packed) if self.knows_packed else None
        # A yield loop spends its time in the calls it makes, so callers count too.
        spins = ((next((f for f in s.frames if f.spin), None), a) for s, a in stacks)
        self.spin_loops = regroup(((f.function, f.spin), amount) for f, amount in spins if f)
        self.uncertain = total(amount for stack, amount in stacks if stack.uncertain)
        self.cut_short = total(amount for stack, amount in stacks if model.is_cut_short(stack))

        classes = map([stack.code_class for stack in profile.stacks].__getitem__, samples.stacks)
        rows = tally(zip(samples.processes, samples.cpus, classes, strict=True), samples.weights)
        # Threads go under the last name of their main thread, if that was sampled.
        names = {(t.host, t.pid): t.name for t in profile.processes if t.pid == t.tid and t.pid > 0}
        who = [(t.host.name, t.pid, names.get((t.host, t.pid), t.name)) for t in profile.processes]
        self.processes = _splits((who[p], (c, amount)) for (p, _, c), amount in rows.items())
        """By host, pid and name."""
        cpus = _splits(((who[p][0], cpu), (c, amount)) for (p, cpu, c), amount in rows.items())
        self.cpus = dict(sorted(cpus.items()))
        """By host and CPU."""

    def share(self, amount: Amount) -> float:
        return amount.share_of(self.classes.whole)

    def share_in(self, code: FunctionPart) -> float:
        return self.share(self.functions.get(code, Amount()))

    def unscanned_share(self, cause: Cause) -> float:
        return self.share(self.unscanned.get(cause, Amount()))


def _splits(amounts: Iterable[tuple[Key, tuple[CodeClass, Amount]]]) -> Mapping[Key, Split]:
    splits = ((key, Split(regroup(group))) for key, group in grouped(amounts).items())
    return dict(sorted(splits, key=lambda item: -item[1].whole.weight))


def _commonest_caller(stacks: Weighed, whole: Amount) -> Caller | None:
    """Of the nearest named ones. Sure callers win, unless they speak for only a few samples."""
    named = (
        (next((f for f in s.frames[1:] if not model.is_nameless(f.function)), None), s, amount)
        for s, amount in stacks
    )
    seen = regroup((Caller(f.function.name, s.uncertain), amount) for f, s, amount in named if f)
    sure = [caller for caller in seen if not caller.uncertain]
    if sure and total(map(seen.__getitem__, sure)).weight >= _LEAST_SURE_SHARE * whole.weight:
        return sure[0]
    return next((Caller(caller.name, uncertain=True) for caller in seen), None)
