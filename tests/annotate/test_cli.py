"""The annotate command, as a user runs it."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

import annotate
import avxprof
from avxprof.profile.model import Frame
from avxscan import AvxkitError
from tests.annotate.in_process import annotate_here
from tests.avxprof import constructed
from tests.avxprof.constructed import CHACHA, MAIN, PARSE, WRITE, sample
from tests.commands import needs_cpu, run

PROBE = constructed.function("[uprobes]", "[uprobes]", "unscanned")
SOURCE = "int send(int);\n\nint main(void)\n{\n    send(1);\n    return 0;\n}\n"


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "main.c").write_text(SOURCE)
    return tmp_path


def test_print_check_apply_and_revert(tree):
    printed = run("annotate", "--call", "send", cwd=tree)
    assert "+    with_avx();\n     send(1);\n+    without_avx();\n" in printed.stdout
    assert re.findall(r"^\+\+\+ b/(.*)", printed.stdout, re.M) == ["main.c", "avxsched.h"]
    assert printed.stdout.encode() == annotate.diff(tree, calls=["send"])
    assert "main.c:5:5: wrap (in main)" in printed.stderr
    assert printed.stderr.endswith("avxsched run --wrap send -- PROGRAM\n")
    assert run("annotate", tree, "--call", "send", "--check", status=1).stdout == ""
    assert (tree / "main.c").read_text() == SOURCE
    run("annotate", tree, "--call", "send", "--apply")
    assert "already marked" in run("annotate", tree, "--call", "send", "--check").stderr
    run("annotate", tree, "--revert")
    assert [path.read_text() for path in tree.iterdir()] == [SOURCE]


def test_refusals_and_unknown_names_are_reported(tree):
    (tree / "macro.h").write_text("#define PING() send(0)\n")
    report = annotate_here(tree, "--call", "send(int), sned").stderr
    assert re.search(r"macro\.h:1:16: refused: .*macro", report)
    assert "no call to sned" in report


@pytest.mark.parametrize("calls", ["send", "send<A<int, 2>>(int)", iter(["send"])])
def test_the_function_reads_names_as_the_command_does(tree, calls):
    assert b"+    with_avx();" in annotate.diff(tree, calls=calls)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"calls": bad} for bad in ("a b", None, 3, b"send", [None])),
        *({"profile": bad} for bad in ("/nonexistent", "/", 3)),
        *({"source_dir": bad} for bad in ("/nonexistent", __file__, None, "a\0b", "a" * 5000)),
    ],
    ids=lambda arguments: str(arguments)[:40],
)
def test_the_function_refuses_bad_input(tree, arguments):
    with pytest.raises(AvxkitError):
        annotate.diff(**{"source_dir": tree, "calls": "send"} | arguments)


def test_check_fails_while_a_requested_call_is_unmarked(tree):
    annotate_here(tree, "--call", "send", "--apply")
    check = (tree, "--check", "--call", "send")
    assert "1 call not found" in annotate_here(*check, "--call", "sned", status=1).stderr
    (tree / "macro.h").write_text("#define PING() send(0)\n")
    assert "1 call refused" in annotate_here(*check, status=1).stderr
    (tree / "macro.h").write_text("#define PING() AVXSCHED_CALL(send(0))\n")
    annotate_here(*check)


def test_check_fails_for_a_site_that_is_not_in_the_tree(tree):
    profile = constructed.profile(
        sample(Frame(MAIN, 0x1234), WRITE, CHACHA, count=100), sample(MAIN, count=100)
    )
    path = constructed.saved(tree, profile)
    assert "1 call not found" in annotate_here(tree, "-i", path, "--check", status=1).stderr


def test_a_qualified_name_is_not_offered_to_wrap(tree):
    (tree / "b.cpp").write_text("void g()\n{\n    ns::f();\n}\n")
    report = annotate_here(tree, "--call", "ns::f,send").stderr
    assert "`nm -D PROGRAM`, of: ns::f." in report and "--wrap send --" in report


def test_a_macro_is_not_offered_to_wrap(tree):
    (tree / "b.c").write_text("#define ping() pong()\nvoid g(void)\n{\n    ping();\n}\n")
    assert "--wrap send --" in annotate_here(tree, "--call", "ping,send").stderr


def test_go_code_keeps_its_name_and_gets_no_advice_to_wrap(tree):
    root = constructed.function("runtime.goexit.abi0", "/srv/app", "scalar")
    leaf = constructed.function("hash/crc32.ieeeCLMUL", "/srv/app", "zmm")
    report = annotate_constructed(tree, constructed.profile(sample(root, leaf, count=50))).stderr
    assert re.search(r"hash/crc32\.ieeeCLMUL \(100\.0% of the wide time\): Go code", report)
    assert "--call" not in report


@pytest.mark.parametrize(
    ("file", "options", "language"),
    [("Cargo.toml", "", "Rust"), ("main.go", "--call f", "Go"), ("pom.xml", "--apply", "Java")],
)
def test_a_tree_in_another_language_is_told_so_at_once(tmp_path, file, options, language):
    (tmp_path / file).touch()
    report = run("annotate", *options.split(), cwd=tmp_path, status=2).stderr
    assert report.startswith(f"annotate: This is {language}, and annotate patches only C and C++.")


@pytest.mark.parametrize(
    ("language", "root", "leaf"),
    [
        ("Rust", ("_ZN3app4main17h0123456789abcdefE", "/srv/app"), ("scale", "/srv/app")),
        ("Java", ("JavaCalls::call", "/jdk/lib/libjvm.so"), ("Svc.scale", "[jit]")),
    ],
)
def test_a_program_in_another_language_is_not_sent_to_its_source(tmp_path, language, root, leaf):
    stack = constructed.function(*root), constructed.function(*leaf, "zmm")
    report = annotate_constructed(tmp_path, constructed.profile(sample(*stack, count=50))).stderr
    assert f"This is {language}, and" in report and "source tree" not in report


def test_a_profile_in_place_of_the_tree(tree):
    assert "after -i" in run("annotate", tree / "main.c", status=2).stderr


def test_call_imports_no_binary_tools(tree):
    script = "import sys, annotate.cli; annotate.diff('.', calls=['send']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tree, text=True).split()
    assert not {"lief", "capstone", "elftools"} & set(modules)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "avxprof record"),
        ("-i main.c", "main.c"),
        ("nowhere --call send", "does not exist"),
        ("empty --call send", "no C or C++ source"),
        ("--call SSL_*", "not a function's name"),
        ("--call send --apply --check", "only one of"),
        ("--call send -o marks.patch", "go together"),
        ("--call send --binary absent -o copy", "absent: No such file"),
        ("--pair-cost 450", "with its unit"),
        ("--pair-cost 0ns", "outside"),
    ],
)
def test_bad_usage(tree, arguments, message):
    (tree / "empty").mkdir()
    result = run("annotate", *arguments.split(), cwd=tree, status=2)
    assert message in result.stderr
    assert result.stdout == ""


@needs_cpu("avx2")
def test_table_needs_no_source(server, tmp_path):
    result = replace(server, tree=tmp_path).annotate()
    *_, last_line = result.stderr.splitlines()
    _, _, flag, names, _, program = shlex.split(last_line.partition(": ")[2])
    assert (result.stdout, flag, program) == ("", "--wrap", str(server.binary))
    assert set(names.split(",")) == {"wide_encode", "wide_mixed", "wide_forwarded"}
    assert "not found" not in result.stderr
    assert re.search(r"wide_handshake in server_accept .*: almost all scalar", result.stderr)


@needs_cpu("avx2")
def test_suggested_command_adds_to_the_profiles_sites(server):
    (command,) = re.findall(r"^To add related .*: annotate (.*)", server.annotate().stderr, re.M)
    patch = run("annotate", *shlex.split(command)).stdout
    assert "AVXSCHED_CALL(wide_decode(never))" in patch
    assert "+    with_avx();\n     result = wide_mixed(rounds);" in patch


@needs_cpu("avx2")
def test_binary_takes_its_names_from_the_profile(server, tmp_path):
    copy = tmp_path / "marked"
    result = annotate_here("--binary", server.binary, "-o", copy, "-i", server.profile)
    names = re.search(r"marks its calls to (.*)\.", result.stderr)[1]
    assert set(names.split(", ")) == {"wide_encode", "wide_mixed", "wide_forwarded"}
    subprocess.run([copy], check=True)


def annotate_constructed(folder, profile, *options):
    path = constructed.saved(folder, profile)
    result = annotate_here(folder, "-i", path, *options)
    assert result.stdout_bytes == annotate.diff(folder, profile=avxprof.load(path))
    return result


def paper_report(folder, *options, host=constructed.HOST, counts=True):
    """The paper's nginx: 12 busy cores, and 55,000 type changes a second."""
    process = replace(constructed.SERVER, host=host)
    profile = constructed.profile(
        sample(Frame(MAIN, 0x1234), WRITE, CHACHA, count=1000, process=process),
        sample(Frame(MAIN, 0x1234), WRITE, count=480, process=process),
        sample(MAIN, PARSE, count=10_520, process=process),
        sample(PROBE, count=3000 * counts, process=process),
        call_counts={"SSL_write": 27_500} if counts else {},
    )
    (folder / "main.c").write_text("int main(void) { return SSL_write(); }\n")
    result = annotate_constructed(folder, profile, *options)
    assert "AVXSCHED_CALL(SSL_write())" in result.stdout
    return result.stderr


