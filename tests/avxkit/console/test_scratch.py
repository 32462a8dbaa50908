import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.commands import BIN, run

HOLD = """
import sys
from avxkit.console.scratch import temporary_folder
with temporary_folder() as folder:
    (folder / "closed").mkdir()
    (folder / "closed" / "link").symlink_to(sys.argv[1])
    (folder / "closed").chmod(0o500)
    print(folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def place(tmp_path, monkeypatch):
    (place := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(place))
    return place


@contextmanager
def holder(linked="/nonexistent"):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([BIN / "python", "-c", HOLD, linked], **pipes) as process:
        yield process, Path(process.stdout.readline().strip())


@pytest.mark.parametrize("command", ["avxscan", "avxprof", "annotate", "avxsched"])
def test_any_command_clears_the_folders_of_dead_runs_and_no_others(place, tmp_path, command):
    (precious := tmp_path / "precious").mkdir()
    (precious / "file").touch()
    with holder() as (_, in_use), holder(precious) as (killed, left):
        killed.send_signal(signal.SIGKILL)
        killed.wait()
        assert left.is_dir()
        run(command, "--version")
        assert in_use.is_dir() and not left.exists() and (precious / "file").exists()
    assert not os.listdir(place)


def test_a_name_that_someone_else_has_taken_is_neither_used_nor_cleared(place, tmp_path):
    (theirs := tmp_path / "theirs" / "work").mkdir(parents=True)
    theirs.with_suffix(".lock").touch()
    (place / f"avxkit-{os.geteuid()}").symlink_to(theirs.parent)
    with holder() as (_, folder):
        run("avxscan", "--version")
        assert folder.is_dir() and folder.resolve().is_relative_to(place)
    assert sorted(os.listdir(theirs.parent)) == ["work", "work.lock"]
    assert len(os.listdir(place)) == 1
