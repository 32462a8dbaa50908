"""Each recipe of docs/crashes.md for `avxprof run` fails a project with a stray AVX2 instruction,
and passes it without."""

import re
import subprocess
import sys

import pytest

from fixtures.cache import CHECKOUT
from tests.commands import needs_cpu

RECIPES = dict(
    re.findall(
        r"^\| (\w+) \| `(.*avxprof run.*)` \|", (CHECKOUT / "docs/crashes.md").read_text(), re.M
    )
)
KERNEL = {"kernel.c": 'int kernel(void) { __asm__("{gas}"); return 0; }'}
PYTHON = KERNEL | {
    "build": "cc -shared -o kernel.so kernel.c",
    "tests/test_it.py": "import ctypes\ndef test(): assert not ctypes.CDLL('./kernel.so').kernel()",
}
PROJECTS = {
    "pytest": PYTHON,
    "cibuildwheel": PYTHON,
    "Cargo": {
        "Cargo.toml": '[package]\nname = "it"\nedition = "2021"\n[lib]\ndoctest = false',
        "src/lib.rs": "#[test] fn kernel() { unsafe { "
        'std::arch::asm!("{gas}", options(att_syntax)) } }',
    },
    "Go": {
        "go.mod": "module it",
        "it.go": "package it\nfunc kernel()",
        "it_amd64.s": "TEXT ·kernel(SB), 4, $0\n{go}\nRET\n",
        "it_test.go": 'package it\nimport "testing"\nfunc TestIt(*testing.T) { kernel() }',
    },
    "CTest": KERNEL
    | {
        "build": "cc -Wl,--defsym=main=kernel -o it kernel.c",
        "CTestTestfile.cmake": "add_test(it ./it)",
    },
    "npm": KERNEL
    | {
        "build": "cc -shared -Wl,--defsym=napi_register_module_v1=kernel -o it.node kernel.c",
        "package.json": """{"scripts": {"test": "node -e 'require(`./it.node`)'"}}""",
        ".npmrc": "update-notifier=false",
    },
}


@needs_cpu("avx2")
@pytest.mark.parametrize("is_sound", [True, False])
@pytest.mark.parametrize("runner", PROJECTS)
def test_recipe(runner, is_sound, tmp_path):
    gas, go = ("nop", "") if is_sound else ("vpaddd %ymm0, %ymm0, %ymm0", "VPADDD Y0, Y0, Y0")
    for name, text in ({"build": ""} | PROJECTS[runner]).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text.replace("{gas}", gas).replace("{go}", go), "utf-8")
    subprocess.run(["sh", "build"], cwd=tmp_path, check=True)
    command = re.sub(r'test-command = "(.*)"', r"\1", RECIPES[runner]).replace("{project}", ".")
    command = command.replace(
        "-- pytest", f"-- env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest"
    )
    result = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    said = result.stdout + result.stderr
    assert (result.returncode == 0) == is_sound, said
    assert bool(re.search(r"(kernel|main|napi)\S* ran avx2", said)) != is_sound, said
