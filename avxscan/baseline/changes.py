"""What wide code an upgrade added, widened or removed."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from avxscan.baseline.side import Side
from avxscan.model import Function, library_name

_KINDS = ("added", "widened", "changed", "narrowed", "removed")


class Change(NamedTuple):
    kind: str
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
        for path in side.unseen_by(other, (function.object for function in side.scan.functions))
    ]
    before, after = (
        [f for f in s.scan.functions if f.object not in uncompared] for s in (old, new)
    )
    return Comparison(_changes(before, after), uncompared, _new_features(old, new))


def _new_features(old: Side, new: Side) -> dict[str, list[str]]:
    """A file with no old version is held against the old targets, unless those were left out."""
    if not old.features:
        return {}
    by_library: defaultdict[str, set[str]] = defaultdict(set)
    for path, names in old.features.items():
        by_library[library_name(path)].update(names)
    targets = (path for path, user in old.needed_by.items() if not user)
    in_targets = {name for path in targets for name in old.features[path]}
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
        waiting: defaultdict[Hashable, deque[Function]] = defaultdict(deque)
        for function in old:
            waiting[key(function)].append(function)
        unpaired = []
        for function in new:
            if None in (its_key := key(function)) or not waiting[its_key]:
                unpaired.append(function)
            elif kind := _difference(before := waiting[its_key].popleft(), function):
                changes.append(Change(kind, before, function))
        old, new = [function for queue in waiting.values() for function in queue], unpaired
    changes += [Change("added", None, function) for function in new]
    changes += [Change("removed", function, None) for function in old]
    return sorted(changes, key=lambda c: (_KINDS.index(c.kind), -c.function.ratio))


def _difference(old: Function, new: Function) -> str | None:
    before, after = ((bool(f.zmm), bool(f.ymm) and not f.zmm, f.license) for f in (old, new))
    if before != after:
        return "widened" if after > before else "narrowed"
    before_use, after_use = ((f.ymm, f.zmm, f.heavy, f.features) for f in (old, new))
    return "changed" if before_use != after_use else None
