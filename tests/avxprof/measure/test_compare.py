import json
import random
import re
import signal
import subprocess
import time
import tracemalloc
from pathlib import Path

import pytest
from pytest import approx

from avxprof.measure.compare.intervals import t_quantile
from avxprof.measure.compare.runs import Runner, judge, run_rounds, variant_of
from fixtures.toolchain import build_text
from tests.avxprof.recording.runs import is_running
from tests.commands import BIN, needs_cpu, run, wait_until

PRINT_X = ("--metric", r"^got (\S+)$", "--", "sh", "-c", 'printf "got ${X:-100}\\r\\n"')


def compare(*arguments):
    return json.loads(run("avxprof", "compare", "--format=json", *arguments).stdout)


def simulated_verdicts(factors, rounds, trials=200):
    """A machine that drifts, with 5% of noise, and that disturbs one run in twenty."""
    chance, speed = random.Random(0), 1.0
    random.seed(0)
    variants = [variant_of(str(factor)) for factor in (1, *factors)]

    def measure(variant):
        nonlocal speed
        speed *= chance.lognormvariate(0, 0.01)
        disturbed = 1.5 if chance.random() < 0.05 else 1
        return float(variant.prefix) * speed * chance.lognormvariate(0, 0.05) * disturbed

    runs = (run_rounds(variants, measure, rounds, lambda *_: None) for _ in range(trials))
    return [{o.verdict for o in judge(variants, v, higher_is_better=False)[1:]} for v in runs]


@pytest.mark.parametrize(("factors", "rounds"), [([1], None), ([1], 3), ([1] * 4, 10)])
def test_identical_variants_are_unclear(factors, rounds):
    assert simulated_verdicts(factors, rounds).count({"unclear"}) >= 193


@pytest.mark.parametrize(("factor", "verdict"), [(1.1, "worse"), (0.9, "better")])
def test_a_change_of_a_tenth_is_found(factor, verdict):
    assert simulated_verdicts([factor], None, 100).count({verdict}) >= 95


def test_quantiles_agree_with_the_printed_table():
    table = {
        (0.99, 1): 63.657,
        (0.99, 2): 9.925,
        (0.95, 5): 2.571,
        (0.99, 10): 3.169,
        (0.99, 29): 2.756,
    }
    assert {key: t_quantile(*key) for key in table} == approx(table, abs=1e-3)


def test_each_variant_runs_once_a_round_after_a_warm_up(tmp_path):
    script = ("--", "sh", "-c", "echo ${X:-plain} >> log")
    done = run("avxprof", "compare", "--rounds=3", "--try=X='a b'", "--try=nice env X=c", *script)
    lines = (tmp_path / "log").read_text().splitlines()
    assert [sorted(lines[n : n + 3]) for n in range(0, len(lines), 3)] == [
        ["a b", "c", "plain"]
    ] * 4
    assert "Round 3 of 3" in done.stderr


