"""Trials and the live clock on this machine, against programs that time themselves."""

import json
import subprocess
from collections import Counter
from pathlib import Path
from statistics import median

import pytest

import avxprof
from avxkit.host.workload import LAUNCHER_NAME
from avxprof.analysis.exposure import is_within, lasting
from avxprof.importing import records
from avxprof.native import BurstWatcher, Module
from avxprof.profile.model import JIT
from fixtures.profiling import build_sipping
from fixtures.toolchain import build_text
from tests.avxprof.recording.runs import function_addresses, names, perf, record
from tests.commands import needs_cpu, run

TIMER = ("--source", "timer")
# The range misses the truth one time in twenty. Twice its margins miss it next to never.
MARGINS = 2


def has_breakpoints():
    try:
        BurstWatcher(512).stop()
    except OSError:
        return False
    return True


needs_breakpoints = pytest.mark.skipif(not has_breakpoints(), reason="no hardware breakpoints")


@pytest.fixture(scope="module")
def sipping(tmp_path_factory):
    return build_sipping(tmp_path_factory.mktemp("sipping") / "sipping")


def report(*options):
    return json.loads(run("avxprof", "report", "--format=json", *options).stdout)


def record_truth(command):
    """The profile, and the exposed share and the rate that the command printed."""
    profile, _ = record(*TIMER, "sh", "-c", f"{command} >truth; :")
    return profile, *map(float, Path("truth").read_text().split())


@needs_cpu("fma")
@needs_breakpoints
def test_exposure_rate_and_callers_in_a_thread_of_a_child(sipping):
    profile, exposed, rate = record_truth(f"{sipping} 1500 3")
    bursts = report()["bursts"]
    figure, low, high = (bursts[f"exposed{end}"] for end in ("", "_low", "_high"))
    assert figure - MARGINS * (figure - low) <= exposed <= figure + MARGINS * (high - figure)
    assert high - low < 0.25
    (row,) = bursts["functions"]
    assert (row["name"], row["license"]) == ("sip", 1)
    assert 1 / 1.5 < row["per_cpu_second"] / rate < 1.5
    samples, callers = profile.bursts.samples, Counter()
    for index, weight in zip(samples.stacks, samples.weights, strict=True):
        callers[tuple(names(profile.stacks[index])[:2])] += weight
    assert callers == {("sip", "serve"): row["count"]} and list(profile.events) == ["time"]


@needs_cpu("fma")
@needs_breakpoints
@pytest.mark.parametrize("kind", ["calls=300", "rounds=50000 jit=1"])
def test_a_trial_is_hit_in_time_if_bursts_never_pause_for_long(sipping, kind):
    """The program pauses for at most 300 us of its CPU time."""
    profile, _ = record(*TIMER, "--rate=997", sipping, 200, 0.6, *kind.split())
    trials = [t for t in lasting(profile.bursts.trials.rows, 680_000) if t.places and t.weight]
    missed = [trial for trial in trials if not any(is_within(h, 680_000) for h in trial.hits)]
    # A hypervisor's pause counts as CPU time, and can spoil a trial.
    assert len(trials) > 5 and len(missed) <= 1
    (row,) = profile.bursts.functions
    assert row.function.name == (JIT if "jit" in kind else "sip")


@needs_cpu("fma")
@needs_breakpoints
def test_a_trial_ends_at_a_long_sleep_and_another_waits_for_the_thread_to_wake(sipping):
    """The program runs for 200 to 600 us, makes a burst, and sleeps."""
    profile, _ = record(*TIMER, sipping, 400, 0.3, "sleep=1500")
    trials = [trial for trial in profile.bursts.trials.rows if trial.places and not trial.is_sweep]
    woken = [trial for trial in trials if trial.began_asleep and trial.fell_asleep]
    assert woken and any(trial.fell_asleep and not trial.began_asleep for trial in trials)
    assert 200_000 < median(trial.hits[0] for trial in woken) < 700_000


@needs_breakpoints
def test_the_launchers_files_are_not_the_workloads(workload):
    """At this rate, the timer also samples the Python process that then becomes the command."""
    options = ("--rate=20000", "--stack-bytes=512", "--keep-perf-data=raw")
    profile, _ = record(*TIMER, *options, workload, 100, "scalar")
    assert records.LAUNCHER_NAME == LAUNCHER_NAME in perf("script", "-i", "raw", "-G", "-F", "comm")
    files = {Path(function.object.path).name for function in profile.wide_functions}
    assert files <= {workload.name, "libc.so.6", "ld-linux-x86-64.so.2"}


