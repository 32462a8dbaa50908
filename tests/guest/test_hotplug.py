"""CPUs that go offline and come online. `specialized` fails a test that ejects the scheduler."""

from contextlib import contextmanager

from tests.guest.workloads import busy, cpus_used, parse


@contextmanager
def offline(guest, *cpus):
    def switch(value):
        for cpu in cpus:
            guest.write(f"/sys/devices/system/cpu/cpu{cpu}/online", value)

    try:
        switch(b"0")
        yield
    finally:
        switch(b"1")


def test_marked_code_stays_confined_while_cpus_come_and_go(guest, specialized, workloads):
    rivals = busy("scalar", count=3), busy("undeclared", {1}, count=2), busy("avx", count=2)
    with (
        workloads.crowded_by(*rivals),
        guest.running(workloads.path("regions"), 4, 500) as program,
    ):
        program.wait_for("started")
        with offline(guest, 1, 3):
            seen = parse(program.wait())
    assert (seen.marked_on_avx, seen.marked_on_scalar) == (6000, 0)
    assert cpus_used(*workloads.crowd(busy("avx", count=4), seconds=0.2)) == {2, 3}
    said = specialized.loader.wait_for("CPU 3 is online again.").stderr
    assert "CPU 1 went offline.\n" in said and "CPU 3 went offline.\n" in said


def test_losing_every_avx_cpu_is_said_and_starves_nobody(guest, specialized, workloads):
    with offline(guest, 2, 3):
        specialized.loader.wait_for("CPU 3 went offline. No AVX CPU is online")
        assert cpus_used(*workloads.crowd(busy("avx", count=2), seconds=0.2)) == {0, 1}
        assert "2-3 is offline, so marked code is not" in specialized.status().stderr
    assert workloads.run("regions", 4, 100).marked_on_scalar == 0


def test_a_cpu_that_was_offline_at_the_start_gets_scalar_work(guest, scheduler, workloads):
    scheduler.stop()
    with offline(guest, 1):
        scheduler.start("--avx-cpus", "2")
    scheduler.loader.wait_for("CPU 1 came online, and counts as a scalar CPU")
    assert 1 in cpus_used(*workloads.crowd(busy("scalar", count=2), seconds=0.2))
    scheduler.stop()
