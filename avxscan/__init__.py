"""What a binary holds: its functions, ranked by wide vector instructions."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from avxkit.console.errors import AvxkitError
    from avxscan.model import Finding, Function, Object, Scan
    from avxscan.scanner import scan

__all__ = ["AvxkitError", "Finding", "Function", "Object", "Scan", "scan"]


def __getattr__(name: str) -> object:
    # Not imported above, so that __main__ can pause the garbage collector for its imports.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from avxscan import scanner

    return getattr(scanner, name)
