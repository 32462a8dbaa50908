import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

from avxprof.analysis.call_paths import FlameGraph
from avxprof.analysis.event_meanings import choose_event
from avxprof.profile.model import Frame, SourceLine
from avxprof.reports.flame import draw, folded
from tests.avxprof.constructed import (
    CHACHA,
    HOST,
    KERNEL,
    MAIN,
    MEMMOVE,
    PARSE,
    SERVER,
    WRITE,
    function,
    profile,
    sample,
    saved,
    with_bursts,
)
from tests.avxprof.in_process import avxprof

FLAMEGRAPH_PL = "/usr/share/perl5/Devel/NYTProf/flamegraph.pl"
BUSY = profile(
    sample(MAIN, WRITE, CHACHA, count=30, weight=10),
    sample(MAIN, WRITE, KERNEL, count=10, weight=10),
    sample(MAIN, PARSE, MEMMOVE, count=10, weight=10),
    sample(MAIN, PARSE, count=50, weight=10),
)


def frames(svg):
    """The fill of each frame, by its tooltip."""
    groups = ElementTree.fromstring(svg).find(".//*[@id='frames']")
    return {group.findtext("{*}title"): group.find("{*}rect").get("fill") for group in groups}


def test_folded_stacks():
    assert folded(FlameGraph(BUSY, "time", "unscanned")).splitlines() == [
        "server;main;SSL_write;sub_1000 in libcrypto.so.3 [zmm] 300",
        "server;main;SSL_write;tcp_sendmsg [unscanned] 100",
        "server;main;parse;__memmove_evex_unaligned_erms [ymm] 100",
    ]


def test_flamegraph_pl_reads_the_folded_output(tmp_path):
    text = avxprof("flame", "-i", saved(tmp_path, BUSY), "--format=folded", "--no-filter")
    drawn = subprocess.run(
        ["perl", FLAMEGRAPH_PL], input=text.stdout, capture_output=True, text=True, check=True
    )
    assert drawn.stderr == ""
    assert "all (1,000 samples, 100%)" in drawn.stdout
    assert "parse (600 samples, 60.00%)" in drawn.stdout


def test_frames_have_the_legends_colors():
    svg = draw(FlameGraph(BUSY, "time", "unscanned"))
    entries = list(ElementTree.fromstring(svg).find(".//*[@id='legend']"))
    legend = {
        label.text[:3]: "rgb({},{},{})".format(*bytes.fromhex(swatch.get("fill")[1:]))
        for swatch, label in zip(entries[::2], entries[1::2], strict=True)
    }
    fills = frames(svg)
    assert len(set(legend.values())) == len(set(fills.values())) - 1 == 4
    assert fills["sub_1000 in libcrypto.so.3 [zmm] (300 ns, 60.00%)"] == legend["zmm"]
    assert fills["__memmove_evex_unaligned_erms [ymm] (100 ns, 20.00%)"] == legend["ymm"]
    assert fills["tcp_sendmsg [unscanned] (100 ns, 20.00%)"] == legend["uns"]
    assert fills["SSL_write (400 ns, 80.00%)"] == legend["sca"]


def test_the_subtitle_and_stderr_say_what_was_dropped(tmp_path):
    saved(tmp_path, BUSY)
    result = avxprof("flame")
    subtitle = "".join(ElementTree.fromstring(result.stdout).find("*[@id='subtitle']").itertext())
    assert subtitle == result.stderr.strip()
    assert subtitle == (
        "Showing wide code only: 40.0% of the CPU time (40 of 100 samples). "
        "Hidden: 50.0% scalar code, 10.0% unscanned kernel code."
    )
    assert "throttl" not in result.stdout.lower()


@pytest.mark.parametrize(("event", "why"), [("time", "--keep all"), ("lvl2", "counted nothing")])
def test_an_empty_graph_says_why(tmp_path, event, why):
    scalar = profile(sample(MAIN, PARSE), sample(MAIN, event="lvl2", count=0))
    result = avxprof("flame", "-i", saved(tmp_path, scalar), "--event", event)
    assert why in "".join(ElementTree.fromstring(result.stdout).itertext())
    assert why in result.stderr


def test_uncertain_callers_are_never_merged_with_sure_ones():
    mixed = profile(sample(MAIN, CHACHA), sample(MAIN, CHACHA, uncertain=True))
    assert set(FlameGraph(mixed, "time").paths) == {
        "server;main;sub_1000 in libcrypto.so.3 [zmm]",
        "server;main;[uncertain callers];sub_1000 in libcrypto.so.3 [zmm]",
    }


