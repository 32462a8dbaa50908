"""A program behaves under `avxprof run` as it does without."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.toolchain import FIXTURES, build, build_text
from tests.avxprof.running.runs import crashed, run_as, run_as_each
from tests.commands import BIN, needs_cpu, run, wait_until

pytestmark = needs_cpu("avx2")

HABITS = FIXTURES / "running/habits.c"
AS_NEHALEM = (BIN / "avxprof", "run", "--cpu", "nehalem", "--")
# Root could otherwise read any process's memory.
WITHOUT_PRIVILEGE = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") * (os.geteuid() == 0)


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    return build(tmp_path_factory.mktemp("habits") / "habits", HABITS, "-O1", "-pthread")


@pytest.mark.parametrize("habit", re.findall(r"    HABIT\((\w+)\)", HABITS.read_text()))
def test_habit(habits, habit):
    plain = subprocess.run([habits, habit], capture_output=True, text=True)
    command = [*WITHOUT_PRIVILEGE, *AS_NEHALEM, habits, habit]
    traced = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert traced.stdout == plain.stdout
    status = re.search(r"exited with status (\d+)", traced.stderr)
    assert (128 - int(status[1]) if status else 0) == plain.returncode
    assert "work ran avx" in traced.stderr
    assert traced.returncode == 132


def test_signals_that_were_ignored_or_blocked_stay_so():
    given = ("env", "--ignore-signal=PIPE,TRAP,HUP", "--block-signal=TRAP,SEGV,USR1")
    show = ("grep", "^Sig[BI]", "/proc/self/status")
    traced = subprocess.check_output([*given, *AS_NEHALEM, *show])
    assert traced == subprocess.check_output([*given, *show])


def test_the_environment_and_the_open_files_are_the_commands_own():
    show = ("sh", "-c", "env; ls /proc/self/fd; cat")
    traced = subprocess.check_output([*AS_NEHALEM, *show], input=b"typed")
    assert traced == subprocess.check_output(show, input=b"typed")


DATA_AMONG_CODE = r"""
#include <stdio.h>
#define LOOKS_LIKE_CODE ".byte 0x0f, 0xa2, 0xc5, 0xfd, 0xfe, 0xc0, 0x0f, 0x01, 0xd0, 0xc3\n"
#define KERNEL "vpaddd %ymm0, %ymm0, %ymm0; ret\n"
__asm__(".text\n"
        ".p2align 4; looped:" LOOKS_LIKE_CODE
        ".p2align 4; passed_on:" LOOKS_LIKE_CODE
        ".p2align 4; pointed_to:" LOOKS_LIKE_CODE
        ".p2align 4; called: " KERNEL
        ".p2align 4; in_a_table: " KERNEL
        ".p2align 4; called_back: " KERNEL
        ".p2align 4; switches: lea switches(%rip), %rax; movzwl cases - switches(%rax), %ecx\n"
        "add %rcx, %rax; jmp *%rax\n"
        ".p2align 4; case: " KERNEL
        ".pushsection .rodata; cases: .short case - switches; .popsection\n"
        ".p2align 4; .type reads_its_end, @function; reads_its_end: .cfi_startproc\n"
        "call 2f;" LOOKS_LIKE_CODE "2: pop %rcx; mov (%rcx), %rcx\n"
        "lea 1f(%rip), %rax; add (%rax), %rcx; mov %rcx, %rax; ret; 1:" LOOKS_LIKE_CODE
        ".cfi_endproc; .size reads_its_end, . - reads_its_end");
