"""-p, other namespaces, other users, and --count."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import avxprof
from avxkit.host import processes
from avxkit.host.machine import paranoid_level
from fixtures import nginx
from fixtures.profiling import build_workload
from fixtures.toolchain import build_text
from tests.avxprof.recording.runs import (
    WITHOUT_PRIVILEGES,
    cpu_ticks,
    is_running,
    names,
    record,
    recording,
    sampled_stacks,
    stacks_in,
    started,
)
from tests.commands import BIN, run, wait_until

FOREVER = 600_000
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="the kernel allows this to root only")


def stop(recorder):
    recorder.send_signal(signal.SIGINT)
    assert recorder.wait() == 0, recorder.stderr.read()
    return avxprof.load()


def attach_before(script, *options):
    """Attach to a waiting shell, and then let it run a script and exit."""
    with (
        started("sh", "-c", f"read -r _; {script}", stdin=subprocess.PIPE) as shell,
        recording(*options, "-p", shell.pid) as recorder,
    ):
        shell.stdin.close()
        assert recorder.wait() == 0
    return avxprof.load()


def let_run(pid):
    enough = cpu_ticks(pid) + 4
    wait_until(lambda: cpu_ticks(pid) >= enough)


def test_attaching_to_nginx_samples_its_workers_across_a_reload(tmp_path):
    def workers():
        listing = subprocess.run(["ps", "-o", "pid=", "--ppid", str(master.pid)], stdout=-1)
        return set(map(int, listing.stdout.split()))

    def load_until_sampled(worker):
        enough = cpu_ticks(worker) + 3
        wait_until(lambda: site.fetch() and cpu_ticks(worker) >= enough)

    site = nginx.make_site(tmp_path / "site", workers=1, page_size=4 << 20)
    with nginx.serving(site, site.command()) as master:
        (first,) = workers()
        with recording("-p", master.pid) as recorder:
            load_until_sampled(first)
            master.send_signal(signal.SIGHUP)
            wait_until(lambda: first not in workers())
            (second,) = workers()
            load_until_sampled(second)
            profile = stop(recorder)
        assert is_running(master.pid)

    pids = (profile.processes[index].pid for index in profile.events["time"].processes)
    # Debian's nginx has no frame pointers: only DWARF gets from the cipher to here.
    whole = {
        pid
        for pid, stack in zip(pids, sampled_stacks(profile), strict=True)
        if {"SSL_write", "ngx_ssl_write", "main"} <= set(names(stack))
    }
    assert whole == {first, second}


def test_more_threads_than_perf_can_open_on_every_cpu(tmp_path):
    source = """
        #include <pthread.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(void) {
            pthread_t thread;
            pthread_attr_t small;
            pthread_attr_init(&small);
            pthread_attr_setstacksize(&small, 32768);
            for (int n = 0; n < 8400 / sysconf(_SC_NPROCESSORS_ONLN); n++)
                pthread_create(&thread, &small, (void *(*)(void *))pause, NULL);
            puts("ready");
            for (fflush(stdout);;);
        }
    """
    if os.geteuid() or os.cpu_count() < 2:
        pytest.skip("it takes two CPUs, and root for the locked memory")
    with started(build_text(tmp_path / "threads", source, "-pthread", "-w")) as process:
        process.stdout.readline()
        # Without a kept file, root would sample every CPU, which only a guest's test may do.
        profile, stderr = record(
            "--source=timer", "--keep-perf-data=/dev/null", "--duration", 1, "-p", process.pid
        )
    assert stacks_in(profile, "main") and "only the threads that exist now" in stderr


def test_attaching_ends_when_the_process_does(workload):
    assert stacks_in(attach_before(f"{workload} 30 wide"), "wide_loop")


def test_perf_stays_idle_after_an_attached_thread_has_exited(each_perf):
    script = """
