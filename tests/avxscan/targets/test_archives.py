"""Archives and packages are scanned by their content, however they nest."""

import bz2
import gzip
import lzma
import subprocess
import tarfile

import pytest

import avxscan
from tests.avxscan.samples import YMM, ZMM, library, names, program, run_avxscan, scan_json
from tests.avxscan.targets.packers import deb, rpm, squashfs, tar, zipped, zstd

TEXT = b"Nothing but words.\n" * 500


def xz(content, layout=lzma.FORMAT_XZ):
    return lzma.compress(content, layout, preset=0)


# How to pack some members, and what then comes before their names in a path.
PACKERS = {
    "tar": (tar, ""),
    "GNU tar": (lambda members: tar(members, tarfile.GNU_FORMAT), ""),
    "tar.gz": (lambda members: gzip.compress(tar(members)), ""),
    "tar.bz2": (lambda members: bz2.compress(tar(members)), ""),
    "tar.xz": (lambda members: xz(tar(members)), ""),
    "tar.lzma": (lambda members: xz(tar(members), lzma.FORMAT_ALONE), ""),
    "tar.zst": (lambda members: zstd(tar(members)), ""),
    "apk": (lambda m: gzip.compress(tar({".PKGINFO": b"p"})[:1024]) + gzip.compress(tar(m)), ""),
    "joined tars": (lambda members: tar({"a": TEXT}) + tar(members), ""),
    "zip": (zipped, ""),
    "tar.zst, long": (lambda members: zstd(tar(members), "--long=31"), ""),
    "conda": (lambda members: zipped({"pkg.tar.zst": zstd(tar(members))}), "pkg.tar.zst/"),
    "war in a tgz": (
        lambda members: gzip.compress(tar({"a.war": zipped({"b.jar": zipped(members)})})),
        "a.war/b.jar/",
    ),
    "deb": (deb, "data.tar.xz/"),
    "deb with zstd": (lambda members: deb(members, "zstd"), "data.tar.zst/"),
    "rpm": (rpm, ""),
    "rpm with xz, in a zip": (lambda m: zipped({"p.rpm": rpm(m, "w1.xzdio")}), "p.rpm/"),
    "squashfs": (squashfs, ""),
    "squashfs with xz": (lambda members: squashfs(members, "xz"), ""),
    "squashfs with zstd": (lambda members: squashfs(members, "zstd"), ""),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return library(tmp_path_factory.mktemp("wide") / "libwide.so", {"wide": ZMM})


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return library(tmp_path_factory.mktemp("clean") / "libclean.so")


def scan(folder, content, *others):
    (folder / "file").write_bytes(content)
    return avxscan.scan(folder, *others)


@pytest.mark.parametrize("packer", PACKERS)
def test_code_is_found_and_no_cut_hides_it(tmp_path, wide, clean, packer):
    pack, prefix = PACKERS[packer]
    whole = pack({"usr/README": TEXT, "usr/lib/member": wide.read_bytes()})
    result = scan(tmp_path, whole)
    path = f"{tmp_path}/file/{prefix}usr/lib/member"
    assert [(f.object, f.name, f.zmm) for f in result.functions] == [(path, "wide", 1)]
    assert not result.unscanned
    assert avxscan.scan(path).functions == result.functions
    # Two joined tars that are cut between them are one whole tar.
    for length in range(600, len(whole), len(whole) // 17) if packer != "joined tars" else ():
        cut = scan(tmp_path, whole[:length], clean)
        assert cut.unscanned or cut.functions == result.functions, length


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, xz, zstd])
def test_a_compressed_file_keeps_its_name(tmp_path, wide, clean, pack):
    assert scan(tmp_path, pack(wide.read_bytes())).functions[0].object == f"{tmp_path}/file"
    assert not scan(tmp_path, pack(TEXT), clean).unscanned


def test_an_appimage_is_its_program_and_its_files(tmp_path, wide):
    runtime = library(tmp_path / "out/runtime", {"starter": YMM}).read_bytes()
    app = program(tmp_path / "out/app", wide).read_bytes()
    files = squashfs(
        {"AppRun": "usr/bin/app", "usr/bin/app": app, "x/libwide.so": wide.read_bytes()}
    )
    image = tmp_path / "App"
    image.write_bytes(runtime[:8] + b"AI\2" + runtime[11:] + files)
    document = scan_json(image, "--forbid=ymm,zmm", status=1)
    found = {(finding["object"], finding["name"]) for finding in document["findings"]}
    assert found == {(str(image), "starter"), (f"{image}/x/libwide.so", "wide")}


