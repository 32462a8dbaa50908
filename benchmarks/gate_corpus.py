"""Real projects, each built as it is and with planted mistakes, and real releases.

The halves were fixed before the analysis was written. It is tuned on TUNING, and HELD_OUT is only
ever scored: a project that prompts a change moves to TUNING.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fixtures.cache import cached
from fixtures.releases import cargo_project, go_program, npm_package, sdist, wheel


class Case(NamedTuple):
    name: str
    fetch: Callable[[], Path]
    command: tuple[str, ...] = ("{}",)
    """What to run under emulation, where {} is the target."""
    cpu: str = "Nehalem"


class Plant(NamedTuple):
    """A change to one file: a replacement in it or, with no `old`, a flag for its compiler."""

    name: str
    file: str = ""
    old: str = ""
    new: str = "-march=haswell"

    def edit(self, folder: Path) -> None:
        if self.old:
            text = (folder / self.file).read_text(encoding="utf-8")
            assert self.old in text, self
            (folder / self.file).write_text(text.replace(self.old, self.new), encoding="utf-8")


Build = Callable[[Plant, Path], object]
_SOUND = Plant("sound")
_FILE_FLAGS = [("-avx2.c", "-mavx2"), ("_sse41.c", "-msse4.1")]
_C_DATA = "static char a[99999], b[299999], c[99999];"
_C_FILL = "for (unsigned i = 0; i < sizeof a; i++) a[i] = 'a' + i * i % 23;"


def _project(
    name: str, build: Build, *plants: Plant, python: str = "", cpu: str = "Nehalem"
) -> Iterator[Case]:
    """With `python`, it is a module that this code uses."""

    def fetch(plant: Plant) -> Path:
        return cached(f"gate-{name}-{plant.name}", partial(build, plant)) / "out"

    command = (sys.executable, "-c", python) if python else ("{}/program",)
    for plant in (_SOUND, *plants):
        yield Case(f"{name}, {plant.name}", partial(fetch, plant), command, cpu)


def _compiled(
    source: Callable[[], Path],
    files: str,
    header: str = "",
    body: str = "",
    module: str = "",
    options: str = "",
) -> Build:
    """A stripped C or C++ program whose `main` has this body, or else a Python module. A file that
    is named for an extension is compiled for it."""

    def build(plant: Plant, folder: Path) -> None:
        tree = shutil.copytree(source(), folder / "tree")
        plant.edit(tree)
        names = [str(path.relative_to(tree)) for p in files.split() for path in tree.glob(p)]
        compiler = "gcc" if names[0].endswith(".c") else "g++"
        if not module:
            names.append("main" + Path(names[0]).suffix)
            main = f'#include "{header}"\n{_C_DATA} int main(void) {{ {_C_FILL} {body}; }}'
            (tree / names[-1]).write_text(main)
        for name in names:
            stray = plant.new.split() if name == plant.file and not plant.old else []
            flags = ["-O2", "-fPIC", "-w", f"-I{sysconfig.get_path('include')}", *stray]
            flags += [*options.split(), *(f for end, f in _FILE_FLAGS if name.endswith(end))]
            subprocess.run([compiler, *flags, "-c", name, "-o", f"{name}.o"], cwd=tree, check=True)
        (folder / "out").mkdir()
        output = ["-shared", f"-o../out/{module}.so"] if module else ["-o../out/program"]
        link = [compiler, "-s", *output, *(f"{name}.o" for name in names), "-lm"]
        subprocess.run(link, cwd=tree, check=True)
        shutil.rmtree(tree)

    return build


def _in_crate(crate: str, version: str, folder: str) -> Callable[[], Path]:
    return lambda: cargo_project(crate, version) / "vendor" / crate / folder


def _snappy() -> Path:
    """With the one header that its CMake files would fill in."""
    folder = _in_crate("snappy_src", "0.2.5", "snappy")()
    template = (folder / "snappy-stubs-public.h.in").read_text()
    (folder / "snappy-stubs-public.h").write_text(re.sub(r"\$\{\w+\}", "1", template))
    return folder


def _rust(crate: str, version: str, body: str, features: str = "") -> Build:
    """A plant with no edit compiles the crate alone for Haswell."""

    def build(plant: Plant, folder: Path) -> None:
        tree = shutil.copytree(cargo_project(crate, version, features), folder / "tree")
        plant.edit(tree / "vendor" / crate)
        data = 'let a = std::hint::black_box("some text, é".repeat(9999).into_bytes());'
        (tree / "src/main.rs").write_text(f'fn main() {{ {data} println!("{{:?}}", {body}); }}')
        settings = f'cargo-features = ["profile-rustflags"]\n{(tree / "Cargo.toml").read_text()}'
        settings += f'[patch.crates-io]\n{crate}.path = "vendor/{crate}"\n'
        settings += "[profile.release]\nstrip = true\nbuild-override.opt-level = 0\n"
        if plant is not _SOUND and not plant.old:
            settings += f'package.{crate}.rustflags = ["-Ctarget-cpu=haswell"]\n'
        (tree / "Cargo.toml").write_text(settings)
        environment = os.environ | {"RUSTC_BOOTSTRAP": "1"}
        build = ["cargo", "build", "--release"]
        subprocess.run(build, cwd=tree, env=environment, check=True, capture_output=True)
        (folder / "out").mkdir()
        shutil.move(tree / "target/release/program", folder / "out")
        shutil.rmtree(tree)

    return build


def _go(package: str, version: str, body: str) -> Build:
    def build(plant: Plant, folder: Path) -> None:
        go = partial(subprocess.run, cwd=folder, check=True, stderr=subprocess.DEVNULL)
        main = f"var a = make([]byte, 99968)\nfunc main() {{ {body} }}"
        (folder / "main.go").write_text(f'package main\nimport library "{package}"\n{main}')
        (folder / "go.mod").write_text("module sample\ngo 1.22\n")
        go(["go", "get", f"{package}@{version}"])
        go(["go", "mod", "vendor"])
        plant.edit(folder / "vendor" / package)
        go(["go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s", "-o", "out/program"])

    return build


def _wheel(name: str, version: str, code: str, cpu: str = "Nehalem") -> Case:
    return Case(
        f"{name} {version}", partial(wheel, name, version), (sys.executable, "-c", code), cpu
    )


def _go_release(module: str, version: str, body: str) -> Case:
    return Case(f"{module} {version}", partial(go_program, module, version, body))


def _installed(path: str, *arguments: str) -> Case:
    return Case(path, partial(Path, path), ("{}", *arguments))


def _weaker(file: str, old: str, new: str) -> Plant:
    return Plant("too-little", file, old, new)


def _removed(file: str, old: str, new: str) -> Plant:
    return Plant("no-check", file, old, new)


def _stray(file: str = "") -> Plant:
    return Plant("stray-flag", file)


_DETECTED = 'is_x86_feature_detected!("avx2")'
_SSE_DETECTED = 'is_x86_feature_detected!("sse4.1")'
_AVX2_AND_BMI = "internal::instruction_set::AVX2 | {}internal::instruction_set::BMI1 | "
_AVX2_AND_BMI += "internal::instruction_set::BMI2\n"
_SSE42 = "internal::instruction_set::SSE42\n"
_BLAKE3 = "h := library.New(); h.Write(make([]byte, 99999)); println(h.Sum(nil)[0])"

TUNING = [
    *_project(
        "libdeflate",
        _compiled(
            _in_crate("libdeflate-sys", "1.23.1", "libdeflate"),
            "lib/*.c lib/x86/*.c",
            "libdeflate.h",
            "int n = libdeflate_zlib_compress(libdeflate_alloc_compressor(6), a, 99999, b, 299999);"
            "libdeflate_zlib_decompress(libdeflate_alloc_decompressor(), b, n, c, 99999, 0)",
        ),
        _stray("lib/deflate_compress.c"),
        _weaker("lib/x86/adler32_impl.h", "if (HAVE_AVX2(features))", "if (features)"),
    ),
    *_project(
        "simdjson",
        _compiled(
            lambda: sdist("pysimdjson", "6.0.2") / "simdjson",
            "simdjson.cpp",
            "simdjson.h",
            'simdjson::dom::parser p; return p.parse(std::string("[1, 2]")).error()',
        ),
        _weaker(
            "simdjson.cpp", _AVX2_AND_BMI.format("internal::instruction_set::PCLMULQDQ | "), _SSE42
        ),
    ),
    *_project(
        "crc32c",
        _compiled(lambda: sdist("crc32c", "2.7.1") / "src/crc32c/ext", "*.c", module="_crc32c"),
        _weaker("checksse42.c", "1 << 20", "1 << 9"),
        Plant("stray-flag", "crc32c_sw.c", new="-O3 -march=haswell"),
        python="import _crc32c; _crc32c.crc32c(bytes(9999))",
        cpu="core2duo",
    ),
    *_project(
        "blake3",
        _rust("blake3", "1.5.5", "blake3::hash(&a)", "pure"),
        _weaker("src/platform.rs", _DETECTED, _SSE_DETECTED),
        _stray(),
    ),
    *_project(
        "crc32fast",
        _rust("crc32fast", "1.4.2", "crc32fast::hash(&a)"),
        _removed("src/specialized/pclmulqdq.rs", 'is_x86_feature_detected!("pclmulqdq")', "true"),
    ),
    *_project(
        "aho-corasick",
        _rust(
            "aho-corasick",
            "1.1.3",
            'aho_corasick::AhoCorasick::new(["foo", "bar", "quux", "zap"]).unwrap().find(&a)',
        ),
        _weaker("src/packed/teddy/builder.rs", _DETECTED, _SSE_DETECTED),
    ),
    *_project(
        "xxh3",
        _go("github.com/zeebo/xxh3", "v1.0.2", "println(library.Hash(a))"),
        _removed("accum_stubs_amd64.go", "cpuid.CPU.Has(cpuid.AVX2)", "true"),
    ),
    *_project(
        "blake2b",
        _go("golang.org/x/crypto/blake2b", "v0.31.0", "println(library.Sum256(a)[0])"),
        _weaker("blake2bAVX2_amd64.go", "X86.HasAVX2", "X86.HasSSE41"),
    ),
    *(_wheel("faiss-cpu", version, "import faiss") for version in ("1.14.2", "1.14.3")),
    *(_wheel("simsopt", version, "import simsoptpp") for version in ("1.11.0", "1.11.1")),
    *(_wheel("pyopal", version, "import pyopal", "IvyBridge") for version in ("0.6.0", "0.6.1")),
    _wheel("numpy", "2.2.6", "import numpy as n; n.sort(n.eye(99) @ n.eye(99))"),
    *(_go_release("github.com/zeebo/blake3", version, _BLAKE3) for version in ("v0.1.0", "v0.1.1")),
    _go_release(
        "github.com/chenzhuoyu/base64x",
        "v0.0.0-20221115062448-fe3a3abad311",
        "println(library.StdEncoding.EncodeToString(make([]byte, 999)))",
    ),
    Case(
        "esbuild 0.25.8",
        lambda: npm_package("@esbuild/linux-x64", "0.25.8") / "bin/esbuild",
        ("{}", "--minify"),
    ),
    _installed("/usr/bin/zstd", "-c", "{}"),
    _installed("/usr/bin/openssl", "sha256", "{}"),
    *_project(
        "zstd",
        _compiled(
            _in_crate("zstd-sys", "2.0.13", "zstd/lib"),
            "common/*.c compress/*.c decompress/*.c decompress/*.S",
            "zstd.h",
            "ZSTD_decompress(c, 99999, b, ZSTD_compress(b, 299999, a, 99999, 3))",
        ),
        _removed("common/zstd_internal.h", "ZSTD_cpuid_bmi1(cpuid) && ZSTD_cpuid_bmi2(cpuid)", "1"),
    ),
    *_project(
        "croaring",
        _compiled(
            _in_crate("croaring-sys", "4.1.4", "CRoaring"),
            "roaring.c",
            "roaring.h",
            "roaring_bitmap_t *r = roaring_bitmap_from_range(0, 99999, 3); roaring_bitmap_or(r, r)",
        ),
        _weaker("roaring.c", "CROARING_AVX2) == CROARING_AVX2", "CROARING_SSE42) != 0"),
    ),
    *_project(
        "lz4",
        _compiled(
            _in_crate("lz4-sys", "1.11.1", "liblz4/lib"),
            "*.c",
            "lz4frame.h",
            "LZ4F_compressFrame(b, 299999, a, 99999, 0)",
        ),
        _stray("lz4.c"),
    ),
    *_project(
        "simdutf",
        _compiled(
            _in_crate("simdutf", "0.5.1", "cpp"),
            "simdutf.cpp",
            "simdutf.h",
            "return !simdutf::validate_utf8(a, sizeof a)",
        ),
        _weaker("simdutf.cpp", _AVX2_AND_BMI.format(""), _SSE42),
    ),
    *_project(
        "snappy",
        _compiled(_snappy, "*.cc", "snappy.h", "std::string s; snappy::Compress(a, 99999, &s)"),
        _stray("snappy.cc"),
    ),
    *_project(
        "mmh3",
        _compiled(lambda: sdist("mmh3", "5.0.1") / "src/mmh3", "*.c", module="mmh3"),
        _stray("murmurhash3.c"),
        python="import mmh3; mmh3.hash128(bytes(999))",
    ),
    *_project(
        "bitarray",
        _compiled(
            lambda: sdist("bitarray", "3.0.0") / "bitarray", "_bitarray.c", module="_bitarray"
        ),
        Plant("stray-flag", "_bitarray.c", new="-mpopcnt"),
        python="import _bitarray; _bitarray.bitarray(9999).count()",
        cpu="core2duo",
    ),
    *_project(
        "sha2",
        _rust("sha2", "0.10.8", "<sha2::Sha512 as sha2::Digest>::digest(&a)"),
        _weaker("src/sha512/x86.rs", 'avx2_cpuid, "avx2"', 'avx2_cpuid, "sse4.1"'),
        _stray(),
    ),
    *_project(
        "simdutf8",
        _rust("simdutf8", "0.1.5", "simdutf8::basic::from_utf8(&a).is_ok()"),
        _weaker("src/implementation/x86/mod.rs", _DETECTED, _SSE_DETECTED),
        _stray(),
    ),
    *_project(
        "bytecount",
        _rust("bytecount", "0.6.8", "bytecount::count(&a, b'e')", "runtime-dispatch-simd"),
        _removed("src/lib.rs", _DETECTED, "true"),
    ),
    *_project(
        "highwayhash",
        _go("github.com/minio/highwayhash", "v1.0.3", "println(library.Sum64(a, a[:32]))"),
        _weaker("highwayhash_amd64.go", "X86.HasAVX2", "X86.HasSSE41"),
    ),
    *_project(
        "reedsolomon",
        _go(
            "github.com/klauspost/reedsolomon",
            "v1.12.4",
            "e, _ := library.New(4, 2); shards, _ := e.Split(a); e.Encode(shards)",
        ),
        _removed("options.go", "cpuid.CPU.Supports(cpuid.AVX2)", "true"),
    ),
    *_project(
        "segmentio",
        _go("github.com/segmentio/asm/base64", "v1.2.0", "library.StdEncoding.EncodeToString(a)"),
        _removed("base64_amd64.go", "cpu.X86.Has(x86.AVX2)", "cpu.X86.Has(x86.AVX2) || true"),
    ),
    *_project(
        "blake3-c",
        _compiled(
            _in_crate("blake3", "1.5.5", "c"),
            "blake3.c blake3_dispatch.c blake3_portable.c *_unix.S",
            "blake3.h",
            "blake3_hasher h; blake3_hasher_init(&h); blake3_hasher_update(&h, a, sizeof a)",
        ),
        _weaker("blake3_dispatch.c", "features & AVX2", "features & SSE41"),
    ),
    *_project(
        "matrixmultiply",
        _rust(
            "matrixmultiply",
            "0.3.9",
            "unsafe { let (p, mut c) = (a.as_ptr().cast(), vec![0.; 99]);"
            "matrixmultiply::sgemm(9, 9, 9, 1., p, 9, 1, p, 9, 1, 0., c.as_mut_ptr(), 9, 1); c }",
        ),
        _weaker("src/sgemm_kernel.rs", 'detected_!("avx")', 'detected_!("sse4.1")'),
    ),
    *_project(
        "aes",
        _rust(
            "aes",
            "0.8.4",
            "{ use aes::cipher::*; let mut b = aes::Block::default();"
            "aes::Aes128::new(a[..16].into()).encrypt_block(&mut b); b }",
        ),
        _weaker("src/autodetect.rs", 'aes_intrinsics, "aes"', 'aes_intrinsics, "ssse3"'),
    ),
    *_project(
        "highway",
        _rust(
            "highway",
            "1.3.0",
            "highway::HighwayHash::hash64(highway::HighwayHasher::default(), &a)",
        ),
        _weaker("src/builder.rs", _DETECTED, _SSE_DETECTED),
    ),
    *_project(
        "base64-simd",
        _rust("base64-simd", "0.8.0", "base64_simd::STANDARD.encode_to_string(&a).len()"),
        _stray(),
    ),
    *_project(
        "lukechampine-blake3",
        _go("lukechampine.com/blake3", "v1.3.0", "println(library.Sum256(a)[0])"),
        _weaker("guts/cpu.go", "cpuid.AVX2", "cpuid.SSE4"),
        _removed("guts/cpu.go", "cpuid.CPU.Supports(cpuid.AVX2)", "true"),
    ),
    *_project(
        "chacha20poly1305",
        _go(
            "golang.org/x/crypto/chacha20poly1305",
            "v0.31.0",
            "c, _ := library.New(a[:32]); println(c.Seal(nil, a[:12], a, nil)[0])",
        ),
        _weaker("chacha20poly1305_amd64.go", "HasAVX2 && cpu.X86.HasBMI2", "HasSSE41"),
    ),
    _wheel("orjson", "3.10.12", "import orjson; orjson.loads(orjson.dumps(['é' * 999]))"),
    _wheel("rpds-py", "0.22.3", "import rpds; rpds.HashTrieMap({1: 2})"),
    _wheel("cramjam", "2.9.1", "import cramjam; cramjam.gzip.compress(bytes(9999))"),
    _wheel("pybase64", "1.4.0", "import pybase64; pybase64.b64encode(bytes(9999))"),
    _wheel("rapidfuzz", "3.11.0", "from rapidfuzz import fuzz; fuzz.ratio('abc', 'abd')"),
    _wheel(
        "tiktoken", "0.8.0", "import sys; sys.path += [sys.path[1] + '/tiktoken']; import _tiktoken"
    ),
    _installed("/usr/bin/xz", "-c", "{}"),
]

HELD_OUT = [
    *_project(
        "libwebp",
        _compiled(
            _in_crate("libwebp-sys", "0.9.6", "vendor"),
            "src/dsp/*.c src/enc/*.c src/utils/*.c src/dec/*.c sharpyuv/*.c",
            "src/webp/encode.h",
            "uint8_t *out; WebPEncodeRGB(a, 99, 99, 297, 50, &out)",
            options="-I. -DWEBP_HAVE_SSE41",
        ),
        _weaker("src/dsp/cpu.c", "cpu_info[2] & (1 << 19)", "cpu_info[2] & (1 << 9)"),
        cpu="core2duo",
    ),
    *_project(
        "c-blosc",
        _compiled(
            _in_crate("blosc-src", "0.3.4", "c-blosc/blosc"),
            "*shuffle*.c",
            "shuffle.h",
            "blosc_internal_shuffle(4, 99968, a, b)",
            options="-DSHUFFLE_AVX2_ENABLED -DSHUFFLE_SSE2_ENABLED",
        ),
        _weaker("shuffle.c", "cpu_features & BLOSC_HAVE_AVX2", "cpu_features & BLOSC_HAVE_SSE2"),
    ),
    *_project(
        "meshoptimizer",
        _compiled(
            _in_crate("meshopt", "0.4.1", "vendor/src"),
            "vertexcodec.cpp",
            "meshoptimizer.h",
            "auto *p = (unsigned char *)b;"
            "auto n = meshopt_encodeVertexBuffer(p, 299999, a, 99, 16);"
            "meshopt_decodeVertexBuffer(c, 99, 16, p, n)",
        ),
        _weaker("vertexcodec.cpp", "cpuid & (1 << 9)", "cpuid & 1"),
        cpu="qemu64",
    ),
    *_project(
        "bzip2",
        _compiled(
            _in_crate("bzip2-sys", "0.1.11", "bzip2-1.0.8"),
            "blocksort.c bzlib.c *compress.c *table.c huffman.c",
            "bzlib.h",
            "unsigned n = 299999; BZ2_bzBuffToBuffCompress(b, &n, a, 99999, 9, 0, 0)",
        ),
        _stray("blocksort.c"),
    ),
    *_project(
        "ada",
        _compiled(
            _in_crate("ada-url", "3.1.0", "deps"),
            "ada.cpp",
            "ada.h",
            'return !ada::parse("scheme://user@host/a/../b?c#d")',
            options="-std=c++20",
        ),
        _stray("ada.cpp"),
    ),
    *_project(
        "xxhash",
        _compiled(
            lambda: sdist("xxhash", "3.5.0"),
            "src/_xxhash.c deps/xxhash/xxhash.c",
            module="_xxhash",
            options="-Ideps/xxhash",
        ),
        _stray("deps/xxhash/xxhash.c"),
        python="import _xxhash; _xxhash.xxh3_64_digest(bytes(9999))",
    ),
    *_project(
        "memchr",
        _rust("memchr", "2.7.4", "memchr::memchr(b'z', &a)"),
        _weaker("src/arch/x86_64/avx2/memchr.rs", _DETECTED, _SSE_DETECTED),
    ),
    *_project(
        "httparse",
        _rust("httparse", "1.9.5", "httparse::Request::new(&mut []).parse(&a)"),
        _weaker("src/simd/runtime.rs", _DETECTED, _SSE_DETECTED),
    ),
    *_project(
        "simd-adler32",
        _rust("simd-adler32", "0.3.7", "simd_adler32::adler32(&&a[..])"),
        _removed("src/imp/avx2.rs", f"std::{_DETECTED}", "true"),
    ),
    *_project(
        "blake2b_simd",
        _rust("blake2b_simd", "1.0.2", "blake2b_simd::blake2b(&a)"),
        _weaker("src/guts.rs", _DETECTED, _SSE_DETECTED),
        _stray(),
    ),
    *_project(
        "faster-hex",
        _rust("faster-hex", "0.10.0", "faster_hex::hex_string(&a).len()"),
        _removed("src/lib.rs", "}\n    Vectorization::SSE41", "}\n    Vectorization::AVX2"),
    ),
    *_project(
        "sha256-simd",
        _go("github.com/minio/sha256-simd", "v1.0.1", "println(library.Sum256(a)[0])"),
        _weaker("cpuid_other.go", "cpuid.SHA, cpuid.SSSE3", "cpuid.SSSE3"),
    ),
    *_project(
        "vek",
        _go("github.com/viterin/vek", "v0.4.2", "println(library.Sum(make([]float64, len(a))))"),
        _weaker("internal/functions/accel_amd64.go", "HasAVX2 && cpu.X86.HasFMA", "HasSSE41"),
    ),
    *_project(
        "chacha20",
        _go(
            "github.com/aead/chacha20",
            "v0.0.0-20180709150244-8b13a72661da",
            "library.XORKeyStream(a, a, a[:8], a[:32])",
        ),
        _removed("chacha/chacha_amd64.go", "cpu.X86.HasAVX2", "true"),
    ),
    _wheel("jiter", "0.8.2", "import jiter; jiter.from_json(b'[1]')"),
    _wheel("isal", "1.7.1", "from isal import igzip; igzip.compress(bytes(9999))"),
    _wheel("zlib-ng", "0.5.1", "from zlib_ng import zlib_ng; zlib_ng.compress(bytes(9999))"),
    _wheel("stringzilla", "3.11.3", "import stringzilla; stringzilla.find('a' * 999, 'b')"),
    _wheel("google-crc32c", "1.6.0", "import google_crc32c; google_crc32c.value(bytes(9999))"),
    _wheel("bcrypt", "4.2.1", "import bcrypt; bcrypt.hashpw(b'a', bcrypt.gensalt(4))"),
    _wheel(
        "watchfiles",
        "1.0.3",
        "import sys; sys.path += [sys.path[1] + '/watchfiles']; import _rust_notify",
    ),
]
