"""DWARF positions, against llvm-symbolizer."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from avxkit.binary.native import source_name
from avxkit.binary.source_lines import DebugInfo
from avxkit.host.sysroot import HOST
from fixtures.toolchain import build_text
from tests.annotate.recorded_programs import Program


def branch_addresses(binary):
    listing = subprocess.check_output(["objdump", "-d", "-j.text", binary], text=True)
    return [int(a, 16) for a in re.findall(r"^ *(\w+):.*\t(?:call|jmp|vmulpd) ", listing, re.M)]


def symbolized(binary, addresses):
    command = ["llvm-symbolizer", "--output-style=JSON", "--functions=short", "-e", binary]
    answers = json.loads(subprocess.check_output([*command, *map(hex, addresses)]))
    return [
        [
            (source_name(s["FunctionName"]), s["FileName"], s["Line"], s["Column"])
            for s in answer["Symbol"]
            if s["FileName"].startswith("/")
        ]
        for answer in answers
    ]


def positions(binary, addresses):
    debug = DebugInfo(binary, HOST)
    return [[(p.function, p.path, p.line, p.column) for p in debug.positions(a)] for a in addresses]


def normalized(chains):
    return [[(name, os.path.normpath(path), *at) for name, path, *at in c] for c in chains]


@pytest.mark.parametrize(
    ("source", "compiler", "flags"),
    [
        ("shapes.c", "gcc", "-gdwarf-4 -fno-pie -no-pie"),
        ("shapes.c", "gcc", "-gdwarf-5 -gz -flto"),
        ("shapes.c", "clang", "-gdwarf-4"),
        ("shapes.c", "clang", "-gdwarf-5 -ffunction-sections -Wl,--gc-sections"),
        ("classes.cpp", "g++", "-gdwarf-5"),
        ("classes.cpp", "clang++", "-gdwarf-5"),
    ],
)
def test_positions_and_inline_chains(tmp_path, library, source, compiler, flags):
    binary = (
        Program.create(tmp_path, source, library).build(*flags.split(), compiler=compiler).binary
    )
    addresses = branch_addresses(binary)
    expected = normalized(symbolized(binary, addresses))
    assert any(len(chain) > 1 for chain in expected)
    assert positions(binary, addresses) == expected


def test_entries_moved_to_a_shared_file_by_dwz(tmp_path, built_shapes):
    binary = Path(shutil.copy(built_shapes.binary, tmp_path))
    addresses = branch_addresses(binary)
    expected = normalized(symbolized(binary, addresses))
    twin = shutil.copy(binary, tmp_path / "twin")
    subprocess.run(["dwz", "-m", "shared.debug", binary, twin], cwd=tmp_path, check=True)
    assert positions(binary, addresses) == expected


def test_damaged_dwarf_is_one_warning(tmp_path, built_shapes, capsys):
    binary = Path(shutil.copy(built_shapes.binary, tmp_path))
    (tmp_path / "junk").write_bytes(b"\xff" * 64)
    subprocess.run(
        ["objcopy", f"--update-section=.debug_abbrev={tmp_path}/junk", binary], check=True
    )
    assert not any(positions(binary, branch_addresses(binary)))
    assert capsys.readouterr().err.count("cannot read the DWARF") == 1


@pytest.mark.parametrize("compression", ["none", "zlib-gnu", "zstd"])
def test_a_separate_debug_file(tmp_path, built_shapes, compression):
    binary = built_shapes.binary
    addresses, debug = branch_addresses(binary), tmp_path / "separate.debug"
    compress = f"--compress-debug-sections={compression}"
    subprocess.run(["objcopy", "--only-keep-debug", compress, binary, debug], check=True)
    assert positions(debug, addresses) == normalized(symbolized(binary, addresses))


def test_code_that_the_linker_dropped_hides_none_that_it_kept(tmp_path):
    """Its DWARF stays, at address 0, and is long enough here to overlap `main`."""
    source = 'void dropped(void) { asm(".fill 65536, 1, 0x90"); }\nint main(void) { getpid(); }'
    flags = ["-g", "-include", "unistd.h", "-ffunction-sections", "-Wl,--gc-sections"]
    binary = build_text(tmp_path / "program", source, *flags)
    found = [chain for chain in positions(binary, branch_addresses(binary)) if chain]
    assert [(name, line) for ((name, _, line, _),) in found] == [("main", 2)]