def test_a_package_s_library_comes_before_the_system_s_and_is_not_exempt(tmp_path):
    own = library(tmp_path / "out/libgcc_s.so.1", {"wide": ZMM})
    members = {
        "usr/bin/app": program(tmp_path / "out/app", own).read_bytes(),
        "usr/lib/libgcc_s.so.1": "real.so",
        "usr/lib/real.so": own.read_bytes(),
    }
    (tmp_path / "p.rpm").write_bytes(rpm(members))
    document = scan_json(f"{tmp_path}/p.rpm/usr/bin/app", "--forbid=zmm", status=1)
    assert [f["object"] for f in document["findings"]] == [f"{tmp_path}/p.rpm/usr/lib/real.so"]


def test_a_path_through_archives_serves_allow_files_baselines_and_listings(tmp_path, wide):
    older = library(tmp_path / "libwide.so", {"wide": YMM})
    for name, built in (("old.tgz", older), ("new.tgz", wide)):
        jar = zipped({"linux/libwide.so": built.read_bytes()})
        (tmp_path / name).write_bytes(gzip.compress(tar({"./lib/a.jar": jar})))
    old, new = (f"{name}.tgz/lib/a.jar/linux/libwide.so" for name in ("old", "new"))
    assert "vaddps" in run_avxscan(new, "--disasm=wide", cwd=tmp_path).stdout
    for pair in ((new, old), ("new.tgz", "old.tgz")):
        changes = scan_json(pair[0], "--baseline", pair[1], cwd=tmp_path)["changes"]
        assert [(change["change"], change["object"]) for change in changes] == [("widened", new)]
    (tmp_path / "allow").write_text(f"{new} wide\n")
    run_avxscan("new.tgz", "--forbid=zmm", "--allow=allow", cwd=tmp_path)
    assert "has no member" in run_avxscan("new.tgz/lib/b", cwd=tmp_path, status=2).stderr


def test_names_and_links_stay_inside_the_archive(tmp_path, wide):
    (outside := tmp_path / "outside").mkdir()
    code = wide.read_bytes()
    members = [("out", str(outside)), ("out/a", code), ("../b", code), (f"{outside}/c", code)]
    (tmp_path / "p.tar").write_bytes(tar([*members, ("host", "/bin/sh"), ("loop", "loop")]))
    document = scan_json(tmp_path / "p.tar", env={"TMPDIR": outside})
    paths = {entry["path"].removeprefix(f"{tmp_path}/p.tar") for entry in document["objects"]}
    assert paths == {"/out/a", "/b", f"{outside}/c"}
    assert not any(outside.iterdir())


def test_a_second_member_of_the_same_name_hides_nothing(tmp_path, wide):
    content = tar([("a", wide.read_bytes()), ("a", TEXT)])
    assert [function.name for function in scan(tmp_path, content).functions] == ["wide"]


def test_hard_links_are_scanned_once(tmp_path, wide):
    (wide.parent / "twin").hardlink_to(wide)
    subprocess.run(["tar", "cf", tmp_path / "p.tar", "-C", wide.parent, "."], check=True)
    assert names(scan_json(tmp_path / "p.tar")) == ["wide"]


def test_what_cannot_be_opened_is_a_gap(tmp_path, wide, clean):
    def cause(content):
        return " ".join(scan(tmp_path, content, clean).unscanned.values())

    archive = tar({"README": b"r", "member": wide.read_bytes()})
    assert "header" in cause(archive[:1030] + b"?" + archive[1031:])
    assert "cut short" in cause(archive[:1024])
    assert "1 MiB limit" in cause(tar({"long" * (1 << 19): b""}))
    assert "header" in cause(tar({"long" * 50: b""})[:1024] + bytes(1024))
    locked = bytearray(zipped({"member": TEXT}))
    locked[locked.index(b"PK\1\2") + 8] |= 1
    assert "encrypted" in cause(tar({"a.jar": bytes(locked)}))
    assert "Unpack it" in cause(zipped({"a.7z": b"7z\xbc\xaf\x27\x1c" + bytes(50)}))
    assert "binary data" in cause(b"#!/bin/sh\n" + TEXT + wide.read_bytes())
    assert not cause(b"#!/bin/sh\n" + TEXT)
    for pack in (gzip.compress, lambda content: zipped({"a": content})):
        nested = TEXT
        for _ in range(10):
            nested = pack(nested)
        assert "more than 8 deep" in cause(nested)


def test_an_archive_past_a_limit_is_refused(tmp_path):
    huge = tarfile.TarInfo("huge")
    huge.size = 2 << 30
    many = gzip.compress(tarfile.TarInfo("empty").tobuf() * 1000) * 51
    for content, limit in ((huge.tobuf(), "1,024 MiB"), (many, "50,000 members")):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(avxscan.AvxkitError, match=f"more than {limit}"):
            avxscan.scan(tmp_path / "file")


def test_folders_that_nest_without_end_are_refused(tmp_path, wide):
    content = wide.read_bytes()
    for _ in range(7):
        content = tar({"a/" * 190 + "b": content})
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(avxscan.AvxkitError, match="too deep"):
        avxscan.scan(tmp_path / "file")
