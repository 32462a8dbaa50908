"""`perf script` text, as people save it."""

import re
import shutil
import tracemalloc
from pathlib import Path

import pytest

import avxprof
from avxkit.binary.code_map import CodeMap
from avxkit.console.errors import AvxkitError
from fixtures.profiling import build_workload
from fixtures.toolchain import build_text
from tests.avxprof.recording.runs import (
    function_addresses,
    names,
    perf,
    perf_record,
    sample_counts,
    sampled_stacks,
)
from tests.commands import run

TEXT = """\
Web Content 2  4242/4243  [001] 1234.567890:     250000 cpu-clock:
\t    11f9 ns::f<void (int)>(char const*, int (*)(long)) const+0x9 (/opt/My App (x86)/lib a.so)
\t            1275 (anonymous namespace)::run()+0x5 (/opt/app (deleted))
\t    7f6b2cbe0c92 LazyCompile:*main (/srv/a.js:1) (/tmp/perf-4242.map)

nginx: worker    77/77    [000] 1234.600000:       1000 cycles:u:
\tffffffff8104f45a native_write_msr+0xa ([kernel.kallsyms])
\t            9f40 [unknown] (/lib/libc.so.6)

"""


def load_text(text, **options):
    Path("script.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return avxprof.load("script.txt", **options)


def test_spaces_and_parentheses_in_every_kind_of_name():
    profile = load_text(TEXT)
    (stack,) = sampled_stacks(profile)
    assert [(f.function.name, f.function.object.path) for f in stack.frames] == [
        ("ns::f<void (int)>(char const*, int (*)(long)) const", "/opt/My App (x86)/lib a.so"),
        ("(anonymous namespace)::run()", "/opt/app (deleted)"),
        ("LazyCompile:*main (/srv/a.js:1)", "/tmp/perf-4242.map"),
    ]
    assert names(*sampled_stacks(profile, "cycles:u")) == ["native_write_msr", "[libc.so.6]"]
    assert [(p.name, p.pid, p.tid) for p in profile.processes] == [
        ("Web Content 2", 4242, 4243),
        ("nginx: worker", 77, 77),
    ]
    time = profile.events["time"]
    assert (time.unit, *time.weights, *time.cpus, *time.times) == ("ns", 250000, 1, 1234567890000)
    assert {stack.code_class for stack in profile.stacks} == {"unscanned"}


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n"),
        "\ufeff" + TEXT,
        TEXT.rstrip(),
        TEXT.expandtabs(),
        TEXT.replace("\n\n", "\n"),
        "\n\n" + TEXT.replace("\n", " \n\n"),
        "# a note: 12\n" + TEXT,
    ],
    ids=["CRLF", "BOM", "no final newline", "no tabs", "no blank lines", "more of them", "comment"],
)
def test_however_it_was_saved(saved, capsys):
    assert load_text(saved) == load_text(TEXT)
    assert "skipped" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("app 1234 cycles:", ("app", 1234, "cycles", 1)),
        ("app 1234 5000 cycles:", ("app", 1234, "cycles", 5000)),
        ("worker 1 12345 cycles:", ("worker 1", 12345, "cycles", 1)),
        ("worker 1    12 cycles:", ("worker 1", 12, "cycles", 1)),
        ("worker 1    12       5000 cycles:", ("worker 1", 12, "cycles", 5000)),
        ("worker 100 12345       5000 cycles:", ("worker 100", 12345, "cycles", 5000)),
        ("kworker/0:1 12 [003] 7 cycles:", ("kworker/0:1", 12, "cycles", 7)),
        (":-1 -1 5.000001: cycles:", (":-1", -1, "cycles", 1)),
        ("app 12 5.000001: sched:sched_switch: a=1 b=2", ("app", 12, "sched:sched_switch", 1)),
        ("app 12/13", ("app", 13, "samples", 1)),
        ("app 12 5.1: 9 task-clock:uH:", ("app", 12, "time", 9)),
        ("app 12 5.1: 9 CORE_POWER.THROTTLE:", ("app", 12, "throttle", 9)),
        ("app 12 5.1: 9 cpu/core_power.lvl2_turbo_license/u:", ("app", 12, "lvl2", 9)),
    ],
)
def test_headings_with_any_fields(heading, expected):
    profile = load_text(f"{heading}\n\t1000 main (/app)\n")
    ((event, samples),) = profile.events.items()
    process = profile.processes[0]
    assert (process.name, process.tid, event, *samples.weights) == expected
    assert names(profile.stacks[0]) == ["main"]


