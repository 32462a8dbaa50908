"""Marked copies, judged by running them with no preload."""

import os
import shutil
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from annotate.rewrite.binary_copy import write_marked_copy
from avxkit.console.errors import AvxkitError
from tests.avxsched.programs import AVX_CPU, build_program, build_signatures, execute
from tests.commands import needs_two_cpus

pytestmark = needs_two_cpus


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("original")


@pytest.fixture(scope="module")
def library(folder):
    return build_signatures(folder)


@pytest.fixture(scope="module")
def program(folder, library):
    return build_program(folder / "program", "caller.c", *library)


def marked_calls(program):
    env = {"AVXSCHED_BACKEND": "affinity", "AVXSCHED_AVX_CPUS": AVX_CPU}
    return int(execute(program, env=env).stdout.split()[0])


def identity(program):
    with program.open("rb") as file:
        elf = ELFFile(file)
        (note,) = elf.get_section_by_name(".note.gnu.build-id").iter_notes()
        return elf.get_section_by_name(".text")["sh_addr"], note["n_desc"]


@pytest.mark.parametrize(
    "flags",
    [
        "-Wl,-z,lazy",
        "-fno-plt -Wl,-z,now,--spare-dynamic-tags=1",
        "-fno-pie -no-pie -Wl,--disable-new-dtags",
        "-Wl,-z,noseparate-code",
    ],
)
def test_a_copy_in_another_folder_marks_the_calls(folder, library, tmp_path, flags):
    original, copy = folder / "variant", tmp_path / "copy"
    before = build_program(original, "caller.c", *flags.split(), *library).read_bytes()
    write_marked_copy(original, copy, ["floating", "versioned"])
    assert (marked_calls(original), marked_calls(copy)) == (0, 3)
    assert original.read_bytes() == before
    (old_address, old_id), (new_address, new_id) = identity(original), identity(copy)
    assert (new_id == old_id) == (new_address == old_address)


def test_a_copy_of_a_copy_marks_both_choices(program, tmp_path):
    write_marked_copy(program, tmp_path / "first", ["floating"])
    write_marked_copy(tmp_path / "first", tmp_path / "second", ["on_stack"])
    assert marked_calls(tmp_path / "second") == 2


def test_a_copy_is_never_setuid(program, tmp_path, capsys):
    original = tmp_path / "original"
    shutil.copy(program, original)
    original.chmod(0o4750)
    write_marked_copy(original, tmp_path / "copy", ["floating"])
    assert (tmp_path / "copy").stat().st_mode & 0o7777 == 0o750
    assert "not setuid" in capsys.readouterr().err


def test_a_replaced_copy_keeps_its_mode(program, tmp_path):
    copy = tmp_path / "copy"
    shutil.copy(program, copy)
    copy.chmod(0o700)
    write_marked_copy(program, copy, ["floating"])
    assert (copy.stat().st_mode & 0o7777, marked_calls(copy)) == (0o700, 1)


def test_a_file_of_another_kind_is_not_replaced(program, folder, tmp_path):
    for content in (b"int main(void) {}\n", (folder / "libsignatures.so").read_bytes()):
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(AvxkitError, match="exists and is not a program"):
            write_marked_copy(program, tmp_path / "other", ["floating"])
        assert (tmp_path / "other").read_bytes() == content


def test_a_pipe_is_written_to(program, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["cp", tmp_path / "pipe", tmp_path / "copy"]):
        write_marked_copy(program, tmp_path / "pipe", ["floating"])
    (tmp_path / "copy").chmod(0o700)
    assert (tmp_path / "pipe").is_fifo()
    assert marked_calls(tmp_path / "copy") == 1


def test_refusals_write_nothing(program, folder, tmp_path):
    (tmp_path / "cut").write_bytes(program.read_bytes()[:5000])
    (tmp_path / "link").symlink_to(program)
    subprocess.run(
        ["gcc", "-static", "-xc", "-", "-o", tmp_path / "static"], input=b"int main(){}", check=True
    )
    before = sorted(tmp_path.iterdir())
    for source, copy, name, cause in [
        (program, "copy", "floatin", "Did you mean floating"),
        (program, "copy", "_setjmp", "returns twice"),
        (program, "link", "floating", "the program itself"),
        (tmp_path / "cut", "copy", "floating", "whole x86-64 program"),
        (tmp_path / "static", "copy", "floating", "is static"),
        (folder / "libsignatures.so", "copy", "floating", "not a program"),
    ]:
        with pytest.raises(AvxkitError, match=cause):
            write_marked_copy(source, tmp_path / copy, [name])
    assert sorted(tmp_path.iterdir()) == before