@needs_cpu("avx")
@needs_breakpoints
def test_bursts_belong_to_the_library_that_was_mapped_at_the_time(tmp_path):
    """Two libraries take turns at one address, and only the first is wide."""
    for name, instruction in ("wide", "vmulps %ymm0, %ymm0, %ymm0"), ("plain", "nop"):
        code = f".globl f; .type f, @function; f: {instruction}; ret; .size f, . - f\n"
        build_text(tmp_path / f"{name}.so", code, "-shared", "-nostdlib", suffix=".s")
    source = """
        #include <dlfcn.h>
        #include <time.h>
        int main(void) {
            for (int round = 0; clock() < CLOCKS_PER_SEC; round++) {
                void *library = dlopen(round % 4 ? "./wide.so" : "./plain.so", RTLD_NOW);
                for (int call = 0; call < 20; call++) {
                    ((void (*)(void))dlsym(library, "f"))();
                    for (volatile int i = 0; i < 20000; i++);
                }
                dlclose(library);
            }
        }
    """
    profile, _ = record(*TIMER, build_text(tmp_path / "app", source), cwd=tmp_path)
    assert {Path(row.function.object.path).name for row in profile.bursts.functions} == {"wide.so"}
    assert report("--ghz=2.8,2.4,1.9")["verdict"]["answer"] == "costs"


@needs_cpu("avx")
@needs_breakpoints
def test_a_page_that_is_first_used_late_is_watched_without_another_look(tmp_path):
    source = """
        #include <time.h>
        void sip(void);
        __asm__(".p2align 18; .type sip, @function; sip: vmulps %ymm0, %ymm0, %ymm0; vzeroupper;"
                "ret; .size sip, . - sip; .p2align 18");
        int main(void) {
            for (clock_t used; (used = clock()) < CLOCKS_PER_SEC;) {
                if (used > CLOCKS_PER_SEC / 4) sip();
                for (volatile int i = 0; i < 50000; i++);
            }
        }
    """
    look_once = "from avxprof.recording import survey as s; s._FIRST_PAUSE=60; s._USUAL_PAUSE=99"
    run(
        "python",
        "-c",
        f"{look_once}; from avxprof.cli import main; main()",
        "record",
        *TIMER,
        build_text(tmp_path / "app", source),
    )
    assert [row.function.name for row in avxprof.load().bursts.functions] == ["sip"]


@needs_cpu("fma")
@needs_breakpoints
def test_a_debugger_gets_all_four_watchpoints(sipping):
    watches = [f"-ex=watch -l ((long *)&words)[{n}]" for n in range(4)]
    script = ["-ex=break printf", "-ex=run", *watches, "-ex=continue"]
    gdb = ("gdb", "-batch", "-nx", "-ex=set breakpoint pending on", *script)
    result = run("avxprof", "record", *TIMER, "--", *gdb, "--args", sipping, 400, 0.5)
    assert result.stdout.count("Hardware watchpoint") >= 4
    assert "Could not insert" not in result.stderr + result.stdout
    assert report("--ghz=2.8,2.4,1.9")["verdict"]["answer"] != "nothing"


@pytest.mark.parametrize(
    "body",
    [
        "test %edi, %edi; jz 1f; a: WIDE; WIDE; 1: ret",
        "mov %edi, %ecx; a: WIDE; loop a; WIDE; ret",
        "jz 1f; a: WIDE; 1: inc %eax; b: WIDE; ret",
        "a: WIDE; call *%rbx; b: WIDE; ret",
        "a: WIDE; 1: imul %eax, %eax; loop 1b; b: WIDE; ret",
        "vpaddd %ymm0, %ymm0, %ymm0; a: WIDE; ret",
    ],
)
def test_a_burst_can_begin_after_the_entry_a_call_or_a_scalar_loop(tmp_path, body):
    body = body.replace("WIDE", "vmulps %ymm0, %ymm0, %ymm0")
    source = f".globl f; .type f, @function; f: {body}; .size f, . - f\n"
    library = build_text(tmp_path / "f.so", source, "-shared", "-nostdlib", suffix=".s")
    labels = function_addresses(library)
    subprocess.run(["strip", library], check=True)
    # The linker makes the file offsets of this code equal to its addresses.
    expected = [(labels[name], labels["f"]) for name in "ab" if name in labels]
    assert Module(library, None).burst_sites() == expected


def test_the_clock_finds_no_loss_in_a_scalar_workload(workload):
    profile, _ = record(*TIMER, "--clock", workload, 1500, "scalar")
    assert set(profile.clock.cpus) <= set(profile.events["time"].cpus)
    document = report()
    assert 0.4 < document["clock"]["ghz"] < 7 and document["verdict"]["answer"] != "costs"
