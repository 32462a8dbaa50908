"""`avxsched start` and `avxsched status`."""

import re
import subprocess
from contextlib import suppress
from functools import partial

import pytest

from fixtures.cache import CHECKOUT
from tests.commands import BIN, wait_until
from tests.guest.workloads import busy


def status_under(ask, workloads, *groups):
    with workloads.crowded_by(*groups):
        output = ask()
    return dict(re.split(r"  +", line) for line in output.stdout.splitlines()), output.stderr


def figures(text):
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*", text)]


def test_start_adds_smt_siblings_and_says_so(specialized):
    said = specialized.announcement
    assert "Adding CPU 3" in said
    assert "AVX CPUs: 2-3. Scalar CPUs: 0-1." in said


def test_status_shows_the_load_and_does_not_blame_spills(guest, specialized, workloads):
    as_a_user = partial(guest.run, "avxsched", "status")
    lines, advice = status_under(as_a_user, workloads, busy("avx"), busy("scalar", count=6))
    assert (lines["backend"], lines["AVX CPUs"], lines["scalar CPUs"]) == ("scx", "2-3", "0-1")
    assert figures(lines["AVX-core load"]) == pytest.approx([100, 50, 0, 50], abs=5)
    assert figures(lines["type changes"]) == [0]
    assert advice == ""


def test_status_says_when_there_are_too_few_avx_cores(specialized, workloads):
    lines, advice = status_under(specialized.status, workloads, busy("avx", count=5))
    assert figures(lines["AVX queue"]) == pytest.approx([3], abs=0.2)
    assert "too few AVX cores" in advice and "--avx-cpus" in advice


def test_status_shows_rates(specialized, workloads):
    lines, _ = status_under(specialized.status, workloads, busy("flipping", {0, 2}))
    # With both CPUs free for it, the thread moves at every mark.
    (changes,), (migrations,) = figures(lines["type changes"]), figures(lines["migrations"])
    assert changes > 1000 and migrations == pytest.approx(changes, rel=0.05)


def test_type_changes_are_counted_exactly(specialized, workloads):
    before = specialized.snapshot()
    workloads.run("regions", 2, 100)
    assert specialized.snapshot().since(before).total().type_changes == 400


def test_start_names_a_loaded_scheduler_and_the_lack_of_root(guest, specialized):
    said = guest.run("avxsched", "start", "--avx-cpus", "0", status=2).stderr
    assert "avxsched is already loaded" in said
    assert re.search(r"needs root.*sudo /\S+/avxsched start --avx-cpus 0", said)


def test_start_names_a_kernel_without_sched_ext_and_a_missing_loader(guest):
    hide = "mount -t tmpfs none /sys/kernel && mount -t tmpfs none /usr/local/bin"
    script = f"mount --make-rprivate / && {hide} && avxsched start"
    said = guest.run("unshare", "-m", "sh", "-c", script, root=True, status=2).stderr
    assert "has no sched_ext" in said and "`avxsched run` works without" in said
    assert "Its loader is not built" in said and "sudo make -C" in said


def test_the_loader_refuses_another_version_of_avxkit(guest):
    arguments = ("0.0.0", "[]", 0, 0, 0, 0)
    assert "After an upgrade" in guest.run("avxsched-loader", *arguments, status=2).stderr


def test_the_loader_says_why_the_kernel_stopped_the_scheduler(guest, scheduler):
    if scheduler.state != "enabled":
        scheduler.start("--avx-cpus", "2")
    guest.write("/proc/sysrq-trigger", b"S")
    ended = scheduler.loader.wait()
    assert ended.returncode == 2 and "stopped the scheduler: disabled by sysrq-S" in ended.stderr
    wait_until(lambda: scheduler.state == "disabled")


def test_systemd_starts_and_stops_the_installed_unit(guest, scheduler, tmp_path):
    scheduler.stop()
    install = ("install", f"DESTDIR={tmp_path}", f"AVXSCHED={BIN}/avxsched")
    subprocess.run(["make", "-s", "-C", CHECKOUT / "avxsched/scheduler", *install], check=True)
    (unit,) = tmp_path.rglob("avxsched.service")
    guest.write(f"/etc/systemd/system/{unit.name}", unit.read_bytes())
    guest.write("/etc/systemd/system/sysinit.target", b"[Unit]\n")
    guest.write("/etc/default/avxsched", b'AVXSCHED_OPTIONS="--avx-cpus 0-1"\n')
    # As process 1 of a container, which shares /run with the guest.
    container = ("unshare", "-p", "-f", "--mount-proc", "env", "container=test")
    with guest.running(
        *container, "/lib/systemd/systemd", f"--unit={unit.name}", root=True
    ) as init:
        wait_until(lambda: scheduler.state == "enabled" and is_serving(scheduler), timeout=240)
        assert scheduler.snapshot().avx_cpus == {0, 1}
        (pid,) = guest.read(f"/proc/{init.pid}/task/{init.pid}/children").split()
        guest.run("nsenter", "-t", int(pid), "-m", "-p", "systemctl", "stop", "avxsched", root=True)
        wait_until(lambda: scheduler.state == "disabled")
        guest.run("kill", "-KILL", int(pid), root=True)


def is_serving(scheduler):
    with suppress(OSError):
        return scheduler.snapshot()
