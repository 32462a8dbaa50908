"""Does each switch fit its culprit, and remove its zmm code? For those too large for the tests.

Usage: python -m benchmarks.remedies FOLDER [CULPRIT]...

It needs AVX-512, micromamba and Go 1.26, and installs about 4 GB into FOLDER.
"""

import os
import random
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import avxprof
from avxprof.analysis.findings import Findings
from avxprof.analysis.remedies import fitting_switches
from avxprof.analysis.switches import Switch
from benchmarks.measure import print_table

REPEAT = "\nimport time\nend = time.process_time() + 1.5\nwhile time.process_time() < end: work()"
NUMPY = "import numpy as n; a = n.random.rand(4000); work = lambda: n.exp(a)"
TORCH = """import torch
torch.set_num_threads(1)
a, image, convolve = torch.rand(200, 200), torch.rand(4, 32, 32, 32), torch.nn.Conv2d(32, 32, 3)
work = lambda: (a @ a, a.sigmoid(), convolve(image))"""
SGEMM = """
#include <time.h>
int dnnl_sgemm(char, char, long, long, long, float, float *, long, float *, long,
               float, float *, long);
void cblas_sgemm(int, int, int, int, int, int, float, float *, int, float *, int,
                 float, float *, int);
enum { N = 256 };
float a[N * N], b[N * N], c[N * N];
int main(void) { while (clock() < CLOCKS_PER_SEC) CALL; }
"""
JAVA = """class Scale {
    static void scale(float[] a) { for (int i = 0; i < a.length; i++) a[i] = a[i] * 0.5f + 1; }
    public static void main(String[] words) {
        float[] a = new float[4096];
        for (int i = 0; i < 5000000; i++) scale(a);
    }
}"""
CSHARP = """using System.Runtime.Intrinsics;
var a = new float[4096];
for (int n = 0; n < 5000000; n++) Scale(a);
static void Scale(float[] a) {
    if (System.Runtime.Intrinsics.X86.Avx512F.IsSupported)
        for (int i = 0; i < 4096; i += 16) (Vector512.Create(a, i) * 0.5f).CopyTo(a, i);
    else
        for (int i = 0; i < 4096; i += 8) (Vector256.Create(a, i) * 0.5f).CopyTo(a, i);
}"""
PROJECT = """<Project Sdk="Microsoft.NET.Sdk"><PropertyGroup><OutputType>Exe</OutputType>
<TargetFramework>net10.0</TargetFramework><UseAppHost>false</UseAppHost></PropertyGroup></Project>"""
GO = """package main
import "simd/archsimd"
var a, b [4096]float32
func main() {
    for n := 0; n < 3000000; n++ {
        if archsimd.X86.AVX512() {
            for i := 0; i < 4096; i += 16 {
                archsimd.LoadFloat32x16Slice(a[i:]).StoreSlice(b[i:])
            }
        } else {
            for i := 0; i < 4096; i += 8 {
                archsimd.LoadFloat32x8Slice(a[i:]).StoreSlice(b[i:])
            }
        }
    }
}"""


def shell(command: str) -> None:
    subprocess.run(command, shell=True, check=True, stdout=sys.stderr)


def conda(name: str, packages: str) -> Path:
    if not Path(name).exists():
        shell(f"micromamba create -q -y -p ./{name} -c conda-forge {packages}")
    return Path(name).resolve()


def numpy(version: str) -> list[str]:
    if not Path(folder := f"numpy-{version}/site-packages").exists():
        shell(f"{sys.executable} -m pip -q install --no-compile -t {folder} numpy=={version}")
    return ["env", f"PYTHONPATH={Path(folder).resolve()}", sys.executable, "-c", NUMPY + REPEAT]


def intel_library(name: str, call: str) -> list[str]:
    folder = conda("mm", "mkl onednn dotnet-sdk=10") / "lib"
    Path("sgemm.c").write_text(SGEMM.replace("CALL", call))
    shell(f"cc sgemm.c -o {name} -L{folder} -Wl,-rpath,{folder} -l{name}")
    return [f"./{name}"]


def java() -> list[str]:
    """HotSpot keeps to AVX2 on Skylake-SP by itself. A flags file yields to the environment."""
    Path("Scale.java").write_text(JAVA)
    Path("jvm-flags").write_text("UseAVX=3\nMaxVectorSize=64\n")
    shell("javac Scale.java")
    return ["java", "-XX:Flags=jvm-flags", "Scale"]


def dotnet() -> list[str]:
    program = conda("mm", "mkl onednn dotnet-sdk=10") / "lib/dotnet/dotnet"
    Path("net").mkdir(exist_ok=True)
    Path("net/Scale.cs").write_text(CSHARP)
    Path("net/net.csproj").write_text(PROJECT)
    shell(f"{program} build net -c Release -o net/out --source net --disable-build-servers")
    return [str(program), "net/out/net.dll"]


def go() -> list[str]:
    Path("scale.go").write_text(GO)
    shell("GOEXPERIMENT=simd go build -o scale scale.go")
    return ["./scale"]


def x265() -> list[str]:
    Path("noise.yuv").write_bytes(random.Random(0).randbytes(320 * 240 * 3 // 2 * 4))
    options = "--input noise.yuv --input-res 320x240 --fps 25 --no-progress -o /dev/null"
    return ["x265", *options.split(), "--asm", "avx512"]


CULPRITS: dict[str, Callable[[], list[str]]] = {
    "numpy-2.4": lambda: numpy("2.4.6"),
    "numpy-1.26": lambda: numpy("1.26.4"),
    "PyTorch": lambda: [f"{conda('torch', 'pytorch-cpu')}/bin/python", "-c", TORCH + REPEAT],
    "oneDNN": lambda: intel_library("dnnl", "dnnl_sgemm(78, 78, N, N, N, 1, a, N, b, N, 0, c, N)"),
    "MKL": lambda: intel_library(
        "mkl_rt", "cblas_sgemm(101, 111, 111, N, N, N, 1, a, N, b, N, 0, c, N)"
    ),
    "JVM": java,
    ".NET": dotnet,
    "Go": go,
    "x265": x265,
}


def observe(command: Sequence[str]) -> tuple[float, list[Switch]]:
    """The share of CPU time in zmm code, and the switches for that."""
    subprocess.run(["avxprof", "record", "--", *command], check=True, stdout=sys.stderr)
    profile = avxprof.load()
    findings = Findings(profile)
    switches = [s for s in fitting_switches(profile, findings) if s.code_class == "zmm"]
    return findings.main.classes.share("zmm"), switches


def trial(name: str) -> tuple[str, ...]:
    command = CULPRITS[name]()
    before, switches = observe(command)
    if not switches:
        return name, "none fits", f"{before:.1%}", ""
    # Both a later --asm and a later variable replace an earlier one.
    settings = [w for s in switches if s.kind == "environment" for w in shlex.split(s.action)]
    options = [w for s in switches if s.kind == "option" for w in shlex.split(s.action)]
    after, _ = observe(["env", *settings, *command, *options])
    return name, ", ".join(s.action for s in switches), f"{before:.1%}", f"{after:.1%}"


def main(folder: Path, names: Sequence[str]) -> None:
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ |= {"OMP_NUM_THREADS": "1", "DOTNET_CLI_TELEMETRY_OPTOUT": "1"}
    rows = [trial(name) for name in names or CULPRITS]
    print_table(("Program", "Switch", "zmm before", "zmm after"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
