"""Builds the parts in Rust and C. pyproject.toml describes the rest."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import ClassVar

from setuptools import Command, Extension, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

# Each Python module, and the library of native/ that it is.
RUST_MODULES = {
    "avxkit.binary.native": "libavxscan_native.so",
    "avxprof.native": "libavxprof_native.so",
    "avxscan.targets.native": "libavxscan_unpack_native.so",
}

SOURCES = Path("avxsched/runtime")
BUILT = Path("avxsched/_built")
STARTER = "avxkit/start/starter.c"
COMPILER = shlex.split(os.environ.get("CC", "cc"))

MARKS = ["marks.c", "affinity.c", "adaptive.c", "settings.c", "files.c"]
RUNTIME = [*MARKS, "targets.c", "symbols.c", "calls.c", "trampoline.S"]

FLAGS = ["-O2", "-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Wno-unused-parameter"]
# runtime.h says why the runtime may neither touch vector registers nor call memcpy.
# For that reason too, CFLAGS is not passed on.
RUNTIME_FLAGS = [
    "-mgeneral-regs-only",
    "-fno-builtin",
    "-fPIC",
    "-fno-plt",
    "-fvisibility=hidden",
    "-fasynchronous-unwind-tables",
    "-fcf-protection",
]
LIBRARY_FLAGS = ["-shared", "-Wl,-soname,libavxsched.so,-z,now,-z,nodelete,-Bsymbolic", "-lgcc_s"]
OBJECT_FLAGS = [*RUNTIME_FLAGS, "-r", "-nostdlib"]
RECIPES = {
    "libavxsched.so": ([*RUNTIME, "loading.c"], RUNTIME_FLAGS + LIBRARY_FLAGS),
    "avxsched.o": ([*RUNTIME, "linked.c"], OBJECT_FLAGS),
    # A wheel is built once, for machines on both sides of glibc 2.34.
    "avxsched-old-glibc.o": ([*RUNTIME, "linked.c"], [*OBJECT_FLAGS, "-DOLD_GLIBC"]),
    "marked-loop": (["marked_loop.c"], ["-pthread"]),
}


class BuildRust(build_ext):
    def build_extensions(self) -> None:
        if not shutil.which("cargo"):
            raise SystemExit("avxkit needs Rust to build: see https://rustup.rs")
        target = Path(os.environ.get("CARGO_TARGET_DIR", "native/target")).absolute()
        # One run for all three keeps every core busy, and compiles what they share once.
        cargo = ["cargo", "build", "--release", "--locked", "--target-dir", target]
        subprocess.run(cargo, cwd="native", check=True)
        for module, library in RUST_MODULES.items():
            destination = Path(self.get_ext_fullpath(module))
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(target / "release" / library, destination)


class BuildRuntime(Command):
    description = "build the avxsched runtime"
    user_options: ClassVar = [("inplace", "i", "build into the source tree")]
    boolean_options: ClassVar = ["inplace"]

    def initialize_options(self) -> None:
        self.build_lib = ""
        self.inplace = self.editable_mode = False

    def finalize_options(self) -> None:
        self.build_lib = self.get_finalized_command("build_py").build_lib

    def run(self) -> None:
        folder = BUILT if self.inplace or self.editable_mode else self.build_lib / BUILT
        folder.mkdir(parents=True, exist_ok=True)
        for name, (sources, flags) in RECIPES.items():
            paths = [SOURCES / source for source in sources]
            subprocess.run([*COMPILER, *FLAGS, *paths, *flags, "-o", folder / name], check=True)

    def get_outputs(self) -> list[str]:
        return [str(self.build_lib / BUILT / name) for name in RECIPES]

    def get_output_mapping(self) -> dict[str, str]:
        return {output: str(BUILT / Path(output).name) for output in self.get_outputs()}


class BuildScripts(Command):
    description = "build avxprof and avxsched"
    user_options: ClassVar = [("build-dir=", "d", "where to put them")]

    def initialize_options(self) -> None:
        self.build_dir = self.executable = self.force = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def run(self) -> None:
        os.makedirs(self.build_dir, exist_ok=True)
        for name in ("avxprof", "avxsched"):
            options = [f'-DCOMMAND="{name}"', "-s", "-o", Path(self.build_dir, name)]
            subprocess.run([*COMPILER, *FLAGS, STARTER, *options], check=True)

    def get_source_files(self) -> list[str]:
        return [STARTER]


class Build(build):
    # Other machines can still scan x86-64 files and read profiles.
    sub_commands: ClassVar = [
        *build.sub_commands,
        ("build_runtime", lambda _: platform.machine() == "x86_64"),
    ]


setup(
    ext_modules=[Extension(module, [], py_limited_api=True) for module in RUST_MODULES],
    cmdclass={
        "build": Build,
        "build_ext": BuildRust,
        "build_runtime": BuildRuntime,
        "build_scripts": BuildScripts,
    },
    scripts=[STARTER],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
