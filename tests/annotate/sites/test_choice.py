"""Sites from real recordings. The fixtures say on each line whether it should be wrapped."""

import shutil
import subprocess
from dataclasses import replace

import pytest

import annotate
import avxprof
from annotate.plan import Selection, plan_source
from avxkit.console.errors import AvxkitError
from avxprof.recording.call_counts import find_probes
from tests.annotate.recorded_programs import SOURCES, Program, site_of, wrapped_lines
from tests.commands import needs_cpu

pytestmark = needs_cpu("avx2")


def notes(site):
    return " ".join(site.notes)


@pytest.fixture(scope="module")
def plan(shapes):
    return shapes.plan()


def test_every_shape_of_call_is_placed_by_dwarf(shapes, plan):
    assert wrapped_lines(plan) == shapes.hot_lines()
    assert not any("matched by" in notes(site) for site in plan.chosen), "none went by names"
    assert "tail call" in notes(site_of(plan, "wide_encode", "tail_call"))
    assert b"wide_encode(never) + 3 : 5 * AVXSCHED_CALL(wide_encode(rounds));" in plan.patch.diff()


@pytest.mark.parametrize(
    ("source", "compiler", "flags"),
    [
        ("shapes.c", "clang", "-gdwarf-4 -fno-plt -fno-pie -no-pie"),
        ("classes.cpp", "g++", "-g"),
        ("classes.cpp", "clang++", "-gdwarf-4"),
    ],
)
def test_other_compilers_and_cpp(tmp_path, library, source, compiler, flags):
    program = Program.create(tmp_path, source, library).build(*flags.split(), compiler=compiler)
    assert wrapped_lines(program.record().plan()) == program.hot_lines()


def test_only_the_call_in_a_tight_loop_is_said_to_be(plan):
    assert [s.callee for s in plan.chosen if "tight loop" in notes(s)] == ["own_kernel"]


def test_string_routines_are_left_out_unless_named(shapes, plan):
    assert "memset" in plan.sites.libc
    forced = shapes.plan(calls=("memset",))
    assert site_of(forced, "memset", "copying").decision == "wrap"
    assert "memset" not in forced.sites.libc


def test_skip_leaves_a_function_out(shapes):
    plan = shapes.plan(skips=("wide_encode",))
    assert {s.callee for s in plan.sites.sites if s.decision == "skipped"} == {"wide_encode"}
    assert "wide_encode" not in {call.callee for call in plan.patch.wrapped}


def test_dragged_time_is_the_scalar_work_under_the_call(plan):
    mixed, pure = site_of(plan, "wide_mixed"), site_of(plan, "wide_encode", "plain")
    assert mixed.weight - mixed.wide > mixed.wide / 4
    assert pure.weight - pure.wide < pure.wide / 2


def test_stripped_binary_goes_by_names(server):
    plan = server.plan()
    assert wrapped_lines(plan) == server.hot_lines()
    assert "caller's and callee's names" in notes(site_of(plan, "wide_encode"))
    assert "caller is nameless" in notes(site_of(plan, "wide_mixed"))


def test_almost_all_scalar_call_is_left_out_unless_named(server):
    assert site_of(server.plan(), "wide_handshake").decision == "scalar"
    assert site_of(server.plan(calls=("wide_handshake",)), "wide_handshake").decision == "wrap"


def test_related_call_is_suggested(server):
    assert server.plan().sites.suggestions == ("wide_decode",)
    assert server.plan(calls=("wide_decode",)).sites.suggestions == ()


def test_a_separate_debug_file_is_read_until_the_binary_is_rebuilt(tmp_path, library, capsys):
    program = Program.create(tmp_path, "server.c", library).build("-g")
    for flags in (
        "--only-keep-debug program elsewhere",
        "--strip-all --add-gnu-debuglink=elsewhere program",
    ):
        subprocess.run(["objcopy", *flags.split()], cwd=tmp_path, check=True)
    plan = program.record().plan()
    assert wrapped_lines(plan) == program.hot_lines()
    assert not any("matched by" in notes(site) for site in plan.chosen), "none went by names"

    plan = program.build("-g", "-O1").plan()
    assert capsys.readouterr().err.count("has been rebuilt since the recording") == 1
    assert [call.callee for call in plan.patch.wrapped] == ["wide_mixed", "wide_encode"]
    assert not any("DWARF" in notes(s).replace("no DWARF", "") for s in plan.sites.sites)


