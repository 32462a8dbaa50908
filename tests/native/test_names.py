import subprocess

import pytest

from avxkit.binary.native import CodeFile, demangle
from fixtures.reshape import stripped
from fixtures.toolchain import build_text
from tests.native.assembly import YMM, ZMM, assemble, function, scan

TEMPLATES = """
namespace simd {
template <class T, int N> struct Lane {
    void add(const T *, unsigned long) const { asm("vpxor %ymm0, %ymm0, %ymm0"); }
};
template struct Lane<float, 8>;
}
"""

DISPATCHED = """
static void blend_avx2(void) { asm("vpxor %ymm0, %ymm0, %ymm0"); }
static void blend_avx512(void) { asm("vpxord %zmm0, %zmm0, %zmm0"); }
extern int level;
static void (*choose(void))(void) { return level ? blend_avx512 : blend_avx2; }
void blend(void) __attribute__((ifunc("choose")));
void unrelated(void) { asm("vpxor %ymm1, %ymm1, %ymm1"); }
int level;
int main(void) { blend(); }
"""


def test_cpp_reads_as_cxxfilt_prints_it(tmp_path):
    elf = CodeFile(build_text(tmp_path / "lane.o", TEMPLATES, "-c", suffix=".cpp", compiler="g++"))
    (found,) = elf.scan().functions
    assert found.name == subprocess.check_output(["c++filt", found.symbol], text=True).strip()
    for spelling in (found.name, found.symbol, "simd::Lane<float, 8>::add"):
        assert [listing.function.name for listing in elf.listings(name=spelling)] == [found.name]


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZN6memchr4arch4avx24find17h0123456789abcdefE", "memchr::arch::avx2::find"),
        ("_ZN6memchr4find17h0123456789abcdefE.llvm.123", "memchr::find"),
        ("_RNvNtCs1234_6memchr4avx24find", "memchr::avx2::find"),
        ("_Z3addPfi.constprop.0", "add(float*, int) [clone .constprop.0]"),
        ("_Z3addPfi.cold", "add(float*, int) [clone .cold]"),
        ("_ZN4simd5tableE", "simd::table"),
        ("_ZGVdN8v_sinf", "_ZGVdN8v_sinf"),
        ("ZN3fooE", "ZN3fooE"),
        ("i", "i"),
    ],
)
def test_demangling(symbol, name):
    assert demangle(symbol) == name


def test_a_name_that_would_expand_without_end_stays_mangled():
    doubling = "".join(f"S_IS{digit}_S{digit}_E" for digit in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXY")
    for symbol in (f"_Z1f1AIiiE{doubling}", "_Z1f" + "P" * 10_000 + "i"):
        assert demangle(symbol) == symbol


def test_aliases_fold_into_the_best_known_name(tmp_path):
    source = function("local_copy", YMM) + "".join(
        f".globl {name}; .set {name}, local_copy\n" for name in ("__copy", "copy_bytes", "copy")
    )
    (found,) = scan(assemble(tmp_path, source)).functions
    assert (found.name, found.aliases) == ("copy", ["copy_bytes", "__copy", "local_copy"])


def test_a_symbol_version_is_no_part_of_the_name(tmp_path):
    (tmp_path / "versions").write_text("V1 { global: copy; local: *; };")
    source = function("copy_v1", ZMM, binding="globl") + ".symver copy_v1, copy@@V1"
    library = assemble(tmp_path, source, "-shared", f"-Wl,--version-script={tmp_path}/versions")
    assert [(f.name, f.aliases) for f in scan(library).functions] == [("copy", ["copy_v1"])]


@pytest.mark.parametrize("flags", ["-shared -fPIC", "-no-pie -fno-pie", "-c -fPIC", "-c -fno-pie"])
def test_ifunc_variants_carry_the_public_name(tmp_path, flags):
    built = build_text(tmp_path / "built", DISPATCHED, "-O2", *flags.split())
    public = {found.name: found.ifunc for found in scan(built).functions}
    assert public == {"blend_avx2": "blend", "blend_avx512": "blend", "unrelated": None}


def test_nameless_variants_carry_it_too(tmp_path):
    library = build_text(tmp_path / "lib.so", DISPATCHED, "-O2", "-shared", "-fPIC")
    elf = CodeFile(stripped(library, tmp_path / "copy"))
    variants = [listing.function for listing in elf.listings(name="blend")]
    assert sorted((f.width, f.ifunc) for f in variants if not f.symbol) == [
        ("ymm", "blend"),
        ("zmm", "blend"),
    ]
