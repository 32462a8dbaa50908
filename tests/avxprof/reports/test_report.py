import json
from dataclasses import replace

import pytest
from pytest import approx

from avxkit.host.machine import Host
from avxprof.analysis.report import report_on
from avxprof.profile.model import JIT, Block, Frame, SourceLine
from avxprof.reports.json import as_json
from avxprof.reports.text import as_text
from tests.avxprof.constructed import (
    CHACHA,
    HOST,
    KERNEL,
    LIBCRYPTO,
    MAIN,
    MEMMOVE,
    PARSE,
    POLY,
    SERVER,
    WRITE,
    function,
    inspected,
    profile,
    sample,
    saved,
    with_bursts,
)
from tests.avxprof.in_process import avxprof

GLUE = function("sub_900", LIBCRYPTO)
TIMED = profile(
    sample(MAIN, WRITE, GLUE, CHACHA, count=10, weight=2_000_000, cpu=1),
    sample(MAIN, PARSE, MEMMOVE, count=30),
    sample(MAIN, PARSE, count=40),
    sample(MAIN, KERNEL, count=10),
    unsampled=[POLY],
)
LICENSED = profile(
    sample(MAIN, PARSE, count=100),
    sample(MAIN, PARSE, event="lvl0", count=60),
    sample(MAIN, PARSE, MEMMOVE, event="lvl1", count=15),
    sample(MAIN, PARSE, event="lvl1", count=15),
    sample(MAIN, WRITE, POLY, event="lvl2", count=5),
    sample(MAIN, PARSE, event="lvl2", count=5),
    sample(MAIN, WRITE, POLY, event="throttle", count=3, weight=500_000),
    sample(MAIN, WRITE, event="throttle", count=1, weight=500_000),
)


def section(constructed, title, top=10):
    """The cells of a table's rows."""
    sections = as_text(report_on(constructed), top, everything=True).split("\n\n")
    (found,) = (text for text in sections if text.startswith(title))
    return [line.split() for line in found.splitlines()[2:]]


def test_json_has_the_documented_shape_and_shares_go_by_weight(tmp_path):
    output = avxprof("report", "-i", saved(tmp_path, TIMED), "--format", "json").stdout
    report = json.loads(output)
    expected = {
        "schema": 1,
        "source": "timer",
        "simulated": False,
        "lost": 0,
        "bursts": None,
        "clock": None,
    }
    assert report.items() >= expected.items()
    time = report["events"]["time"]
    assert (time["samples"], time["weight"], time["unit"]) == (90, 100_000_000, "ns")
    assert time["share"] == approx({"zmm": 0.2, "ymm": 0.3, "scalar": 0.4, "unscanned": 0.1})
    assert time["unscanned"] == approx({"kernel": 0.1, "jit": 0, "missing": 0})
    assert time["cpus"][1] == {
        "host": "web1",
        "cpu": 1,
        "samples": 10,
        "weight": 20_000_000,
        "share": {"zmm": 1, "ymm": 0, "scalar": 0, "unscanned": 0},
    }
    assert time["functions"][2] == {
        "object": LIBCRYPTO,
        "name": "sub_1000",
        "address": "0x1000",
        "class": "zmm",
        "width": 512,
        "xmm": None,
        "license": 1,
        "density": None,
        "lines": [],
        "callers": [
            {
                "calls": [{"name": n, "file": None, "line": None} for n in ("SSL_write", "main")],
                "uncertain": False,
                "samples": 10,
                "weight": 20_000_000,
            }
        ],
        "caller": {"name": "SSL_write", "uncertain": False},
        "samples": 10,
        "weight": 20_000_000,
    }
    assert [function["name"] for function in report["never_sampled"]] == ["sub_2000"]


@pytest.mark.parametrize("constructed", [TIMED, LICENSED])
def test_every_split_adds_up(constructed):
    for event in as_json(report_on(constructed))["events"].values():
        for split in ("cpus", "processes", "functions"):
            for measure in ("samples", "weight"):
                assert sum(row[measure] for row in event[split]) == event[measure]


