"""Each remedy that `avxprof report` prints is applied, as printed, and must do what it says."""

import json
import shlex
import subprocess

import pytest

from avxkit.host.frequencies import PAPER_FREQUENCIES
from avxkit.host.machine import local_host
from avxkit.host.slowdown import Slowdown, keep_slowdown
from fixtures.toolchain import build_text
from tests.avxprof.in_process import avxprof
from tests.commands import needs_cpu, run

pytestmark = needs_cpu("avx512f")

OPENSSL = """openssl speed -seconds 1 -bytes 16384 -evp chacha20-poly1305"""
REPEAT = """
#include <time.h>
int main(void) {
    while (clock() < CLOCKS_PER_SEC / 5)
        for (int i = 0; i < 100; i++) work();
}
"""
COPY = """
#include <string.h>
char from[1024], to[1024];
volatile size_t size = 1024;
static void work(void) { for (int i = 0; i < 100; i++) memcpy(to, from, size); }
"""
MULTIPLY = """
void cblas_dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int,
                 double, double *, int);
enum { N = 64, ROW_MAJOR = 101, AS_IS = 111 };
double a[N * N], b[N * N], c[N * N];
static void work(void) { cblas_dgemm(ROW_MAJOR, AS_IS, AS_IS, N, N, N, 1, a, N, b, N, 0, c, N); }
"""
SCALE = """
float values[8192];
__attribute__((noinline)) void work(void) {
    for (int i = 0; i < 8192; i++) values[i] = values[i] * 0.5f + 1;
}
"""
RUST = """
#[inline(never)]
fn scale(values: &mut [f32]) { values.iter_mut().for_each(|v| *v = *v * 0.5 + 1.0) }
fn main() {
    let mut values = vec![0.0; 8192];
    loop { scale(std::hint::black_box(&mut values)) }
}
"""


@pytest.fixture
def observe(tmp_path):
    """Records a command. Returns its share of each class, and the first remedy whose effect
    mentions `effect`."""

    # Remedies are advised only for a host that drops, whatever this one does.
    keep_slowdown(local_host(), Slowdown("measured", PAPER_FREQUENCIES))

    def observe(*command, effect=""):
        run("avxprof", "record", "--source=timer", "--duration=0.5", "--", *command, cwd=tmp_path)
        report = json.loads(
            avxprof("report", "--format=json", "-i", tmp_path / "avxprof.profile").stdout
        )
        remedies = [r["action"] for r in report["remedies"] if effect in r["effect"]]
        return report["events"]["time"]["share"], shlex.split(remedies[0] if remedies else "")

    return observe


def test_openssl_steps_down_to_avx2_and_then_to_sse(observe):
    # On Skylake-SP, OpenSSL hides AVX512F from itself. This is CPUID leaf 7's EBX with it set,
    # beside BMI1, AVX2, BMI2 and AVX-512's DQ, BW and VL.
    forcing_zmm = "OPENSSL_ia32cap=:0xc0030128"
    share, remedy = observe("env", forcing_zmm, *OPENSSL.split(), effect="falls to AVX2")
    assert share["zmm"] > 0.2
    share, remedy = observe("env", *remedy, *OPENSSL.split())
    assert share["zmm"] < 0.02 < 0.2 < share["ymm"]
    share, _ = observe("env", *remedy, *OPENSSL.split())
    assert share["zmm"] + share["ymm"] < 0.05


@pytest.mark.parametrize(
    ("source", "libraries", "forcing_zmm"),
    [
        (COPY, [], "GLIBC_TUNABLES=glibc.cpu.hwcaps=-Prefer_No_AVX512"),
        (MULTIPLY, ["-l:libopenblas.so.0"], "OPENBLAS_CORETYPE=SkylakeX"),
    ],
    ids=["glibc", "openblas"],
)
def test_a_library_steps_down_to_256_bits(observe, tmp_path, source, libraries, forcing_zmm):
    program = build_text(tmp_path / "program", source + REPEAT, "-O1", *libraries)
    share, remedy = observe("env", "OPENBLAS_NUM_THREADS=1", forcing_zmm, program)
    assert share["zmm"] > 0.2
    assert remedy[0].partition("=")[0] == forcing_zmm.partition("=")[0]
    share, _ = observe("env", "OPENBLAS_NUM_THREADS=1", *remedy, program)
    # OpenBLAS also calls glibc's memset, which may be zmm code.
    assert share["zmm"] < (0.1 if libraries else 0.001)
    assert share["ymm"] > 0.2


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_vectorized_loop_steps_down_to_256_bits(observe, tmp_path, compiler):
    def built(*flags):
        flags = ("-O3", "-mavx512f", "-mavx512vl", *flags)
        return build_text(tmp_path / "program", SCALE + REPEAT, *flags, compiler=compiler)

    share, remedy = observe(built())
    assert share["zmm"] > 0.5
    share, _ = observe(built(*remedy))
    assert share["zmm"] < 0.02 < 0.5 < share["ymm"]


def test_a_rust_loop_steps_down_to_256_bits(observe, tmp_path):
    def built(flags):
        command = ["rustc", "-O", *flags.split(), "-o", tmp_path / "program", "-"]
        subprocess.run(command, input=RUST, text=True, check=True)
        return tmp_path / "program"

    share, (remedy,) = observe(built("-C target-feature=+avx512f"))
    assert share["zmm"] > 0.5
    share, _ = observe(built(remedy.removeprefix("RUSTFLAGS=")))
    assert share["zmm"] < 0.02 < 0.5 < share["ymm"]


@pytest.mark.parametrize("obeys", [True, False])
def test_compare_advises_a_remedy_only_if_it_removed_the_wide_code(tmp_path, obeys):
    """The script's score is better under the remedy in both cases."""
    program = build_text(tmp_path / "program", MULTIPLY + REPEAT, "-O1", "-l:libopenblas.so.0")
    core = "${OPENBLAS_CORETYPE:-SkylakeX}" if obeys else "SkylakeX"
    script = f'OPENBLAS_CORETYPE={core} {program}; echo "score 1${{OPENBLAS_CORETYPE:+0}}"'
    options = ("--remedies", "--rounds=2", r"--metric=score (\d+)", "--higher-is-better")
    environment = {"OPENBLAS_NUM_THREADS": 1}
    output = run("avxprof", "compare", *options, "--", "sh", "-c", script, env=environment).stdout
    assert ("did not remove" in " ".join(output.split())) != obeys
    ending = "Use `env OPENBLAS_CORETYPE=Haswell" if obeys else "Change nothing"
    assert output.splitlines()[-1].startswith(ending)
