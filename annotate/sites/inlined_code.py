"""Wide code that the compiler has inlined into a function which does much else."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from annotate.sites.calls import CallDecoder, RecordedCall
from avxprof.profile.model import Frame

# A function that is this wide may as well be marked whole.
_MOSTLY_WIDE = 0.8
# With this share of the wide samples on its own lines, a function holds the wide loop.
_HOLDS_THE_LOOP = 0.02


@dataclass(frozen=True)
class InlinedCall:
    call: RecordedCall
    leaves: frozenset[Frame]
    """The sampled instructions and calls of the inlined body."""


def inlined_wide_calls(
    decoder: CallDecoder, wide: Mapping[Frame, int], other: Mapping[Frame, int], is_entry: bool
) -> dict[Frame, InlinedCall]:
    """For the wide leaves of one function, the inlined call to mark in place of the function.

    An entry point, such as main, has no call that could be marked.
    """
    if not is_entry and _is_mostly_wide(sum(wide.values()), sum(other.values())):
        return {}
    chains = {leaf: tuple(decoder.inlined_calls(leaf)[::-1]) for leaf in (*wide, *other)}
    own, wide_under, other_under = (Counter[tuple[RecordedCall, ...]]() for _ in range(3))
    for leaf, chain in chains.items():
        own[chain] += wide.get(leaf, 0)
        for depth in range(len(chain) + 1):
            wide_under[chain[:depth]] += wide.get(leaf, 0)
            other_under[chain[:depth]] += other.get(leaf, 0)

    def is_the_wide_function(body: tuple[RecordedCall, ...]) -> bool:
        holds_loop = own[body] >= _HOLDS_THE_LOOP * wide_under[body]
        return holds_loop or (bool(body) and _is_mostly_wide(wide_under[body], other_under[body]))

    if is_the_wide_function(()):
        return {}
    # A few of the caller's instructions may be scheduled among the inlined ones.
    widest = max((body for body in wide_under if len(body) == 1), key=wide_under.__getitem__)
    found = {}
    for leaf in wide:
        chain = chains[leaf] or widest
        bodies = (chain[:depth] for depth in range(1, len(chain)))
        body = next(filter(is_the_wide_function, bodies), chain)
        leaves = frozenset(frame for frame, calls in chains.items() if calls[: len(body)] == body)
        found[leaf] = InlinedCall(body[-1], leaves)
    return found


def _is_mostly_wide(wide: int, other: int) -> bool:
    return wide >= _MOSTLY_WIDE * (wide + other)
