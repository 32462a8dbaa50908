"""Real projects, each built as it is and with planted mistakes, and real releases.

The halves were fixed before the analysis was written. It is tuned on TUNING, and HELD_OUT is only
ever scored: a project that prompts a change moves to TUNING.
"""

from benchmarks.gate_builds import (
    Case,
    Plant,
    compiled,
    go_build,
    go_release,
    in_crate,
    installed,
    project,
    removed,
    rust_build,
    snappy_source,
    stray,
    weaker,
    wheel_release,
)
from fixtures.releases import npm_package, sdist

_DETECTED = 'is_x86_feature_detected!("avx2")'
_SSE_DETECTED = 'is_x86_feature_detected!("sse4.1")'
_AVX2_AND_BMI = "internal::instruction_set::AVX2 | {}internal::instruction_set::BMI1 | "
_AVX2_AND_BMI += "internal::instruction_set::BMI2\n"
_SSE42 = "internal::instruction_set::SSE42\n"
_BLAKE3 = "h := library.New(); h.Write(make([]byte, 99999)); println(h.Sum(nil)[0])"

TUNING = [
    *project(
        "libdeflate",
        compiled(
            in_crate("libdeflate-sys", "1.23.1", "libdeflate"),
            "lib/*.c lib/x86/*.c",
            "libdeflate.h",
            "int n = libdeflate_zlib_compress(libdeflate_alloc_compressor(6), a, 99999, b, 299999);"
            "libdeflate_zlib_decompress(libdeflate_alloc_decompressor(), b, n, c, 99999, 0)",
        ),
        stray("lib/deflate_compress.c"),
        weaker("lib/x86/adler32_impl.h", "if (HAVE_AVX2(features))", "if (features)"),
    ),
    *project(
        "simdjson",
        compiled(
            lambda: sdist("pysimdjson", "6.0.2") / "simdjson",
            "simdjson.cpp",
            "simdjson.h",
            'simdjson::dom::parser p; return p.parse(std::string("[1, 2]")).error()',
        ),
        weaker(
            "simdjson.cpp", _AVX2_AND_BMI.format("internal::instruction_set::PCLMULQDQ | "), _SSE42
        ),
    ),
    *project(
        "crc32c",
        compiled(lambda: sdist("crc32c", "2.7.1") / "src/crc32c/ext", "*.c", module="_crc32c"),
        weaker("checksse42.c", "1 << 20", "1 << 9"),
        Plant("stray-flag", "crc32c_sw.c", new="-O3 -march=haswell"),
        python="import _crc32c; _crc32c.crc32c(bytes(9999))",
        cpu="core2duo",
    ),
    *project(
        "blake3",
        rust_build("blake3", "1.5.5", "blake3::hash(&a)", "pure"),
        weaker("src/platform.rs", _DETECTED, _SSE_DETECTED),
        stray(),
    ),
    *project(
        "crc32fast",
        rust_build("crc32fast", "1.4.2", "crc32fast::hash(&a)"),
        removed("src/specialized/pclmulqdq.rs", 'is_x86_feature_detected!("pclmulqdq")', "true"),
    ),
    *project(
        "aho-corasick",
        rust_build(
            "aho-corasick",
            "1.1.3",
            'aho_corasick::AhoCorasick::new(["foo", "bar", "quux", "zap"]).unwrap().find(&a)',
        ),
        weaker("src/packed/teddy/builder.rs", _DETECTED, _SSE_DETECTED),
    ),
    *project(
        "xxh3",
        go_build("github.com/zeebo/xxh3", "v1.0.2", "println(library.Hash(a))"),
        removed("accum_stubs_amd64.go", "cpuid.CPU.Has(cpuid.AVX2)", "true"),
    ),
    *project(
        "blake2b",
        go_build("golang.org/x/crypto/blake2b", "v0.31.0", "println(library.Sum256(a)[0])"),
        weaker("blake2bAVX2_amd64.go", "X86.HasAVX2", "X86.HasSSE41"),
    ),
    *(wheel_release("faiss-cpu", version, "import faiss") for version in ("1.14.2", "1.14.3")),
    *(wheel_release("simsopt", version, "import simsoptpp") for version in ("1.11.0", "1.11.1")),
    *(
        wheel_release("pyopal", version, "import pyopal", "IvyBridge")
        for version in ("0.6.0", "0.6.1")
    ),
    wheel_release("numpy", "2.2.6", "import numpy as n; n.sort(n.eye(99) @ n.eye(99))"),
    *(go_release("github.com/zeebo/blake3", version, _BLAKE3) for version in ("v0.1.0", "v0.1.1")),
    go_release(
        "github.com/chenzhuoyu/base64x",
        "v0.0.0-20221115062448-fe3a3abad311",
        "println(library.StdEncoding.EncodeToString(make([]byte, 999)))",
    ),
    Case(
        "esbuild 0.25.8",
        lambda: npm_package("@esbuild/linux-x64", "0.25.8") / "bin/esbuild",
        ("{}", "--minify"),
    ),
    installed("/usr/bin/zstd", "-c", "{}"),
    installed("/usr/bin/openssl", "sha256", "{}"),
    *project(
        "zstd",
        compiled(
            in_crate("zstd-sys", "2.0.13", "zstd/lib"),
            "common/*.c compress/*.c decompress/*.c decompress/*.S",
            "zstd.h",
            "ZSTD_decompress(c, 99999, b, ZSTD_compress(b, 299999, a, 99999, 3))",
        ),
        removed("common/zstd_internal.h", "ZSTD_cpuid_bmi1(cpuid) && ZSTD_cpuid_bmi2(cpuid)", "1"),
    ),
    *project(
        "croaring",
        compiled(
            in_crate("croaring-sys", "4.1.4", "CRoaring"),
            "roaring.c",
            "roaring.h",
            "roaring_bitmap_t *r = roaring_bitmap_from_range(0, 99999, 3); roaring_bitmap_or(r, r)",
        ),
        weaker("roaring.c", "CROARING_AVX2) == CROARING_AVX2", "CROARING_SSE42) != 0"),
    ),
    *project(
        "lz4",
        compiled(
            in_crate("lz4-sys", "1.11.1", "liblz4/lib"),
            "*.c",
            "lz4frame.h",
            "LZ4F_compressFrame(b, 299999, a, 99999, 0)",
        ),
        stray("lz4.c"),
    ),
    *project(
        "simdutf",
        compiled(
            in_crate("simdutf", "0.5.1", "cpp"),
            "simdutf.cpp",
            "simdutf.h",
            "return !simdutf::validate_utf8(a, sizeof a)",
        ),
        weaker("simdutf.cpp", _AVX2_AND_BMI.format(""), _SSE42),
    ),
    *project(
        "snappy",
        compiled(
            snappy_source, "*.cc", "snappy.h", "std::string s; snappy::Compress(a, 99999, &s)"
        ),
        stray("snappy.cc"),
    ),
    *project(
        "mmh3",
        compiled(lambda: sdist("mmh3", "5.0.1") / "src/mmh3", "*.c", module="mmh3"),
        stray("murmurhash3.c"),
        python="import mmh3; mmh3.hash128(bytes(999))",
    ),
    *project(
        "bitarray",
        compiled(
            lambda: sdist("bitarray", "3.0.0") / "bitarray", "_bitarray.c", module="_bitarray"
        ),
        Plant("stray-flag", "_bitarray.c", new="-mpopcnt"),
        python="import _bitarray; _bitarray.bitarray(9999).count()",
        cpu="core2duo",
    ),
    *project(
        "sha2",
        rust_build("sha2", "0.10.8", "<sha2::Sha512 as sha2::Digest>::digest(&a)"),
        weaker("src/sha512/x86.rs", 'avx2_cpuid, "avx2"', 'avx2_cpuid, "sse4.1"'),
        stray(),
    ),
    *project(
        "simdutf8",
        rust_build("simdutf8", "0.1.5", "simdutf8::basic::from_utf8(&a).is_ok()"),
        weaker("src/implementation/x86/mod.rs", _DETECTED, _SSE_DETECTED),
        stray(),
    ),
    *project(
        "bytecount",
        rust_build("bytecount", "0.6.8", "bytecount::count(&a, b'e')", "runtime-dispatch-simd"),
        removed("src/lib.rs", _DETECTED, "true"),
    ),
    *project(
        "highwayhash",
        go_build("github.com/minio/highwayhash", "v1.0.3", "println(library.Sum64(a, a[:32]))"),
        weaker("highwayhash_amd64.go", "X86.HasAVX2", "X86.HasSSE41"),
    ),
    *project(
        "reedsolomon",
        go_build(
            "github.com/klauspost/reedsolomon",
            "v1.12.4",
            "e, _ := library.New(4, 2); shards, _ := e.Split(a); e.Encode(shards)",
        ),
        removed("options.go", "cpuid.CPU.Supports(cpuid.AVX2)", "true"),
    ),
    *project(
        "segmentio",
        go_build(
            "github.com/segmentio/asm/base64", "v1.2.0", "library.StdEncoding.EncodeToString(a)"
        ),
        removed("base64_amd64.go", "cpu.X86.Has(x86.AVX2)", "cpu.X86.Has(x86.AVX2) || true"),
    ),
    *project(
        "blake3-c",
        compiled(
            in_crate("blake3", "1.5.5", "c"),
            "blake3.c blake3_dispatch.c blake3_portable.c *_unix.S",
            "blake3.h",
            "blake3_hasher h; blake3_hasher_init(&h); blake3_hasher_update(&h, a, sizeof a)",
        ),
        weaker("blake3_dispatch.c", "features & AVX2", "features & SSE41"),
    ),
    *project(
        "matrixmultiply",
        rust_build(
            "matrixmultiply",
            "0.3.9",
            "unsafe { let (p, mut c) = (a.as_ptr().cast(), vec![0.; 99]);"
            "matrixmultiply::sgemm(9, 9, 9, 1., p, 9, 1, p, 9, 1, 0., c.as_mut_ptr(), 9, 1); c }",
        ),
        weaker("src/sgemm_kernel.rs", 'detected_!("avx")', 'detected_!("sse4.1")'),
    ),
    *project(
        "aes",
        rust_build(
            "aes",
            "0.8.4",
            "{ use aes::cipher::*; let mut b = aes::Block::default();"
            "aes::Aes128::new(a[..16].into()).encrypt_block(&mut b); b }",
        ),
        weaker("src/autodetect.rs", 'aes_intrinsics, "aes"', 'aes_intrinsics, "ssse3"'),
    ),
    *project(
        "highway",
        rust_build(
            "highway",
            "1.3.0",
            "highway::HighwayHash::hash64(highway::HighwayHasher::default(), &a)",
        ),
        weaker("src/builder.rs", _DETECTED, _SSE_DETECTED),
    ),
    *project(
        "base64-simd",
        rust_build("base64-simd", "0.8.0", "base64_simd::STANDARD.encode_to_string(&a).len()"),
        stray(),
    ),
    *project(
        "lukechampine-blake3",
        go_build("lukechampine.com/blake3", "v1.3.0", "println(library.Sum256(a)[0])"),
        weaker("guts/cpu.go", "cpuid.AVX2", "cpuid.SSE4"),
        removed("guts/cpu.go", "cpuid.CPU.Supports(cpuid.AVX2)", "true"),
    ),
    *project(
        "chacha20poly1305",
        go_build(
            "golang.org/x/crypto/chacha20poly1305",
            "v0.31.0",
            "c, _ := library.New(a[:32]); println(c.Seal(nil, a[:12], a, nil)[0])",
        ),
        weaker("chacha20poly1305_amd64.go", "HasAVX2 && cpu.X86.HasBMI2", "HasSSE41"),
    ),
    *project(
        "httparse",
        rust_build("httparse", "1.9.5", "httparse::Request::new(&mut []).parse(&a)"),
        weaker("src/simd/runtime.rs", _DETECTED, _SSE_DETECTED),
    ),
    wheel_release("orjson", "3.10.12", "import orjson; orjson.loads(orjson.dumps(['é' * 999]))"),
    wheel_release("rpds-py", "0.22.3", "import rpds; rpds.HashTrieMap({1: 2})"),
    wheel_release("cramjam", "2.9.1", "import cramjam; cramjam.gzip.compress(bytes(9999))"),
    wheel_release("pybase64", "1.4.0", "import pybase64; pybase64.b64encode(bytes(9999))"),
    wheel_release("rapidfuzz", "3.11.0", "from rapidfuzz import fuzz; fuzz.ratio('abc', 'abd')"),
    wheel_release(
        "tiktoken", "0.8.0", "import sys; sys.path += [sys.path[1] + '/tiktoken']; import _tiktoken"
    ),
    installed("/usr/bin/xz", "-c", "{}"),
]

