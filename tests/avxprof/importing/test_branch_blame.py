"""--lbr's blame, on constructed branch records over a real binary."""

from pathlib import Path

import pytest

import avxprof
from avxkit.binary.code_map import CodeMap
from avxprof.importing.script_text import parse_script
from tests.avxprof.recording.runs import function_addresses, names

BASE = 0x5555_0000_0000


@pytest.fixture
def blamed(workload):
    """Reads one sample that lands in `leaf`, under main, after (source, target) branches."""
    at = {name: BASE + address + 1 for name, address in function_addresses(workload).items()}
    at["kernel"] = 0xFFFF_FFFF_8100_0000
    mapping = f"[{BASE:#x}(0x10000) @ 0 <{CodeMap(workload).build_id}>]: r-xp {workload}"

    def read(leaf, *branches, event="throttle"):
        lines = [
            f"app 7/7 1.000000: PERF_RECORD_MMAP2 7/7: {mapping}",
            f"app 7/7 1.000001: 1 {event}:",
            *(f"\t{at[name]:x} {name} ({workload})" for name in (leaf, "main", "_start")),
            "".join(f" {at[start]:#x}/{at[end]:#x}/P/-/-/1/RET " for start, end in branches),
        ]
        Path("script.txt").write_text("\n".join(lines))
        (stack,) = avxprof.load("script.txt").stacks
        return stack

    return read


def test_a_burst_that_ended_before_the_sample_is_blamed(blamed):
    stack = blamed("scalar_loop", ("kernel", "main"), ("wide_loop", "main"), ("bare_loop", "main"))
    assert names(stack) == ["wide_loop", "main", "_start"]
    assert (stack.code_class, stack.uncertain) == ("ymm", True)


def test_callers_that_have_returned_too_are_not_made_up(blamed):
    stack = blamed("scalar_loop", ("calls_wide", "main"), ("wide_loop", "calls_wide"))
    assert names(stack) == ["wide_loop"]


def test_a_sample_in_wide_code_keeps_its_own_function(blamed):
    assert names(blamed("bare_loop", ("wide_loop", "main")))[0] == "bare_loop"


def test_with_no_wide_function_in_the_records_the_sample_stays_scalar(blamed):
    stack = blamed("scalar_loop", ("calls_scalar", "main"))
    assert (names(stack)[0], stack.code_class) == ("scalar_loop", "scalar")


@pytest.mark.parametrize("library", ["", "(/a (b)/c.so)", " (/a (b)/c.so)"])
def test_branch_records_as_each_perf_prints_them(library):
    branch = f" 0x10{library}/0x20{library}/P/-/-/4//- "
    (sample,) = parse_script([f"app 7 1.000001: 1 throttle:  1000 main (/app){branch * 2}"])
    assert (sample.leaf.path, sample.branches) == ("/app", [(0x10, 0x20)] * 2)


def test_victims_of_a_level_are_not_moved(blamed):
    assert blamed("scalar_loop", ("wide_loop", "main"), event="lvl2").code_class == "scalar"
