"""scripts/with-perf-access, with a plain file for the sysctl and a sudo that works only once."""

import os
import signal
import subprocess

import pytest

from fixtures.cache import CHECKOUT
from tests.commands import wait_until


@pytest.fixture
def setting(tmp_path):
    (tmp_path / "paranoid").write_text("3\n")
    return tmp_path / "paranoid"


def start(setting, command):
    script = (CHECKOUT / "scripts/with-perf-access").read_text().replace("EUID != 0", "1")
    script = script.replace("/proc/sys/kernel/perf_event_paranoid", str(setting))
    sudo = setting.with_name("sudo")
    sudo.write_text('#!/bin/sh\nmkdir "$0.used" && exec "$@"\n')
    sudo.chmod(0o755)
    return subprocess.Popen(
        ["bash", "-c", script, "with-perf-access", "sh", "-c", command],
        env=os.environ | {"PATH": f"{sudo.parent}:{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_the_level_is_lowered_for_the_command_alone(setting):
    with start(setting, f"cat {setting}; exit 7") as run:
        assert run.stdout.read().endswith("\n2\n")
    assert (run.returncode, setting.read_text()) == (7, "3\n")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_the_level_comes_back_after_a_kill(setting, number):
    with start(setting, "echo running; exec sleep 60") as run:
        assert "running\n" in run.stdout
        assert setting.read_text() == "2\n"
        os.killpg(run.pid, number)
    assert wait_until(lambda: setting.read_text() == "3\n")
