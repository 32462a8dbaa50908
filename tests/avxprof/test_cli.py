import pytest

from tests.avxprof.constructed import CHACHA, MAIN, profile, sample, saved
from tests.avxprof.in_process import avxprof
from tests.commands import run

READERS = ["flame", "report", "timeline", "export"]


@pytest.mark.parametrize("command", ["record", *READERS, "stat", "compare", "clock", "doctor"])
def test_help_has_examples(command):
    text = avxprof(command, "--help").stdout
    assert f"avxprof {command}" in text.partition("Examples:")[2]
    assert "--version" in text


@pytest.mark.parametrize("command", READERS)
def test_no_profile_yet(command):
    result = avxprof(command, status=2)
    assert "avxprof record" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("command", READERS)
def test_a_saved_profile_is_read_without_the_scanner_or_perf(tmp_path, command):
    saved(tmp_path, profile(sample(MAIN, CHACHA)))
    env = {"PYTHONPROFILEIMPORTTIME": 1, "PATH": tmp_path}
    imports = run("avxprof", command, cwd=tmp_path, env=env, text=False).stderr
    assert b"avxprof.profile.file" in imports
    assert not any(name in imports for name in (b"avxkit.binary.native", b"lief"))


@pytest.mark.parametrize(
    ("arguments", "hint"), [("report web.profile", "after -i"), ("flame -o out.svg", "> FILE")]
)
def test_a_guessed_command_line_gets_the_right_one(arguments, hint):
    assert hint in run("avxprof", *arguments.split(), status=2).stderr