def test_a_timer_profile_gives_the_verdict_then_time_in_wide_code_and_never_says_throttling(
    tmp_path,
):
    text = avxprof("report", "-i", saved(tmp_path, TIMED)).stdout
    assert text.startswith("Cannot tell")
    assert text.split("\n\n")[1].startswith(
        "Wide code took 50.0% of the CPU time: 20.0% in zmm code and 30.0%"
    )
    assert "suspect is sub_1000 in libcrypto.so.3, under SSL_write" in " ".join(text.split())
    assert "throttl" not in text.lower()
    assert section(TIMED, "By the highest license") == [
        ["0", "0.070", "s", "70.0%"],
        ["1", "0.020", "s", "20.0%"],
        ["2", "0.000", "s", "0.0%"],
    ]


def test_a_license_profile_gives_cost_culprit_and_victims():
    assert report_on(LICENSED).evidence == (
        "40.0% of the cycles ran at a lowered license: 30.0% at license 1 and 10.0% at license 2. "
        "Of those, 50.0% were in scalar code, the victims. The core was throttled for 2.0% of the "
        "cycles. The main culprit is sub_2000 in libcrypto.so.3, under SSL_write."
    )
    assert section(LICENSED, "By CPU")[0][-1] == "40.0%"
    assert section(LICENSED, "Victims") == [["50.0%", "50.0%", "parse", "server", "main"]]
    assert "dropped 1 throttle sample in scalar code (25.0%)" in as_text(report_on(LICENSED))


def test_throttle_phases_are_not_taken_for_cycles():
    phases = replace(LICENSED.events["throttle"], unit="events")
    with_branches = replace(LICENSED, events={**LICENSED.events, "throttle": phases})
    assert "throttled in 4 samples" in report_on(with_branches).conclusion


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([sample(KERNEL)], "every sample is in code that was not scanned"),
        ([sample(PARSE, count=300)], "that many could miss a share of up to 1.0%."),
        ([sample(PARSE), sample(KERNEL, count=3)], "1 sample, for 25.0% of the CPU time"),
        ([sample(PARSE), sample(KERNEL)], "50.0% of the CPU time went to unscanned code"),
        ([sample(MEMMOVE)], "light 256-bit code, which lowers no license"),
        ([sample(CHACHA, event="cycles")], "100.0% of the cycles samples"),
        ([sample(PARSE, event="lvl0")], "lacks some of the three license levels"),
        ([sample(PARSE, event="lvl2")], "another process on the same core"),
        ([sample(CHACHA), sample(PARSE, count=10_000)], "Wide code took <0.1%"),
    ],
)
def test_conclusions(samples, expected):
    assert expected in report_on(profile(*samples)).conclusion


def test_a_cpu_without_a_known_penalty_is_named():
    zen = replace(SERVER, host=Host("web2", "AMD EPYC", "AuthenticAMD-25-11-1"))
    conclusion = report_on(profile(sample(CHACHA, process=zen))).conclusion
    assert "Zen 4 is not known to drop" in conclusion


def rows_of(constructed):
    return as_json(report_on(constructed))["events"]["time"]["functions"]


def test_a_license_comes_from_the_sampled_blocks():
    constructed = profile(sample(MAIN, POLY, code_class="ymm", block=Block(0, 4, 6), count=50))
    assert rows_of(constructed)[0]["license"] == 0
    assert section(constructed, "By the highest license")[0][-1] == "100.0%"
    assert report_on(constructed).remedies == []


def test_density_is_weighted_by_samples_and_said_in_words_when_low():
    serial, simd = (
        sample(CHACHA, block=Block(1, 3, 30), count=9),
        sample(CHACHA, block=Block(1, 6, 10)),
    )
    assert rows_of(profile(serial, simd))[0]["density"] == approx(0.15)
    assert "only 15% of the instructions" in report_on(profile(serial, simd)).conclusion
    for block, low in ((Block(1, 6, 10), False), (Block(0, 1, 4), False), (Block(1, 6, 20), True)):
        assert ("density" in report_on(profile(sample(CHACHA, block=block))).conclusion) == low


