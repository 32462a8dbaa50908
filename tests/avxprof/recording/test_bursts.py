"""Bursts and the live clock, against a program that spaces its bursts by its own CPU time."""

import os
import statistics
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from avxprof.native import BurstWatcher, Module
from avxprof.profile.model import exposure_at
from fixtures.cache import CHECKOUT
from fixtures.profiling import build_sipping
from fixtures.toolchain import build, build_text
from tests.avxprof.recording.runs import function_addresses, names, record, sampled_stacks, started
from tests.commands import needs_cpu, run

TIMER = ("--source", "timer")


def has_breakpoints():
    try:
        BurstWatcher([os.getpid()], [0], 512, False).stop()
    except OSError:
        return False
    return True


needs_breakpoints = pytest.mark.skipif(not has_breakpoints(), reason="no hardware breakpoints")


@pytest.fixture(scope="module")
def sipping(tmp_path_factory):
    return build_sipping(tmp_path_factory.mktemp("sipping") / "sipping")


@needs_cpu("fma")
@needs_breakpoints
@pytest.mark.parametrize("distance", [400, 2720])
def test_rate_callers_and_exposure_in_a_thread_of_a_child(sipping, distance):
    """On a quiet machine, 100% and 25% are exposed."""
    profile, stderr = record(*TIMER, "sh", "-c", f"{sipping} {distance} 3 >exposed; :")
    exposed = float(Path("exposed").read_text())
    bursts = profile.bursts
    frequent = [row for row in bursts.functions if row.count > 5]
    assert [(row.function.name, row.license) for row in frequent] == [("sip", 1)]
    assert frequent[0].count == pytest.approx(3e6 / distance, rel=0.25)
    assert exposure_at(bursts.exposures, 680).after_any == pytest.approx(exposed, abs=0.05)
    callers = Counter()
    for index, weight in zip(bursts.samples.stacks, bursts.samples.weights, strict=True):
        callers[tuple(names(profile.stacks[index])[:2])] += weight
    assert callers["sip", "serve"] == frequent[0].count
    assert bursts.watched >= 2 and "bursts of wide code a second" in stderr
    assert "bursts" in run("avxprof", "timeline").stdout
    stacks = sampled_stacks(profile)
    assert list(profile.events) == ["time"]
    assert sum(names(stack).count("sip") for stack in stacks) < 0.02 * len(stacks)


@needs_cpu("fma")
@needs_breakpoints
def test_bursts_that_start_late_do_not_count_for_the_time_before(sipping):
    """The start is known only to one round of the breakpoints, which a slow host stretches."""
    bursts = record(*TIMER, "sh", "-c", f"exec {sipping} 400 4 2 >exposed")[0].bursts
    exposed = float(Path("exposed").read_text())
    assert exposure_at(bursts.exposures, 680).after_any == pytest.approx(exposed, abs=0.3)
    assert 1500 < bursts.functions[0].count < 9000


@needs_cpu("fma")
@needs_breakpoints
def test_time_inside_a_hot_kernel_is_not_exposed(tmp_path):
    app = build(tmp_path / "dot", CHECKOUT / "examples/dot.c", "-O2")
    profile, _ = record(*TIMER, app)
    stacks = sampled_stacks(profile)
    outside = sum(stack.code_class != "ymm" for stack in stacks) / len(stacks)
    assert outside < 0.95
    assert exposure_at(profile.bursts.exposures, 680).after_any == pytest.approx(outside, abs=0.03)


@needs_cpu("fma")
@needs_breakpoints
def test_a_library_that_is_loaded_later_among_many_that_never_run(tmp_path):
    functions = "".join(
        f".globl f{n}; .type f{n}, @function; f{n}: vmulps %ymm0, %ymm0, %ymm0; vzeroupper; ret\n"
        for n in range(100)
    )
    library = build_text(tmp_path / "f.so", functions, "-shared", "-nostdlib", suffix=".s")
    source = f"""
        #include <dlfcn.h>
        #include <time.h>
        int main(void) {{
            while (clock() < CLOCKS_PER_SEC / 4) {{}}
            void (*f)(void) = dlsym(dlopen("{library}", RTLD_NOW), "f77");
            while (clock() < 2 * CLOCKS_PER_SEC) {{
                f(); for (volatile int i = 0; i < 99999; i++);
            }}
        }}
    """
    profile, _ = record(*TIMER, build_text(tmp_path / "app", source))
    assert [row.function.name for row in profile.bursts.functions if row.count > 5] == ["f77"]


def record_counting(tmp_path, main):
    """The bursts of a program that has `serve(function)`, and the calls that each serve counted."""
    source = r"""
        #include <dlfcn.h>
        #include <pthread.h>
        #include <stdio.h>
        #include <string.h>
        #include <sys/mman.h>
        #include <time.h>
        void sip(void), spin(long);
        __asm__(".text; .p2align 6; .type sip, @function; .type spin, @function;"
                "sip: vmulps %ymm0, %ymm0, %ymm0; vzeroupper; ret; .size sip, . - sip;"
                "spin: imul %rax, %rax; dec %rdi; jnz spin; ret; .size spin, . - spin");
        static void (*extra)(void);
        static void *serve(void *function) {
            FILE *counts = fopen("counts", "a");
            long calls = 0;
            for (clock_t end = clock() + 3 * CLOCKS_PER_SEC / 2; clock() < end; calls++) {
                ((void (*)(void))function)();
                spin(400000);
                if (extra) extra();
            }
            fprintf(counts, "%ld\n", calls);
            fclose(counts);
            return NULL;
        }
    """
    app = build_text(tmp_path / "app", f"{source}int main(void) {{ {main} }}", "-pthread", "-w")
    bursts = record(*TIMER, app)[0].bursts
    found = {row.function.name: row.count for row in bursts.functions if row.count > 5}
    return bursts, found, list(map(int, Path("counts").read_text().split()))


