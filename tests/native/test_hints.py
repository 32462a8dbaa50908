"""A nameless function's hint comes from evidence in its file. Symbols are the truth."""

import re
from pathlib import Path

import pytest

from avxkit.binary.native import CodeFile
from fixtures.reshape import linked_whole, stripped
from fixtures.toolchain import build_text
from tests.avxscan.samples import scan_json
from tests.avxscan.targets.packers import zipped
from tests.commands import run
from tests.native.assembly import YMM, ZMM, assemble, function

STRING = '.section .rodata; text: .asciz "blur_rows"; .text\n'
KERNEL = function("kernel", YMM)
EVIDENCE = {
    "called by api": KERNEL + function("api", "call kernel", binding="globl"),
    "picked by api": KERNEL + function("api", "lea kernel(%rip), %rax", binding="globl"),
    "reached from api": KERNEL
    + function("step", "call kernel")
    + function("api", "call step", binding="globl"),
    "in table ops": KERNEL
    + ".data; .globl ops; .type ops, @object; ops: .quad 0, kernel; .size ops, 16",
    'listed as "blur_rows"': STRING + KERNEL + ".data; .quad text, kernel, 1, 0",
    'uses "blur_rows"': STRING + function("kernel", "lea text(%rip), %rdi", YMM),
    "AES-GCM": function("kernel", "vaesenc %ymm0, %ymm1, %ymm2", "pclmulqdq $0, %xmm0, %xmm1"),
    "CRC": function("kernel", "mov $0x1db710641, %rax", "vpclmulqdq $0, %ymm0, %ymm1, %ymm2"),
    None: KERNEL + function("neighbor", "nop", binding="globl"),
}
CHACHA = """
typedef unsigned V __attribute__((vector_size(32)));
#define STEP(a, b, d, n) x[a] += x[b]; x[d] ^= x[a]; x[d] = x[d] << n | x[d] >> (32 - n);
__attribute__((visibility("hidden"))) void rounds(V *x) {
    x[0] = (V){0} + 0x61707865;
    STEP(0, 1, 3, 16) STEP(2, 3, 1, 12) STEP(0, 1, 3, 8) STEP(2, 3, 1, 7)
}
"""


def hints(path):
    elf = CodeFile(path)
    addresses = [found.address for found in elf.scan().functions]
    return dict(zip(addresses, elf.hints(addresses), strict=True))


@pytest.mark.parametrize("hint", EVIDENCE)
def test_each_kind_of_evidence(tmp_path, hint):
    library = assemble(tmp_path, EVIDENCE[hint])
    assert list(hints(library).values()) == [None]
    assert list(hints(stripped(library, tmp_path / "copy")).values()) == [hint]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_an_algorithm_from_a_compiler(tmp_path, compiler):
    flags = "-O2", "-mavx2", "-shared", "-s"
    library = build_text(tmp_path / "lib.so", CHACHA, *flags, compiler=compiler)
    assert list(hints(library).values()) == ["ChaCha20"]


def test_libcrypto_s_algorithms_agree_with_its_symbols(tmp_path):
    full = linked_whole(Path("/usr/lib/x86_64-linux-gnu/libcrypto.a"), tmp_path / "full")
    copy = stripped(full, tmp_path / "copy")
    named, found = CodeFile(full), hints(copy)
    algorithms = {named.function_at(at).name.lower(): hint for at, hint in found.items() if hint}
    for word, hint in (("poly1305", "Poly1305"), ("chacha", "ChaCha20"), ("sha256", "SHA-256")):
        names = [name for name, given in algorithms.items() if given == hint]
        assert names and all(word in name for name in names)


def test_reports_show_the_hint_and_keep_the_name(tmp_path):
    source = EVIDENCE["called by api"] + function("other", *[ZMM] * 9, binding="globl")
    library = assemble(tmp_path, source, "-shared", "-s")
    (jar := tmp_path / "a.jar").write_bytes(zipped({"lib.so": library.read_bytes()}))
    for options, status in (([], 0), (["--top=2"], 0), (["--forbid=ymm"], 1)):
        shown = run("avxscan", jar, *options, status=status).stdout
        assert re.search(r"sub_\w+ \(called by api\)", shown)
    document = scan_json(jar, "--forbid=ymm", status=1)
    assert [f["hint"] for f in document["functions"]] == [None, "called by api"]
    (finding,) = document["findings"]
    assert finding["hint"] == "called by api" and re.fullmatch(r"sub_\w+", finding["name"])
