"""Which sites have evidence and a gain, whose they are, and what is said of the rest."""

import sys
from dataclasses import replace

import pytest

from avxkit.host.frequencies import Frequencies
from avxkit.host.slowdown import Slowdown, keep_slowdown
from avxprof.profile.model import Block, Frame
from fixtures.toolchain import build
from tests.annotate.in_process import annotate_here
from tests.annotate.recorded_programs import Program
from tests.avxprof import constructed
from tests.avxprof.constructed import CHACHA, MAIN, PARSE, SERVER, WRITE, function, sample
from tests.commands import needs_cpu, run

SOURCE = """\
int parse(void) { return 0; }
int fetch(void) { return curl_easy_perform(); }
int main(void) { return SSL_write() + SSL_read() + parse(); }
"""
READ = function("SSL_read", "/usr/lib/libssl.so.3")
SCALAR = sample(MAIN, PARSE, count=900)


def annotated(folder, *samples, options=()):
    (folder / "main.c").write_text(SOURCE)
    path = constructed.saved(folder, constructed.profile(*samples))
    return annotate_here(folder, "-i", path, *options)


@pytest.mark.parametrize(("writes", "reads"), [(50, 4), (2000, 15)])
def test_a_few_samples_or_a_tiny_share_are_no_evidence(tmp_path, writes, reads):
    common = sample(Frame(MAIN, 0x10), WRITE, CHACHA, count=writes)
    result = annotated(
        tmp_path, SCALAR, common, sample(Frame(MAIN, 0x20), READ, CHACHA, count=reads)
    )
    assert "AVXSCHED_CALL(SSL_write()) + SSL_read()" in result.stdout
    assert "SSL_read in main" in result.stderr and "too few samples" in result.stderr


def test_code_that_lowers_no_frequency_is_wrapped_only_if_named(tmp_path):
    light = function("sub_3000", constructed.LIBCRYPTO, "ymm", license=0)
    samples = SCALAR, sample(Frame(MAIN, 0x10), WRITE, light, count=100)
    result = annotated(tmp_path, *samples)
    assert result.stdout == "" and "would never pay" in result.stderr
    assert "(SSL_write())" in annotated(tmp_path, *samples, options=["--call", "SSL_write"]).stdout


def test_a_call_that_leaves_no_scalar_work_outside_is_not_wrapped(tmp_path):
    result = annotated(tmp_path, sample(MAIN, WRITE, CHACHA, count=100))
    assert result.stdout == "" and "would never pay" in result.stderr


def test_another_programs_call_is_not_matched_by_name(tmp_path):
    client = replace(SERVER, pid=7, tid=7, name="curl")
    calls = function("sub_40", "/usr/bin/curl"), function("curl_easy_perform", "/lib/libcurl.so.4")
    result = annotated(tmp_path, SCALAR, sample(*calls, CHACHA, count=100, process=client))
    assert result.stdout == "" and "--wrap" not in result.stderr
    assert "curl (100.0% of the wide time): this program is not built from" in result.stderr


@pytest.mark.parametrize(
    ("library", "switch"),
    [
        ("libscipy_openblas64_-56d6093b.so", "OPENBLAS_NUM_THREADS=1"),
        ("onnxruntime_pybind11_state.cpython-311-x86_64-linux-gnu.so", "intra_op_num_threads"),
        ("libother.so.1", "the library's setting"),
    ],
)
def test_a_librarys_thread_pool_is_out_of_reach(tmp_path, library, switch):
    start = function("start_thread", "/usr/lib/libc.so.6")
    kernel = function("sub_10", f"/opt/{library}", "zmm")
    worker = replace(SERVER, tid=101)
    report = annotated(tmp_path, SCALAR, sample(start, kernel, count=100, process=worker)).stderr
    assert "a mark cannot reach" in report and "taskset" in report and switch in report
    assert "--call" not in report and "--wrap" not in report


def bursty(folder, *bursts):
    (folder / "main.c").write_text(SOURCE)
    profile = constructed.with_bursts(constructed.profile(SCALAR, *bursts), exposed=0.9)
    return constructed.saved(folder, profile)


def burst(address, callee, count, weight):
    return sample(Frame(MAIN, address), callee, CHACHA, event="bursts", count=count, weight=weight)


