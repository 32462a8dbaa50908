"""The table, JSON, CSV and listings, and the public function."""

import csv
import os
import pty
import signal
import subprocess
import sys
import threading

import pytest

import avxscan
from avxkit.console import progress
from tests.avxscan.samples import SCALAR, YMM, ZMM, library, names, run_avxscan, scan_json
from tests.commands import BIN, run

FUNCTIONS = {
    "dense": "vpaddd %ymm0, %ymm1, %ymm2; " * 3,
    "long": "vpaddd %zmm0, %zmm1, %zmm2; nop; " * 5,
    "looping": f"nop; 1: vmulps %zmm0, %zmm1, %zmm2; dec %edi; jnz 1b; {YMM}",
    "masks": "kxnorw %k0, %k0, %k1",
    "plain": SCALAR,
}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return library(tmp_path_factory.mktemp("sample") / "libsample.so", FUNCTIONS)


def test_json_has_the_promised_keys_and_every_function(sample):
    document = scan_json(sample, "--top", 1)
    assert [entry["name"] for entry in document["functions"]] == list(FUNCTIONS)[:4]
    assert (document["schema"], document["missing"], document["findings"]) == (1, [], [])
    symbols = subprocess.check_output(["nm", "-SP", sample], text=True).splitlines()
    ((_, _, address, size),) = (line.split() for line in symbols if line.startswith("looping"))
    expected = {
        **{"object": str(sample), "member": None, "section": ".text", "symbol": "looping"},
        **{"address": f"0x{address}", "size": int(size, 16), "instructions": 7, "ratio": 2 / 7},
        **{"ymm": 1, "zmm": 1, "heavy": 1, "license": 2, "features": ["avx", "avx2", "avx512f"]},
    }
    assert expected.items() <= document["functions"][2].items()
    assert set(document["objects"][0]) >= {"path", "build_id", "needed_by", "undecoded_bytes"}


def test_the_table_ends_with_a_line_per_library(sample):
    lines = [line.split() for line in run_avxscan(sample, "--top", 1).stdout.splitlines()]
    assert lines[0] == ["ratio", "ymm", "zmm", "heavy", "license", "name", "library"]
    assert lines[1] == ["75.0%", "3", "0", "0", "0", "dense", "libsample.so"]
    assert lines[2][:4] == ["...", "and", "3", "more"]
    assert lines[-1] == ["5", "3", "4", "6", "1", "2", str(sample)]


@pytest.mark.parametrize(("key", "first"), [("count", "long"), ("heavy", "looping")])
def test_sorting(sample, key, first):
    text = run_avxscan(sample, "--format=csv", "--top=1", "--sort", key).stdout
    assert [row["name"] for row in csv.DictReader(text.splitlines())] == [first]


@pytest.mark.parametrize("columns", [30, 50, 80])
def test_the_table_fits(tmp_path, columns):
    lib = library(tmp_path / f"lib{'x' * 100}.so", {f"start{'_' * 200}end": ZMM})
    table = run_avxscan(lib, env={"COLUMNS": columns}).stdout
    assert max(map(len, table.splitlines())) <= columns
    assert "start" in table and "end" in table and "libxxx" in table


def test_a_cut_name_keeps_what_identifies_it(tmp_path):
    template = "_ZN2ns4sortISt4pairIS1_IllES2_EEEvPT_S5_S5_"
    lib = library(tmp_path / "libx.so", {template: ZMM, "\u6f22" * 40: YMM})
    table = run_avxscan(lib, env={"COLUMNS": 70}).stdout
    assert " ns::sort<> " in table
    assert max(len(line) + line.count("\u6f22") for line in table.splitlines()) <= 70


@pytest.mark.parametrize("redirection", [">&-", "2>&-"])
def test_a_closed_stream_does_not_fail_a_check(sample, redirection):
    script = f'"$0" "$1" --forbid=amx {redirection}'
    subprocess.run(["sh", "-c", script, BIN / "avxscan", sample], check=True)


