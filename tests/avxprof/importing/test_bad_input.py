"""Input that is no recording, is given twice, or has no end."""

import gzip
import os
import resource
import shutil
import struct
import subprocess
import zipfile

import pytest

import avxprof
from avxkit.console.errors import AvxkitError
from fixtures.profiling import released_profile
from tests.commands import run

SAMPLE = "app 1234 1.5: 1000 cpu-clock:"
MEGABYTE = 1 << 20


def refusal(path, **options):
    """What `report` says, with far too little memory to take the input in."""

    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (150 * MEGABYTE, 150 * MEGABYTE))

    return run("avxprof", "report", "-i", path, status=2, preexec_fn=cap_memory, **options).stderr


@pytest.mark.parametrize("name", [".", "absent", "empty", "empty/x", "loop", "x" * 300, "a\0b"])
def test_a_path_that_holds_no_recording(tmp_path, name):
    (tmp_path / "empty").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(AvxkitError):
        avxprof.load(tmp_path / name)


@pytest.mark.parametrize(
    "heading", ["app 12 [99999] 1.5: 1", f"app 12 {10**30}.5: 1", f"app 12 1.5: {10**30}"]
)
def test_a_number_out_of_range(tmp_path, heading):
    (tmp_path / "text").write_text(f"{heading} cpu-clock: 1000 main (/app)\n")
    with pytest.raises(AvxkitError, match="out of range"):
        avxprof.load(tmp_path / "text")


def test_one_file_by_any_path_counts_once(tmp_path, capsys):
    first = shutil.copy(released_profile(1), tmp_path / "first")
    (tmp_path / "link").symlink_to(first)
    os.link(first, tmp_path / "hard")
    assert avxprof.load([first, first, tmp_path / "link", tmp_path / "hard"]) == avxprof.load(first)
    assert "more than once" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("start", "message"),
    [(b"", "past the limit"), (b"PK\3\4", "damaged"), (b"PERFILE2", "damaged")],
)
def test_gigabytes_of_zeros(tmp_path, start, message):
    (path := tmp_path / "zeros").write_bytes(start)
    os.truncate(path, 3 << 30)
    assert message in refusal(path)


@pytest.mark.parametrize(
    "endless",
    [
        "yes | tr -d '\\n'",
        "yes ''",
        "yes '# hostname : x'",
        f"echo '{SAMPLE}'; yes '\t1000 main (/app)'",
        f"echo '{SAMPLE} 1000 main (/app)'; echo '{SAMPLE}'; yes junk",
    ],
)
def test_a_pipe_that_never_ends(endless):
    with subprocess.Popen(["sh", "-c", endless], stdout=subprocess.PIPE) as writer:
        assert "past the limit" in refusal("-", stdin=writer.stdout)


def test_a_gzip_bomb(tmp_path):
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(bytes(MEGABYTE)) * 3000)
    assert "past the limit" in refusal(tmp_path / "bomb.gz")


def test_a_zip_bomb_whether_or_not_it_admits_its_size(tmp_path):
    path = tmp_path / "bomb"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("profile.json", "w") as member,
    ):
        for _ in range(160):
            member.write(bytes(MEGABYTE))
    assert "past the limit" in refusal(path)
    size, lie = struct.pack("<I", 160 * MEGABYTE), struct.pack("<I", 1000)
    path.write_bytes(path.read_bytes().replace(size, lie))
    assert "damaged" in refusal(path)
