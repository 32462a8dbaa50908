"""`avxprof record -p` on a process with 2,000 threads, in an emulated machine with 64 CPUs.

The emulator is slow, so this shows that trials run and find the wide code, and gives no timing.
"""

import tempfile
from pathlib import Path

import avxprof
from fixtures.guest.disk import build_disk
from fixtures.guest.kernel import fetch_kernel
from fixtures.guest.machine import booted
from fixtures.toolchain import build_text

# Each thread makes bursts for a moment, about once a minute.
SOURCE = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static volatile int is_ready;
__attribute__((noipa)) void sip(void) { __asm__("vmulps %ymm0, %ymm0, %ymm0; vzeroupper"); }
static void *serve(void *unused) {
    while (!usleep(rand() % 120000000))
        for (int round = 0; round < 100 * is_ready; round++) {
            sip();
            for (volatile int i = 0; i < 10000; i++);
        }
    return unused;
}
int main(void) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 32768);
    for (int n = 0; n < 2000; n++)
        if (pthread_create(&thread, &small, serve, NULL)) return 1;
    is_ready = puts("ready") > 0;
    fflush(stdout);
    pause();
}
"""
RECORD = "avxprof record --no-clock -o /tmp/profile --duration 10 -p"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        program = build_text(folder / "threads", SOURCE, "-O1", "-pthread")
        build_disk(folder / "disk", [])
        # Without lpj=, each CPU times its delay loop at boot, which takes minutes in all.
        machine = booted(fetch_kernel("oldest"), folder / "disk", folder, "64", "lpj=4000000")
        with machine as guest, guest.running(guest.put(program), root=True) as server:
            server.wait_for("ready")
            print(guest.run("sh", "-c", f"{RECORD} {server.pid}", root=True).stderr)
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
    print(f"They stand for {1 - trials.missed:.0%} of the CPU time.")


if __name__ == "__main__":
    main()
