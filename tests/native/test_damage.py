"""A damaged file gives an error or an answer: no panic, hang, huge allocation or "no AVX"."""

import contextlib
import os
import random
import resource
import struct
import subprocess
import sys

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st

from avxkit.binary.native import FEATURES, CodeFile, CodeFileError
from avxkit.console.files import path_of_descriptor
from avxprof.native import Module
from fixtures.reshape import without_section_headers, without_unwind_data
from tests.native.assembly import YMM, ZMM, assemble, function, scan, totals

SOURCE = (
    function("entry", "call hidden", "call outside@PLT", *[YMM] * 8, binding="globl")
    + function("hidden", "1:", *[ZMM] * 8, "dec %edi", "jnz 1b")
    + f"bare stored; {YMM}; ret; .data; .quad stored"
)
KINDS = ["shared", "bare", "headless", "object", "archive"]
EXTREMES = [0, 1, 0x7F, 0xFF, 0xFFFF, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 64, 2**64 - 1]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    compact = "-Wl,-z,max-page-size=64,-z,common-page-size=64,--eh-frame-hdr,--build-id"
    shared = assemble(folder, SOURCE, "-shared", compact)
    member = assemble(folder, SOURCE, "-c", name="wide.o")
    scalar = assemble(folder, function("plain", binding="globl"), "-c", name="scalar.o")
    subprocess.run(["ar", "rc", folder / "lib.a", scalar, member], check=True)
    bare = without_unwind_data(shared, folder / "bare")
    headless = without_section_headers(shared, folder / "headless")
    paths = shared, bare, headless, member, folder / "lib.a"
    return {kind: path.read_bytes() for kind, path in zip(KINDS, paths, strict=True)}


def code_of(data):
    """Where the sample's instructions are in the file."""
    ymm, two_calls = bytes.fromhex("c5f5fed0"), 10
    return range(data.index(ymm) - two_calls, data.rindex(ymm + b"\xc3") + 5)


def reads_as_clean(data):
    try:
        result = CodeFile(bytes(data)).scan()
    except CodeFileError:
        return False
    return not (result.functions or result.undecoded_bytes or result.foreign_members)


def ask_everything(data):
    with contextlib.suppress(CodeFileError):
        elf = CodeFile(bytes(data))
        for found in elf.scan(watch=list(FEATURES), lint=True).functions:
            elf.listings(address=found.address)
            elf.hints([found.address])
    with contextlib.suppress(OSError), open(os.memfd_create("damaged"), "wb", 0) as file:
        file.write(data)
        module = Module(path_of_descriptor(file.fileno()), None)
        for address, *_ in filter(None, module.locate(range(0, len(data), 61))):
            module.call_ending_at(address)
        for entry in module.entry_offsets("entry"):
            module.probe_offsets(entry)


@pytest.mark.parametrize("kind", KINDS)
def test_every_truncation_is_refused_or_loses_nothing(samples, kind):
    data = samples[kind]
    for length in range(len(data)):
        with contextlib.suppress(CodeFileError):
            # These eight bytes alone are a sound, empty archive, as glibc's libpthread.a is.
            if data[:length] != b"!<arch>\n":
                assert totals(CodeFile(data[:length]).scan()) == (9, 8), length


@pytest.mark.parametrize("kind", KINDS)
def test_no_single_bad_byte_outside_the_code_hides_it_all(samples, kind):
    data, generator, hidden = samples[kind], random.Random(kind), []
    for offset in set(range(len(data))).difference(code_of(data)):
        for value in {0, 0xFF, data[offset] ^ 1 << generator.randrange(8)} - {data[offset]}:
            if reads_as_clean(data[:offset] + bytes([value]) + data[offset + 1 :]):
                hidden.append((offset, value))
    assert not hidden


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_in_place_of_the_code_or_the_tail_are_noticed(samples, kind):
    """A crash or an unfinished download leaves a file of full length, with blocks of zeros."""
    data = samples[kind]
    code = code_of(data)
    for start, stop in [(code.start, code.stop), (code.start, None)]:
        damaged = bytearray(data)
        damaged[start:stop] = bytes(len(data[start:stop]))
        assert not reads_as_clean(damaged), (start, stop)


