"""`--help`, the man pages and shell completion."""

import os
import re
import shlex
import subprocess

import pytest

from scripts import manuals

COMMANDS = {context.command_path: context for context in manuals.all_commands()}
TWO_SCREENS = 48


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    manuals.main(folder)
    return folder


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_short_and_opens_with_an_example(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = COMMANDS[name].get_help()
    _usage, _summary, examples, *_ = text.split("\n\n")
    assert examples.startswith("  Examples:") and name.removeprefix("avx") in examples
    lines = text.splitlines()
    assert len(lines) <= TWO_SCREENS and max(map(len, lines)) <= 80


@pytest.mark.parametrize("name", COMMANDS)
def test_examples_use_flags_that_exist(name):
    examples = re.findall(r"^ +(?:sudo )?((?:avx|annotate).*)", COMMANDS[name].command.help, re.M)
    assert examples
    for example in examples:
        words = shlex.split(re.split(r" (?:--|\||\\)(?: |$)", example)[0], comments=True)
        command = (COMMANDS.get(" ".join(words[:2])) or COMMANDS[words[0]]).command
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert {word for word in words if word.startswith("-")} <= flags, example


@pytest.mark.parametrize("name", COMMANDS)
def test_the_man_page_has_every_flag_and_example(share, name):
    page = subprocess.run(
        ["man", "--warnings", "-M", share / "man", name.replace(" ", "-")],
        env=os.environ | {"MANWIDTH": "200", "MAN_DISABLE_SECCOMP": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert page.stderr == ""
    command = COMMANDS[name].command
    flags = [flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"]
    examples = command.help.partition("Examples:\n")[2].partition("\n\n")[0].splitlines()
    for text in (*flags, *map(str.strip, examples)):
        assert text in page.stdout


def in_bash(share, line):
    program = line.split()[0]
    words = shlex.join(line.split(" "))
    return f"""
        source {share}/bash-completion/completions/{program}
        compopt() {{ COMPREPLY=(*); }}
        COMP_WORDS=({words}); COMP_CWORD={line.count(" ")}
        _{program}_completion {program}; printf '%s\\n' "${{COMPREPLY[@]}}"
    """


def in_zsh(share, line):
    """Types the line and a tab into an interactive shell."""
    # The dump file spares later shells the reading of every completion function.
    setup = f"fpath=({share}/zsh/site-functions $fpath); autoload compinit"
    setup += f"; compinit -u -d {share}/zcompdump"
    return f"""
        zmodload zsh/zpty; zpty shell zsh -f
        zpty -w shell {shlex.quote(setup)}
        zpty -w shell {shlex.quote(line)}$'\\t\\C-aprint -l \\C-e; exit'
        zpty -r shell
    """


def in_fish(share, line):
    return f"set fish_complete_path {share}/fish/vendor_completions.d; complete -C '{line}'"


@pytest.mark.parametrize("shell", [in_bash, in_zsh, in_fish])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("avxscan --ungu", "--unguarded"),
        ("avxscan --lint libs", "libsample.so"),
        ("avxprof comp", "compare"),
        ("avxprof report --format prom", "prometheus"),
        ("annotate --rev", "--revert"),
        ("avxsched run --backend aff", "affinity"),
    ],
)
def test_completion(share, tmp_path, shell, line, expected):
    (tmp_path / "libsample.so").touch()
    command = [shell.__name__.removeprefix("in_"), "-c", shell(share, line)]
    environment = os.environ | {"HOME": str(tmp_path), "TERM": "dumb"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=60)
    assert expected in output.split()
