"""The spin benchmark's three ways to wait, as `avxprof report` sees them."""

import json

import pytest

from fixtures.cache import CHECKOUT
from fixtures.toolchain import build_text
from tests.avxprof.in_process import avxprof
from tests.commands import run

# The lock is held for a fixed amount of CPU time, however busy the machine.
LONG_WAIT = f"""
#define main contest
#include "{CHECKOUT}/benchmarks/spin.c"
#undef main
#include <signal.h>
#include <sys/time.h>
static void release(int number) {{ locked = !number; }}
int main(void) {{
    locked = true;
    signal(SIGVTALRM, release);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){{.it_value.tv_usec = 150000}}, NULL);
    WAIT();
}}
"""


@pytest.mark.parametrize(
    ("wait", "rules"),
    [("busy_wait", {"spin-without-pause"}), ("yield", {"yield-loop"}), ("pause_then_yield", set())],
)
def test_time_in_spin_loops(tmp_path, wait, rules):
    program = build_text(tmp_path / "wait", LONG_WAIT, "-O2", "-pthread", f"-DWAIT={wait}")
    run("avxprof", "record", "--", program, cwd=tmp_path)
    report = json.loads(
        avxprof("report", "--format=json", "-i", tmp_path / "avxprof.profile").stdout
    )
    time = report["events"]["time"]
    assert {loop["rule"] for loop in time["spin_loops"]} == rules
    share = sum(loop["weight"] for loop in time["spin_loops"]) / time["weight"]
    assert share == pytest.approx(1 if rules else 0, abs=0.15)
