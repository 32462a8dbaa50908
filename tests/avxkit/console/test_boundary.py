"""What every command does when it is stopped, or cannot write its output."""

import os
import resource
import signal
import subprocess
import sys

import pytest

from fixtures.cache import CHECKOUT
from tests.commands import BIN

PROFILE = CHECKOUT / "fixtures/profiling/version-1.avxprof"
COMMANDS = [
    ["avxscan", "--no-deps", "--format", "csv", "/bin/sh"],
    ["avxscan", "--no-deps", "--format", "json", "/bin/sh"],
    ["avxprof", "report", "-i", PROFILE],
    ["avxprof", "flame", "-i", PROFILE],
    ["avxprof", "export", "-i", PROFILE],
    ["annotate", "--call", "f"],
    ["avxsched", "status"],
    ["avxsched", "--help"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: " ".join(map(str, words[:2])))
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_is_cut_short_is_a_failure(tmp_path, command, unbuffered):
    (tmp_path / "main.c").write_text("void f(void);\nint main(void)\n{\n    f();\n}\n")
    with (tmp_path / "result").open("w") as stdout:
        result = subprocess.run(
            [BIN / command[0], *command[1:]],
            cwd=tmp_path,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)),
        )
    assert result.returncode == 2
    assert result.stderr.endswith(f"standard output ({tmp_path}/result): File too large\n")


def test_a_full_stderr_does_not_change_the_status():
    with open("/dev/full", "w") as full:
        assert subprocess.run([BIN / "avxscan", "/nonexistent"], stderr=full).returncode == 2


STOPPED_TWICE = """
import click, signal, sys
from avxkit.console.boundary import run
from avxkit.console.signals import uninterrupted

@click.command()
@click.argument("number", type=int)
def command(number):
    try:
        with uninterrupted():
            signal.raise_signal(number)
            print("finished", flush=True)
        print("went on", flush=True)
    finally:
        signal.raise_signal(number)
        print("cleaned up", flush=True)

signal.signal(int(sys.argv[1]), signal.SIG_DFL)
run(command)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_command_cleans_up_and_dies_of_the_signal(number):
    result = subprocess.run(
        [sys.executable, "-c", STOPPED_TWICE, str(int(number))], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (-number, "finished\ncleaned up\n")
