"""Each kind of target is scanned, refused or passed over."""

import gzip
import lzma
import os
import struct
import subprocess
import zipfile

import pytest

import avxscan
from tests.avxscan.samples import (
    YMM,
    ZMM,
    library,
    names,
    program,
    relocatable,
    run_avxscan,
    scan_json,
)
from tests.avxscan.targets.packers import zstd
from tests.commands import run


def elf_header(bits, machine, file_type=3):
    start = b"\x7fELF" + bytes([bits // 32, 1, 1]) + bytes(9)
    return start + struct.pack("<HH", file_type, machine) + bytes(100)


FOREIGN = {
    "ARM": elf_header(64, 183),
    "32-bit": elf_header(32, 3),
    "core dump": elf_header(64, 62, file_type=4),
    "PE": b"MZ\x90\0" + bytes(100),
    "Mach-O": b"\xcf\xfa\xed\xfe" + bytes(100),
    "a script": b"#!/bin/sh\nexit\n",
    "linker script": b"/* Use the shared library. */\nGROUP ( libc.so.6 )\n",
    "7-Zip": b"7z\xbc\xaf\x27\x1c",
    "empty": b"",
    "not an ELF": b"Notes\n",
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return library(tmp_path_factory.mktemp("wide") / "libwide.so", {"wide": ZMM})


def write_wheel(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as wheel:
        for name, content in members.items():
            wheel.writestr(name, content)
    return path


@pytest.mark.parametrize("kind", FOREIGN)
def test_another_kind_of_file_is_refused_by_what_it_is(tmp_path, kind):
    (tmp_path / "file").write_bytes(FOREIGN[kind])
    with pytest.raises(avxscan.AvxkitError) as refusal:
        avxscan.scan(tmp_path / "file")
    assert kind in str(refusal.value).removeprefix(str(tmp_path))


@pytest.mark.parametrize(
    ("target", "message"),
    [("absent", "no such file"), ("ls", "/bin/ls"), ("fifo", "not a regular"), (".", "no x86-64")],
)
def test_nothing_to_scan_is_an_error(tmp_path, target, message):
    os.mkfifo(tmp_path / "fifo")
    result = run("avxscan", target, status=2, cwd=tmp_path)
    assert message in result.stderr and not result.stdout


@pytest.mark.parametrize("length", [0, 3, 30, 1000, -1])
def test_a_truncated_file_never_reads_as_clean(tmp_path, wide, length):
    cut = tmp_path / "libcut.so"
    cut.write_bytes(wide.read_bytes()[:length])
    with pytest.raises(avxscan.AvxkitError, match="again"):
        avxscan.scan(cut)
    assert list(avxscan.scan(tmp_path, wide).unscanned) == [str(cut)]


def test_a_directory_counts_other_files_and_scans_each_binary_once(tmp_path):
    real = library(tmp_path / "deep/er/libreal.so.1.0", {"wide": ZMM})
    (tmp_path / "a-link.so").symlink_to(real)
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "fifo")
    for kind, content in FOREIGN.items():
        (tmp_path / kind).write_bytes(content)
    document = scan_json(tmp_path, real)
    assert [entry["path"] for entry in document["objects"]] == [str(real)]
    assert [entry["path"] for entry in document["unscanned"]] == [f"{tmp_path}/7-Zip"]
    assert document["passed_over"] == len(FOREIGN)  # The others, and the pipe.
    assert f"Skipped {len(FOREIGN)} files" in run_avxscan(tmp_path).stderr


def test_an_image_given_as_a_directory_gets_a_warning(tmp_path):
    library(tmp_path / "usr/lib/libx.so")
    assert "--sysroot" not in run_avxscan(tmp_path).stderr
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/os-release").touch()
    assert f"--sysroot {tmp_path}" in run_avxscan(tmp_path).stderr


def test_a_plugin_may_count_on_its_neighbors_but_a_program_may_not(tmp_path):
    base = library(tmp_path / "lib/libbase.so")
    library(tmp_path / "plugins/plugin.so", None, base)
    assert not avxscan.scan(tmp_path).missing
    program(tmp_path / "app", base)
    assert list(avxscan.scan(tmp_path).missing) == ["libbase.so"]


def test_archive_members_are_named(tmp_path):
    members = [relocatable(tmp_path / f"{name}.o", {name: ZMM}) for name in ("one", "two")]
    subprocess.run(["ar", "rc", tmp_path / "lib.a", *members], check=True)
    functions = avxscan.scan(tmp_path / "lib.a").functions
    assert [(f.member, f.name) for f in functions] == [("one.o", "one"), ("two.o", "two")]
    assert "lib.a(one.o)" in run_avxscan(tmp_path / "lib.a").stdout


def test_foreign_archive_members_are_never_overlooked(tmp_path):
    (tmp_path / "arm.o").write_bytes(FOREIGN["ARM"])
    subprocess.run(["ar", "rcS", "lib.a", "arm.o"], check=True, cwd=tmp_path)
    assert "no x86-64 machine code" in run_avxscan(tmp_path / "lib.a", status=2).stderr
    own = relocatable(tmp_path / "own.o", {"own": YMM})
    subprocess.run(["ar", "rcS", "lib.a", own], check=True, cwd=tmp_path)
    assert list(avxscan.scan(tmp_path / "lib.a").unscanned) == [f"{tmp_path}/lib.a(arm.o)"]


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("", bytes), (".xz", lzma.compress), (".gz", gzip.compress), (".zst", zstd)],
)
def test_kernel_modules(tmp_path, suffix, pack):
    module = tmp_path / f"raid.ko{suffix}"
    module.write_bytes(pack(relocatable(tmp_path / "raid.o", {"xor": ZMM}).read_bytes()))
    assert [(f.object, f.name) for f in avxscan.scan(module).functions] == [(str(module), "xor")]
    module.write_bytes(module.read_bytes()[:-2])
    with pytest.raises(avxscan.AvxkitError, match="again"):
        avxscan.scan(module)


def test_a_wheel_resolves_its_own_libraries_and_leaves_nothing_behind(tmp_path, wide):
    extension = library(tmp_path / "ext.so", {"ext": YMM}, wide, "-Wl,-rpath,$ORIGIN/../p.libs")
    members = {"p/ext.so": extension.read_bytes(), "p.libs/libwide.so": wide.read_bytes()}
    wheel = write_wheel(tmp_path / "p.whl", members | {"p/__init__.py": "pass"})
    (tmp_path / "scratch").mkdir()
    document = scan_json(wheel, env={"TMPDIR": tmp_path / "scratch"})
    assert [entry["path"] for entry in document["objects"]] == [f"{wheel}/{m}" for m in members]
    assert {entry["member"] for entry in document["functions"]} == set(members)
    assert (document["missing"], document["passed_over"]) == ([], 1)
    assert not any((tmp_path / "scratch").iterdir())


def test_a_wheel_member_cannot_land_outside_the_scratch_folder(tmp_path, wide):
    wheel = write_wheel(tmp_path / "p.whl", {"../out.so": wide.read_bytes()})
    assert names(scan_json(wheel, env={"TMPDIR": tmp_path})) == ["wide"]
    assert list(tmp_path.iterdir()) == [wheel]


def test_a_damaged_wheel_is_an_error(tmp_path, wide):
    wheel = write_wheel(tmp_path / "p.whl", {"ext.so": wide.read_bytes()})
    whole = wheel.read_bytes()
    for content in (b"?" + whole[1:-30], whole[:-30], whole[:200] + bytes(20) + whole[220:]):
        wheel.write_bytes(content)
        with pytest.raises(avxscan.AvxkitError, match="cannot be unpacked"):
            avxscan.scan(wheel)


def test_a_wheel_whose_unpacked_size_cannot_be_bounded_is_refused(tmp_path, wide):
    with zipfile.ZipFile(tmp_path / "p.whl", "w", zipfile.ZIP_BZIP2) as wheel:
        wheel.write(wide)
    with pytest.raises(avxscan.AvxkitError, match="Deflate"):
        avxscan.scan(tmp_path / "p.whl")


def test_what_unpacks_past_the_limit_is_refused(tmp_path, wide):
    padded = wide.read_bytes() + bytes(70 << 20)
    (tmp_path / "big.ko.gz").write_bytes(gzip.compress(padded, compresslevel=1))
    (tmp_path / "big.ko.zst").write_bytes(zstd(padded))
    write_wheel(tmp_path / "big.whl", {"ext.so": padded})
    for packed in tmp_path.iterdir():
        with pytest.raises(avxscan.AvxkitError, match="more than 64 MiB"):
            avxscan.scan(packed)
