"""Files that are written whole or not at all."""

import os
import resource
import signal
import stat
import subprocess
import sys

import pytest

from avxkit.console.files import refuse_other_kind, replacing
from avxscan import AvxkitError


def write(path, content):
    with replacing(path) as draft:
        draft.write_text(content)


def in_a_process(code, path, **options):
    prelude = f"import os, pathlib, sys\nfrom {replacing.__module__} import replacing\n"
    program = f"{prelude}with replacing(pathlib.Path(sys.argv[1])) as draft: {code}"
    return subprocess.run([sys.executable, "-c", program, path], text=True, **options)


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    return path


def test_a_replaced_file_keeps_its_mode_and_owner(old):
    if os.getuid() == 0:
        os.chown(old, 1234, 4321)
    old.chmod(0o640)
    before = old.stat()
    write(old, "new")
    after = old.stat()
    assert old.read_text() == "new"
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode,
        before.st_uid,
        before.st_gid,
    )


def test_a_link_is_followed(old):
    link = old.with_name("link")
    link.symlink_to(old.name)
    write(link, "new")
    assert link.is_symlink() and old.read_text() == "new"


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen(["cat", pipe], stdout=subprocess.PIPE) as reader:
        write(pipe, "new")
        assert reader.stdout.read() == b"new"
    assert stat.S_ISFIFO(pipe.stat().st_mode)


def test_a_redirected_stdout_is_added_to(old):
    with old.open("a") as stdout:
        in_a_process("draft.write_text('new')", "/dev/stdout", stdout=stdout, check=True)
    assert old.read_text() == "oldnew"


def test_a_kill_leaves_no_draft(old):
    result = in_a_process("draft.write_text('secret'); os.kill(os.getpid(), 9)", old)
    assert result.returncode == -signal.SIGKILL
    assert [path.read_text() for path in old.parent.iterdir()] == ["old"]


def test_a_failed_write_names_the_file_and_keeps_it(old):
    result = in_a_process(
        "draft.write_text('x' * 200)",
        old,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert f"File too large: '{old}'" in result.stderr
    assert [path.read_text() for path in old.parent.iterdir()] == ["old"]


def test_only_a_file_of_another_kind_is_refused(old):
    refuse_other_kind(old, "an old file", b"ol")
    refuse_other_kind(old.with_name("absent"), "an ELF file", b"\x7fELF")
    with pytest.raises(AvxkitError, match="is not an ELF file"):
        refuse_other_kind(old, "an ELF file", b"\x7fELF")