def test_hot_lines_have_their_inline_chain():
    dot = function("dot", code_class="zmm")
    outer = SourceLine("dot", "/src/dot.c", 20)
    inlined = Frame(dot, 1, lines=(SourceLine("fma", "/src/v.h", 8), outer))
    caller = Frame(MAIN, 3, lines=(SourceLine("main", "/src/main.c", 5),))
    constructed = profile(
        sample(caller, inlined, count=3), sample(caller, Frame(dot, 2, lines=(outer,)))
    )
    first, second = rows_of(constructed)[0]["lines"]
    assert (first["file"], first["line"], first["weight"]) == ("/src/v.h", 8, 3_000_000)
    assert (first["inlined_into"], second["line"]) == ([outer._asdict()], 20)
    assert [" ".join(row) for row in section(constructed, "Where it is")] == [
        "75% at v.h:8 in fma, inlined at dot.c:20 in dot",
        "25% at dot.c:20",
        "100% called from main (main.c:5)",
    ]


@pytest.mark.parametrize(
    ("callers", "expected"),
    [
        ([MAIN, PARSE, WRITE, GLUE], ["SSL_write", "parse"]),
        ([function("_start"), function("sub_70"), WRITE], ["SSL_write", "sub_70 in server"]),
        ([MAIN, WRITE, WRITE, WRITE], ["SSL_write", "main"]),
        ([MAIN, function("Interpreter", JIT, "unscanned"), WRITE], ["SSL_write", "Interpreter"]),
        ([MAIN, function("core::iter::fold")], ["core::iter::fold", "main"]),
        (
            [MAIN, function("py::fit:/srv/a.py", JIT, "unscanned"), function("PyObject_Call")],
            ["PyObject_Call", "py::fit:/srv/a.py"],
        ),
    ],
)
def test_callers_go_up_to_the_first_frame_in_the_users_program(callers, expected):
    (chain,) = rows_of(profile(sample(*callers, CHACHA)))[0]["callers"]
    assert [call["name"] for call in chain["calls"]] == expected


def test_python_without_its_frames_is_told_how_to_get_them():
    interpreter, frame = (
        function("_PyEval_EvalFrameDefault"),
        function("py::f:a.py", JIT, "unscanned"),
    )
    assert "-X perf" in report_on(profile(sample(interpreter, CHACHA))).notes[0]
    assert not report_on(profile(sample(frame, interpreter, CHACHA))).notes


def test_bursts_come_with_their_rate_callers_and_limits():
    entries = sample(MAIN, WRITE, CHACHA, event="bursts", count=70, weight=100)
    watched = profile(sample(MAIN, PARSE, count=2000), entries, seconds=2.0)
    report = report_on(with_bursts(watched, 0.7, unwatched=3, lowest_per_second=50))
    bursts = as_json(report)["bursts"]
    assert (bursts["exposed"], bursts["recovery_us"]) == (approx(0.7), 680)
    assert bursts["estimated_loss"] == approx(0.7 * 0.4 / 2.8)
    row = {"name": "sub_1000", "address": "0x1000", "license": 1, "count": 7000, "per_second": 3500}
    assert bursts["functions"][0].items() >= row.items()
    text = " ".join(as_text(report, 10).split())
    for part in (
        "called from SSL_write < main",
        "under 50 times a second",
        "Watched 40 of 43 functions",
    ):
        assert part in text


def test_a_sure_caller_beats_a_more_common_uncertain_one():
    doubtful = sample(MAIN, CHACHA, uncertain=True, count=9)
    assert section(profile(doubtful), "Wide code\n")[0][-2:] == ["main", "(uncertain)"]
    assert section(profile(doubtful, sample(WRITE, CHACHA)), "Wide code\n")[0][-1] == "SSL_write"


def test_a_wide_function_seen_only_as_a_caller_did_run():
    assert report_on(profile(sample(CHACHA, PARSE))).findings.never_sampled == []


def test_threads_count_as_their_process_and_hosts_stay_apart():
    thread = replace(SERVER, tid=101, name="pool-1")
    remote = replace(SERVER, host=replace(HOST, name="web2"))
    constructed = profile(*(sample(PARSE, process=p) for p in (SERVER, thread, remote)))
    assert [row[:4] for row in section(constructed, "By process")] == [
        ["web1", "server", "(100)", "2"],
        ["web2", "server", "(100)", "1"],
    ]