@pytest.mark.parametrize(
    ("flags", "verdicts", "use"),
    [
        ([], ["worse", "better"], "env X=80"),
        (["--higher-is-better"], ["better", "worse"], "X=1,100"),
    ],
)
def test_a_metric_and_its_direction(flags, verdicts, use):
    result = compare("--try=X=1,100", "--try=env X=80", "--try=env", *flags, *PRINT_X)
    variants = result["variants"]
    assert [v["verdict"] for v in variants] == ["base", *verdicts, "unclear"]
    assert [v["change"] for v in variants] == approx([0, 10, -0.2, 0])
    assert (variants[0]["prefix"], variants[0]["values"]) == ("", [100] * 10)
    assert (result["schema"], result["use"]) == (1, use)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "sh", "-c", "echo broken >&2; exit 3"], "status 3. Its output ends:\n  broken"),
        (["--", "sh", "-c", "kill -9 $$"], "signal 9"),
        (
            ["--metric=x(.)", "--", "echo", "hello"],
            "no output of the plain command. Its output ends:\n  hello",
        ),
        (["--try=X=nan", *PRINT_X], "`nan` for `X=nan`, and not a positive number"),
        (["--try=X=1,5", *PRINT_X], "`1,5` for `X=1,5`, and not a positive"),
        (["--try=./absent", "--", "true"], "cannot run ./absent"),
        (["--try=env 'X", "--", "true"], "no closing quotation"),
        (["--metric=no group", "--", "true"], "parentheses"),
        (["--higher-is-better", "--", "true"], "goes with --metric"),
    ],
)
def test_a_failure_is_an_error_and_never_a_value(arguments, message):
    result = run("avxprof", "compare", *arguments, status=2)
    assert message in result.stderr and not result.stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_it_ends_all_that_the_command_started(number):
    daemon = "(setsid sleep 600 & echo $! >> draft)"
    script = f"{daemon}; sleep 600 & echo $$ $! >> draft; mv draft pids; wait"
    with subprocess.Popen([BIN / "avxprof", "compare", "--", "sh", "-c", script]) as comparing:
        wait_until(Path("pids").exists)
        pids = Path("pids").read_text().split()
        assert len(pids) == 3 and all(map(is_running, pids))
        comparing.send_signal(number)
    assert comparing.returncode == -number
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("before", [0, (3 << 20) - 2, (4 << 20) - 7, 40 << 20])
def test_a_metric_is_found_anywhere_in_output_that_is_never_held_whole(before):
    script = f"head -c {before} /dev/zero; printf '\\ngot 12345\\ngot 6\\n'; head -c 9M /dev/zero"
    tracemalloc.start()
    value = Runner(["sh", "-c", script], re.compile(r"^got (\d+)", re.M)).measure(variant_of(""))
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert value == 12345 and most < 30 << 20


def test_much_output_is_not_stored_while_it_is_timed():
    script = "head -c 2M /dev/zero; (test -f /dev/stderr && echo kept || echo dropped) >> log"
    compare("--rounds=2", "--", "sh", "-c", script)
    assert Path("log").read_text().split() == ["kept", "dropped", "dropped"]


def test_with_no_remedy_to_try_nothing_is_timed():
    script = "echo ran >> log; i=0; while [ $i -lt 50000 ]; do i=$((i + 1)); done"
    result = run("avxprof", "compare", "--remedies", "--", "sh", "-c", script)
    assert result.stdout.splitlines()[-1].startswith("Change nothing. Nothing was tried, since")
    assert "median" not in result.stdout and Path("log").read_text() == "ran\n"


MULTIPLIES = """#include <immintrin.h>
float values[1024];
__attribute__((target("avx"), noipa)) void wide(void) {
    for (int i = 0; i < 1024; i += 8)
        _mm256_storeu_ps(values + i, _mm256_sqrt_ps(_mm256_loadu_ps(values + i)));
}
int main(void) {
    for (int round = 0; round < 300000; round++)
        if (CHECK) wide();
    return 0;
}"""


@needs_cpu("avx")
@pytest.mark.parametrize("check", ['__builtin_cpu_supports("avx")', "1"])
def test_code_with_no_switch_is_narrowed_by_the_tracer_if_it_asks_the_cpu(check):
    build_text(Path("sqrt"), MULTIPLIES, "-O2", f"-DCHECK={check}")
    result = compare("--remedies", "--rounds", "2", "--", "./sqrt")
    traced = [v for v in result["variants"] if v["prefix"] == "avxprof run --cpu host,-avx --"]
    assert [variant["removed"] for variant in traced] == [True] * (check != "1")
    assert any("runs with no CPU check" in remark for remark in result["remarks"]) == (check == "1")


def test_the_tracers_start_up_is_not_counted():
    variant = variant_of("avxprof run --cpu v2 --")
    started = time.monotonic()
    counted = Runner(["true"]).measure(variant)
    # Python alone takes many times as long to start as `true` does.
    assert 0 < counted < (time.monotonic() - started) / 2
