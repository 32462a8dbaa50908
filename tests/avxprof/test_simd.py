"""What `record` reads from real programs. The analysis is tested on constructed profiles."""

import json
import re
import subprocess

import pytest

import avxprof
import avxscan
from avxprof.analysis.missed import missed_in
from avxprof.analysis.report import report_on
from fixtures.toolchain import FIXTURES, build, build_text
from tests.avxprof.recording.runs import perf, record
from tests.commands import needs_cpu, run

SOURCES = FIXTURES / "profiling/simd"


def reasons(*command, **options):
    profile, _ = record("--no-bursts", "--", *command, **options)
    return {missed.function.name: missed for missed in missed_in(profile)}


def test_the_packed_share_is_within_2_points_of_a_program_that_times_itself(tmp_path):
    program = build(tmp_path / "widths", SOURCES / "widths.c", "-O2", "-Wl,--build-id")
    options = ("--buildid-mmap", "--no-bpf-event", "-e", "cpu-clock:u", "-c", 100_003)
    truth = float(perf("record", *options, "-o", "perf.data", program, 1))
    assert 0.2 < truth < 0.8
    assert report_on(avxprof.load("perf.data")).findings.main.xmm_share == pytest.approx(
        truth, abs=0.02
    )


@needs_cpu("avx2")
def test_loops_and_a_dirty_library_in_c(tmp_path):
    flags = ("-O2", "-shared", "-fPIC", "-mavx", "-mno-vzeroupper")
    library = build(tmp_path / "libdirty.so", SOURCES / "reasons_library.c", *flags)
    found = reasons(build(tmp_path / "reasons", SOURCES / "reasons.c", library, "-O3", "-g"))
    assert {name: missed.kind for name, missed in found.items()} == {
        "float_sum": "scalar-loop",
        "integer_chain": "scalar-loop",
        "scale": "narrow-loop",
        "after_library": "dirty-upper",
    }
    assert found["after_library"].instead == "leaves_dirty"
    lines = (SOURCES / "reasons.c").read_text().splitlines()
    start = lines.index("KEEP static void scale(void)") + 1
    assert start < int(re.search(r"reasons\.c:(\d+) ", found["scale"].text)[1]) < start + 4
    assert "-march=x86-64 -O3" in found["scale"].text


@needs_cpu("avx2")
def test_a_fallback_and_a_forgotten_feature_in_rust(tmp_path):
    subprocess.run(["rustc", "-O", SOURCES / "reasons.rs"], check=True)
    found = reasons("./reasons")
    assert {name: missed.kind for name, missed in found.items()} == {
        "reasons::slow": "fallback",
        "reasons::lacks_feature": "intrinsic-not-inlined",
    }
    assert found["reasons::slow"].instead == "reasons::quick"
    findings = avxscan.scan("reasons", deps=False, lint=True).findings
    assert [f.function.name for f in findings if f.rule == "intrinsic-not-inlined"] == [
        "reasons::lacks_feature"
    ]


@needs_cpu("avx2")
def test_a_switch_is_named_but_its_value_is_not_kept(tmp_path):
    source = """#include <string.h>
    #include <time.h>
    char zeros[20000], *volatile text = zeros;
    int main(void) {
        while (clock() < CLOCKS_PER_SEC / 3)
            for (int n = 0; n < 1000; n++) if (memchr(text, 1, sizeof zeros)) return 1;
    }"""
    program = build_text(tmp_path / "search", source, "-O1")
    assert reasons(program) == {}
    (found,) = reasons("env", "GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX2,-AVX512VL", program).values()
    assert found.kind == "fallback" and "GLIBC_TUNABLES was set" in found.text
    assert "hwcaps" not in repr(avxprof.load().inspection)
    assert (
        json.loads(run("avxprof", "report", "--format", "json").stdout)["missed"][0]["text"]
        == found.text
    )