def test_zeros_are_noticed_whatever_was_scanned_before(tmp_path):
    """The fast path remembers instructions, and this one is a prefix and two zeros."""
    scan(assemble(tmp_path, function("earlier", "add %al, (%r8)"), name="earlier.so"))
    assert scan(assemble(tmp_path, function("wiped", ".fill 128, 1, 0"))).undecoded_bytes == 128


@settings(max_examples=600)
@given(
    kind=st.sampled_from(KINDS),
    edits=st.lists(
        st.tuples(
            st.integers(0, 4095),
            st.sampled_from([1, 2, 4, 8]),
            st.sampled_from(EXTREMES) | st.integers(0, 4095),
        ),
        min_size=1,
        max_size=6,
    ),
)
def test_corrupt_fields_cause_no_panic(samples, kind, edits):
    data = bytearray(samples[kind])
    for place, size, value in edits:
        offset = place * size % (len(data) // 8 * 8)
        data[offset : offset + size] = value.to_bytes(8, "little")[:size]
    ask_everything(data)


def test_the_fast_path_agrees_with_the_decoder_on_any_bytes(tmp_path):
    generator, leads = (
        random.Random(1),
        ["", "48", "41", "66", "f3", "0f", "660f", "f2480f", "6648"],
    )
    bodies = [
        bytes.fromhex(generator.choice(leads)) + generator.randbytes(generator.randrange(1, 12))
        for _ in range(40_000)
    ]
    # One function every 32 bytes. It has enough `nop` for any instruction to end before `ret`.
    code = b"".join(body.ljust(31, b"\x90") + b"\xc3" for body in bodies)
    (tmp_path / "code").write_bytes(code)
    source = f'code: .incbin "{tmp_path}/code"\n' + "".join(
        f".type f{at}, @function; f{at} = code + {at}; .size f{at}, 32\n"
        for at in range(0, len(code), 32)
    )
    path = assemble(tmp_path, source)
    with open(path, "rb") as stream:
        start = ELFFile(stream).get_section_by_name(".text")["sh_addr"]
    elf = CodeFile(path)
    decoded = {at: elf.function_at(at) for at in range(start, start + len(code), 32)}
    result = elf.scan(watch=list(FEATURES))
    assert result.function_count == len(bodies)
    assert result.instructions == sum(found.instructions for found in decoded.values())
    assert {f.address for f in result.functions} == {at for at, f in decoded.items() if f.features}


def within_limits(path):
    """Scan in a process that dies at 20 s of CPU time, and return its peak memory in MB."""
    script = """if True:
        import contextlib, sys
        from avxkit.binary.native import CodeFile, CodeFileError
        with contextlib.suppress(CodeFileError):
            CodeFile(sys.argv[1]).scan(lint=True)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    peak = subprocess.check_output(
        [sys.executable, "-c", script, path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (20, 20)),
    )
    return int(peak) / 1000


@pytest.mark.parametrize(
    "source",
    [
        ".fill 2000000, 1, 0x50; .byte 0x06",
        ".fill 2000000, 1, 0x66",
        ".fill 1000000, 2, 0x0074; .byte 0x06",
        function("calls", ".rept 200000; call 1f; .endr") + "1: .fill 1000000, 1, 0x90; ret",
        function("one", ".fill 1000000, 1, 0x50", YMM)
        + ".macro alias; .type a\\@, @function; .set a\\@, one + \\@; .size a\\@, 900000; .endm\n"
        + ".rept 50000; alias; .endr",
        function("calls", YMM, ".rept 20000; call one; .endr")
        + function("one", YMM)
        + ".macro alias; .set a\\@, one; .endm; .rept 50000; alias; .endr",
    ],
    ids=[
        "a run that fails at its end",
        "prefixes",
        "jumps",
        "one target",
        "overlapping symbols",
        "aliases",
    ],
)
def test_code_built_to_be_slow_takes_linear_time(tmp_path, source):
    assert within_limits(assemble(tmp_path, source)) < 300


def test_sections_that_repeat_the_same_bytes_do_not_multiply_the_work(tmp_path):
    member = assemble(tmp_path, function("one", ".fill 1000000, 1, 0x50", YMM), "-c")
    data = bytearray(member.read_bytes())
    (table,) = struct.unpack_from("<Q", data, 0x28)
    data += data[table + 64 : table + 128] * 60_000
    struct.pack_into("<H", data, 0x3C, (len(data) - table) // 64)
    member.write_bytes(data)
    assert within_limits(member) < 100
    with pytest.raises(CodeFileError, match="damaged"):
        scan(member)
