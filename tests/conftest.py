import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from avxkit.host.perf import find_perf

pytest.register_assert_rewrite("tests.commands")

from tests.commands import BIN  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

os.environ["PATH"] = f"{BIN}:{os.environ['PATH']}:/usr/sbin"
# Some tests run perf themselves, and Ubuntu's wrapper may refuse this kernel.
if shutil.which("perf") and find_perf() != Path(shutil.which("perf")):
    os.environ["PATH"] = f"{find_perf().parent}:{os.environ['PATH']}"
# nohup and `&` ignore these. The commands that the tests signal inherit that, but no handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
# Some distributions set this for every login, and tests talk to loopback only.
os.environ.pop("DEBUGINFOD_URLS", None)
# These change what the commands print. readline sets COLUMNS, which pytest's workers inherit.
for name in ("COLUMNS", "NO_COLOR", "TERM"):
    os.environ.pop(name, None)
# Only the guest may load the scheduler, even where the tests run as root on a sched_ext kernel.
os.environ["AVXSCHED_LOADER"] = "/nonexistent"
# `avxprof clock` keeps its result under this. Nothing is there for fixtures that outlive a test.
os.environ["XDG_STATE_HOME"] = "/dev/null"


@pytest.fixture(autouse=True)
def _state_of_its_own(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a module's tests in one process, and all the guest's, so that it boots only once."""
    for item in items:
        in_guest = item.path.parent.name == "guest"
        item.add_marker(pytest.mark.xdist_group("guest" if in_guest else item.path.stem))
