"""annotate on real code bases: its speed, and whether the marked programs still do the same.

Each tree is built and run as published. `annotate --call` is then timed on it and applied, and the
tree is built with the same command and run with a runtime that counts marks. Last, `--revert` must
bring back every byte. The builds take over a CPU-minute.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from annotate.rewrite import SourceTree, Target, plan_marks
from benchmarks.measure import interleaved, print_table, wall_time
from fixtures.crates import crate_source
from fixtures.toolchain import FIXTURES, build

DRIVERS = FIXTURES / "rewrite"
ANNOTATE = Path(sys.executable).with_name("annotate")


@dataclass(frozen=True)
class CodeBase:
    name: str
    crate: tuple[str, str]
    folder: str
    calls: tuple[str, ...]
    build: str
    """Run in the tree, with the folder of the driver programs as $1 and the output as $2."""


CODE_BASES = (
    CodeBase(
        "zstd (C)",
        ("zstd-sys", "2.2.1"),
        "zstd/lib",
        ("MEM_read32", "ZSTD_count", "ZSTD_isError"),
        "gcc -Wall -Wextra -Werror -DZSTD_DISABLE_ASM -DZSTD_NO_INLINE -I. -o $2 $1/use_zstd.c"
        " common/*.c compress/*.c decompress/*.c",
    ),
    CodeBase(
        "SQLite (C, one file)",
        ("libsqlite3-sys", "0.41.0"),
        "sqlite3",
        ("memset", "sqlite3DbFree"),
        "gcc -Wall -Werror -I. -o $2 $1/use_sqlite.c sqlite3.c",
    ),
    CodeBase(
        "LevelDB (C++)",
        ("leveldb-sys", "2.0.9"),
        "deps/leveldb-1.22",
        ("size", "ok", "Compare", "key", "Append"),
        "g++ -std=c++11 -Wall -Werror -Wno-sign-compare -Wno-unused-variable"
        " -DLEVELDB_PLATFORM_POSIX -DLEVELDB_IS_BIG_ENDIAN=0 -I. -Iinclude -o $2 $1/use_leveldb.cc"
        " $(ls db/*.cc table/*.cc util/*.cc | grep -Ev 'test|bench|windows|leveldbutil')",
    ),
)


def build_and_run(base: CodeBase, tree: Path, runtime: Path) -> tuple[bytes, int]:
    """The program's output, and how many pairs of marks it passed."""
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "program")
        subprocess.run(["bash", "-c", base.build, "-", DRIVERS, program], cwd=tree, check=True)
        environment = {**os.environ, "LD_PRELOAD": str(runtime)}
        result = subprocess.run(
            [program], cwd=scratch, env=environment, capture_output=True, check=True
        )
    entered, left = map(int, result.stderr.split())
    if entered != left:
        sys.exit(f"{base.name}: {entered} marks were entered and {left} left")
    return result.stdout, entered


def trial(base: CodeBase, scratch: Path, runtime: Path) -> list[object]:
    published = crate_source(*base.crate) / base.folder
    tree = Path(shutil.copytree(published, scratch / base.crate[0]))
    source = SourceTree(tree)
    patch = plan_marks(source, map(Target, base.calls))
    command: list[str | Path] = [ANNOTATE, tree, *(f"--call={name}" for name in base.calls)]
    seconds = interleaved({"annotate": wall_time(command)}, rounds=5)["annotate"]

    before, _ = build_and_run(base, tree, runtime)
    subprocess.run([*command, "--apply"], check=True, capture_output=True)
    after, pairs = build_and_run(base, tree, runtime)
    subprocess.run([ANNOTATE, tree, "--revert"], check=True, capture_output=True)
    restored = subprocess.run(["diff", "-rq", published, tree]).returncode == 0
    lines = sum(data.count(b"\n") for data in source.contents.values())
    return [
        base.name,
        f"{lines:,}",
        f"{seconds:.2f}",
        len(patch.wrapped),
        len(patch.refused),
        f"{pairs:,}",
        "same" if before == after else "DIFFERENT",
        "exact" if restored else "DIFFERENT",
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        runtime = build(scratch / "count.so", DRIVERS / "count_marks.c", "-shared", "-fPIC")
        rows = [trial(base, scratch, runtime) for base in CODE_BASES]
    header = [
        "Code base",
        "Lines",
        "Seconds",
        "Wrapped",
        "Refused",
        "Pairs run",
        "Output",
        "Revert",
    ]
    print_table(header, rows)
    if any("DIFFERENT" in row for row in rows):
        sys.exit("A marked program or a reverted tree differs from the original.")


if __name__ == "__main__":
    main()
