"""APX and AVX10.2, as binutils 2.46 encodes them. benchmarks/scan_newer.py tries all opcodes."""

import pytest

from avxkit.binary.native import FEATURES, CodeFile
from fixtures.reshape import without_unwind_data
from tests.avxscan.samples import scan_json
from tests.native.assembly import YMM, ZMM, assemble, function, scan

# The bytes, then the features, the width, and whether it is heavy.
NEWER = {
    "add r16, rax": ("d51801c0", "apx_f", "scalar", 0),
    "mov r16d, 0x4875f162": ("d510b862f17548", "apx_f", "scalar", 0),
    "add rax, rbx, rcx": ("62f4fc1801cb", "apx_f", "scalar", 0),
    "push2 rax, rbx": ("62f47c18fff3", "apx_f", "scalar", 0),
    "ccmpz {dfv=cf} dword ptr [rip+16], 0x12345": (
        "62f40c04813d1000000045230100",
        "apx_f",
        "scalar",
        0,
    ),
    "andn r16, r17, r18": ("62eaf400f2c2", "apx_f", "scalar", 0),
    "kmovw k1, r16d": ("62f97c0892c8", "apx_f", "scalar", 0),
    "vmulps zmm0, zmm1, [r16+r17]": ("62f97048590408", "apx_f avx512f", "zmm", 1),
    "vaddbf16 zmm0, zmm1, zmm2": ("62f5754858c2", "avx10_2", "zmm", 1),
    "vaddbf16 ymm0, ymm1, [r16]": ("62fd75285800", "apx_f avx10_2", "ymm", 1),
    "vminmaxps zmm0, zmm1, [rax+64], 1": ("62f3754852400101", "avx10_2", "zmm", 1),
    "vminmaxps zmm0, zmm1, zmm2, {sae}, 1": ("62f3751852c201", "avx10_2", "zmm", 1),
    "vminmaxss xmm0, xmm1, xmm2, {sae}, 1": ("62f3751853c201", "avx10_2", "scalar", 0),
    "vpdpbssd zmm0, zmm1, zmm2": ("62f2774850c2", "avx10_2", "zmm", 1),
    "vcvtph2bf8 ymm0, [rax]": ("62f27e487400", "avx10_2", "ymm", 0),
    "vcvttps2dqs ymm0, ymm1": ("62f57c286dc1", "avx10_2", "ymm", 0),
    "imul r20, r21": ("d5d8afe5", "apx_f", "scalar", 0),
}


def raw(encoding):
    return ".byte " + ", ".join(map(str, bytes.fromhex(encoding)))


@pytest.mark.parametrize("name", NEWER)
def test_length_width_and_family(tmp_path, name):
    encoding, features, width, heavy = NEWER[name]
    library = assemble(tmp_path, function("f", raw(encoding), "nop", binding="globl"))
    result = scan(library, watch=list(FEATURES))
    (found,) = result.functions
    assert (found.features, found.width, found.heavy) == (features.split(), width, heavy)
    assert (found.instructions, result.undecoded_bytes) == (3, 0)


def test_recovery_follows_them(tmp_path):
    lea_r16 = ".byte 0xd5, 0x48, 0x8d, 0x05; .long table - . - 4"
    kernel = [raw(NEWER["vaddbf16 zmm0, zmm1, zmm2"][0])] * 20
    source = function("f", lea_r16, *kernel, binding="globl") + f"table: {YMM}; .quad -1; {ZMM}"
    result = scan(without_unwind_data(assemble(tmp_path, source), tmp_path / "bare"))
    assert [(f.ymm, f.zmm, f.undecoded_bytes) for f in result.functions] == [(0, 20, 0)]


def test_they_leave_a_stored_fingerprint_as_it_was(tmp_path):
    source = function("old", YMM) + function("new", raw(NEWER["add r16, rax"][0]), YMM)
    old, new = scan(library := assemble(tmp_path, source)).functions
    assert old.fingerprint == new.fingerprint
    assert CodeFile(library).listings(name="new")[0].lines[0].text == "(apx_f instruction)"


@pytest.mark.parametrize(
    ("check", "features"),
    [
        ("--max-level=x86-64-v4", ["apx_f", "avx10_2"]),
        ("--forbid=APX", ["apx_f"]),
        ("--forbid=avx10.2", ["avx10_2"]),
        ("--forbid=avx512", ["avx10_2"]),
    ],
)
def test_they_fail_the_gate_by_name(tmp_path, check, features):
    library = assemble(tmp_path, function("f", raw(NEWER["vaddbf16 ymm0, ymm1, [r16]"][0])))
    assert [f["feature"] for f in scan_json(library, check, status=1)["findings"]] == features
