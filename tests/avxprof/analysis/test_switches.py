import pytest

from avxprof.analysis.report import report_on
from avxprof.profile.model import JIT, Block
from avxprof.reports.text import as_text
from tests.avxprof.constructed import CHACHA, LIBCRYPTO, MAIN, MEMMOVE, function, profile, sample

WHEELS = "/srv/venv/lib/python3.12/site-packages"
JITTED = function("[jit]", JIT, "unscanned")


def zmm(path, name="sub_10"):
    return function(name, path, "zmm")


def report_for(*calls):
    code_class = calls[-1].code_class if calls[-1].object.scanned else "zmm"
    culprit = sample(*calls, count=20, code_class=code_class, block=Block(1, 5, 8))
    return report_on(profile(culprit, sample(MEMMOVE, count=50)))


@pytest.mark.parametrize(
    ("calls", "first"),
    [
        ([CHACHA], "OPENSSL_ia32cap=':~0x80210000'"),
        ([zmm("/srv/server", "ChaCha20_16x")], "OPENSSL_ia32cap=':~0x80210000'"),
        ([function("sub_30", LIBCRYPTO, "ymm", license=1)], "OPENSSL_ia32cap='~0x1"),
        ([zmm("/lib/libc.so.6")], "GLIBC_TUNABLES="),
        ([zmm(f"{WHEELS}/numpy/_core/_multiarray_umath.so")], "NPY_DISABLE_CPU_FEATURES="),
        ([zmm(f"{WHEELS}/numpy.libs/libscipy_openblas64_-56d6093b.so")], "OPENBLAS_CORETYPE="),
        ([zmm(f"{WHEELS}/torch/lib/libtorch_cpu.so")], "ATEN_CPU_CAPABILITY="),
        ([zmm("/opt/intel/libmkl_avx512.so.2")], "MKL_ENABLE_INSTRUCTIONS="),
        ([function("execute", "/opt/libdnnl.so.3"), JITTED], "ONEDNN_MAX_CPU_ISA="),
        ([function("JavaCalls::call", "/opt/libjvm.so"), JITTED], "JAVA_TOOL_OPTIONS=-XX:UseAVX"),
        ([function("RunMain", "/opt/libcoreclr.so"), JITTED], "DOTNET_EnableAVX512"),
        ([function("runtime.main"), zmm("/srv/server")], "GODEBUG=cpu.avx512f=off"),
        ([function("std::rt::lang_start"), zmm("/srv/server")], "RUSTFLAGS="),
        ([zmm("/srv/lib/libmine.so")], "-mprefer-vector-width=256"),
        ([function("dot", code_class="ymm", license=1)], "annotate"),
    ],
)
def test_the_remedy_that_fits_comes_first(calls, first):
    remedies = report_for(MAIN, *calls).remedies
    assert remedies[0].action.startswith(first)
    is_c = calls[-1] != JITTED and WHEELS not in calls[-1].object.path and len(calls) == 1
    assert (remedies[-1].action == "annotate") == is_c


@pytest.mark.parametrize(
    "culprit",
    [zmm(f"{WHEELS}/onnxruntime/capi/libonnxruntime.so"), zmm("/lib/libcurl.so.4"), JITTED],
)
def test_code_that_the_user_did_not_build_gets_no_compiler_flag(culprit):
    report = report_for(MAIN, culprit)
    assert {remedy.action for remedy in report.remedies} <= {
        "annotate",
        "avxprof run --cpu host,-avx512 -- COMMAND",
    }
    assert "no switch" in " ".join(as_text(report, 10).lower().split())


def test_advice_warns_of_its_cost_and_gives_the_line_that_settles_it():
    text = " ".join(as_text(report_for(CHACHA), 10).split())
    assert "can cost more than it saves" in text
    assert """avxprof compare --try "env OPENSSL_ia32cap=':~0x80210000'" -- COMMAND""" in text


def test_light_256_bit_code_needs_no_remedy():
    assert report_on(profile(sample(MEMMOVE))).remedies == []
