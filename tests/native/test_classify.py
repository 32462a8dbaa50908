"""Widths, licenses and features. The features expected are the CPUID columns of Intel's SDM."""

import subprocess

import pytest

from avxkit.binary.native import FEATURES
from tests.native.assembly import assemble, function, scan

# An instruction: its width, whether it is heavy, its license, its features.
CASES = {
    "vpaddd ymm0, ymm1, ymm2": ("ymm", 0, 0, "avx2"),
    "vpaddd ymm16, ymm1, ymm2": ("ymm", 0, 0, "avx512f avx512vl"),
    "vpaddd zmm0, zmm1, zmm2": ("zmm", 0, 1, "avx512f"),
    "vmovups [rax], ymm0": ("ymm", 0, 0, "avx"),
    "vxorps zmm0, zmm1, zmm2": ("zmm", 0, 1, "avx512dq"),
    "vaddps ymm0, ymm1, ymm2": ("ymm", 1, 1, "avx"),
    "vfmadd231pd ymm0, ymm1, [rax]": ("ymm", 1, 1, "fma"),
    "vfmadd231pd zmm0, zmm1, zmm2, {rn-sae}": ("zmm", 1, 2, "avx512f"),
    "vpmuludq zmm0, zmm1, zmm2": ("zmm", 1, 2, "avx512f"),
    "vpmadd52luq ymm0, ymm1, ymm2": ("ymm", 1, 1, "avx512ifma avx512vl"),
    "vpmultishiftqb zmm0, zmm1, zmm2": ("zmm", 0, 1, "avx512vbmi"),
    "vpminsd ymm0, ymm1, ymm2": ("ymm", 0, 0, "avx2"),
    "vaesenc zmm0, zmm1, zmm2": ("zmm", 0, 1, "avx512f vaes"),
    "vextracti64x4 ymm0, zmm1, 1": ("zmm", 0, 1, "avx512f"),
    "vextracti128 xmm0, ymm1, 1": ("ymm", 0, 0, "avx2"),
    "vpcmpeqb k1, zmm0, [rax]": ("zmm", 0, 1, "avx512bw"),
    "vgatherqps xmm0, [rax+ymm1*4], xmm2": ("ymm", 0, 0, "avx2"),
    "vpscatterqd [rax+zmm1*4]{k1}, ymm0": ("zmm", 0, 1, "avx512f"),
    "vfmaddps ymm0, ymm1, ymm2, ymm3": ("ymm", 1, 1, "fma4"),
    "vaddph zmm0, zmm1, zmm2": ("zmm", 1, 2, "avx512_fp16"),
    "vdpbf16ps zmm0, zmm1, zmm2": ("zmm", 1, 2, "avx512_bf16 avx512f"),
    "vpdpbusd zmm0, zmm1, zmm2": ("zmm", 1, 2, "avx512_vnni"),
    "{vex} vpdpbusd ymm0, ymm1, ymm2": ("ymm", 1, 1, "avx_vnni"),
    "tdpbssd tmm0, tmm1, tmm2": ("scalar", 0, 0, "amx_int8"),
    "ldtilecfg [rax]": ("scalar", 0, 0, "amx_tile"),
    "kxnorw k1, k1, k1": ("scalar", 0, 0, "avx512f"),
    "vpternlogd xmm0, xmm1, xmm2, 1": ("scalar", 0, 0, "avx512f avx512vl"),
    "vaddsh xmm0, xmm1, xmm2": ("scalar", 0, 0, "avx512_fp16"),
    "vcvtpd2ps xmm0, ymmword ptr [rax]": ("scalar", 0, 0, "avx"),
    "vmulps xmm0, xmm1, xmm2": ("scalar", 0, 0, "avx"),
    "vzeroupper": ("scalar", 0, 0, "avx"),
    "shlx rax, rbx, rcx": ("scalar", 0, 0, "bmi2"),
    "lzcnt eax, ebx": ("scalar", 0, 0, "abm"),
    "popcnt rax, rbx": ("scalar", 0, 0, "popcnt"),
    "haddps xmm0, xmm1": ("scalar", 0, 0, "pni"),
    "pshufb xmm0, xmm1": ("scalar", 0, 0, "ssse3"),
    "lock cmpxchg16b [rax]": ("scalar", 0, 0, "cx16"),
    "cmpxchg8b [rax]; cmpxchg16b [rax]": ("scalar", 0, 0, "cx16"),
    "bsr eax, ebx; lzcnt eax, ebx": ("scalar", 0, 0, "abm"),
    "lahf": ("scalar", 0, 0, "lahf_lm"),
}
BASELINE = ["tzcnt eax, ebx", "endbr64", "pause", "prefetchw [rax]", "xgetbv", "mulpd xmm0, xmm1"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = "".join(
        function(f"case{index}", ".intel_syntax noprefix", text, ".att_syntax")
        for index, text in enumerate([*CASES, *BASELINE])
    )
    return assemble(tmp_path_factory.mktemp("classify"), source)


def by_instruction(result):
    texts = [*CASES, *BASELINE]
    return {texts[int(found.name.removeprefix("case"))]: found for found in result.functions}


@pytest.mark.parametrize("text", CASES)
def test_an_instruction(library, text):
    found = by_instruction(scan(library, watch=list(FEATURES)))[text]
    assert (found.width, found.heavy, found.license, " ".join(found.features)) == CASES[text]
    assert (found.ymm, found.zmm) == (found.width == "ymm", found.width == "zmm")


def test_what_old_cpus_run_harmlessly_is_baseline(library):
    assert by_instruction(scan(library, watch=list(FEATURES))).keys() == CASES.keys()


def test_unasked_only_wide_code_avx512_and_amx_are_listed(library):
    assert by_instruction(scan(library)).keys() == {
        text
        for text, (width, _, _, features) in CASES.items()
        if width != "scalar" or features.startswith(("avx512", "amx"))
    }


def test_a_license_is_that_of_one_instruction(tmp_path):
    source = function("mixed", "nop", "vmulps %ymm0, %ymm1, %ymm2", "vpxord %zmm0, %zmm1, %zmm2")
    (found,) = scan(assemble(tmp_path, source)).functions
    assert (found.instructions, found.heavy, found.license) == (4, 1, 1)
    offsets = {name: address - found.address for name, address in found.first_use.items()}
    assert offsets == {"avx": 1, "ymm": 1, "avx512f": 5, "zmm": 5}


@pytest.mark.parametrize("level", [2, 3, 4])
def test_the_levels_are_those_of_the_compiler(level):
    def macros(march):
        command = ["gcc", f"-march={march}", "-dM", "-E", "-xc", "/dev/null"]
        return set(subprocess.check_output(command, text=True).split())

    spelled = {"pni": "SSE3", "abm": "LZCNT", "bmi1": "BMI", "lahf_lm": "LAHF_SAHF"}
    names = {f"__{spelled.get(name, name.upper())}__": name for name in FEATURES}
    names["__GCC_HAVE_SYNC_COMPARE_AND_SWAP_16"] = "cx16"
    enabled = {names[macro] for macro in macros(f"x86-64-v{level}") if macro in names}
    assert enabled == {name for name, since in FEATURES.items() if since and since <= level}
