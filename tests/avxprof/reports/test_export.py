import gzip
import os
import re
import subprocess
from dataclasses import replace

import pytest

from avxprof.profile.model import Frame, SourceLine
from tests.avxprof.constructed import (
    CHACHA,
    HOST,
    MAIN,
    PARSE,
    SERVER,
    WRITE,
    profile,
    sample,
    saved,
    with_bursts,
)
from tests.avxprof.in_process import avxprof
from tests.commands import run


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    remote = replace(SERVER, host=replace(HOST, name="web2"))
    first = profile(
        sample(MAIN, WRITE, CHACHA, count=30, cpu=1),
        sample(MAIN, WRITE, CHACHA, event="lvl1", count=2, weight=500),
        simulated=True,
        lost=4,
    )
    second = profile(sample(MAIN, PARSE, count=70, process=remote, uncertain=True))
    inputs = ("-i", saved(folder, first, "first"), "-i", saved(folder, second, "second"))
    run("avxprof", "export", *inputs, "-o", folder / "out.pb.gz")
    assert run("avxprof", "export", *inputs, text=False).stdout == (
        (folder / "out.pb.gz").read_bytes()
    )
    return folder / "out.pb.gz"


def pprof(path, *options):
    """The output of Debian's `go tool pprof`, with its spacing collapsed."""
    environment = {name: value for name, value in os.environ.items() if name != "GOROOT"}
    command = ["/usr/bin/go", "tool", "pprof", *options, path]
    return re.sub(" +", " ", subprocess.check_output(command, text=True, env=environment))


def test_pprof_sums_time_by_function(exported):
    top = pprof(exported, "-top", "-sample_index=time")
    assert top.startswith("File: server\n") and "of 100ms total" in top
    assert "30ms 30.00% sub_1000 in libcrypto.so.3" in top
    assert "100ms 100% main" in top


def test_the_default_sample_type_is_the_one_flame_draws(exported):
    top = pprof(exported, "-top")
    assert "Type: lvl1" in top
    assert "of 1000 total" in top


@pytest.mark.parametrize(
    ("label", "time"), [("class=zmm", 30), ("host=web2", 70), ("cpu=^1$", 30), ("cpu=^0$", 70)]
)
def test_labels_select_samples(exported, label, time):
    top = pprof(exported, "-top", "-sample_index=time", f"-tagfocus={label}")
    assert f"accounting for {time}ms" in top


def test_lines_inlined_frames_and_bursts_reach_pprof(tmp_path):
    leaf = Frame(CHACHA, 1, lines=(SourceLine("rotate", "rot.h", 8), SourceLine("f", "cha.c", 20)))
    entries = sample(MAIN, leaf, event="bursts", weight=900)
    saved(tmp_path, with_bursts(profile(sample(MAIN, leaf, count=30), entries), 0.5))
    avxprof("export", "-o", "out")
    top = pprof(tmp_path / "out", "-top", "-lines", "-sample_index=time")
    assert "30ms 100% rotate rot.h:8 (inline)" in top
    assert "30ms 100% sub_1000 in libcrypto.so.3 cha.c:20" in top
    assert "of 900 total" in pprof(tmp_path / "out", "-top", "-sample_index=bursts")


def test_caveats_reach_pprof(exported):
    assert "lost 4 samples" in pprof(exported, "-comments")
    traces = pprof(exported, "-traces", "-sample_index=time")
    assert "simulated: true" in traces
    assert "parse\n [uncertain callers]\n main" in traces


@pytest.mark.parametrize("name", ["avxprof.profile", "main.c", "sources.tar.gz"])
def test_a_file_of_another_kind_is_not_replaced(tmp_path, name):
    saved(tmp_path, profile(sample(MAIN)))
    (tmp_path / "main.c").write_text("int main;\n")
    (tmp_path / "sources.tar.gz").write_bytes(gzip.compress(b"main.c".ljust(512, b"\0")))
    before = (tmp_path / name).read_bytes()
    assert "not a pprof" in avxprof("export", "-o", name, status=2).stderr
    assert (tmp_path / name).read_bytes() == before


def test_an_earlier_export_keeps_its_mode_and_a_pipe_is_written_to(tmp_path, exported):
    saved(tmp_path, profile(sample(MAIN)))
    earlier, pipe = tmp_path / "earlier", tmp_path / "pipe"
    earlier.write_bytes(exported.read_bytes())
    earlier.chmod(0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for output in (earlier, pipe):
            avxprof("export", "-o", output)
        assert reader.read() == earlier.read_bytes() != exported.read_bytes()
    assert pipe.is_fifo() and earlier.stat().st_mode & 0o777 == 0o600
