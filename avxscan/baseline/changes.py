"""What wide code an upgrade added, widened or removed."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from avxscan.baseline.side import Side
from avxscan.model import Function, library_name

ChangeKind = Literal["added", "widened", "changed", "narrowed", "removed"]
CHANGE_KINDS: tuple[ChangeKind, ...] = ("added", "widened", "changed", "narrowed", "removed")


class Change(NamedTuple):
    kind: ChangeKind
    old: Function | None
    new: Function | None

    @property
    def function(self) -> Function:
        """The newest version."""
        function = self.new or self.old
        assert function
        return function

    @property
    def new_features(self) -> list[str]:
        """Those that a function of both versions did not need before."""
        if not (self.old and self.new):
            return []
        return [name for name in self.new.features if name not in self.old.features]


class Comparison(NamedTuple):
    changes: list[Change]
    uncompared: list[str]
    """The paths of files with wide code that one side left out, or could not scan."""
    new_features: dict[str, list[str]]
    """By file, the CPU features that it uses and its old version did not."""


def _name(function: Function) -> str | None:
    return function.name if function.symbol else None


# From the surest sign that two functions are one to the weakest. A None never matches.
_KEYS: tuple[Callable[[Function], tuple[Hashable, ...]], ...] = (
    lambda f: (library_name(f.object), _name(f), f.fingerprint),
    lambda f: (library_name(f.object), _name(f), f.member or ""),
    lambda f: (_name(f), f.fingerprint),
    lambda f: (_name(f),),
    lambda f: (library_name(f.object), f.fingerprint),
    lambda f: (f.fingerprint,),
)


def compare(old: Side, new: Side) -> Comparison:
    uncompared = [
        path
        for side, other in ((old, new), (new, old))
        for path in side.unseen_by(other, (function.object for function in side.functions))
    ]
    before, after = ([f for f in s.functions if f.object not in uncompared] for s in (old, new))
    return Comparison(_changes(before, after), uncompared, _new_features(old, new))


def _new_features(old: Side, new: Side) -> dict[str, list[str]]:
    """A file with no old version is held against the old targets, unless those were left out."""
    if not old.features:
        return {}
    by_library: defaultdict[str, set[str]] = defaultdict(set)
    for path, names in old.features.items():
        by_library[library_name(path)].update(names)
    in_targets = {
        n for path, names in old.features.items() if not old.needed_by[path] for n in names
    }
    unseen = set(new.unseen_by(old, new.features))
    added = {
        path: sorted(set(names) - by_library.get(library_name(path), in_targets))
        for path, names in new.features.items()
        if path not in unseen
    }
    return {path: names for path, names in added.items() if names}


def _changes(old: Sequence[Function], new: Sequence[Function]) -> list[Change]:
    """The functions whose wide code differs. A nameless one is known only by its fingerprint."""
    changes = []
    for key in _KEYS:
        pairs, old, new = _pair(old, new, key)
        changes += [Change(kind, *pair) for pair in pairs if (kind := _difference(*pair))]
    changes += [Change("added", None, function) for function in new]
    changes += [Change("removed", function, None) for function in old]
    return sorted(changes, key=lambda c: (CHANGE_KINDS.index(c.kind), -c.function.ratio))


def _pair(
    old: Sequence[Function],
    new: Sequence[Function],
    key: Callable[[Function], tuple[Hashable, ...]],
) -> tuple[list[tuple[Function, Function]], list[Function], list[Function]]:
    """The pairs with equal keys, then what is left of `old` and of `new`."""
    waiting: defaultdict[Hashable, deque[Function]] = defaultdict(deque)
    for function in old:
        waiting[key(function)].append(function)
    pairs, unpaired = [], []
    for function in new:
        if None not in (its_key := key(function)) and waiting[its_key]:
            pairs.append((waiting[its_key].popleft(), function))
        else:
            unpaired.append(function)
    return pairs, [function for queue in waiting.values() for function in queue], unpaired


def _difference(old: Function, new: Function) -> ChangeKind | None:
    before, after = ((bool(f.zmm), bool(f.ymm) and not f.zmm, f.license) for f in (old, new))
    if before != after:
        return "widened" if after > before else "narrowed"
    before_use, after_use = ((f.ymm, f.zmm, f.heavy, f.features) for f in (old, new))
    return "changed" if before_use != after_use else None
