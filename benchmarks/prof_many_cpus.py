"""`avxprof record -p` on a process with 2,000 threads, in an emulated machine with 64 CPUs.

All 64 CPUs share one slow emulated clock, so the load is light and the timer is slowed down. This
shows that samples and trials reach old and new threads on many CPUs, and gives no timing.
"""

import signal
import tempfile
from pathlib import Path

import avxprof
from fixtures.guest.disk import build_disk
from fixtures.guest.kernel import fetch_kernel
from fixtures.guest.machine import booted
from fixtures.toolchain import build_text

# Each thread makes bursts for a moment now and then. SIGUSR1 starts one more, which runs `later`.
SOURCE = """
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static volatile int is_ready;
__attribute__((noipa)) void sip(void) { __asm__("vmulps %ymm0, %ymm0, %ymm0; vzeroupper"); }
__attribute__((noipa)) void work(void) {
    for (int round = 0; round < 200 * is_ready; round++) {
        sip();
        for (volatile int i = 0; i < 10000; i++);
    }
}
static void *serve(void *unused) {
    while (!usleep(rand() % 1000000000)) work();
    return unused;
}
static void *later(void *unused) {
    for (int round = 0; round < 10; round++) work();
    return unused;
}
int main(void) {
    pthread_t thread;
    pthread_attr_t small;
    sigset_t go = {0};
    sigaddset(&go, SIGUSR1);
    sigprocmask(SIG_BLOCK, &go, NULL);
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 32768);
    for (int n = 0; n < 2000; n++)
        if (pthread_create(&thread, &small, serve, NULL)) return 1;
    puts("ready");
    fflush(stdout);
    is_ready = sigwaitinfo(&go, NULL) > 0;
    sleep(4);
    pthread_create(&thread, &small, later, NULL);
    pause();
}
"""
OPTIONS = ("--no-clock", "--rate=97", "--stack-bytes=2048", "--duration=12", "-o/tmp/profile")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        program = build_text(folder / "threads", SOURCE, "-O1", "-pthread")
        build_disk(folder / "disk", [])
        # Without lpj=, each CPU times its delay loop at boot, which takes minutes in all.
        machine = booted(fetch_kernel("oldest"), folder / "disk", folder, "64", "lpj=4000000")
        with machine as guest, guest.running(guest.put(program), root=True) as server:
            server.wait_for("ready")
            with guest.running(
                "avxprof", "record", *OPTIONS, "-p", server.pid, root=True
            ) as recorder:
                recorder.wait_for("Sampling")
                guest.ask("send_signal", server.pid, signal.SIGUSR1)
                while (output := recorder.output(after=60)).returncode is None:
                    pass
            print(output.stderr)
            (folder / "profile").write_bytes(guest.read("/tmp/profile"))
        profile = avxprof.load(folder / "profile")
    if not (profile.bursts and profile.bursts.trials):
        raise SystemExit(f"No trials ran, because {profile.bursts_obstacle}.")
    trials = profile.bursts.trials
    names = ", ".join(row.function.name for row in profile.bursts.functions)
    threads, cpus = (len(set(getattr(profile.bursts.samples, c))) for c in ("processes", "cpus"))
    print(
        f"Emulated: {len(trials.rows):,} trials found {names} in {threads} threads on {cpus} CPUs."
    )
    timer = profile.events["time"]
    callers = [{frame.function.name for frame in profile.stacks[i].frames} for i in timer.stacks]
    print(
        f"{len(callers):,} samples, with {profile.lost:,} lost, stand for "
        f"{sum(timer.weights) / 1e9:.2f} of {profile.cpu_seconds:.2f} CPU seconds. "
        f"{sum('later' in names for names in callers)} are of the thread that started later."
    )
    print(f"The trials stand for {1 - trials.missed:.0%} of the CPU time.")


if __name__ == "__main__":
    main()
