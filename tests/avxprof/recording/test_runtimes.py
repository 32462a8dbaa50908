"""Code with no unwind data, or with no file: assembly, Go, JIT compilers and the vDSO."""

import math
import os
import random
import struct
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from capstone import CS_ARCH_X86, CS_MODE_64, Cs

from avxprof.analysis.amounts import time_by
from avxprof.profile.model import JIT, WIDE_CLASSES, unscanned_cause
from fixtures.profiling import RUNTIMES, build_replacing_jit
from fixtures.toolchain import build_text
from tests.avxprof.recording.runs import names, record, sampled_stacks, stacks_in
from tests.commands import needs_cpu

pytestmark = needs_cpu("avx2")
TIMER = ("--source", "timer")


def wide_stacks(profile):
    return [stack for stack in sampled_stacks(profile) if stack.code_class in WIDE_CLASSES]


@pytest.fixture(scope="module")
def go_program(tmp_path_factory):
    """Built before HOME is moved, so that Go finds its cache."""
    program = tmp_path_factory.mktemp("go") / "app"
    command = ["go", "build", "-ldflags=-s -w", "-buildvcs=false", "-o", program]
    subprocess.run(command, cwd=RUNTIMES, check=True)
    return program


def test_a_stripped_go_program(go_program):
    profile, _ = record(*TIMER, go_program)
    found = Counter(tuple(names(s)[:3]) for s in wide_stacks(profile) if not s.uncertain)
    true = [
        (f"main.{f.lower()}", f"main.calls{f}", "main.main.func1") for f in ("Framed", "Frameless")
    ]
    assert min(found[chain] for chain in true) > 10
    assert sum(found[chain] for chain in true) >= 0.95 * len(wide_stacks(profile))


def ends_a_call(frame):
    """According to Capstone. In these files, the offset of code is its address."""
    with open(frame.function.object.path, "rb") as file:
        code = os.pread(file.fileno(), 8, frame.address - 7)
    decoder = Cs(CS_ARCH_X86, CS_MODE_64)
    return any(
        (size, mnemonic) == (8 - start, "call")
        for start in range(7)
        for _, size, mnemonic, _ in decoder.disasm_lite(code[start:], 0, count=1)
    )