#define HIDDEN __attribute__((visibility("hidden")))
HIDDEN extern const unsigned char looped[], passed_on[], pointed_to[];
const unsigned char *volatile pointer = pointed_to;
HIDDEN long reads_its_end(void);
HIDDEN void called(void), in_a_table(void), called_back(void), switches(void);
void (*volatile table[])(void) = {in_a_table};
__attribute__((noipa)) static void call(void (*function)(void)) { function(); }
int main(void) {
    for (int at = 0; at < 10; at++) printf("%02x%02x", looped[at], pointer[at]);
    printf(" %lx ", reads_its_end());
    fwrite(passed_on, 1, 10, stdout);
    called(), table[0](), call(called_back), switches();
    return 0;
}
"""


@pytest.mark.parametrize("flags", ["-O0 -pie", "-O2 -pie -s", "-O2 -fno-pie -no-pie -s"])
def test_data_among_code_is_never_written_but_bare_assembly_is_trapped(tmp_path, flags):
    program = build_text(tmp_path / "mixed", DATA_AMONG_CODE, *flags.split())
    before = program.read_bytes()
    result, outcome = run_as("ivybridge", program, status=132, text=False)
    assert result.stdout == subprocess.check_output(program)
    assert len(crashed(outcome)) == 4
    assert outcome["unchecked"] == []
    assert program.read_bytes() == before


GCRYPT = """#include <gcrypt.h>
int main(void) {
    gcry_check_version(NULL);
    return printf("%d\\n", gcry_control(GCRYCTL_SELFTEST)) < 0;
}"""


def test_libraries_with_tables_among_their_assembly(tmp_path):
    (tmp_path / "input").write_bytes(bytes(range(256)) * 576)
    build_text(tmp_path / "gcrypt", GCRYPT, "-lgcrypt")
    script = """set -e; ./gcrypt
        for hash in sha1 sha256 sha512 sha3-256 whirlpool; do
            openssl dgst -provider legacy -provider default -$hash input; done
        for cipher in aes-128-ctr aes-256-cbc camellia-128-cbc chacha20; do
            openssl enc -$cipher -K 01 -iv 02 -in input 2>/dev/null | cksum; done
        x264 --quiet --threads 1 --cpu-independent --input-res 64x64 -o - input | cksum
    """
    result, runs = run_as_each(("host", "core2"), "sh", "-c", script, cwd=tmp_path)
    plain = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True)
    assert result.stdout == 2 * plain
    for outcome in runs:
        assert outcome["unchecked"] == []
        reached = {Path(row["object"]).name.partition(".")[0] for row in outcome["reached"]}
        assert {"libcrypto", "libgcrypt"} <= reached


GO_HASH = """package main
import ("crypto/sha256"; "fmt"; "strings")
func main() {
    sums := make(chan [32]byte)
    go func() { sums <- sha256.Sum256([]byte(strings.Repeat("ab", 9999))) }()
    fmt.Printf("%x", <-sums)
}"""


def test_go_with_and_without_its_fips_module(tmp_path):
    (tmp_path / "hash.go").write_text(GO_HASH)
    subprocess.run(["go", "build", "-ldflags=-s", "hash.go"], cwd=tmp_path, check=True)
    expected = subprocess.check_output(tmp_path / "hash", text=True)
    has_fips = b"go:textfipsstart" in (tmp_path / "hash").read_bytes()
    for cpus, fips in ((["host", "core2"], "off"), (["host"], "on")):
        result, runs = run_as_each(cpus, tmp_path / "hash", env={"GODEBUG": f"fips140={fips}"})
        assert result.stdout == expected * len(cpus)
        assert {len(outcome["unchecked"]) for outcome in runs} == {fips == "on" and has_fips}


def test_leak_sanitizer_is_turned_off_with_a_word(tmp_path):
    program = build_text(tmp_path / "clean", "int main(void) { return 0; }", "-fsanitize=address")
    _, outcome = run_as("nehalem", program)
    assert "LeakSanitizer" in outcome["unchecked"][0]["cause"]


def test_a_program_that_traces_another_is_named():
    script = "import ctypes; ctypes.CDLL(None).ptrace(0, 0, 0, 0)"
    _, outcome = run_as("nehalem", sys.executable, "-c", script)
    assert "only one tracer" in outcome["unchecked"][0]["cause"]


BARS_PTRACE = """#include <errno.h>
#include <seccomp.h>
#include <unistd.h>
int main(int argc, char **argv) {
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
    seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), seccomp_syscall_resolve_name(argv[1]), 0);
    return seccomp_load(filter) || argc < 3 || execv(argv[2], argv + 2);
}"""


@pytest.mark.parametrize(
    ("barred", "remedy"), [("ptrace", "--cap-add SYS_PTRACE"), ("seccomp", "outside the sandbox")]
)
def test_in_a_sandbox_the_command_does_not_start(tmp_path, barred, remedy):
    sandbox = build_text(tmp_path / "sandbox", BARS_PTRACE, "-lseccomp")
    command = [sandbox, barred, *AS_NEHALEM, "echo", "ran"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (125, "")
    assert remedy in result.stderr


def state(pid):
    try:
        return re.search(r"State:\t(.)", Path(f"/proc/{pid}/status").read_text())[1]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def started(script):
    """`run`, as a job of its own, and the process id that the script prints."""
    command = [*AS_NEHALEM, "sh", "-c", script]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=os.setpgrp)
    return process, int(process.stdout.readline())


def test_job_control_and_ctrl_c():
    process, pid = started("trap 'exit 7' INT; echo $$; while :; do :; done")
    with process:
        os.killpg(process.pid, signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        wait_until(lambda: state(pid) in "tT")
        os.killpg(process.pid, signal.SIGCONT)
        wait_until(lambda: state(pid) == "R")
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 7


@pytest.mark.parametrize("victim", ["run", "tracer"])
def test_nothing_outlives_a_kill(victim):
    process, pid = started("setsid sleep 100 & echo $!; wait")
    with process:
        tracer = int(re.search(r"TracerPid:\t(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        os.kill(tracer if victim == "tracer" else process.pid, signal.SIGKILL)
        wait_until(lambda: state(pid) == state(tracer) == "Z")
        assert process.wait() == (125 if victim == "tracer" else -signal.SIGKILL)


def test_a_daemon_runs_on_without_traps(tmp_path):
    script = """if True:
        import os, subprocess, time
        if not os.fork():
            os.closerange(0, 3)
            while not os.path.exists("go"):
                time.sleep(0.01)
            changed = 0
            for span, rights, offset, *_, path in map(str.split, open("/proc/self/maps")):
                if rights == "r-xp" and path.startswith("/"):
                    start, end = (int(word, 16) for word in span.split("-"))
                    code = os.pread(os.open(path, 0), end - start, int(offset, 16))
                    changed += code != os.pread(os.open("/proc/self/mem", 0), len(code), start)
            subprocess.run(f"echo {changed} > draft; mv draft changed", shell=True)"""
    words = ("run", "--cpu=nehalem", "--cpu=core2", "sh", "-c", 'mkdir once || exit 0; "$@"', "sh")
    result = run("avxprof", *words, sys.executable, "-c", script, cwd=tmp_path)
    assert result.stderr.count("still running when the command ended") == 1
    (tmp_path / "go").touch()
    wait_until((tmp_path / "changed").exists)
    assert (tmp_path / "changed").read_text() == "0\n"
