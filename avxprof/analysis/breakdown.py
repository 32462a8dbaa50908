"""One event's samples, summed every way that the report shows them."""

from collections.abc import Iterable
from typing import NamedTuple

from avxprof.analysis import amounts
from avxprof.analysis.amounts import Amount, Sums, Weighed, regroup, tally, total
from avxprof.analysis.event_meanings import license_of
from avxprof.analysis.whereabouts import call_chain, own_lines
from avxprof.profile import model
from avxprof.profile.columns import Key, grouped
from avxprof.profile.model import BITS, Cause, CodeClass, Function, Profile, Samples

# A small SIMD loop can have one wide instruction beside two adds, a compare and a branch.
_LOW_DENSITY, _LOOP_OVERHEAD = 1 / 3, 4
_LEAST_SURE_SHARE = 0.1

Split = Sums[CodeClass]


class FunctionPart(NamedTuple):
    """The part of a function that is of one class. Timer samples can split one function."""

    function: Function
    code_class: CodeClass


class Caller(NamedTuple):
    name: str
    uncertain: bool


class Sampled:
    """What the samples of one FunctionPart say."""

    def __init__(self, stacks: Weighed, *, knows_packed: bool) -> None:
        self.license = max(license_of(stack) for stack, _ in stacks)
        code_class = stacks[0][0].code_class
        is_known = code_class in BITS or (code_class == "scalar" and knows_packed)
        self.widths = regroup((model.width_of(s) if is_known else None, a) for s, a in stacks)
        """In bits, or None where that is unknown."""
        self.amount = self.widths.whole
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
    def __init__(self, profile: Profile, samples: Samples) -> None:
        self.unit, self.knows_packed = samples.unit, profile.inspection is not None
        stacks = amounts.weighed(profile, samples)
        self.classes = regroup((stack.code_class, amount) for stack, amount in stacks)
        self.whole = self.classes.whole
        self.worth = amounts.effective_count(samples) / (self.whole.samples or 1)
        """What a sample is worth as evidence: 1 if all weigh the same, and else less."""
        scanned = ((stack, amount) for stack, amount in stacks if stack.code_class != "unscanned")
        self.licenses = regroup((license_of(stack), amount) for stack, amount in scanned)
        """Scanned samples, by the highest license that their code can ask for."""
        parts = grouped((FunctionPart(s.function, s.code_class), (s, a)) for s, a in stacks)
        self.sampled = {c: Sampled(own, knows_packed=self.knows_packed) for c, own in parts.items()}
        self.functions = regroup((code, own.amount) for code, own in self.sampled.items())
        unscanned = (item for item in self.functions.items() if item[0].code_class == "unscanned")
        self.unscanned_files = [(code.function.object, amount) for code, amount in unscanned]
        self.unscanned = regroup((model.unscanned_cause(f), a) for f, a in self.unscanned_files)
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
        self.hosts = _splits((who[p][0], (c, amount)) for (p, _, c), amount in rows.items())
        self.processes = _splits((who[p], (c, amount)) for (p, _, c), amount in rows.items())
        """By host, pid and name."""
        cpus = _splits(((who[p][0], cpu), (c, amount)) for (p, cpu, c), amount in rows.items())
        self.cpus = dict(sorted(cpus.items()))
        """By host and CPU, in order."""

    def share(self, amount: Amount) -> float:
        return amount.share_of(self.whole)

    def unscanned_share(self, cause: Cause) -> float:
        return self.share(self.unscanned.amount(cause))


def _splits(rows: Iterable[tuple[Key, tuple[CodeClass, Amount]]]) -> dict[Key, Split]:
    """From the heaviest down."""
    splits = ((key, regroup(group)) for key, group in grouped(rows).items())
    return dict(sorted(splits, key=lambda item: -item[1].whole.weight))


def _commonest_caller(stacks: Weighed, whole: Amount) -> Caller | None:
    """Of the nearest named ones. Sure callers win, unless they speak for only a few samples."""
    named = (
        (next((f for f in s.frames[1:] if not model.is_nameless(f.function)), None), s, amount)
        for s, amount in stacks
    )
    seen = regroup((Caller(f.function.name, s.uncertain), amount) for f, s, amount in named if f)
    sure = [caller for caller in seen if not caller.uncertain]
    if sure and seen.amount(*sure).weight >= _LEAST_SURE_SHARE * whole.weight:
        return sure[0]
    return next((Caller(caller.name, uncertain=True) for caller in seen), None)
