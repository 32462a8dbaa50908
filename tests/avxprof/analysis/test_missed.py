from dataclasses import replace

import pytest
from pytest import approx

import avxprof
from avxprof.analysis.missed import missed_in
from avxprof.analysis.report import report_on
from avxprof.profile.columns import merge
from avxprof.profile.model import Frame, HotFunction, Loop, Sibling, SourceLine
from avxprof.reports.json import as_json
from fixtures.profiling import released_profile
from tests.avxprof.constructed import (
    MAIN,
    PARSE,
    SERVER,
    function,
    inspected,
    profile,
    sample,
    saved,
)

LIBRARY = "/usr/lib/libcodec.so"
PLAIN, FAST = function("plain", LIBRARY), function("fast", LIBRARY, "ymm")
OTHER_WIDE = function("other", LIBRARY, "ymm")
OWN, OWN_FAST = function("own"), function("own_fast", code_class="ymm")


def hot(narrow=PLAIN, wide=FAST, evidence="pointer", needs=("avx2",), bits=256, **fields):
    return HotFunction(narrow, siblings=(Sibling(wide, narrow, bits, needs, evidence),), **fields)


def kinds(facts, *others, packed=True, **options):
    ran = sample(
        MAIN, facts.function, count=90, is_packed=packed and facts.function.code_class == "scalar"
    )
    return [missed.kind for missed in missed_in(inspected(profile(ran, *others), facts, **options))]


def test_a_fallback_has_the_documented_keys_and_survives_saving(tmp_path):
    samples = sample(MAIN, PLAIN, count=88, is_packed=True), sample(MAIN, PARSE, count=12)
    facts = hot(switches=("GODEBUG", "OPENBLAS_CORETYPE"))
    constructed = inspected(profile(*samples), facts, variables=["OPENBLAS_CORETYPE"])
    report = as_json(report_on(avxprof.load(saved(tmp_path, constructed))))
    assert report["missed"] == [
        {
            "kind": "fallback",
            "object": LIBRARY,
            "name": "plain",
            "address": hex(PLAIN.address),
            "share": approx(0.88),
            "instead": "fast",
            "text": "plain takes 88.0%, and its 256-bit sibling fast never ran, though this CPU "
            "can run it. OPENBLAS_CORETYPE was set, which can force that. Run without it.",
            "others": [],
        }
    ]
    time = report["events"]["time"]
    assert (time["xmm"], time["share"]["scalar"]) == (approx(0.88), 1)
    assert [row["width"] for row in time["functions"]] == [128, 0]


@pytest.mark.parametrize(
    ("facts", "others", "is_found"),
    [
        pytest.param(hot(), [], True, id="plain case"),
        pytest.param(hot(), [sample(FAST)], False, id="the sibling ran"),
        pytest.param(hot(), [sample(FAST, PARSE)], False, id="it ran as a caller"),
        pytest.param(hot(needs=("avx2", "fma4")), [], False, id="the CPU cannot run it"),
        pytest.param(hot(bits=128), [], False, id="it is no wider"),
        pytest.param(hot(features=("sha_ni",)), [], False, id="SHA-NI beats AVX2"),
        pytest.param(hot(features=("aes",), needs=("vaes",)), [], True, id="VAES beats AES-NI"),
        pytest.param(hot(), [sample(PARSE, count=2000)], False, id="too small a share"),
        pytest.param(hot(), [sample(OTHER_WIDE)], True, id="a check of its own"),
        pytest.param(hot(evidence="table"), [], True, id="a table, none of which ran"),
        pytest.param(hot(evidence="table"), [sample(OTHER_WIDE)], False, id="a gap in a table"),
        pytest.param(hot(OWN, OWN_FAST, "flag"), [], False, id="any flag of the user's"),
        pytest.param(hot(OTHER_WIDE, bits=512), [], False, id="a library prefers 256 bits"),
        pytest.param(
            hot(OWN_FAST, function("own_512"), bits=512), [], True, id="the user's 512 bits"
        ),
    ],
)
def test_what_is_a_fallback(facts, others, is_found):
    assert kinds(facts, *others) == ["fallback"] * is_found


def test_a_fallback_needs_to_know_the_cpu():
    assert kinds(hot(), cpu=None) == []