@pytest.mark.parametrize(
    ("event", "user_only"),
    [
        ("cycles:uP", True),
        ("cpu-clock/period=7/Iu", True),
        ("cycles:ku", False),
        ("a:wakeup", False),
    ],
)
def test_a_modifier_says_that_the_kernel_was_left_out(event, user_only):
    assert load_text(f"app 12 5.1: 9 {event}: 1000 main (/app)\n").user_only == user_only


@pytest.mark.parametrize("event", ["r4028", "cpu/event=0x28,umask=0x40/"])
@pytest.mark.parametrize(("model", "is_throttle"), [(85, True), (62, False)])
def test_a_raw_encoding_is_a_license_event_only_on_a_cpu_that_has_it(event, model, is_throttle):
    text = f"# cpuid : GenuineIntel,6,{model},4\napp 12 5.1: 9 {event}: 1000 main (/app)\n"
    assert list(load_text(text).events) == ["throttle" if is_throttle else event]


def test_samples_with_no_chain_and_names_that_look_like_addresses():
    profile = load_text(
        "              dd  4242  1.000001:  5 cycles:      7f6c7a2204d0 read+0x3 (/lib/libc.so)\n"
        "             cc1  4243  1.000002:  5 cycles:            401000 main (/bin/cc1)\n"
    )
    assert [names(stack) for stack in sampled_stacks(profile, "cycles")] == [["read"], ["main"]]


def test_inlined_frames_give_way_to_the_real_one():
    frames = "\t1004 small+0x4 (inlined)\n\t1004 big+0x4 (/app)\n\t2000 main+0x9 (/app)\n"
    assert names(load_text(f"app 12 1.5: 1 cycles:\n{frames}").stacks[0]) == ["big", "main"]


def test_the_cost_of_a_uprobe_is_no_broken_stack():
    frames = "\tffffffff81000cb2 asm_exc_debug ([kernel.kallsyms])\n\t7ffe0 [unknown] ([uprobes])\n"
    (stack,) = load_text(f"app 12 1.5: 1 cycles:\n{frames}").stacks
    assert (names(stack), stack.uncertain) == (["asm_exc_debug", "[uprobes]"], False)


def test_other_lines_are_skipped_with_a_warning(capsys):
    assert load_text("$ perf script\n" + TEXT) == load_text(TEXT)
    assert "starting at line 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [b"", b"main;work 12\nmain;idle 3\n", TEXT.encode("utf-16"), bytes(range(256)) * 4000],
    ids=["empty", "folded stacks", "UTF-16", "binary"],
)
def test_anything_else_is_refused(content):
    with pytest.raises(AvxkitError, match="holds no samples"):
        load_text(content)


def test_text_from_a_pipe():
    result = run("avxprof", "flame", "-i", "-", "--keep=all", "--format", "folded", input=TEXT)
    assert "(anonymous namespace)::run()" in result.stdout


