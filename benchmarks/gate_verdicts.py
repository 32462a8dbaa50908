"""Holds the gate's verdicts against emulated CPUs, and against releases that are known to crash.

python -m benchmarks.gate_verdicts [NAME...]
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fixtures.releases import conda_package, go_program, jar, npm_package, wheel

_CPUS = {2: "Nehalem", 3: "Haswell"}
_LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
_BLAKE3 = "h := library.New(); h.Write(make([]byte, 99999)); println(h.Sum(nil)[0])"


class Case(NamedTuple):
    fetch: Callable[[], Path]
    command: tuple[str, ...] = ()
    """What to run under emulation, where {} is the target."""
    reported: tuple[int, bool] | None = None
    """For what cannot be run here: a level, and whether users reported crashes at it."""


def _python(name: str, version: str, code: str) -> Case:
    return Case(partial(wheel, name, version), (sys.executable, "-c", code))


def _installed(path: str | Path, *command: str) -> Case:
    return Case(partial(Path, path), command)


def _zstd_jni(version: str) -> Path:
    return jar("com.github.luben", "zstd-jni", version) / "linux/amd64"


def _liquid(build: str) -> Path:
    return conda_package("libliquid1", "1.6.0", build) / "lib"


CASES = {
    **{f"faiss-cpu {v}": _python("faiss-cpu", v, "import faiss") for v in ("1.14.2", "1.14.3")},
    **{f"simsopt {v}": _python("simsopt", v, "import simsoptpp") for v in ("1.11.0", "1.11.1")},
    **{f"{n} 1.31.0": _python(n, "1.31.0", "import polars") for n in ("polars", "polars-lts-cpu")},
    "numpy 2.2.6": _python("numpy", "2.2.6", "import numpy as n; n.sort(n.eye(99) @ n.eye(99))"),
    "cryptography 45.0.5": Case(partial(wheel, "cryptography", "45.0.5"), (), (2, False)),
    "pynauty 1.0.2": Case(partial(wheel, "pynauty", "1.0.2", "3.8"), (), (2, True)),
    "numcodecs 0.7.1": Case(partial(wheel, "numcodecs", "0.7.1", "3.8"), (), (2, True)),
    "numcodecs 0.7.2": Case(partial(wheel, "numcodecs", "0.7.2", "3.8"), (), (2, False)),
    **{
        f"blake3 {v}": Case(partial(go_program, "github.com/zeebo/blake3", v, _BLAKE3), ("{}",))
        for v in ("v0.1.0", "v0.1.1")
    },
    "zstd-jni 1.2.0": Case(partial(_zstd_jni, "1.2.0"), (), (1, True)),
    "zstd-jni 1.3.0-1": Case(partial(_zstd_jni, "1.3.0-1"), (), (1, False)),
    "libliquid1 hee39a08_2": Case(partial(_liquid, "hee39a08_2"), (), (3, True)),
    "libliquid1 hde4c5a1_303": Case(partial(_liquid, "hde4c5a1_303"), (), (3, False)),
    "sodium-native 4.2.2": Case(
        lambda: npm_package("sodium-native", "4.2.2") / "prebuilds/linux-x64", (), (2, True)
    ),
    "esbuild 0.25.8": Case(
        lambda: npm_package("@esbuild/linux-x64", "0.25.8") / "bin/esbuild", ("{}", "--minify")
    ),
    "ripgrep": _installed("/usr/bin/rg", "{}", "root|daemon", "/etc/passwd"),
    "libcrypto": _installed(_LIBRARIES / "libcrypto.so.3", "/usr/bin/openssl", "sha256", "{}"),
    "zstd": _installed("/usr/bin/zstd", "{}", "-c", "{}"),
    "libzstd": Case(lambda: _LIBRARIES / "libzstd.so.1", (), (2, False)),
    "dav1d": Case(lambda: _LIBRARIES / "libdav1d.so.6", (), (2, False)),
}


def _crashes(case: Case, target: Path, level: int) -> bool:
    words = [word.replace("{}", str(target)) for word in case.command]
    modules = f"{target}:{wheel('numpy', '2.2.6')}"
    with tempfile.TemporaryDirectory() as folder:  # For the core dump.
        result = subprocess.run(
            ["qemu-x86_64", "-cpu", _CPUS[level], *words],
            input=b"",
            capture_output=True,
            check=False,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": modules, "PYTHONDONTWRITEBYTECODE": "1"},
            timeout=600,
        )
    # Go catches the signal, names it and exits 2.
    if result.returncode not in (0, -signal.SIGILL) and b"SIGILL" not in result.stderr:
        raise RuntimeError(f"{words} failed for another cause: {result.stderr[-500:]!r}")
    return result.returncode != 0


def _verdicts(target: Path, level: int) -> Counter[str]:
    options = [f"--max-level=v{level}", "--no-deps", "--format=json"]
    command = [sys.executable, "-m", "avxscan", str(target), *options]
    output = subprocess.run(command, capture_output=True, check=False).stdout
    return Counter(finding["reach"] for finding in json.loads(output)["findings"])


def main() -> None:
    print(
        "| Release | Level | Truth | Unguarded | Guarded | Unknown | Result |\n" + "|---" * 7 + "|"
    )
    findings: Counter[str] = Counter()
    results: Counter[str] = Counter()
    for name, case in CASES.items():
        if sys.argv[1:] and not name.startswith(tuple(sys.argv[1:])):
            continue
        target = case.fetch()
        truths = (
            [case.reported] if case.reported else [(n, _crashes(case, target, n)) for n in _CPUS]
        )
        for level, crashes in truths:
            found = _verdicts(target, level)
            result = "miss" if crashes else "false alarm"
            result = "right" if crashes == bool(found["unguarded"]) else result
            truth = (
                f"{'crashes' if crashes else 'runs'}, {'reported' if case.reported else 'emulated'}"
            )
            counts = " | ".join(str(found[reach]) for reach in ("unguarded", "guarded", "unknown"))
            print(f"| {name} | v{level} | {truth} | {counts} | {result} |", flush=True)
            results[result] += 1
            findings += Counter() if crashes else found
    share = findings["unknown"] / max(findings.total(), 1)
    print(f"\n{dict(results)}. Of the findings in what runs, {share:.0%} are unknown.")


if __name__ == "__main__":
    main()
