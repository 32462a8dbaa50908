"""--apply and --revert under signals, a full disk, and other writers."""

import errno
import itertools
import os
import resource
import signal
import subprocess
import sys

import pytest

from annotate.rewrite import SourceTree, exclusive, plan_revert, transaction
from avxkit.console.errors import AvxkitError
from tests.annotate.rewrite.trees import plan, snapshot, write
from tests.commands import BIN, run

SOURCE = b"void own(void)\n{\n    f();\n    g();\n}\n"
FILES = {
    "a.cpp": b'struct A {\n#include "one/b.c"\n};\n',
    "one/b.c": SOURCE,
    "two/c.c": SOURCE + b"/*%b*/\n" % (b" " * 20_000),
}
APPLY, REVERT = ["--call", "f", "--apply"], ["--revert"]
# The command, which signals itself after the given number of calls to one of its functions.
SIGNALLING = """
import itertools, os, sys
from annotate import cli
from annotate.rewrite.transaction import Replacement
step, count, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
del sys.argv[1:4]
real, calls = getattr(Replacement, step), itertools.count(1)
def signalling(self):
    real(self)
    if next(calls) == count:
        os.kill(os.getpid(), number)
setattr(Replacement, step, signalling)
cli.main()
"""


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "tree", FILES)


@pytest.fixture
def states(tmp_path):
    """The tree without marks, and with them."""
    twin = write(tmp_path / "twin", FILES)
    bare = snapshot(twin)
    plan(twin).apply()
    return bare, snapshot(twin)


def run_signalled(root, arguments, step, count, number):
    command = [sys.executable, "-c", SIGNALLING, step, str(count), str(int(number)), *arguments]
    assert subprocess.run(command, cwd=root, capture_output=True).returncode == -number


def before_rename(monkeypatch, count, action):
    real, calls = transaction._rename, itertools.count(1)

    def rename(*arguments):
        if next(calls) == count:
            action()
        return real(*arguments)

    monkeypatch.setattr(transaction, "_rename", rename)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_all_or_nothing(root, states, number):
    bare, marked = states
    for arguments, step, expected in [
        (APPLY, "prepare", bare),
        (APPLY, "commit", marked),
        (REVERT, "commit", bare),
    ]:
        run_signalled(root, arguments, step, 2, number)
        assert snapshot(root) == expected


@pytest.mark.parametrize("killed", [APPLY, REVERT], ids=["apply", "revert"])
@pytest.mark.parametrize(
    ("step", "count"),
    [("prepare", 2), ("commit", 1), ("commit", 2), ("commit", 3), ("discard_spare", 2)],
)
def test_either_command_finishes_after_sigkill(root, states, killed, step, count):
    if killed == REVERT:
        plan(root).apply()
    run_signalled(root, killed, step, count, signal.SIGKILL)
    copy = write(root.with_name("copy"), {name: file[0] for name, file in snapshot(root).items()})
    plan_revert(SourceTree(root)).apply()
    plan(copy).apply()
    for tree, expected in zip((root, copy), states, strict=True):
        assert {n: f[0] for n, f in snapshot(tree).items()} == {
            n: f[0] for n, f in expected.items()
        }


def test_a_file_that_does_not_fit_changes_nothing(root, states):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    assert "two/c.c: File too" in run("annotate", root, *APPLY, status=2, preexec_fn=limit).stderr
    assert snapshot(root) == states[0]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_failed_swap_undoes_the_others(root, states, monkeypatch, count):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before_rename(monkeypatch, count, fail)
    with pytest.raises(AvxkitError, match=r"No space left.*No file was changed"):
        plan(root).apply()
    assert snapshot(root) == states[0]


@pytest.mark.parametrize("moment", ["before", "in place", "by rename"])
def test_a_save_is_never_overwritten(root, states, monkeypatch, moment):
    file, patch = root / "two/c.c", plan(root)

    def save():
        if moment == "by rename":
            file.unlink()
        file.write_bytes(b"saved")

    if moment == "before":
        save()
    else:
        before_rename(monkeypatch, 3, save)  # After the last look at the file.
    with pytest.raises(AvxkitError, match=r"c\.c changed.*No file was changed"):
        patch.apply()
    assert snapshot(root) == states[0] | {"two/c.c": (b"saved", file.stat().st_mode)}


def test_a_save_that_has_begun_is_not_lost(root):
    with (root / "two/c.c").open("ab") as file:
        with pytest.raises(AvxkitError, match="is being saved"):
            plan(root).apply()
        file.write(b"saved")
    assert (root / "two/c.c").read_bytes() == FILES["two/c.c"] + b"saved"


def test_undoing_keeps_a_save_and_the_header_that_it_needs(root, monkeypatch):
    def save_both():
        for name in ("one/b.c", "two/c.c"):
            (root / name).write_bytes((root / name).read_bytes() + b"/* saved */\n")

    before_rename(monkeypatch, 3, save_both)
    with pytest.raises(AvxkitError, match=r"except .*b\.c, .*avxsched\.h"):
        plan(root).apply()
    assert (root / "one/b.c").read_bytes().endswith(b"/* saved */\n")
    subprocess.run(["gcc", "-fsyntax-only", "-w", root / "one/b.c"], check=True)


def test_a_file_system_that_cannot_swap(root, states, monkeypatch):
    monkeypatch.setattr(transaction, "_rename", lambda *_: False)
    plan(root).apply()
    assert snapshot(root) == states[1]
    plan_revert(SourceTree(root)).apply()
    assert snapshot(root) == states[0]


@pytest.mark.parametrize(("first", "second"), [(".", "."), (".", "two"), ("two", ".")])
def test_a_second_run_waits_and_both_leave_their_marks(root, first, second):
    with exclusive(root / first):
        patch = plan(root / first, "g")
        other = subprocess.Popen([BIN / "annotate", root / second, *APPLY], stderr=subprocess.PIPE)
        assert other.stderr.readline().startswith(b"Waiting")
        patch.apply()
    other.communicate()
    assert other.returncode == 0
    assert (root / "two/c.c").read_bytes().count(b"with_avx();") == 2


def test_mode_and_owner_stay(root):
    file = root / "one/b.c"
    if os.getuid() == 0:
        os.chown(file, 1234, 5678)
    file.chmod(0o400)
    before = file.stat()
    plan(root).apply()
    after = file.stat()
    assert after.st_size > before.st_size
    assert (after.st_mode, after.st_uid, after.st_gid) == (0o100400, before.st_uid, before.st_gid)
