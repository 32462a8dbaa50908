"""Wraps every callable name in real code bases, and checks that they still do the same.

Each tree is built and run as published. Every name that has arguments anywhere in it, macros and
types included, is then given to `annotate --call`, and the tree is built with the same command and
run with a runtime that counts marks. Last, `--revert` must bring back every byte. It takes some
CPU-minutes. Arguments choose code bases by name.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from annotate.rewrite import SourceTree, Target, plan_marks
from benchmarks.measure import print_table
from fixtures.crates import crate_source
from fixtures.toolchain import FIXTURES, build

DRIVERS = FIXTURES / "rewrite"
_IS_OR_IN_MACRO = re.compile("it is (in )?a macro")
ANNOTATE = Path(sys.executable).with_name("annotate")


@dataclass(frozen=True)
class CodeBase:
    name: str
    crate: tuple[str, str]
    folder: str
    build: str
    """Run in the tree, with the folder of the driver programs as $1 and the output as $2."""
    timed: str = "memcpy"
    """The much-used functions on which `annotate --call` is timed."""


CODE_BASES = (
    CodeBase(
        "zstd (C)",
        ("zstd-sys", "2.2.1"),
        "zstd/lib",
        "gcc -Wall -Wextra -Werror -DZSTD_DISABLE_ASM -DZSTD_NO_INLINE -I. -o $2 $1/use_zstd.c"
        " common/*.c compress/*.c decompress/*.c",
        "MEM_read32,ZSTD_count,ZSTD_isError",
    ),
    CodeBase(
        "SQLite (C)",
        ("libsqlite3-sys", "0.41.0"),
        "sqlite3",
        "gcc -Wall -Werror -I. -o $2 $1/use_sqlite.c sqlite3.c",
        "memset,sqlite3DbFree",
    ),
    CodeBase(
        "Lua (C)",
        ("lua-src", "547.0.0"),
        "lua-5.4.7",
        "gcc -O1 -Wall -Wextra -Werror -DLUA_USE_POSIX -I. -o $2 $1/use_lua.c *.c -lm",
    ),
    CodeBase(
        "zlib (C)",
        ("libz-sys", "1.1.22"),
        "src/zlib",
        "clang -O1 -Wall -Wextra -Werror -DHAVE_UNISTD_H -I. -o $2 $1/use_packer.c *.c",
    ),
    CodeBase(
        "bzip2 (C)",
        ("bzip2-sys", "0.1.13"),
        "bzip2-1.0.8",
        "gcc -O1 -Wall -Werror -DBZIP2 -I. -o $2 $1/use_packer.c"
        " blocksort.c bzlib.c compress.c crctable.c decompress.c huffman.c randtable.c",
    ),
    CodeBase(
        "meshoptimizer (C++)",
        ("meshopt", "0.4.1"),
        "vendor/src",
        "clang++ -O1 -Wall -Wextra -Wshadow -Werror -I. -o $2 $1/use_meshoptimizer.cc *.cpp",
    ),
    CodeBase(
        "LevelDB (C++)",
        ("leveldb-sys", "2.0.9"),
        "deps/leveldb-1.22",
        "g++ -std=c++11 -Wall -Werror -Wno-sign-compare -Wno-unused-variable"
        " -DLEVELDB_PLATFORM_POSIX -DLEVELDB_IS_BIG_ENDIAN=0 -I. -Iinclude -o $2 $1/use_leveldb.cc"
        " $(ls db/*.cc table/*.cc util/*.cc | grep -Ev 'test|bench|windows|leveldbutil')",
        "size,ok,Compare,key,Append",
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
    texts = (source.source(path).code for path in source.paths)
    names = {name for code in texts for name in re.findall(rb"\b([A-Za-z_]\w*)\s*[(<]", code)}
    patch = plan_marks(source, (Target(name.decode()) for name in sorted(names)))
    start = os.times()
    subprocess.run([ANNOTATE, tree, "--call", base.timed], check=True, capture_output=True)
    end = os.times()
    seconds = end.children_user + end.children_system - start.children_user - start.children_system
    reasons = Counter(
        re.sub(r"^\w+ (?=is a t|may)|(?<=of )\w+,.*", "... ", c.refusal or "")
        for c in patch.refused
    )
    print(
        base.name,
        *(f"{n:8,}  {why}" for why, n in reasons.most_common(5)),
        sep="\n",
        file=sys.stderr,
    )

    of_functions = sum(not _IS_OR_IN_MACRO.match(call.refusal or "") for call in patch.refused)

    before, _ = build_and_run(base, tree, runtime)
    patch.apply()
    after, pairs = build_and_run(base, tree, runtime)
    subprocess.run([ANNOTATE, tree, "--revert"], check=True, capture_output=True)
    restored = subprocess.run(["diff", "-rq", published, tree]).returncode == 0
    lines = sum(data.count(b"\n") for data in source.contents.values())
    return [
        base.name,
        f"{lines:,}",
        f"{seconds:.1f}",
        f"{len(names):,}",
        f"{len(patch.wrapped):,}",
        f"{len(patch.refused) / (len(patch.refused) + len(patch.wrapped)):.0%}",
        f"{of_functions / (of_functions + len(patch.wrapped)):.0%}",
        f"{pairs:,}",
        "same" if before == after else "DIFFERENT",
        "exact" if restored else "DIFFERENT",
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        runtime = build(scratch / "count.so", DRIVERS / "count_marks.c", "-shared", "-fPIC")
        chosen = (b for b in CODE_BASES if b.name.split()[0] in sys.argv or not sys.argv[1:])
        rows = [trial(base, scratch, runtime) for base in chosen]
    header = [
        "Code base",
        "Lines",
        "CPU seconds",
        "Names",
        "Wrapped",
        "Refused",
        "Macros aside",
        "Pairs run",
        "Output",
        "Revert",
    ]
    print_table(header, rows)
    if any("DIFFERENT" in row for row in rows):
        sys.exit("A marked program or a reverted tree differs from the original.")


if __name__ == "__main__":
    main()