def test_build_path_is_matched_by_its_longest_suffix(shapes, tmp_path):
    moved = shapes.with_tree_copied(tmp_path / "checkout")
    (moved.tree / "old").mkdir()
    shutil.copy(moved.source, moved.tree / "old")
    plan = moved.plan()
    assert wrapped_lines(plan) == shapes.hot_lines()
    assert {call.path for call in plan.patch.wrapped} == {"src/shapes.c"}


def test_ambiguous_build_path_names_the_candidates(shapes, tmp_path):
    for copy in ("one", "two"):
        shapes.with_tree_copied(tmp_path / copy)
    with pytest.raises(AvxkitError, match=r"one/src/shapes\.c or two/src/shapes\.c"):
        replace(shapes, tree=tmp_path).plan()


def test_file_of_the_same_name_from_another_project_is_not_touched(shapes, tmp_path):
    (tmp_path / "shapes.c").write_text("int area(void) { return wide_encode(1); }\n")
    assert not replace(shapes, tree=tmp_path).plan().patch.changes


def test_old_profile_adds_nothing_to_the_patched_tree(shapes, tmp_path):
    moved = shapes.with_tree_copied(tmp_path / "checkout")
    moved.plan().patch.apply()
    again = moved.plan()
    assert not again.patch.changes
    # A burst may be caught with no stack, and then shows no call at all.
    assert {site.decision for site in again.sites.sites if site.wide or site.call} == {"marked"}


def test_second_round_proposes_only_what_runs_outside_the_marks(tmp_path, library, monkeypatch):
    monkeypatch.setenv("CPATH", str(SOURCES))
    program = Program.create(tmp_path, "shapes.c", library)
    first = ("frameless_callees", "wide_encode", "run", "own_kernel", "inlined_kernel")
    plan_source(program.tree, Selection(first)).patch.apply()
    plan = program.build("-g").record().plan()
    assert [call.callee for call in plan.patch.wrapped] == ["wide_mixed"]
    assert site_of(plan, "wide_forwarded").decision == "marked"


def test_assembly_without_unwind_data_is_placed_rightly_or_not_at_all(tmp_path, library):
    program = Program.create(tmp_path, "no_unwind.c", library)
    plan = program.build("-g", "-fno-omit-frame-pointer").record().plan()
    advice = [notes(site) for site in plan.sites.sites if site.decision == "unresolved"]
    assert wrapped_lines(plan) == program.hot_lines() or (
        not plan.patch.changes and "--call bare_kernel" in advice[0]
    )


def test_skipped_frame_is_not_guessed_at(shapes):
    def without_tight_loop(stack):
        frames = tuple(frame for frame in stack.frames if frame.function.name != "tight_loop")
        return replace(stack, frames=frames or stack.frames)

    profile = avxprof.load(shapes.profile)
    damaged = replace(profile, stacks=[without_tight_loop(stack) for stack in profile.stacks])
    plan = plan_source(shapes.tree, Selection(profile=damaged))
    site = site_of(plan, "tight_loop", "main")
    assert site.decision == "unresolved"
    assert "--call own_kernel" in notes(site)
    assert not {"tight_loop", "own_kernel"} & {call.callee for call in plan.patch.wrapped}


def test_the_suggested_count_names_functions_that_record_finds(tmp_path, library):
    program = Program.create(tmp_path, "classes.cpp", library)
    # Bursts would show that this program has no scalar time to win back.
    program.build("-g", "-fno-devirtualize", compiler="g++").record("--no-bursts")
    printed = program.annotate("--ghz", "2.8,2.4,1.9")
    names = printed.stderr.partition("--count ")[2].split()[0].split(",")
    assert len(find_probes(names, [program.binary, library])) == len(names) == 3
    assert annotate.diff(program.tree, profile=program.profile) == printed.stdout.encode()


def test_an_openmp_region_is_left_for_marks_by_hand(tmp_path, library):
    program = Program.create(tmp_path, "openmp.c", library).build("-g", "-fopenmp").record()
    plan = program.plan()
    assert (plan.chosen, plan.symbols) == ((), [])
    assert "put marks inside the region" in notes(site_of(plan, "work"))


def test_a_burst_that_the_timer_misses_is_marked_with_its_rate(tmp_path, library):
    program = Program.create(tmp_path, "bursts.c", library).build("-g").record()
    profile = avxprof.load(program.profile)
    if not profile.bursts:
        pytest.skip(profile.bursts_obstacle)
    plan = program.plan()
    assert wrapped_lines(plan) == program.hot_lines()
    # A busy machine may leave too few trials for a rate, and marks then get none.
    (row,) = profile.bursts.functions
    rates = [row.per_second] * (row.at_least is None)
    assert [site.rate for site in plan.chosen if site.rate] == pytest.approx(rates)
