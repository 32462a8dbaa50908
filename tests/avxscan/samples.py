"""Small binaries for the tests of the command, and its JSON output."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from subprocess import CompletedProcess

import click
import pytest

from avxkit.console.errors import BAD_INPUT, AvxkitError, reporting_os_errors
from avxkit.console.terminal import tell
from avxscan import cli
from fixtures.toolchain import build_text
from tests.commands import run

ZMM = "vaddps %zmm0, %zmm1, %zmm2; vzeroupper"
YMM = "vpaddd %ymm0, %ymm1, %ymm2; vzeroupper"
SCALAR = "xor %eax, %eax"


def assembly(functions, *, hidden=False):
    """Source for a mapping of names to bodies. Each function ends in `ret`."""
    lines = ['.section .note.GNU-stack, "", @progbits', ".text"]
    for name, body in functions.items():
        symbol = f'"{name}"'
        lines += [f".hidden {symbol}"] * hidden
        lines += [f".globl {symbol}", f".type {symbol}, @function", f"{symbol}: .cfi_startproc"]
        lines += [body, "ret", ".cfi_endproc", f".size {symbol}, . - {symbol}"]
    return "\n".join(lines) + "\n"


def library(path, functions=None, *flags, hidden=False):
    """A shared library that needs only those named in `flags`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = assembly(functions or {"plain": SCALAR}, hidden=hidden)
    options = ["-shared", "-nostdlib", "-Wl,--no-as-needed", f"-Wl,-soname,{path.name}"]
    return _without_source(build_text(path, source, *options, *flags, suffix=".s"), ".s")


def relocatable(path, functions):
    return _without_source(build_text(path, assembly(functions), "-c", suffix=".s"), ".s")


def program(path, *flags, source="int main(void) { return 0; }", compiler="gcc"):
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = ("-Wl,--no-as-needed", "-Wl,--allow-shlib-undefined", *flags)
    return _without_source(build_text(path, source, *flags, compiler=compiler), ".c")


def _without_source(path, suffix):
    Path(f"{path}{suffix}").unlink()
    return path


def run_avxscan(*arguments, status=0, cwd=".", **options):
    """In this process, as starting Python takes longer than most scans. `options` need another."""
    if options:
        return run("avxscan", *arguments, status=status, cwd=cwd, **options)
    with (
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.chdir(cwd)
        try:
            with reporting_os_errors():
                found = cli.command.main(list(map(str, arguments)), standalone_mode=False)
        except (AvxkitError, click.UsageError) as error:
            tell(str(error))
            found = BAD_INPUT
    assert status in (None, found), (found, stderr.getvalue())
    return CompletedProcess(arguments, found, stdout.getvalue(), stderr.getvalue())


def scan_json(*arguments, **options):
    return json.loads(run_avxscan("--format", "json", *arguments, **options).stdout)


def names(document, key="functions"):
    return sorted(entry["name"] for entry in document[key])