def test_inlined_functions_are_frames_but_intrinsics_are_not():
    caller = Frame(MAIN, 1, lines=(SourceLine("step", "a.h", 3), SourceLine("main", "a.c", 9)))
    chain = [("_mm512_add_ps", "/gcc/avx512fintrin.h", 1), ("add", "v.h", 2), ("dot", "v.c", 7)]
    leaf = Frame(function("dot", code_class="zmm"), 2, lines=tuple(SourceLine(*c) for c in chain))
    assert list(FlameGraph(profile(sample(caller, leaf)), "time").paths) == [
        "server;main;step (inlined);dot [zmm];add (inlined) [zmm]"
    ]


def test_a_deep_stack_is_drawn_on_one_screen_and_folded_whole():
    graph = FlameGraph(profile(sample(MAIN, *[PARSE] * 200, WRITE, CHACHA)), "time")
    picture = draw(graph, shorten=True)
    assert int(ElementTree.fromstring(picture).get("height")) < 760
    assert all(name in picture for name in ("main (", "SSL_write (", "[zmm] (", "lack some frames"))
    assert folded(graph).count(";parse") == 200


def test_bursts_are_the_default_when_the_timer_missed_them(tmp_path):
    scalar = sample(MAIN, PARSE, count=1000)
    entries = sample(MAIN, WRITE, CHACHA, event="bursts", count=70, weight=100)
    missed = with_bursts(profile(scalar, sample(MAIN, CHACHA, count=2), entries), 0.9)
    result = avxprof("flame", "--format=folded", "-i", saved(tmp_path, missed))
    assert result.stdout == "server;main;SSL_write;sub_1000 in libcrypto.so.3 [zmm] 7000\n"
    assert choose_event(missed, wide_only=False) == "time"
    seen = with_bursts(profile(scalar, sample(MAIN, CHACHA, count=200), entries), 0.9)
    assert (choose_event(seen), choose_event(seen, "bursts")) == ("time", "bursts")


def test_asking_for_bursts_that_were_not_watched_says_why(tmp_path):
    saved(tmp_path, replace(BUSY, bursts_obstacle="--no-bursts was given"))
    result = avxprof("flame", "--event=bursts", status=2)
    assert "--no-bursts was given" in result.stderr


def test_hosts_are_roots_when_there_are_several(tmp_path):
    other = replace(SERVER, host=replace(HOST, name="web2"))
    first = saved(tmp_path, profile(sample(CHACHA)), "first")
    second = saved(tmp_path, profile(sample(CHACHA, process=other)), "second")
    lines = avxprof("flame", "-i", first, "-i", second, "--format=folded").stdout
    assert [line.split(";")[0] for line in lines.splitlines()] == ["web1", "web2"]


@settings(max_examples=30)
@given(st.text())
@example("f 12")
@example("f 1.5 ")
@example("# x")
@example("a;b")
@example("]]><script>")
@example("")
@example("\\1")
def test_any_name_stays_one_frame_of_the_right_weight(name):
    leaf = replace(PARSE, name=name)
    odd = profile(sample(leaf, weight=7, process=replace(SERVER, name=name), event=name))
    graph = FlameGraph(odd, name, "all")
    groups = ElementTree.fromstring(draw(graph)).find(".//*[@id='frames']")
    assert [group.findtext("{*}title").rpartition(" (")[2][:8] for group in groups] == [
        "7 cycles"
    ] * 3


def test_zoom_and_search_in_a_browser():
    picture = draw(FlameGraph(BUSY, "time", "unscanned"))
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        errors = []
        page.on("pageerror", errors.append)
        page.on("dialog", lambda prompt: prompt.accept("zmm"))
        # Not from a file: Ubuntu's browser is a snap, which has a /tmp of its own.
        page.route("**/*", lambda route: route.fulfill(body=picture, content_type="image/svg+xml"))
        page.goto("http://localhost/out.svg")
        # The script lays the frames out once more after loading, which would undo a zoom.
        expect(page.locator("#frames")).not_to_have_attribute("width", "1180")
        write, parse = (page.locator("#frames > g", has_text=n) for n in ("SSL_write (", "parse ("))

        write.click()
        expect(write.locator("rect")).to_have_attribute("width", "100.0000%")
        expect(parse).to_be_hidden()
        expect(page.locator("#details")).to_be_in_viewport()
        page.locator("#unzoom").click()
        expect(parse).to_be_visible()

        page.locator("#search").click()
        expect(page.locator("#matched")).to_have_text("Matched: 60.0%")
        expect(page.locator("#legend")).to_be_in_viewport()
        assert errors == []