@needs_cpu("avx")
@needs_breakpoints
@pytest.mark.parametrize(
    "main", ["serve(sip);", "pthread_t t; pthread_create(&t, 0, serve, sip); pthread_exit(0);"]
)
def test_bursts_in_the_cache_line_of_a_hot_loop_and_with_no_main_thread(tmp_path, main):
    """A breakpoint there makes a Zen 4 run the loop four times slower."""
    _, found, (calls,) = record_counting(tmp_path, main)
    assert found == {"sip": pytest.approx(calls, rel=0.4)}


@needs_cpu("avx")
@needs_breakpoints
def test_a_library_in_the_place_of_another_has_only_its_own_bursts(tmp_path):
    main = ""
    for name in ("one", "two"):
        code = f".globl {name}; .type {name}, @function; {name}: vmulps %ymm0, %ymm0, %ymm0; ret\n"
        library = build_text(tmp_path / f"{name}.so", code, "-shared", "-nostdlib", suffix=".s")
        main += f'{{ void *h = dlopen("{library}", 2); serve(dlsym(h, "{name}")); dlclose(h); }}'
    _, found, calls = record_counting(tmp_path, main)
    assert set(found) == {"one", "two"}
    assert sum(found.values()) == pytest.approx(sum(calls), rel=0.4)


@needs_cpu("avx")
@needs_breakpoints
def test_wide_jit_code_makes_the_bursts_in_files_a_lower_bound(tmp_path):
    # mov $30000, %ecx; 1: vmulps %ymm0, %ymm0, %ymm0; dec %ecx; jnz 1b; vzeroupper; ret
    code = "".join(f"\\x{byte:02x}" for byte in bytes.fromhex("b930750000c5fc59c0ffc975f8c5f877c3"))
    main = f'extra = memcpy(mmap(0, 4096, 7, 0x22, -1, 0), "{code}", 17); serve(sip);'
    bursts, found, _ = record_counting(tmp_path, main)
    assert list(found) == ["sip"] and "made at run time" in bursts.undercount
    assert "lower bounds" in " ".join(run("avxprof", "report").stdout.split())
    assert "avxprof_bursts_undercounted 1" in run("avxprof", "report", "--format=prometheus").stdout


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("test %edi, %edi; jz 1f; site: WIDE; 1: ret", "before"),
        ("test %edi, %edi; jz 2f; site: mov %edi, %ecx; 1: WIDE; loop 1b; 2: ret", "before"),
        # A neighbor may jump in after the first instruction.
        ("inc %eax; dec %eax; site: jz 1f; WIDE; 1: WIDE; ret", "before"),
        ("js 3f; inc %eax; site: WIDE; ret; .size f, . - f; .p2align 6; 3: ret #", "before"),
        ("1: WIDE; loop 1b; site: ret", "after"),
        ("jrcxz 2f; site: WIDE; loop site; 2: ret", "within"),
        ("site: WIDE; call *%rbx; jmp site", "before"),
    ],
)
def test_sites_fire_once_for_each_entry_into_the_wide_part(tmp_path, body, kind):
    body = body.replace("WIDE", "vmulps %ymm0, %ymm0, %ymm0")
    source = f".globl f; .type f, @function; f: {body}; .size f, . - f\n"
    library = build_text(tmp_path / "f.so", source, "-shared", "-nostdlib", suffix=".s")
    expected = function_addresses(library)["site"]
    subprocess.run(["strip", library], check=True)
    assert [(row[1], row[4]) for row in Module(library, None).burst_sites()] == [(expected, kind)]


def test_no_bursts(workload):
    profile, _ = record(*TIMER, "--no-bursts", workload, 20, "wide")
    assert profile.bursts is None and "--no-bursts" in profile.bursts_obstacle


@needs_breakpoints
def test_recording_goes_on_when_the_breakpoints_are_taken(workload):
    with started(workload, 600_000, "wide") as process:
        other = BurstWatcher([process.pid], range(os.cpu_count()), 512, False)
        profile, stderr = record(*TIMER, "--duration", 0.5, "-p", process.pid)
        other.stop()
    assert profile.bursts is None and "holds the CPU's breakpoints" in stderr


def test_the_clock_of_a_scalar_workload_shows_no_drop(workload):
    profile, _ = record(*TIMER, "--clock", workload, 300, "scalar")
    clock, timer = profile.clock, profile.events["time"]
    assert len(clock.ghz) > 20 and 0.4 < statistics.median(clock.ghz) < 7
    assert set(clock.cpus) <= set(timer.cpus) and min(clock.times) >= min(timer.times)
    assert sum(0 <= since < 3e6 for since in clock.since_wide) < 5
    assert '"ghz_after_wide": null' in run("avxprof", "report", "--format", "json").stdout