def test_bursts_give_the_sites_and_their_rates(tmp_path):
    path = bursty(tmp_path, burst(0x10, WRITE, 50, 50), burst(0x20, READ, 6, 1))
    result = annotate_here(tmp_path, "-i", path)
    assert "AVXSCHED_CALL(SSL_write()) + SSL_read()" in result.stdout
    assert "wrap (SSL_write in main; about 2,500 calls a second" in result.stderr
    assert "SSL_read in main (6 bursts): too few" in result.stderr
    assert "scheduler: +" in result.stderr and "--count" not in result.stderr


def test_a_burst_that_is_caught_in_a_light_block_has_its_functions_license(tmp_path):
    frames, light = (Frame(MAIN, 0x10), WRITE, CHACHA), Block(license=0, wide=1, instructions=5)
    path = bursty(tmp_path, sample(*frames, event="bursts", count=50, weight=50, block=light))
    assert "AVXSCHED_CALL(SSL_write())" in annotate_here(tmp_path, "-i", path).stdout


def test_a_call_that_is_too_frequent_to_pay_is_left_out(tmp_path):
    path = bursty(tmp_path, burst(0x10, WRITE, 50, 50), burst(0x20, READ, 50, 20_000))
    result = annotate_here(tmp_path, "-i", path)
    assert "AVXSCHED_CALL(SSL_write()) + SSL_read()" in result.stdout
    assert "cost more than they win at about 1,000,000 calls a second" in result.stderr


def test_no_marks_are_advised_if_the_calls_that_were_counted_are_too_many(tmp_path):
    uncounted = sample(Frame(MAIN, 0x10), WRITE, CHACHA, count=50)
    path = bursty(tmp_path, uncounted, burst(0x20, READ, 50, 20_000))
    report = annotate_here(tmp_path, "-i", path, "--call", "SSL_read").stderr
    assert "marks would lose throughput" in report and "pays below" not in report
    assert "Next" not in report


@needs_cpu("avx2")
def test_dwarf_shows_whose_program_it_is_though_its_wide_code_is_assembly(tmp_path):
    kernel = "1: vpaddd %ymm0, %ymm0, %ymm0; dec %edi; jnz 1b; vzeroupper; ret"
    (tmp_path / "kernel.s").write_text(
        f".globl kernel; .type kernel, @function; kernel: .cfi_startproc; {kernel}; .cfi_endproc\n"
        '.size kernel, . - kernel; .section .note.GNU-stack, "", @progbits\n'
    )
    (tmp_path / "main.c").write_text("void kernel(int);\nint main(void) { kernel(1 << 28); }\n")
    program = build(tmp_path / "program", tmp_path / "main.c", tmp_path / "kernel.s", "-g")
    run("avxprof", "record", "--no-bursts", "--", program, cwd=tmp_path)
    report = run("annotate", cwd=tmp_path).stderr
    assert "kernel in main" in report and "not built from" not in report


@pytest.mark.parametrize(
    ("ghz", "said"), [((3.0, 2.0, 1.5), "at 2 GHz in place of 3"), ((3.0,) * 3, "will not help")]
)
def test_the_verdict_is_the_reports_at_the_hosts_measured_frequencies(
    tmp_path, monkeypatch, ghz, said
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    keep_slowdown(constructed.HOST, Slowdown("measured", Frequencies(*ghz)))
    path = bursty(tmp_path, burst(0x10, WRITE, 50, 50))
    result = annotate_here(tmp_path, "-i", path)
    (verdict,) = (line for line in result.stderr.splitlines() if line.startswith("Wide code costs"))
    assert " ".join(run("avxprof", "report", "-i", path).stdout.split()).startswith(verdict)
    assert said in result.stderr and "AVXSCHED_CALL(SSL_write())" in result.stdout


@needs_cpu("avx2")
def test_a_python_service_is_offered_the_library_function_on_its_stack(tmp_path, library):
    """The module stands for _ssl: it calls a library through the PLT."""
    module = Program.create(tmp_path, "module.c", library)
    module = replace(module, binary=tmp_path / "wide.abi3.so").build("-shared", "-fPIC")
    script = f"import ctypes; ctypes.CDLL('{module.binary}').serve(); sum(range(3_000_000))"
    run("avxprof", "record", "-o", module.profile, "--", sys.executable, "-c", script)
    (tmp_path / "service").mkdir()
    report = annotate_here(tmp_path / "service", "-i", module.profile).stderr
    assert ": avxsched run --wrap wide_encode -- " in report
