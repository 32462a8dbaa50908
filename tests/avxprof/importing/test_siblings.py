"""The search for a function's wide siblings, in stripped files. The symbols are the truth."""

import pytest

from avxkit.binary.native import CodeFile
from avxprof.native import Module
from fixtures.reshape import stripped
from fixtures.toolchain import FIXTURES, build

SIBLINGS = ["ifunc", "branch", "cached", "pointer", "indexed", "first", "second", "left", "right"]
STRANGERS = ["no_check", "no_choice", "no_variant", "no_dispatch"]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O2 -fno-pie -no-pie", "-O3 -shared -fPIC"])
def test_each_way_to_dispatch_is_found_and_no_other_choice(tmp_path, compiler, flags):
    source = FIXTURES / "profiling/simd/dispatch.c"
    program = build(tmp_path / "dispatch", source, *flags.split(), compiler=compiler)
    code, module = CodeFile(program), Module(stripped(program, tmp_path / "stripped"), None)
    names = [*SIBLINGS, *STRANGERS]
    users = [
        code.listings(name=n)[0]
        for n in ("by_branch", "by_cached_answer", "by_input", "one_after_the_other")
    ]
    found = {}
    for name in names:
        # A profile gives the hot function and the call that led to it.
        calls = [line for user in users for line in user.lines if line.target == f"{name}_narrow"]
        start = code.listings(name=f"{name}_narrow")[0].function.address
        rows = module.siblings([start, *(line.address for line in calls)])
        found[name] = {code.function_at(row[0]).name for some in rows for row, *_ in some}
    assert found == {name: {f"{name}_wide"} if name in SIBLINGS else set() for name in names}
