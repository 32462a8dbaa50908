"""Builds and runs the programs in fixtures/runtime/ on one scalar and one AVX CPU."""

import os
import re
import subprocess
from collections import Counter

from avxsched.runtime.settings import Settings
from fixtures.cache import CHECKOUT
from fixtures.toolchain import FIXTURES, build

SOURCES = FIXTURES / "runtime"
SCALAR_CPU, AVX_CPU = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
ON_TWO_CPUS = ("taskset", "-c", f"{SCALAR_CPU},{AVX_CPU}")
SIGNATURES = (
    "on_stack,floating,variadic,by_value,two_classes,two_words,on_x87,in_ymm,in_zmm,"
    "swap_errno,call_back,dispatched,versioned"
)


def build_program(output, source, *flags, compiler="gcc", cpus=(SCALAR_CPU, AVX_CPU)):
    common = ("-O2", f"-DSCALAR_CPU={cpus[0]}", f"-DAVX_CPU={cpus[1]}", f"-I{CHECKOUT}/avxsched")
    return build(output, SOURCES / source, *common, *flags, compiler=compiler)


def build_signatures(folder, *flags):
    """Returns the flags that link a program in the same folder to the library."""
    script = f"-Wl,--version-script={SOURCES}/signatures.map"
    build_program(folder / "libsignatures.so", "signatures.c", "-shared", "-fPIC", script, *flags)
    return (f"-L{folder}", "-lsignatures", "-Wl,-rpath,$ORIGIN")


def preloaded(wrap="", **settings):
    """The environment that `avxsched run --backend affinity` gives."""
    names = tuple(filter(None, wrap.split(",")))
    return Settings("affinity", frozenset({AVX_CPU}), wrap=names, **settings).environment({})


def execute(*command, env, before=ON_TWO_CPUS):
    """Only the command gets `env`, not the tools in front of it."""
    assignments = [f"{name}={value}" for name, value in env.items()]
    result = subprocess.run(
        [*before, "env", *assignments, *command], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result
    return result


def calls_in(strace_output):
    return Counter(re.findall(r"^(\w+)\(", strace_output, re.MULTILINE))