def test_a_wide_path_in_the_same_function_ran_only_if_its_own_blocks_did():
    both = function("both", LIBRARY, "ymm")
    narrow, facts = sample(both, code_class="scalar", count=50), hot(both, both, "branch")
    (missed,) = missed_in(inspected(profile(narrow), facts))
    assert "the 256-bit path in both never ran" in missed.text
    assert missed_in(inspected(profile(narrow, sample(both)), facts)) == []


def test_a_codecs_many_small_fallbacks_count_together():
    parts = [function(f"part{n}", LIBRARY) for n in range(4)]
    samples = [sample(part, count=40 - n) for n, part in enumerate(parts)]
    (missed,) = missed_in(inspected(profile(*samples, sample(PARSE, count=846)), *map(hot, parts)))
    assert (missed.function, missed.others, missed.share) == (parts[0], parts[1:], approx(0.154))


def test_intrinsics_are_charged_to_the_function_that_calls_them():
    fma, load = (
        function(f"core::core_arch::x86::{name}", code_class="ymm")
        for name in ("fma::_mm256_fmadd_ps", "sse41::_mm_mullo_epi32")
    )
    samples = sample(OWN, fma, count=30), sample(OWN, load, count=10), sample(OWN, count=20)
    (missed,) = missed_in(inspected(profile(*samples, sample(PARSE, count=40))))
    assert (missed.function, missed.share, missed.instead) == (OWN, approx(0.6), "_mm256_fmadd_ps")
    assert 'enable = "fma,sse4.1"' in missed.text


def test_only_sse_that_follows_a_dirty_function_on_its_thread_counts():
    samples = (
        sample(OWN, count=10),
        sample(FAST),
        sample(OWN, count=8, process=replace(SERVER, tid=101)),
        sample(OWN, count=30),
        sample(OTHER_WIDE),
        sample(OWN, count=50),
    )
    facts = HotFunction(OWN, has_legacy_sse=True)
    (missed,) = missed_in(inspected(profile(*samples), facts, dirty=[FAST]))
    assert (missed.kind, missed.instead, missed.share) == ("dirty-upper", "fast", approx(0.3))


GCC = "GNU C17 12.2.0 -mtune=generic -march=x86-64 -g -O2 -fPIC"


def loop_texts(owner=OWN, files=("/src/a.c",), producer=GCC, packed=False, features=(), **options):
    lines = tuple(SourceLine(owner.name, file, 7) for file in files)
    facts = HotFunction(owner, features, loops=(Loop(((16, 32),), packed, True, lines, producer),))
    constructed = profile(sample(Frame(owner, 16), count=40), sample(Frame(owner, 32), count=60))
    return [missed.text for missed in missed_in(inspected(constructed, facts, **options))]


def test_a_loop_has_its_line_its_flags_and_an_option():
    (scalar,), (narrow,) = loop_texts(), loop_texts(packed=True)
    for text, option in ((scalar, "-fopt-info-vec-missed"), (narrow, "-march=x86-64-v3")):
        assert text.startswith("The loop at a.c:7 in own takes 40.0%") and option in text
        assert text.endswith("Built by GNU C17 12.2.0 -march=x86-64 -O2.")
    in_rayon = loop_texts(files=["/root/.cargo/registry/src/rayon/sum.rs", "/src/main.rs"])
    assert in_rayon[0].startswith("The loop at main.rs:7")
    assert "-Rpass-analysis" in loop_texts(producer="Debian clang version 14.0.6")[0]
    assert "Build with -g" in loop_texts(files=(), producer=None)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"owner": PLAIN},
        {"files": ["/rustc/1234/library/core/src/slice/sort.rs"]},
        {"producer": "GNU AS 2.40"},
        {"producer": "Go cmd/compile go1.26", "owner": function("compress/flate.deflate")},
        {"packed": True, "files": ["/gcc/include/xmmintrin.h", "/src/a.c"]},
        {"packed": True, "features": ("avx",)},
        {"packed": True, "cpu": ["avx"]},
    ],
)
def test_loops_that_no_flag_of_the_users_would_change(options):
    assert loop_texts(**options) == []


def test_an_older_profile_reads_as_not_recorded_and_so_does_a_merge_with_one():
    old = avxprof.load(released_profile(1))
    for constructed in (old, merge([old, inspected(profile(sample(PLAIN)), hot())])):
        report = as_json(report_on(constructed))
        time = report["events"]["time"]
        assert (report["missed"], time["xmm"]) == (None, None)
        assert {row["width"] for row in time["functions"] if row["class"] == "scalar"} == {None}
