"""Marked code runs on the AVX CPUs only, and a mark belongs to one thread of one program."""

import re
import signal
from collections import defaultdict

import pytest

from fixtures import nginx
from tests.commands import wait_until
from tests.guest.control import AVX_CPUS, SCALAR_CPUS
from tests.guest.workloads import busy, cpus_used, parse


def test_without_the_scheduler_marks_confine_nothing(scheduler, workloads):
    scheduler.stop()
    assert workloads.run("regions", 4, 100).marked_on_scalar > 0


@pytest.mark.parametrize(
    "rivals", [[], [busy("scalar", count=3), busy("undeclared"), busy("avx")]], ids=["idle", "busy"]
)
def test_no_marked_code_on_a_scalar_cpu_in_10000_regions(specialized, workloads, rivals):
    with workloads.crowded_by(*rivals):
        seen = workloads.run("regions", 4, 2500)
    assert (seen.regions, seen.slept) == (10_000, 1000)
    assert (seen.marked_on_avx, seen.marked_on_scalar) == (30_000, 0)
    assert seen.unmarked_on_scalar > 0


def test_marks_across_fork_exec_and_thread_exit(guest, specialized, workloads):
    lines = guest.run(workloads.path("lifecycle")).stdout.splitlines()
    assert dict(line.split(": ") for line in lines) == {
        "before any mark": "other",
        "after another thread marked and ended": "other",
        "marked": "avx",
        "new thread": "other",
        "forked child": "avx",
        "after exec": "other",
        "after a mark of no known type": "avx",
        "unmarked": "other",
        "after a plain yield": "avx",
    }


@pytest.mark.parametrize(
    ("kind", "allowed", "used"),
    [
        ("avx", {0, 3}, {3}),
        ("avx", {1}, {1}),
        ("scalar", {1, 2}, {1, 2}),
        ("scalar", {2}, {2}),
        ("undeclared", {0, 3}, {0, 3}),
    ],
)
def test_affinity_holds_and_wins_over_a_mark(specialized, workloads, kind, allowed, used):
    assert cpus_used(*workloads.crowd(busy(kind, allowed, count=4), seconds=0.3)) == used


def cpus_of_ssl_calls(guest, workloads, site, *launcher):
    probe = workloads.path("ssl_probe", "-shared", "-fPIC")
    with guest.running(*launcher, *site.command(), env={"LD_PRELOAD": str(probe)}) as server:
        listening = f":{site.port:04X} 00000000:0000 0A".encode()
        wait_until(lambda: listening in guest.read("/proc/net/tcp"), timeout=240)
        report = guest.run(*site.load_command(1, "-H", "Connection: close")).stdout
        calls = server.stop().stdout
    assert int(re.search(r"(\d+) requests in", report)[1]) > 0 and "Non-2xx" not in report
    cpus = defaultdict(set)
    for name, first, last in map(str.split, calls.splitlines()):
        cpus[name] |= {int(first), int(last)}
    return cpus


def test_nginx_serves_tls_with_its_marked_calls_confined(guest, specialized, workloads, tmp_path):
    site = nginx.make_site(tmp_path / "site", page_size=32 << 10)
    guest.put(site.folder)
    plain = cpus_of_ssl_calls(guest, workloads, site)
    assert plain["SSL_write"] & SCALAR_CPUS
    launcher = ("avxsched", "run", "--no-adaptive", "--wrap", ",".join(nginx.PAPER_CALLS), "--")
    marked = cpus_of_ssl_calls(guest, workloads, site, *launcher)
    assert set(marked) == set(nginx.PAPER_CALLS)
    assert set().union(*marked.values()) <= AVX_CPUS


def test_a_program_outlives_a_killed_loader_and_is_confined_again(guest, specialized, workloads):
    with guest.running(workloads.path("regions"), 4, 250, "/tmp/go") as program:
        program.wait_for("started")
        specialized.stop(signal.SIGKILL)
        assert specialized.state == "disabled"
        assert "not loaded" in guest.run("avxsched", "status").stdout
        specialized.start("--avx-cpus", "2")
        guest.write("/tmp/go", b"")
        seen = parse(program.wait())
    assert (seen.marked_on_avx, seen.marked_on_scalar) == (3000, 0)
