"""What ran: samples joined to the scan."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from avxkit.host.machine import Host
    from avxprof.importing.load import load
    from avxprof.profile.model import Frame, Function, Object, Process, Profile, Samples, Stack

__all__ = ["Frame", "Function", "Host", "Object", "Process", "Profile", "Samples", "Stack", "load"]


def __getattr__(name: str) -> object:
    # Not imported above, so that `avxprof run` starts without the importers.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "importing.load" if name == "load" else "profile.model"
    return getattr(import_module(f"{__name__}.{module}"), name)
