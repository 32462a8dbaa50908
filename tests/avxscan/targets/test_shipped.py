"""A Windows or macOS binary brings the libraries that ship with it, and not the system's."""

import pytest

import avxscan
from fixtures.toolchain import build_text
from tests.avxscan.samples import names, run_avxscan, scan_json
from tests.avxscan.targets.packers import zipped
from tests.native.other_systems import KERNELS, MINGW, linked

CALLER = "void choose(void *, int); int main(void) { choose(0, 9); return 0; }"


@pytest.fixture(params=["pe", "macho"])
def shipped(request, tmp_path):
    """The format, a binary, and the library that it needs."""
    if request.param == "pe":
        library = linked(tmp_path / "Kernels.dll", KERNELS, "pe")
        user = build_text(tmp_path / "app.exe", CALLER, library, compiler=MINGW)
        return "pe", user, library.rename(tmp_path / "KERNELS.DLL")
    library = linked(tmp_path / "libs/libkernels.dylib", KERNELS, "macho")
    system = linked(
        tmp_path / "own", "int a;", "macho", "-install_name", "/usr/lib/libSystem.dylib"
    )
    flags = library, system, "-rpath", "@loader_path/libs"
    return "macho", linked(tmp_path / "app.dylib", CALLER, "macho", *flags), library


def test_a_library_alongside_is_scanned_and_an_absent_one_fails_the_gate(shipped):
    system, user, library = shipped
    document = scan_json(user, "--forbid=ymm", status=1)
    assert [(o["path"], o["format"], o["needed_by"]) for o in document["objects"]] == [
        (str(user), system, None),
        (str(library), system, str(user)),
    ]
    assert (names(document, "findings"), document["missing"]) == (["choose"], [])
    library.unlink()
    assert "ernels" in run_avxscan(user, "--forbid=ymm", status=2).stderr


def test_a_wheel_may_keep_its_libraries_anywhere(shipped, tmp_path):
    _, user, library = shipped
    members = {"p/ext": user.read_bytes(), f"p.libs/{library.name}": library.read_bytes()}
    (tmp_path / "p.whl").write_bytes(zipped(members))
    result = avxscan.scan(tmp_path / "p.whl")
    assert (len(result.objects), result.missing, result.unscanned) == (2, {}, {})


def test_an_installer_is_a_gap(tmp_path):
    program = linked(tmp_path / "setup.exe", KERNELS, "pe")
    code = program.read_bytes()
    for payload in (zipped({"a": code}), b"\0\0\0\0\xef\xbe\xad\xdeNullsoftInst"):
        program.write_bytes(code + payload)
        assert list(avxscan.scan(program).unscanned) == [str(program)]
