"""A core's frequency under each license, and the published figures that estimates rest on."""

from typing import NamedTuple

import click

_SLOWEST_GHZ, _FASTEST_GHZ = 0.1, 10.0


class Frequencies(NamedTuple):
    """In GHz. Index it by license."""

    l0: float
    l1: float
    l2: float

    def __str__(self) -> str:
        return ",".join(f"{ghz:g}" for ghz in self)


# All-core turbo of the Xeon Gold 6130 that Gottschlag and Bellosa measured.
PAPER_FREQUENCIES = Frequencies(2.8, 2.4, 1.9)
# A pair of marks took 400 to 500 ns under their scheduler.
PAPER_PAIR_NS = 450
# How long a core stays slow after wide code, as Travis Downs measured on a Xeon W-2104.
RECOVERY_SECONDS = 680e-6


def parse_ghz(text: str) -> Frequencies:
    """For a Click option's `type`, which reports the error as bad usage."""
    advice = f"Give three frequencies, as in {PAPER_FREQUENCIES}; `avxprof clock` measures them."
    try:
        l0, l1, l2 = map(float, text.lower().strip().removesuffix("ghz").split(","))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not L0,L1,L2. {advice}") from None
    if not all(_SLOWEST_GHZ <= ghz <= _FASTEST_GHZ for ghz in (l0, l1, l2)):
        limits = f"{_SLOWEST_GHZ:g} to {_FASTEST_GHZ:g} GHz"
        raise click.BadParameter(f"{text!r} is outside {limits}. {advice}")
    if not l0 >= l1 >= l2:
        raise click.BadParameter(f"{text!r} rises, but a higher license is never faster. {advice}")
    return Frequencies(l0, l1, l2)