@pytest.mark.parametrize(
    ("pair_cost", "verdict", "sign"),
    [("450ns", "would pay with the scheduler", r"\+"), ("30 \N{MICRO SIGN}s", "would lose", "-")],
)
def test_verdict_on_the_papers_figures(tmp_path, pair_cost, verdict, sign):
    report = paper_report(tmp_path, "--ghz", "2.8,2.4,1.9", "--pair-cost", pair_cost)
    assert re.search(rf"^By estimate, marks {verdict}", report, re.M)
    assert re.search(rf"scheduler: {sign}[\d.]+% throughput on \d AVX CPUs", report)
    assert re.search(r"affinity: -[\d.]+% throughput", report)
    assert (
        "main.c:1:25: wrap (SSL_write in main; 100.0% of the wide time, about 28,000 calls"
        in report
    )
    assert "the cost of --count (3,000 samples)" in report
    assert "/srv/server is not here" in report


def test_without_counts_there_is_a_rate_but_no_figure(tmp_path):
    report = paper_report(tmp_path, counts=False)
    assert re.search(r"scheduler: pays below [\d,]+ calls a second", report)
    assert re.search(r"affinity: .* A pair costs .* \((measured here|assumed)", report)
    assert "avxprof record --count SSL_write" in report
    assert len(report.splitlines()) <= 10


def test_cpu_with_no_known_penalty(tmp_path):
    report = paper_report(tmp_path, host=replace(constructed.HOST, cpu_id="AuthenticAMD-25-11-1"))
    assert "marks will not help here" in report and "scheduler:" not in report


@pytest.mark.parametrize(
    ("wide", "said"), [(0, "0 of 100"), (3, "too few samples or bursts to rely on")]
)
def test_profile_with_little_wide_code(tree, wide, said):
    samples = sample(MAIN, PARSE, count=100), *[sample(Frame(MAIN, 9), WRITE, CHACHA)] * wide
    assert said in annotate_constructed(tree, constructed.profile(*samples)).stderr
