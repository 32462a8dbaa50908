"""Real projects' test suites, plain and under `avxprof run`. Each test must end the same way."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import print_table
from fixtures.cache import cached
from fixtures.crates import crate_source
from fixtures.releases import npm_package, wheel

RUN = "avxprof run --cpu nehalem --"


class Suite(NamedTuple):
    name: str
    folder: Callable[[], Path]
    command: str
    """{} stands for the prefix."""
    result: str
    """Matches a line with a test's name and how it ended."""


def _prepared(name: str, source: Callable[[], Path], command: str) -> Callable[[], Path]:
    def fill(folder: Path) -> None:
        shutil.copytree(source(), folder, dirs_exist_ok=True)
        subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True)

    return lambda: cached(f"suite-{name}", fill)


def _anywhere() -> Path:
    return Path(tempfile.gettempdir())


GLIB = "base64 checksum hash mainloop regex spawn-multithreaded spawn-singlethread thread unix"
GO = "bytes crypto/sha256 hash/crc32 os/exec os/signal"
SUITES = (
    Suite(
        "GLib (C)",
        _anywhere,
        f"{{}} sh -c 'for t in {GLIB}; do /usr/libexec/installed-tests/glib/$t --tap; done'",
        r"^(?:not )?ok \d+ \S+",
    ),
    Suite(
        "memchr 2.7.4 (Rust)",
        _prepared(
            "memchr",
            lambda: crate_source("memchr", "2.7.4"),
            "sed -i /missing_docs/d src/lib.rs && echo '[workspace]' >> Cargo.toml "
            "&& cargo test --lib --no-run",
        ),
        "CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='env {}' cargo test --lib",
        r"^test \S+ \.\.\. \w+",
    ),
    Suite(
        "Go's standard library",
        _anywhere,
        f"go test -vet=off -short -count=1 -v -exec 'env {{}}' {GO}",
        r"^--- \w+: \S+",
    ),
    Suite(
        "numpy 2.2.6 (Python)",
        lambda: wheel("numpy", "2.2.6"),
        f"{{}} {sys.executable} -m pytest -c /dev/null -p no:cacheprovider -v -m 'not slow' "
        "numpy/linalg numpy/fft numpy/_core/tests/test_einsum.py",
        r"::\S+ [A-Z]+",
    ),
    Suite(
        "CPython (C)",
        _anywhere,
        f"{{}} {sys.executable} -m test -v test_ctypes test_faulthandler test_fork1 test_hashlib "
        "test_mmap test_posix test_threading",
        r"\) \.\.\. (?:ok|FAIL|ERROR|skipped)",
    ),
    Suite(
        "sha.js 2.4.11 (Node)",
        _prepared(
            "sha.js",
            lambda: npm_package("sha.js", "2.4.11"),
            "npm pkg delete devDependencies.standard && npm install --ignore-scripts",
        ),
        "{} node_modules/.bin/tape test/hash.js test/vectors.js",
        r"^(?:not )?ok \d+",
    ),
)


def _run(suite: Suite, prefix: str) -> tuple[Counter[str], float, str]:
    folder, started = suite.folder(), time.monotonic()
    text = subprocess.run(
        suite.command.format(prefix),
        shell=True,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ).stdout
    return Counter(re.findall(suite.result, text, re.M)), time.monotonic() - started, text


def main() -> None:
    os.environ.pop("OPENBLAS_CORETYPE", None)
    rows = []
    for suite in (s for s in SUITES if all(word in s.name for word in sys.argv[1:])):
        plain, plain_seconds, _ = _run(suite, "")
        traced, seconds, text = _run(suite, RUN)
        differing = sorted((plain - traced) + (traced - plain))
        print(
            suite.name,
            *differing,
            *re.findall(r"^avxprof run.*(?:\n  .*)*", text, re.M),
            sep="\n",
            file=sys.stderr,
        )
        crashes = len(re.findall(r" ran \S+.* at 0x", text))
        rows.append(
            (
                suite.name,
                plain.total(),
                (plain - traced).total(),
                crashes,
                f"{plain_seconds:.1f}",
                f"{seconds:.1f}",
            )
        )
    print_table(
        ("Suite", "Tests", "Ended otherwise", "Crashes", "Plain, s", "Under `run`, s"), rows
    )


if __name__ == "__main__":
    main()
