"""Counts, lists, shares and durations as text."""

from collections.abc import Iterable

_TIME_UNITS = ((1e9, "s"), (1e6, "ms"), (1e3, "us"), (1, "ns"))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def examples(names: Iterable[str], most: int = 3) -> str:
    every = list(dict.fromkeys(names))
    rest = len(every) - most
    return ", ".join(every[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def percent(share: float) -> str:
    """Never rounds a little to none, or most to all."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def time_unit(nanoseconds: float) -> tuple[float, str]:
    """The unit that suits a duration, as its nanoseconds and its symbol."""
    return next((unit for unit in _TIME_UNITS if nanoseconds >= unit[0]), _TIME_UNITS[-1])


def describe_duration(nanoseconds: float) -> str:
    scale, unit = time_unit(nanoseconds)
    value = nanoseconds / scale
    return f"{value:.{1 if value < 10 else 0}f} {unit}"