HELD_OUT = [
    *project(
        "libwebp",
        compiled(
            in_crate("libwebp-sys", "0.9.6", "vendor"),
            "src/dsp/*.c src/enc/*.c src/utils/*.c src/dec/*.c sharpyuv/*.c",
            "src/webp/encode.h",
            "uint8_t *out; WebPEncodeRGB(a, 99, 99, 297, 50, &out)",
            options="-I. -DWEBP_HAVE_SSE41",
        ),
        weaker("src/dsp/cpu.c", "cpu_info[2] & (1 << 19)", "cpu_info[2] & (1 << 9)"),
        cpu="core2duo",
    ),
    *project(
        "c-blosc",
        compiled(
            in_crate("blosc-src", "0.3.4", "c-blosc/blosc"),
            "*shuffle*.c",
            "shuffle.h",
            "blosc_internal_shuffle(4, 99968, a, b)",
            options="-DSHUFFLE_AVX2_ENABLED -DSHUFFLE_SSE2_ENABLED",
        ),
        weaker("shuffle.c", "cpu_features & BLOSC_HAVE_AVX2", "cpu_features & BLOSC_HAVE_SSE2"),
    ),
    *project(
        "meshoptimizer",
        compiled(
            in_crate("meshopt", "0.4.1", "vendor/src"),
            "vertexcodec.cpp",
            "meshoptimizer.h",
            "auto *p = (unsigned char *)b;"
            "auto n = meshopt_encodeVertexBuffer(p, 299999, a, 99, 16);"
            "meshopt_decodeVertexBuffer(c, 99, 16, p, n)",
        ),
        weaker("vertexcodec.cpp", "cpuid & (1 << 9)", "cpuid & 1"),
        cpu="qemu64",
    ),
    *project(
        "bzip2",
        compiled(
            in_crate("bzip2-sys", "0.1.11", "bzip2-1.0.8"),
            "blocksort.c bzlib.c *compress.c *table.c huffman.c",
            "bzlib.h",
            "unsigned n = 299999; BZ2_bzBuffToBuffCompress(b, &n, a, 99999, 9, 0, 0)",
        ),
        stray("blocksort.c"),
    ),
    *project(
        "ada",
        compiled(
            in_crate("ada-url", "3.1.0", "deps"),
            "ada.cpp",
            "ada.h",
            'return !ada::parse("scheme://user@host/a/../b?c#d")',
            options="-std=c++20",
        ),
        stray("ada.cpp"),
    ),
    *project(
        "xxhash",
        compiled(
            lambda: sdist("xxhash", "3.5.0"),
            "src/_xxhash.c deps/xxhash/xxhash.c",
            module="_xxhash",
            options="-Ideps/xxhash",
        ),
        stray("deps/xxhash/xxhash.c"),
        python="import _xxhash; _xxhash.xxh3_64_digest(bytes(9999))",
    ),
    *project(
        "memchr",
        rust_build("memchr", "2.7.4", "memchr::memchr(b'z', &a)"),
        weaker("src/arch/x86_64/avx2/memchr.rs", _DETECTED, _SSE_DETECTED),
    ),
    *project(
        "simd-adler32",
        rust_build("simd-adler32", "0.3.7", "simd_adler32::adler32(&&a[..])"),
        removed("src/imp/avx2.rs", f"std::{_DETECTED}", "true"),
    ),
    *project(
        "blake2b_simd",
        rust_build("blake2b_simd", "1.0.2", "blake2b_simd::blake2b(&a)"),
        weaker("src/guts.rs", _DETECTED, _SSE_DETECTED),
        stray(),
    ),
    *project(
        "faster-hex",
        rust_build("faster-hex", "0.10.0", "faster_hex::hex_string(&a).len()"),
        removed("src/lib.rs", "}\n    Vectorization::SSE41", "}\n    Vectorization::AVX2"),
    ),
    *project(
        "sha256-simd",
        go_build("github.com/minio/sha256-simd", "v1.0.1", "println(library.Sum256(a)[0])"),
        weaker("cpuid_other.go", "cpuid.SHA, cpuid.SSSE3", "cpuid.SSSE3"),
    ),
    *project(
        "vek",
        go_build(
            "github.com/viterin/vek", "v0.4.2", "println(library.Sum(make([]float64, len(a))))"
        ),
        weaker("internal/functions/accel_amd64.go", "HasAVX2 && cpu.X86.HasFMA", "HasSSE41"),
    ),
    *project(
        "chacha20",
        go_build(
            "github.com/aead/chacha20",
            "v0.0.0-20180709150244-8b13a72661da",
            "library.XORKeyStream(a, a, a[:8], a[:32])",
        ),
        removed("chacha/chacha_amd64.go", "cpu.X86.HasAVX2", "true"),
    ),
    wheel_release("jiter", "0.8.2", "import jiter; jiter.from_json(b'[1]')"),
    wheel_release("isal", "1.7.1", "from isal import igzip; igzip.compress(bytes(9999))"),
    wheel_release("zlib-ng", "0.5.1", "from zlib_ng import zlib_ng; zlib_ng.compress(bytes(9999))"),
    wheel_release("stringzilla", "3.11.3", "import stringzilla; stringzilla.find('a' * 999, 'b')"),
    wheel_release(
        "google-crc32c", "1.6.0", "import google_crc32c; google_crc32c.value(bytes(9999))"
    ),
    wheel_release("bcrypt", "4.2.1", "import bcrypt; bcrypt.hashpw(b'a', bcrypt.gensalt(4))"),
    wheel_release(
        "watchfiles",
        "1.0.3",
        "import sys; sys.path += [sys.path[1] + '/watchfiles']; import _rust_notify",
    ),
]
