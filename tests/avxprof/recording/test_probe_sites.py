"""--count puts no uprobe on an instruction that it could corrupt, and still counts exactly."""

import os
import re
import subprocess

import pytest

from avxkit.binary.code_map import CodeMap
from avxkit.console.errors import AvxkitError
from avxprof.recording.call_counts import probe_offsets
from fixtures.profiling import COUNTABLE_ENTRIES, build_awkward_entries
from fixtures.toolchain import build_text
from tests.avxprof.recording.runs import record
from tests.commands import needs_cpu


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_awkward_entries(tmp_path_factory.mktemp("awkward") / "awkward")


def probed_mnemonics(path, name):
    """According to objdump. In these files, the offset of code is its address."""
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    mnemonics = {int(a, 16): m for a, m in re.findall(r"^ +([0-9a-f]+):\t(\S+)", listing, re.M)}
    offsets = sorted(probe_offsets(CodeMap(path), name))
    return [mnemonics[offset].removesuffix("q") for offset in offsets]


@pytest.mark.parametrize(
    ("name", "probed"),
    [
        ("straight", ["ret"]),
        ("looping", ["ret"]),
        ("branching", ["ret", "ret"]),
        ("tail_calling", ["jmp"]),
        ("locked", ["mov"]),
        ("rewinding", ["ret"]),
    ],
)
def test_probes_move_to_instructions_that_run_as_often(program, name, probed):
    assert probed_mnemonics(program, name) == probed


@pytest.mark.parametrize(
    "first",
    [
        "vpbroadcastb %esi, %zmm16",
        "vzeroupper",
        "kmovw %k1, %k2",
        "shlx %eax, %ebx, %ecx",
        "vmovdqu %fs:(%eax), %ymm0",
        "vprotb $1, %xmm0, %xmm0",
    ],
)
def test_every_vector_encoding_is_passed_over(tmp_path, first):
    source = f".globl f; .type f, @function; f: {first}; inc %eax; ret; .size f, . - f\n"
    library = build_text(tmp_path / "f.so", source, "-shared", "-nostdlib", suffix=".s")
    assert probed_mnemonics(library, "f") == ["inc"]


@pytest.mark.parametrize(
    "name", ["shared", "shared_afar", "leaving_by_pointer", "leaving_if", "running_on"]
)
def test_a_function_with_no_such_instruction_is_refused(program, name):
    with pytest.raises(AvxkitError, match=f"cannot count {name} "):
        probe_offsets(CodeMap(program), name)


@needs_cpu("avx2")
@pytest.mark.skipif(os.geteuid() != 0, reason="the kernel allows this to root only")
def test_the_counts_are_exact(program):
    profile, _ = record("--count", ",".join(COUNTABLE_ENTRIES), program)
    assert profile.call_counts == dict.fromkeys(COUNTABLE_ENTRIES, 300)