def test_a_closed_pipe_ends_it_quietly(sample):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([BIN / "avxscan", sample], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


def test_names_stay_text(tmp_path):
    hostile = "=cmd|,\x1b[31m"
    lib = library(tmp_path / "libx.so", {"x" * len(hostile): ZMM})
    lib.write_bytes(lib.read_bytes().replace(b"x" * len(hostile), hostile.encode()))
    assert names(scan_json(lib)) == [hostile]
    (row,) = csv.DictReader(run_avxscan(lib, "--format=csv").stdout.splitlines())
    assert row["name"] == "'=cmd|,\\x1b[31m"
    for options in ([], ["--forbid=zmm"], ["--disasm", hostile]):
        output = run_avxscan(lib, *options, status=None).stdout
        assert "=cmd" in output and "\x1b" not in output


def test_a_file_name_cannot_forge_a_verdict(tmp_path, sample):
    (tmp_path / "x\nPassed.so").write_bytes(sample.read_bytes()[:100])
    assert "\nPassed" not in run("avxscan", sample, tmp_path, "--forbid=amx", status=2).stderr


@pytest.mark.parametrize("no_color", ["", "1"])
def test_color_only_on_a_terminal_that_wants_it(sample, no_color):
    reader, terminal = pty.openpty()
    env = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([BIN / "avxscan", sample], stdout=terminal, env=env, check=True)
    os.close(terminal)
    with open(reader, "rb", buffering=0) as screen:
        assert (b"\x1b[" in screen.read(4096)) == (not no_color)


def test_a_long_scan_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress.Progress(True) as line:
        line.share = 0.25
        line.show("/lib/\x1b[1mx.so")
    drawn = capsys.readouterr().err
    assert "25%" in drawn and r"\x1b[1mx.so" in drawn


def test_ctrl_c_does_not_wait_for_the_core():
    release, line = threading.Event(), progress.Progress(False)
    line.show = lambda: signal.default_int_handler(signal.SIGINT, None)
    try:
        with pytest.raises(KeyboardInterrupt):
            line.wait_for(release.wait)
    finally:
        release.set()
    with pytest.raises(ZeroDivisionError):
        progress.Progress(False).wait_for(lambda: 1 / 0)


def test_a_listing_marks_wide_and_heavy_instructions_and_loops(sample):
    listing = run_avxscan(sample, "--disasm", "looping").stdout
    line = {word: text for text in listing.splitlines() for word in text.split()}
    assert "zmm heavy  |" in line["vmulps"] and "; loop" in line["vmulps"]
    assert "|" in line["dec"] and "|" not in line["nop"] + line["vpaddd"]
    assert line["vpaddd"].split()[1] == "ymm"
    start, inside = line["nop"].split()[0], line["dec"].split()[0]
    for spelling in (inside, start[2:].upper(), f"sub_{start[2:]}"):
        assert run_avxscan(sample, "--disasm", spelling).stdout == listing


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--disasm", "absent"], "no function has the name or address 'absent'"),
        (["--disasm", "sub_1001"], "no function"),
        (["--disasm", "plain", "--lint"], "only a listing"),
        (["--pid", "1"], "drop TARGET"),
        (["--allow", "file"], "needs a check"),
        (["--forbid", "avx215"], "Did you mean"),
        (["--sysroot", "absent"], "not a directory"),
    ],
)
def test_bad_usage(sample, arguments, message):
    assert message in run_avxscan(sample, *arguments, status=2).stderr


def test_a_plain_scan_imports_nothing_slow(sample):
    log = run_avxscan(sample, env={"PYTHONPROFILEIMPORTTIME": 1}).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported
    slow = {"lief", "capstone", "elftools", "json", "zipfile", "http", "subprocess"}
    assert not imported & slow


def test_the_public_names(sample):
    scan = avxscan.scan(sample)
    assert isinstance(scan, avxscan.Scan) and isinstance(scan.functions[0], avxscan.Function)
    assert all(getattr(avxscan, name).__doc__ for name in avxscan.__all__)
    with pytest.raises(TypeError):
        avxscan.scan()