def x265():
    Path("in.yuv").write_bytes(random.Random(0).randbytes(320 * 192 * 3 // 2 * 12))
    return "x265 --input in.yuv --input-res 320x192 --fps 25 --preset fast --asm avx2 -o out"


def dav1d():
    rows = (
        bytes(int(120 + 90 * math.sin(x / 9) * math.cos(y / 13)) for x in range(256))
        for y in range(576)
    )
    Path("in.yuv").write_bytes(b"".join(rows))
    subprocess.run(
        ["aomenc", "-q", "--cpu-used=9", "--ivf", "-w", "256", "-h", "128", "-o", "once", "in.yuv"],
        check=True,
    )
    once = Path("once").read_bytes()
    Path("in.ivf").write_bytes(once[:24] + struct.pack("<II", 900, 0) + once[32:] * 300)
    return "dav1d -q --threads 1 -i in.ivf --muxer null -o /dev/null"


@pytest.mark.parametrize("codec", [x265, dav1d])
def test_assembly_with_no_unwind_data_has_its_true_callers(codec):
    profile, _ = record(*TIMER, "--rate", 4000, *codec().split())
    wide = [s for s in wide_stacks(profile) if codec.__name__ in s.frames[0].function.object.path]
    sure = [stack for stack in wide if not stack.uncertain]
    assert len(wide) > 20 and len(sure) >= 0.9 * len(wide)
    assert all(map(ends_a_call, {stack.frames[1] for stack in sure}))
    # From a wrong caller, the tables would not lead on to the start of the thread.
    whole = [s for s in sure if any("libc.so" in f.function.object.path for f in s.frames)]
    assert len(whole) > 0.5 * len(sure)
    assert all(names(stack)[-1] == "[unknown]" for stack in sure if stack not in whole)


# Each function's prologue and epilogue.
ODD_FRAMES = {
    # As OpenSSL does, with unwind data.
    "in_r9": (
        ".cfi_startproc; mov %rsp, %r9; .cfi_def_cfa_register %r9; and $-4096, %rsp",
        "mov %r9, %rsp; .cfi_def_cfa_register %rsp; ret; .cfi_endproc",
    ),
    # As x86inc.asm does, with none.
    "on_the_stack": (
        "mov %rsp, %rax; and $-64, %rsp; sub $640, %rsp; mov %rax, 8(%rsp)",
        "mov 8(%rsp), %rsp; ret",
    ),
    "past_a_jump": ("push %rbp; xor %ebp, %ebp; lea 2f(%rip), %rax", "jmp *%rax; 2: pop %rbp; ret"),
    # Unwind data that forgets a push.
    "wrong_tables": (".cfi_startproc; push $1", "pop %rax; ret; .cfi_endproc"),
}


def test_odd_frames(tmp_path):
    loop = "mov $2000000, %ecx; 1: vpaddd %ymm0, %ymm0, %ymm0; dec %ecx; jnz 1b; vzeroupper"
    source = "".join(
        f'void {f}(void); __asm__(".type {f}, @function; {f}: {a}; {loop}; {b}; .size {f}, .-{f}");'
        for f, (a, b) in ODD_FRAMES.items()
    )
    source += f"""
        void down(int depth) {{ if (depth) down(depth - 1); else {"(), ".join(ODD_FRAMES)}(); }}
        int main(void) {{ for (int i = 0; i < 30; i++) down(199); }}
    """
    profile, _ = record(*TIMER, build_text(tmp_path / "app", source, "-O0"))
    for name in ODD_FRAMES:
        for stack in stacks_in(profile, name):
            assert (names(stack)[1:202], stack.uncertain) == (["down"] * 200 + ["main"], False)


def test_a_signal_handler_and_the_vdso(tmp_path):
    source = """
        #include <signal.h>
        #include <time.h>
        void handle(int n) { struct timespec t; for (; n < 2000000; n++) clock_gettime(1, &t); }
        int main(void) { signal(SIGUSR1, handle); raise(SIGUSR1); }
    """
    profile, _ = record(*TIMER, build_text(tmp_path / "app", source, "-O0"))
    stacks = [s for s in sampled_stacks(profile) if s.frames[0].function.object.path == "[vdso]"]
    assert {(s.code_class, s.uncertain) for s in stacks} == {("scalar", False)}
    assert all({"handle", "main"} <= set(names(stack)) for stack in stacks)


def test_jit_code_that_is_replaced(tmp_path):
    profile, _ = record(*TIMER, build_replacing_jit(tmp_path / "jit"), 0.7)
    for name, code_class in (("first", "ymm"), ("second", "scalar")):
        stacks = stacks_in(profile, name)
        # Samples from just before the change may be read after it, and count for the new code.
        assert len(stacks) > 200
        assert sum(stack.code_class == code_class for stack in stacks) > 0.9 * len(stacks)
        assert {tuple(names(stack)[1:3]) for stack in stacks} == {("compile_and_run", "main")}


def test_a_jvm_is_within_5_points_of_its_own_timing():
    subprocess.run(["javac", "-d", ".", RUNTIMES / "Halves.java"], check=True)
    profile, stderr = record(*TIMER, "sh", "-c", "exec java Halves 2 >seconds")
    stacks = sampled_stacks(profile)
    truth = float(Path("seconds").read_text()) / profile.cpu_seconds
    wide = time_by(profile, lambda stack: stack.code_class).share(*WIDE_CLASSES)
    assert wide == pytest.approx(truth, abs=0.05)
    unscanned = [s.frames[0].function.object for s in stacks if s.code_class == "unscanned"]
    assert sum(unscanned_cause(found) != "kernel" for found in unscanned) < 0.02 * len(stacks)
    assert stacks_in(profile, JIT) and "DumpPerfMapAtExit" in stderr


def test_names_from_a_map_file(tmp_path):
    program = build_replacing_jit(tmp_path / "jit", "-DNO_DUMP")
    script = f"echo $$ >pid; echo 0 7fffffffffff my method >/tmp/perf-$$.map; exec {program} 0.1"
    try:
        profile, _ = record(*TIMER, "sh", "-c", script)
    finally:
        Path(f"/tmp/perf-{int(Path('pid').read_text())}.map").unlink()
    assert stacks_in(profile, "my method")


def test_time_in_short_threads_is_reported_as_unseen(tmp_path):
    source = """
        #include <pthread.h>
        #include <time.h>
        void *spin(void *unused) {
            struct timespec used;
            do clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used); while (used.tv_nsec < 500000);
            return unused;
        }
        int main(void) {
            pthread_t thread;
            for (int i = 0; i < 600; i++)
                pthread_create(&thread, 0, spin, 0), pthread_join(thread, 0);
        }
    """
    program = build_text(tmp_path / "app", source, "-pthread")
    profile, stderr = record(*TIMER, program)
    assert profile.short_threads > 20 and "short-lived threads" in stderr
    profile, stderr = record(*TIMER, "--rate", 10000, program)
    assert sum("spin" in names(stack) for stack in sampled_stacks(profile)) > 600


def test_a_sample_has_its_block_and_its_inlined_lines(tmp_path):
    source = """static inline void step(void) {
        __asm__ volatile("vpaddd %%ymm0, %%ymm0, %%ymm0; imul %%r8, %%r8; add %%r8, %%r8" ::: "r8");
    }
    int main(int argc, char **argv) {
        if (argv[argc]) __asm__ volatile("vmulps %ymm0, %ymm0, %ymm0");
        for (int i = 0; i < 20000000; i++) step();
    }
    """
    profile, _ = record(*TIMER, build_text(tmp_path / "app", source, "-O1", "-g"))
    stacks = stacks_in(profile, "main")
    assert stacks[0].frames[0].function.license == 1
    assert Counter(stack.block for stack in stacks).most_common(1)[0][0] == (0, 1, 5)
    chains = {tuple((at.function, at.line) for at in s.frames[0].lines) for s in stacks}
    assert (("step", 2), ("main", 6)) in chains
