"""No signal leaves perf running, raw data on the disk, or a temporary folder."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from avxkit.host.processes import descendants
from tests.avxprof.recording.runs import cpu_ticks, is_running, recording, started
from tests.commands import BIN, wait_until

SIGNALS = [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
FOREVER = 600_000


@pytest.fixture(autouse=True)
def _temporary_files_in_sight(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))


@pytest.mark.parametrize("number", SIGNALS)
def test_while_recording(workload, number):
    with recording("--keep-perf-data", "raw.data", workload, FOREVER, "wide") as recorder:
        pid = int(recorder.stdout.readline())
        (perf,) = set(descendants(recorder.pid)) - {pid}
        wait_until(lambda: cpu_ticks(pid) > 2)
        recorder.send_signal(number)
        recorder.wait()
        if number == signal.SIGKILL:
            os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not is_running(perf))
    if number == signal.SIGKILL:
        assert not [path for path in Path().rglob("*") if path.is_file()]
    else:
        assert sorted(map(str, Path().rglob("*"))) == ["avxprof.profile", "raw.data", "tmp"]


@pytest.mark.parametrize("number", SIGNALS)
def test_while_counting(number):
    with (
        started("sleep", 600) as target,
        started(BIN / "avxprof", "stat", "-p", target.pid) as counter,
    ):
        assert counter.stderr.readline().startswith("Counting")
        helpers = descendants(counter.pid)
        assert helpers
        counter.send_signal(number)
        counter.wait()
        wait_until(lambda: not any(map(is_running, helpers)))
    assert not os.listdir("tmp")


@pytest.mark.parametrize("number", SIGNALS)
def test_while_a_slow_perf_runs(tmp_path, monkeypatch, number):
    Path("perf").write_text("#!/bin/sh\nsleep 600 & echo $$ $! >> pids; wait\n")
    Path("perf").chmod(0o755)
    (pids := Path("pids")).touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with started(BIN / "avxprof", "doctor") as process:
        wait_until(lambda: pids.read_text().count("\n") == 1)
        process.send_signal(number)
        assert process.wait(60) == -number
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))
    assert not os.listdir("tmp")


def test_a_signal_that_arrives_in_a_finalizer_is_not_lost():
    script = """
import os, signal, time
from avxkit.console.signals import Stopped, raise_on_stop_signals
class Doomed:
    def __del__(self): os.kill(os.getpid(), signal.SIGTERM); time.sleep(1)
raise_on_stop_signals()
try: Doomed(); time.sleep(30)
except Stopped as stop: print(stop.signal_number)
"""
    assert subprocess.check_output([BIN / "python", "-c", script]) == b"15\n"