def test_time_in_spin_loops_includes_the_calls_they_make():
    polling = Frame(function("poll"), 0x10, "spin-without-pause")
    yielding = Frame(function("wait"), 0x20, "yield-loop")
    constructed = profile(
        sample(MAIN, polling, count=10),
        sample(MAIN, yielding, function("sched_yield"), KERNEL, count=30),
        sample(MAIN, function("poll"), count=60),
    )
    assert "Spin loops took 40.0%" in report_on(constructed).conclusion
    assert section(constructed, "Spin loops") == [
        ["30.0%", "0.030", "s", "yield-loop", "wait", "server"],
        ["10.0%", "0.010", "s", "spin-without-pause", "poll", "server"],
    ]


def test_long_tables_say_what_they_left_out():
    many = profile(*(sample(function(f"f{i}", code_class="zmm")) for i in range(5)))
    assert section(many, "Wide code\n", top=2)[2][:3] == ["and", "3", "more,"]


def test_the_hot_code_has_every_width_and_one_function_may_have_two():
    samples = (
        sample(MAIN, PARSE, count=40, is_packed=True),
        sample(MAIN, CHACHA, count=30),
        sample(MAIN, PARSE, count=20),
        sample(MAIN, KERNEL, count=10),
    )
    assert [row[:3] for row in section(inspected(profile(*samples)), "Hot code")] == [
        ["40.0%", "128", "parse"],
        ["30.0%", "512", "sub_1000"],
        ["20.0%", "scalar", "parse"],
        ["10.0%", "unscanned", "tcp_sendmsg"],
    ]


def test_the_default_report_has_at_most_50_lines_and_all_has_the_rest(monkeypatch):
    wide = [function(f"sub_{n}000", LIBCRYPTO, "zmm") for n in range(1, 30)]
    samples = [sample(MAIN, WRITE, f, event=e, count=50) for f in wide for e in ("time", "bursts")]
    report = report_on(with_bursts(inspected(profile(*samples, lost=900)), 0.7))
    for columns in ("60", "80", "200"):
        monkeypatch.setenv("COLUMNS", columns)
        brief, whole = as_text(report), as_text(report, everything=True)
        assert len(brief.splitlines()) <= 50 < len(whole.splitlines())
        assert "Hot code" in brief and "Bursts" in brief
        assert "By CPU" in whole and "By CPU" not in brief


def test_a_long_name_keeps_its_end_and_a_wide_terminal_shows_all_of_it(monkeypatch):
    name = "vendor/golang.org/x/crypto/chacha20poly1305.(*chacha20poly1305).sealGeneric"
    constructed = profile(sample(MAIN, function(name)))
    monkeypatch.setenv("COLUMNS", "70")
    cut = section(constructed, "Hot code")[0][2]
    assert cut != name and cut.endswith("sealGeneric")
    monkeypatch.setenv("COLUMNS", "160")
    assert section(constructed, "Hot code")[0][2] == name


def test_ghz_judges_for_another_cpu(tmp_path):
    entries = sample(MAIN, WRITE, CHACHA, event="bursts", count=70)
    saved(tmp_path, with_bursts(profile(sample(MAIN, PARSE, count=2000), entries), 0.5))
    output = avxprof("report", "--ghz", "4,3,2", "--format", "json").stdout
    assert json.loads(output)["verdict"]["estimated_loss"] == approx(0.5 * 0.25)


def test_names_cannot_drive_the_terminal():
    evil = "\x1b[2J\n"
    process = replace(SERVER, name=evil, host=Host(evil, evil, ""))
    leaf = function("sub_10", f"/{evil}", "zmm")
    text = as_text(report_on(profile(sample(function(evil), leaf, process=process))), 10)
    assert text.replace("\n", "").isprintable()


def test_shares_without_the_kernel_are_called_user_mode():
    for constructed, whole in ((TIMED, "CPU time"), (LICENSED, "cycles")):
        report = as_json(report_on(replace(constructed, user_only=True)))
        assert report["user_only"] and f"of the user-mode {whole}" in report["conclusion"]
        assert "user-mode" not in report_on(constructed).conclusion
