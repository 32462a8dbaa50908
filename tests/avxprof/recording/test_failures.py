"""Each failure gives its status, its cause and its remedy, and spares the last profile."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from avxkit.console.errors import AvxkitError
from avxkit.host import perf
from avxprof.recording import call_counts, storage
from avxprof.recording.plan import RecordRequest
from fixtures.profiling import released_profile
from fixtures.toolchain import build_text
from tests.avxprof.recording.runs import started
from tests.commands import BIN, run, wait_until

# Runs a command as Docker's default seccomp profile does.
_WITHOUT_PERF_EVENTS = """
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int argc, char **argv) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {4, rules};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
    return argc < 2 || execv(argv[1], argv + 1);
}
"""


@pytest.fixture(autouse=True)
def _the_last_profile_survives(tmp_path):
    last = released_profile(1).read_bytes()
    (tmp_path / "avxprof.profile").write_bytes(last)
    yield
    assert (tmp_path / "avxprof.profile").read_bytes() == last
    assert not list(tmp_path.glob("*.old")) + list(tmp_path.glob("*avxkit*"))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["no-such-program"], 127, "command not found"),
        (["./avxprof.profile"], 126, "Permission denied"),
        ([], 125, "exactly one of"),
        (["-p", "1", "true"], 125, "exactly one of"),
        (["-p", "99999999"], 125, "no process 99999999"),
        (["--duration", "nan", "true"], 125, "--duration"),
        (["--duration", "5s", "true"], 125, "not a valid number of seconds"),
        (["-o", "nowhere/out", "touch", "ran"], 125, "cannot write nowhere/out"),
        (["-o", ".", "touch", "ran"], 125, "not a regular file"),
        (["--keep-perf-data", "avxprof.profile", "touch", "ran"], 125, "cannot hold both"),
        (["--count", "no_such_function", "touch", "ran"], 125, "no function no_such_function"),
        (["--source", "timer", "--lbr", "touch", "ran"], 125, "cannot use --lbr"),
    ],
)
def test_refusals(arguments, status, message):
    assert message in run("avxprof", "record", *arguments, status=status).stderr
    assert not Path("ran").exists()


def test_zero_samples_is_an_error_with_likely_causes():
    with started("sleep", 600) as sleeper:
        wait_until(lambda: "nanosleep" in Path(f"/proc/{sleeper.pid}/wchan").read_text())
        result = run("avxprof", "record", "--duration", 0.1, "-p", sleeper.pid, status=125)
    assert "no samples" in result.stderr and "idle" in result.stderr


def test_no_perf():
    result = run("avxprof", "record", "/bin/true", env={"PATH": BIN}, status=125)
    assert "perf is not on the PATH" in result.stderr and "linux-perf" in result.stderr


def test_perf_not_permitted(tmp_path, each_perf):
    confine = build_text(tmp_path / "confine", _WITHOUT_PERF_EVENTS)
    result = run(confine, BIN / "avxprof", "record", "touch", "ran", status=125)
    assert "not permitted" in result.stderr and not Path("ran").exists()
    assert "--cap-add" in result.stderr or "sysctl" in result.stderr


@pytest.mark.parametrize(("system_wide", "level"), [(False, 2), (True, 0)])
def test_a_paranoid_kernel_gets_the_sysctl_that_is_enough(monkeypatch, system_wide, level):
    monkeypatch.setattr(perf, "paranoid_level", lambda: 4)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    error = perf.perf_failure("perf_event_paranoid setting is 4", system_wide=system_wide)
    assert f"sysctl kernel.perf_event_paranoid={level}" in str(error)


def test_perf_gets_half_of_the_free_disk_at_most(monkeypatch):
    def limit(free_megabytes, asked=None):
        usage = shutil.disk_usage(".")._replace(free=free_megabytes << 20)
        monkeypatch.setattr(shutil, "disk_usage", lambda _folder: usage)
        request = RecordRequest(Path("out"), keep_perf_data=Path("raw"), max_megabytes=asked)
        return storage.size_limit(request) >> 20

    assert (limit(1000), limit(1000, asked=10), limit(1000, asked=900)) == (500, 10, 500)
    with pytest.raises(AvxkitError, match="only 5 MB is free"):
        limit(5)


@pytest.mark.parametrize("refusals", [2, 10**6])
def test_a_probe_that_is_still_in_use_costs_no_recording(monkeypatch, capsys, refusals):
    attempts = []

    def tell_kernel(_tracefs, definition):
        attempts.append(definition)
        if len(attempts) <= refusals:
            raise OSError(errno.EBUSY, "busy")

    monkeypatch.setattr(call_counts, "_tell_kernel", tell_kernel)
    monkeypatch.setattr(call_counts, "_REMOVAL_SECONDS", 60 if refusals == 2 else 0)
    call_counts._remove(Path(), "group/p0")
    assert set(attempts) == {"-:group/p0"}
    assert ("group/p0 is still defined" in capsys.readouterr().err) == (refusals > 2)


def test_no_profile_yet():
    result = run("avxprof", "flame", "-i", "absent", status=2)
    assert "avxprof record" in result.stderr
