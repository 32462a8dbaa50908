"""What `record` does to the files that it is told to write."""

import os
import stat
import subprocess
import zipfile
from pathlib import Path

import pytest

import avxprof
from fixtures.profiling import released_profile
from tests.avxprof.recording.runs import record, sampled_stacks, stacks_in, started
from tests.commands import run

PROFILE, PREVIOUS = Path("avxprof.profile"), Path("avxprof.profile.old")
EARLIER = released_profile(1).read_bytes()


def attributes(path):
    status = os.stat(path)
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def test_the_previous_profile_is_kept_and_a_new_raw_file_is_private(workload):
    PROFILE.write_bytes(EARLIER)
    profile, _ = record("--keep-perf-data", "raw.data", workload, 20, "wide")
    assert PREVIOUS.read_bytes() == EARLIER
    assert attributes("raw.data")[0] == 0o600
    assert sampled_stacks(avxprof.load("raw.data")) == sampled_stacks(profile)


@pytest.mark.parametrize(
    ("options", "victim"),
    [
        (["-o", "main.c"], "main.c"),
        (["-o", "app.jar"], "app.jar"),
        (["--keep-perf-data", "main.c"], "main.c"),
        (["-o", "new", "--keep-perf-data", PROFILE], PROFILE),
        ([], PREVIOUS),
    ],
)
def test_a_file_of_another_kind_is_refused_before_the_command_runs(options, victim):
    PROFILE.write_bytes(EARLIER)
    if victim == PREVIOUS:
        PREVIOUS.write_text("notes\n")
    Path("main.c").write_text("int main;\n")
    with zipfile.ZipFile("app.jar", "w") as jar:
        jar.writestr("META-INF/MANIFEST.MF", "")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    stderr = run("avxprof", "record", *options, "touch", "ran", status=125).stderr
    assert f"{victim} exists and is not" in stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_file_that_the_command_makes_under_that_name_is_not_replaced(workload):
    script = f"{workload} 20 wide; echo result > out"
    run("avxprof", "record", "--keep-perf-data", "out", "sh", "-c", script, status=125)
    assert Path("out").read_text() == "result\n"


def test_replaced_files_keep_their_mode_and_owner_and_links_are_followed(workload):
    raw, real = Path("raw.data"), Path("real")
    raw.write_bytes(b"PERFILE2")
    real.write_bytes(EARLIER)
    PROFILE.symlink_to(real)
    for path in (raw, real):
        path.chmod(0o640)
        if os.geteuid() == 0:
            os.chown(path, 1234, 5678)
    before = attributes(real)
    record("--keep-perf-data", raw, workload, 20, "wide")
    assert [attributes(path) for path in (raw, real, PREVIOUS)] == [before] * 3
    assert PROFILE.is_symlink() and stacks_in(avxprof.load([raw, real]), "wide_loop")


def test_neither_stack_memory_nor_a_private_profile_goes_where_everyone_can_read(workload):
    (raw := Path("raw.data")).touch()
    for path in (PROFILE, PREVIOUS):
        path.write_bytes(EARLIER)
    for path, mode in ((PROFILE, 0o600), (PREVIOUS, 0o644), (raw, 0o644)):
        path.chmod(mode)
    record("--keep-perf-data", raw, workload, 20, "wide")
    assert [attributes(path)[0] for path in (PROFILE, PREVIOUS, raw)] == [0o600] * 3


def test_pipes_are_written_to(workload):
    for pipe in ("out", "raw"):
        os.mkfifo(pipe)
    with (
        started("sh", "-c", "exec cat out >out.copy") as first,
        started("sh", "-c", "exec cat raw >raw.copy") as second,
    ):
        options = ("-o", "out", "--keep-perf-data", "raw")
        run("avxprof", "record", *options, workload, 20, "wide", stdin=subprocess.DEVNULL)
        assert first.wait() == second.wait() == 0
    for pipe in ("out", "raw"):
        assert Path(pipe).is_fifo() and not Path(f"{pipe}.old").exists()
        assert stacks_in(avxprof.load(f"{pipe}.copy"), "wide_loop")


def test_a_device_is_written_to(workload):
    controller, terminal = os.openpty()
    with started("cat", stdin=controller, stdout=subprocess.DEVNULL):
        run("avxprof", "record", "-o", os.ttyname(terminal), workload, 20, "wide")
    assert Path(os.ttyname(terminal)).is_char_device() and not os.listdir()
    os.close(controller)
    os.close(terminal)
