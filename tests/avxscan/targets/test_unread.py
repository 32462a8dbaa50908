"""The gate passes nothing that may hold code unless it has read it."""

import struct
import subprocess

import pytest

import avxscan
from fixtures.toolchain import build_text
from tests.avxscan.samples import ZMM, library, names, relocatable, run_avxscan, scan_json
from tests.avxscan.targets.packers import tar, zipped


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return library(tmp_path_factory.mktemp("wide") / "libwide.so", {"wide": ZMM})


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return library(tmp_path_factory.mktemp("clean") / "libclean.so")


def unscanned(clean, folder, content):
    """The cause, if a file with this content and no telling name counts as not scanned."""
    (folder / "file").write_bytes(content)
    return avxscan.scan(clean, folder).unscanned.get(f"{folder}/file")


@pytest.mark.parametrize(
    "start",
    [
        b"7z\xbc\xaf\x27\x1c",
        b"070701" + b"0" * 104,
        bytes(0x8000) + b"\1CD001",
    ],
    ids=["7z", "cpio", "iso"],
)
def test_packages_and_images_are_gaps(tmp_path, clean, start):
    assert "Unpack it" in unscanned(clean, tmp_path, start + bytes(100))
    (tmp_path / "file").write_bytes(tar({"inner": start + bytes(100)}))
    assert list(avxscan.scan(clean, tmp_path).unscanned) == [f"{tmp_path}/file/inner"]


@pytest.mark.parametrize("system", ["windows-msvc", "apple-darwin"])
def test_code_for_other_cpus_is_no_gap(tmp_path, clean, system):
    source, target = "int f(void) { return 1; }", f"--target=aarch64-{system}"
    build_text(tmp_path / "f.o", source, "-c", target, compiler="clang")
    assert not avxscan.scan(clean, tmp_path).unscanned


@pytest.mark.parametrize(("machine", "is_gap"), [(0x8664, True), (0xAA64, False)])
def test_a_damaged_windows_program(tmp_path, clean, machine, is_gap):
    program = b"MZ" + struct.pack("<58xI64x4sH100x", 128, b"PE\0\0", machine)
    assert bool(unscanned(clean, tmp_path, program)) == is_gap


def test_an_archive_of_unknown_objects_is_a_gap(tmp_path, clean):
    (tmp_path / "_go_.o").write_bytes(b"go object linux amd64\n")
    subprocess.run(["ar", "rcS", "p.a", "_go_.o"], cwd=tmp_path, check=True)
    assert list(avxscan.scan(clean, tmp_path).unscanned) == [f"{tmp_path}/p.a"]


def test_a_program_that_carries_an_archive(tmp_path, clean, wide):
    code = clean.read_bytes()
    assert "AppImage" in unscanned(clean, tmp_path, code[:8] + b"AI\2" + code[11:] + b"DWARFS")
    run_avxscan(tmp_path / "file", "--forbid=zmm", status=2)
    assert "cannot be unpacked" in unscanned(clean, tmp_path, code + b"hsqs" + bytes(100))
    assert "appended" in unscanned(clean, tmp_path, code + zipped({"a": wide.read_bytes()}))
    cookie = b"MEI\x0c\x0b\x0a\x0b\x0e" + bytes(16) + b"libpython3.11.so.1.0"
    assert "PyInstaller" in unscanned(clean, tmp_path, code + cookie)
    assert unscanned(clean, tmp_path, code + b"\x30\x82~Module signature appended~\n") is None


def test_only_a_line_that_says_so_lets_a_file_go_unread(tmp_path, clean, wide):
    (tmp_path / "extra.tgz").write_bytes(tar({"bin/member": wide.read_bytes()[:99]}))
    allow = tmp_path / "allow"
    gate = (clean, tmp_path, "--forbid=zmm")
    assert "bin/member" in run_avxscan(*gate, "--write-allow", allow, status=2).stderr
    allow.write_text("* *\nother.tgz * unscanned\n")
    run_avxscan(*gate, "--allow", allow, status=2)
    allow.write_text("*.tgz/* * unscanned\n")
    assert (
        "Not scanned, as allow files permit: 1 file" in run_avxscan(*gate, "--allow", allow).stderr
    )


def test_a_linked_folder_is_scanned_once(tmp_path, wide):
    library(tmp_path / "libclean.so")
    for name, target in {"a": wide.parent, "b": wide.parent, "c": ".", "d": "/proc/self"}.items():
        (tmp_path / name).symlink_to(target)
    document = scan_json(tmp_path, "--forbid=zmm", status=1)
    assert [finding["object"] for finding in document["findings"]] == [f"{tmp_path}/a/libwide.so"]
    assert (len(document["objects"]), document["unscanned"]) == (2, [])


def test_a_linked_folder_of_an_image_is_the_image_s_own(tmp_path):
    library(tmp_path / "usr/lib/libx.so", {"inside": ZMM})
    (tmp_path / "app").mkdir()
    (tmp_path / "app/lib").symlink_to("/usr/lib")
    assert [f.name for f in avxscan.scan("/app", sysroot=tmp_path).functions] == ["inside"]


def test_a_thin_archive_s_members_are_scanned(tmp_path):
    member = relocatable(tmp_path / "far.o", {"far": ZMM})
    folder = library(tmp_path / "out/libclean.so").parent
    subprocess.run(["ar", "rcT", "thin.a", "../far.o"], cwd=folder, check=True)
    for target in (folder, folder / "thin.a"):
        assert names(scan_json(target, "--forbid=zmm", status=1), "findings") == ["far"]
    member.unlink()
    assert "far.o is missing" in run_avxscan(folder, "--forbid=zmm", status=2).stderr


def test_archives_with_an_odd_start_are_read_or_are_gaps(tmp_path, clean, wide):
    archive = zipped({"wide": wide.read_bytes()})
    (tmp_path / "extension").write_bytes(b"Cr24\3\0\0\0" + bytes(4) + archive)
    subprocess.run(["tar", "-V", "label", "-cf", tmp_path / "labelled", wide], capture_output=True)
    damaged = {
        "zeroed.zip": bytes(64) + archive[64:],
        "joined": archive + zipped({"clean": clean.read_bytes()}),
        "old": b"0.939000\n100\n" + bytes(100),
        "cut.deb": b"!<arch>\n",
    }
    harmless = {"pointer.jar": b"version 1\n", "._attributes.zip": b"\0\5\x16\7" + bytes(99)}
    for name, content in (damaged | harmless).items():
        (tmp_path / name).write_bytes(content)
    result = avxscan.scan(tmp_path)
    assert [function.name for function in result.functions] == ["wide", "wide"]
    assert {path.split("/")[len(tmp_path.parts)] for path in result.unscanned} == set(damaged)
