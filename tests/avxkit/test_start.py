"""A command that avxkit starts sees the signals as it would without avxkit."""

import subprocess

import pytest

from fixtures.toolchain import build_text
from tests.commands import BIN

SHOW = r"""
#include <signal.h>
#include <stdio.h>
int main(int count, char **words) {
    FILE *log = fopen(words[1], "a");
    struct sigaction action;
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    for (int number = 1; number < 32; number++) {
        sigaction(number, NULL, &action);
        fprintf(log, "%d:%d%d ", number, action.sa_handler == SIG_IGN, sigismember(&mask, number));
    }
    for (volatile int i = 0; i < 20000000; i++);
    return fputs("\n", log) < 0 || count != 2;
}
"""
WRAPPERS = {
    "record": ["avxprof", "record", "--no-bursts"],
    "stat": ["avxprof", "stat"],
    "compare": ["avxprof", "compare", "--remedies", "--rounds=2", "--try=env"],
    "run": ["avxsched", "run", "--avx-cpus=0"],
}
SETTINGS = [
    ["--ignore-signal=PIPE,HUP,CHLD", "--block-signal=TERM,USR1"],
    ["--ignore-signal=XFSZ,INT", "--block-signal=CHLD,PIPE"],
]


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    return build_text(tmp_path_factory.mktemp("start") / "show", SHOW)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_dispositions_and_mask_are_passed_on(show, tmp_path, wrapper, settings):
    program, *options = WRAPPERS[wrapper]
    for words in ([show, "plain"], [BIN / program, *options, "--", show, "wrapped"]):
        subprocess.run(["env", "--default-signal", *settings, *words], cwd=tmp_path, check=True)
    plain, wrapped = ((tmp_path / name).read_text().splitlines() for name in ("plain", "wrapped"))
    assert set(wrapped) == set(plain)


def test_a_link_to_a_command_works_from_another_folder(tmp_path):
    (tmp_path / "other-name").symlink_to(BIN / "avxprof")
    assert subprocess.check_output([tmp_path / "other-name", "--version"]).startswith(b"avxprof ")
