"""Go has no unwind data, but its own table of functions survives stripping."""

import pytest

from fixtures import go, objdump
from fixtures.reshape import stripped, without_section_headers
from tests.native.assembly import scan, totals
from tests.native.other_systems import swept


@pytest.mark.parametrize(
    "flags", ["-buildmode=exe", "-buildmode=pie", "-ldflags=-linkmode=external"]
)
def test_a_stripped_program_keeps_its_names(tmp_path, flags):
    program = go.build(tmp_path, flags)
    truth = objdump.wide_code(program)
    bare = stripped(program, tmp_path / "bare")
    for copy in (program, bare, without_section_headers(bare, tmp_path / "headless")):
        result = scan(copy)
        assert (totals(result), result.undecoded_bytes) == (tuple(map(len, truth)), 0)
        by_name = {found.name.removesuffix(".abi0"): found for found in result.functions}
        assert (by_name["main.kernel"].ymm, by_name["main.kernel"].zmm) == (1, 2)
        assert by_name["main.kernel"].instructions == 5
        assert by_name["runtime.memmove"].ymm > 0
        assert all(found.symbol for found in result.functions)


@pytest.mark.parametrize("system", ["darwin", "windows"])
def test_other_systems_have_the_same_functions_stripped_or_not(tmp_path, monkeypatch, system):
    monkeypatch.setenv("GOOS", system)
    found = []
    for flags in ("", "-s -w"):
        result = scan(program := go.build(tmp_path, f"-ldflags={flags}"))
        found.append([(f.name.removesuffix(".abi0"), f.ymm, f.zmm) for f in result.functions])
        assert result.undecoded_bytes == 0
        assert flags or totals(result) == swept(program)
    assert found[0] == found[1] and ("main.kernel", 1, 2) in found[0]