import sys, threading, time
(thread := threading.Thread(target=sys.stdin.readline)).start()
print(flush=True), thread.join(), print(flush=True)
end = time.process_time() + 0.5
while time.process_time() < end: pass
print(flush=True), sys.stdin.read()
"""
    with started(BIN / "python", "-c", script, stdin=subprocess.PIPE) as target:
        target.stdout.readline()
        with recording("--no-bursts", "-p", target.pid) as recorder:
            (perf,) = processes.descendants(recorder.pid)
            print(file=target.stdin, flush=True)
            target.stdout.readline()
            before = sum(processes.cpu_ticks(perf))
            target.stdout.readline()
            ticks = sum(processes.cpu_ticks(perf)) - before
            profile = stop(recorder)
    assert ticks < 10 and profile.lost == 0
    assert sum(profile.events["time"].weights) == pytest.approx(0.5e9, rel=0.1)


@pytest.mark.parametrize("case", ["plain", "exits first", "perf cannot enter it"])
def test_a_process_in_another_mount_namespace(workload, tmp_path, case, each_perf):
    # From outside, its path leads to another program.
    Path("mount").mkdir()
    shutil.copy("/bin/true", "mount/app")
    inside = (
        f"mount -t tmpfs none mount && cp {workload} mount/app && exec mount/app {FOREVER} wide"
    )
    with started("unshare", "--map-root-user", "--mount", "sh", "-c", inside) as container:
        pid = int(container.stdout.readline())
        confined = case == "perf cannot enter it" and os.geteuid() == 0
        prefix = ["setpriv", "--bounding-set=-sys_admin,-sys_chroot"] if confined else []
        with recording("-p", pid, prefix=prefix) as recorder:
            let_run(pid)
            if case == "exits first":
                container.kill()
                recorder.wait()
            profile = stop(recorder)
    stack = stacks_in(profile, "wide_loop")[0]
    assert (stack.code_class, names(stack)[1:3]) == ("ymm", ["calls_wide", "main"])
    assert stack.frames[0].function.object.path == str(tmp_path / "mount/app")
    assert names(stack)[-1] == "_start" and Path("mount/app").exists()


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_a_program_that_was_upgraded_while_it_runs(tmp_path, build_id):
    program = build_workload(tmp_path / "app", f"-Wl,--build-id={build_id}")
    with started(program, FOREVER, "wide") as process:
        process.stdout.readline()
        program.unlink()
        shutil.copy("/bin/true", program)
        with recording("-p", process.pid) as recorder:
            let_run(process.pid)
            profile = stop(recorder)
    assert stacks_in(profile, "wide_loop")[0].code_class == "ymm"


def test_a_program_that_is_deleted_before_the_recording_ends(workload):
    shutil.copy(workload, "app")
    with recording("--source", "timer", "./app", FOREVER, "wide") as recorder:
        pid = int(recorder.stdout.readline())
        open_files = Path(f"/proc/{recorder.pid}/fd")
        wait_until(lambda: "/app\n" in subprocess.getoutput(f"ls -l {open_files}") + "\n")
        os.unlink("app")
        let_run(pid)
        recorder.terminate()
        recorder.wait()
    assert names(stacks_in(avxprof.load(), "wide_loop")[0])[1] == "calls_wide"


def test_without_privileges(workload, each_perf):
    command = [
        *WITHOUT_PRIVILEGES,
        BIN / "avxprof",
        "record",
        "--source=timer",
        workload,
        30,
        "wide",
    ]
    stderr = run(shutil.which("env"), *command).stderr
    profile = avxprof.load()
    assert profile.user_only == ("user-mode time" in stderr) == (paranoid_level() >= 2)
    assert list(profile.events) == ["time"]
    assert names(stacks_in(profile, "wide_loop")[0])[:3] == ["wide_loop", "calls_wide", "main"]


@needs_root
def test_count_is_exact_across_threads_and_forks_and_blind_to_others(workload):
    elsewhere = f"while :; do {workload} 1 count; done"
    with started("sh", "-c", elsewhere, stdout=subprocess.DEVNULL):
        command = ("env", workload, 20, "count", "wide")
        profile, stderr = record("--count", "counted,never_called", *command)
    assert profile.call_counts == {"counted": 3000, "never_called": 0}
    assert "counted: 3,000 calls" in stderr and not profile.user_only


@needs_root
def test_count_on_a_running_process_and_in_a_named_file(workload):
    profile = attach_before(f"{workload} 20 count wide", "--count", f"counted@{workload}")
    assert profile.call_counts == {"counted": 3000}


@needs_root
@pytest.mark.parametrize(("words", "counts"), [([], {"counted": 3000}), (["timeout", 60], {})])
def test_count_on_a_kernel_that_trades_counters_is_right_or_absent(workload, words, counts):
    as_if_old = "from avxkit.host import syscalls; syscalls.trades_counters = lambda: True"
    script = f"{as_if_old}; from avxprof.cli import main; main()"
    command = (*words, workload, 20, "count", "wide")
    stderr = run("python", "-c", script, "record", "--count", "counted", *command).stderr
    assert avxprof.load().call_counts == counts
    assert ("--count has no result" in stderr) == (not counts)