def test_memory_follows_the_distinct_stacks_plus_a_few_bytes_a_sample():
    samples = 20_000
    lines = (f"app 12 1.{n:06}: 5 cycles:\n\t{n % 50 + 1:x} f (/app)\n" for n in range(samples))
    load_text(TEXT)
    Path("long.txt").write_text("".join(lines))
    tracemalloc.start()
    profile = avxprof.load("long.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sample_counts(profile), len(profile.stacks)) == ({"cycles": samples}, 50)
    # The columns take 26 bytes a sample, and are copied once.
    assert peak < 62 * samples + 500_000


def leaves_in(profile, program):
    stacks = [s for s in sampled_stacks(profile) if s.frames[0].function.object.path == program]
    return [(names(stack)[:2], stack.frames[0].address, stack.code_class) for stack in stacks]


@pytest.mark.parametrize("linking", ["-pie", "-no-pie"])
@pytest.mark.parametrize("chains", [["--call-graph", "dwarf"], []], ids=["chains", "no chains"])
def test_with_a_sysroot_text_gives_what_perf_data_gives(tmp_path, linking, chains, each_perf):
    program = str(build_workload(tmp_path / "app", linking))
    data = perf_record(*chains, "-F", 997, program, 15, "wide", "scalar")
    expected = leaves_in(avxprof.load(data), program)
    assert {code_class for *_, code_class in expected} == {"ymm", "scalar"}
    text = perf("script", "--no-inline")

    assert {stack.code_class for stack in load_text(text).stacks} == {"unscanned"}
    assert leaves_in(load_text(text, sysroot="/"), program) == expected
    moved = Path("root" + program)
    moved.parent.mkdir(parents=True)
    shutil.move(program, moved)
    assert leaves_in(load_text(text, sysroot="root"), program) == expected


@pytest.mark.parametrize("chains", [[], ["--hide-call-graph"]], ids=["chains", "no chains"])
def test_any_choice_of_fields_gives_the_same_samples(workload, capsys, chains):
    options = ("--call-graph", "dwarf", "--sample-cpu", "--clockid", "monotonic", "-d", "-F", 997)
    perf_record(*options, workload, 10, "wide", "scalar")

    def read(*options):
        text = perf("script", "--no-inline", *chains, *options)
        profile = load_text(text, sysroot="/", wanted="stacks")
        (samples,) = profile.events.values()
        stacks = [profile.stacks[index] for index in samples.stacks]
        # With no symbols, the loader's code has a place only in text that has the mappings.
        stacks = [stack for stack in stacks if names(stack)[0].endswith("_loop")]
        return stacks, {process.name for process in profile.processes}

    expected = read()
    assert {"ymm", "scalar"} <= {stack.code_class for stack in expected[0]}
    for fields in (
        *("+pid", "-tid", "-tid,-cpu", "-time", "-period", "-event", "-symoff", "+misc", "+tod"),
        *("+addr", "+uregs", "+srcline", "+insn,+insnlen", "comm,tid,event,ip,sym,symoff,dso"),
    ):
        # With neither offsets nor mappings, nothing says where a bare runtime address lies.
        mappings = ["--show-mmap-events"] if fields == "-symoff" else []
        assert read("--fields", fields, *mappings) == expected, fields
    assert "skipped" not in capsys.readouterr().err


def test_a_child_has_its_parents_mappings_until_its_exec(workload):
    base, build_id = 0x5555_0000_0000, CodeMap(workload).build_id
    address = base + function_addresses(workload)["wide_loop"]
    records = [
        f"PERF_RECORD_MMAP2 7/7: [{base:#x}(0x10000) @ 0 <{build_id}>]: r-xp {workload}",
        "PERF_RECORD_FORK(8:8):(7:7)",
        "PERF_RECORD_COMM exec: app:8/8",
    ]
    sample = f"app 8/8 1.5: 1 cpu-clock: {address:x} [unknown] ({workload})"
    profile = load_text("".join(f"app 7/7 1.5: {record}\n{sample}\n" for record in records))
    assert [names(s) for s in sampled_stacks(profile)] == [
        ["[workload]"],
        ["wide_loop"],
        ["[workload]"],
    ]


def test_too_few_fields_are_refused_with_a_list_that_works():
    with pytest.raises(AvxkitError, match="include comm,tid,event,ip,sym,dso"):
        load_text("\n\t1000 main (/app)\n\n\t1004 main (/app)\n")


def test_a_sysroot_with_another_build_is_noticed(tmp_path, capsys):
    program = build_workload(tmp_path / "app")
    perf_record("-g", "-F", 997, program, 15, "wide")
    text = perf("script", "--no-inline")
    build_workload(program, "-O0")
    profile = load_text(text, sysroot="/")
    assert {code_class for *_, code_class in leaves_in(profile, str(program))} == {"unscanned"}
    assert "another build" in capsys.readouterr().err
    assert sample_counts(profile) == {"time": text.count("cpu-clock")}


def test_text_that_lost_its_indentation():
    assert load_text("\n".join(map(str.strip, TEXT.splitlines()))) == load_text(TEXT)


@pytest.mark.parametrize("mappings", [[], ["--show-mmap-events"]])
def test_a_clone_that_perf_calls_inlined_keeps_its_class(tmp_path, mappings, each_perf):
    source = """
        static __attribute__((noinline)) void spin(int n) {
            while (n--) __asm__ volatile("vpaddd %ymm0, %ymm0, %ymm0");
        }
        int main(void) { for (int i = 0; i < 30; i++) spin(3000000); }
    """
    program = str(build_text(tmp_path / "app", source, "-O2", "-g"))
    perf_record("--call-graph", "dwarf", "-F", 300, program)
    text = perf("script", *mappings)
    assert re.search(r"spin\S* \(inlined\)", text)
    expected = leaves_in(load_text(perf("script", "--no-inline"), sysroot="/"), program)
    assert expected and leaves_in(load_text(text, sysroot="/"), program) == expected
