"""Windows and macOS binaries built on Linux, and llvm-objdump's reading of them."""

import shutil
import struct
import subprocess

from fixtures.toolchain import build_text

MINGW = "x86_64-w64-mingw32-gcc"
KERNELS = """
typedef float Ymm __attribute__((vector_size(32)));
typedef float Zmm __attribute__((vector_size(64)));
#ifdef _WIN32
__attribute__((weak)) int _fltused;
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif
// Aligned, so that a sweep is in step again after the jump table.
__attribute__((target("avx512f"), noinline, aligned(256)))
static void hidden(Zmm *v) { v[0] *= v[1]; }
__attribute__((target("avx"))) EXPORT void choose(Ymm *v, int how) {
    switch (how) {
    case 0: v[0] += v[1]; break;
    case 1: v[1] *= v[2]; break;
    case 2: v[2] -= v[3]; break;
    case 3: v[3] /= v[4]; break;
    case 4: hidden((Zmm *)v); break;
    }
}
"""


def compiled(path, source, system, suffix=".c"):
    target = {"pe": "x86_64-windows-msvc", "macho": "x86_64-apple-macos11"}[system]
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = "-c", f"--target={target}", *["-O2", "-funwind-tables"] * (suffix == ".c")
    return build_text(path, source, *flags, suffix=suffix, compiler="clang")


def linked(path, source, system, *flags, suffix=".c"):
    """A library. For Windows, its import library is beside it."""
    code = compiled(path.with_suffix(".o"), source, system, suffix)
    if system == "pe":
        command = ["link", "/dll", "/noentry", "/nodefaultlib", f"/out:{path}"]
    else:
        command = ["darwin", "-dylib", "-arch", "x86_64", "-o", path]
        command += ["-platform_version", "macos", "11", "11", "-undefined", "dynamic_lookup"]
        command += ["-install_name", f"@rpath/{path.name}"]
    subprocess.run([shutil.which("lld"), "-flavor", *command, code, *flags], check=True)
    code.unlink()
    return path


def universal(*parts):
    """Of the contents of thin files."""
    entries, body = b"", b""
    for part in parts:
        cpu = struct.unpack_from("<II", part, 4)
        entries += struct.pack(">5I", *cpu, 4096 + len(body), len(part), 12)
        body += part + bytes(-len(part) % 4096)
    return (struct.pack(">II", 0xCAFEBABE, len(parts)) + entries).ljust(4096, b"\0") + body


def swept(path):
    """How many ymm and zmm instructions llvm-objdump sees."""
    command = ["llvm-objdump", "-d", "--no-show-raw-insn", path]
    lines = subprocess.check_output(command, text=True).splitlines()
    zmm = sum("%zmm" in line for line in lines)
    return sum("%ymm" in line or "%zmm" in line for line in lines) - zmm, zmm
