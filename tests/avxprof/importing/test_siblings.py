"""The search for a function's wide siblings, in stripped files. The symbols are the truth."""

import re

import pytest

from avxkit.binary.native import CodeFile
from avxprof.native import Module
from fixtures.reshape import stripped
from fixtures.toolchain import FIXTURES, build

SOURCE = FIXTURES / "profiling/simd/dispatch.c"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O2 -fno-pie -no-pie", "-O3 -shared -fPIC"])
def test_each_way_to_dispatch_is_found_and_no_other_choice(tmp_path, compiler, flags):
    program = build(tmp_path / "dispatch", SOURCE, *flags.split(), compiler=compiler)
    code, module = CodeFile(program), Module(stripped(program, tmp_path / "stripped"), None)
    text = SOURCE.read_text()
    users = [code.listings(name=name)[0] for name in re.findall(r"KEEP void (\w+)", text)]
    found = {}
    for name in re.findall(r"^PAIR\((\w+)\)", text, re.MULTILINE):
        # A profile gives the hot function and the call that led to it.
        calls = [line for user in users for line in user.lines if line.target == f"{name}_narrow"]
        start = code.listings(name=f"{name}_narrow")[0].function.address
        rows = module.siblings([start, *(line.address for line in calls)])
        found[name] = {code.function_at(row[0]).name for some in rows for row, *_ in some}
    assert len(found) > 15
    assert found == {name: set() if name[:2] == "no" else {f"{name}_wide"} for name in found}
