"""What ran: samples joined to the scan."""

from avxkit.host.machine import Host
from avxprof.importing.load import load
from avxprof.profile.model import Frame, Function, Object, Process, Profile, Samples, Stack

__all__ = ["Frame", "Function", "Host", "Object", "Process", "Profile", "Samples", "Stack", "load"]
