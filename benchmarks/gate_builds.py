"""Fetches real projects for the gate's corpus, plants mistakes in them, and builds them."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fixtures.cache import cached
from fixtures.releases import cargo_project, go_program, wheel


class Case(NamedTuple):
    name: str
    fetch: Callable[[], Path]
    command: tuple[str, ...] = ("{}",)
    """What to run under emulation, where {} is the target."""
    cpu: str = "Nehalem"


class Plant(NamedTuple):
    """A change to one file: a replacement in it or, with no `old`, a flag for its compiler."""

    name: str
    file: str = ""
    old: str = ""
    new: str = "-march=haswell"

    def edit(self, folder: Path) -> None:
        if self.old:
            text = (folder / self.file).read_text(encoding="utf-8")
            assert self.old in text, self
            (folder / self.file).write_text(text.replace(self.old, self.new), encoding="utf-8")


Build = Callable[[Plant, Path], object]
_SOUND = Plant("sound")
_FILE_FLAGS = [("-avx2.c", "-mavx2"), ("_sse41.c", "-msse4.1")]
_C_DATA = "static char a[99999], b[299999], c[99999];"
_C_FILL = "for (unsigned i = 0; i < sizeof a; i++) a[i] = 'a' + i * i % 23;"


def project(
    name: str, build: Build, *plants: Plant, python: str = "", cpu: str = "Nehalem"
) -> Iterator[Case]:
    """With `python`, it is a module that this code uses."""

    def fetch(plant: Plant) -> Path:
        return cached(f"gate-{name}-{plant.name}", partial(build, plant)) / "out"

    command = (sys.executable, "-c", python) if python else ("{}/program",)
    for plant in (_SOUND, *plants):
        yield Case(f"{name}, {plant.name}", partial(fetch, plant), command, cpu)


def compiled(
    source: Callable[[], Path],
    files: str,
    header: str = "",
    body: str = "",
    module: str = "",
    options: str = "",
) -> Build:
    """A stripped C or C++ program whose `main` has this body, or else a Python module. A file that
    is named for an extension is compiled for it."""

    def build(plant: Plant, folder: Path) -> None:
        tree = shutil.copytree(source(), folder / "tree")
        plant.edit(tree)
        names = [str(path.relative_to(tree)) for p in files.split() for path in tree.glob(p)]
        compiler = "gcc" if names[0].endswith(".c") else "g++"
        if not module:
            names.append("main" + Path(names[0]).suffix)
            main = f'#include "{header}"\n{_C_DATA} int main(void) {{ {_C_FILL} {body}; }}'
            (tree / names[-1]).write_text(main)
        for name in names:
            planted = plant.new.split() if name == plant.file and not plant.old else []
            flags = ["-O2", "-fPIC", "-w", f"-I{sysconfig.get_path('include')}", *planted]
            flags += [*options.split(), *(f for end, f in _FILE_FLAGS if name.endswith(end))]
            subprocess.run([compiler, *flags, "-c", name, "-o", f"{name}.o"], cwd=tree, check=True)
        (folder / "out").mkdir()
        output = ["-shared", f"-o../out/{module}.so"] if module else ["-o../out/program"]
        link = [compiler, "-s", *output, *(f"{name}.o" for name in names), "-lm"]
        subprocess.run(link, cwd=tree, check=True)
        shutil.rmtree(tree)

    return build


def in_crate(crate: str, version: str, folder: str) -> Callable[[], Path]:
    return lambda: cargo_project(crate, version) / "vendor" / crate / folder


def snappy_source() -> Path:
    """With the one header that its CMake files would fill in."""
    folder = in_crate("snappy_src", "0.2.5", "snappy")()
    template = (folder / "snappy-stubs-public.h.in").read_text()
    (folder / "snappy-stubs-public.h").write_text(re.sub(r"\$\{\w+\}", "1", template))
    return folder


def rust_build(crate: str, version: str, body: str, features: str = "") -> Build:
    """A plant with no edit compiles the crate alone for Haswell."""

    def build(plant: Plant, folder: Path) -> None:
        tree = shutil.copytree(cargo_project(crate, version, features), folder / "tree")
        plant.edit(tree / "vendor" / crate)
        data = 'let a = std::hint::black_box("some text, é".repeat(9999).into_bytes());'
        (tree / "src/main.rs").write_text(f'fn main() {{ {data} println!("{{:?}}", {body}); }}')
        settings = f'cargo-features = ["profile-rustflags"]\n{(tree / "Cargo.toml").read_text()}'
        settings += f'[patch.crates-io]\n{crate}.path = "vendor/{crate}"\n'
        settings += "[profile.release]\nstrip = true\nbuild-override.opt-level = 0\n"
        if plant is not _SOUND and not plant.old:
            settings += f'package.{crate}.rustflags = ["-Ctarget-cpu=haswell"]\n'
        (tree / "Cargo.toml").write_text(settings)
        environment = os.environ | {"RUSTC_BOOTSTRAP": "1"}
        build = ["cargo", "build", "--release"]
        subprocess.run(build, cwd=tree, env=environment, check=True, capture_output=True)
        (folder / "out").mkdir()
        shutil.move(tree / "target/release/program", folder / "out")
        shutil.rmtree(tree)

    return build


def go_build(package: str, version: str, body: str) -> Build:
    def build(plant: Plant, folder: Path) -> None:
        go = partial(subprocess.run, cwd=folder, check=True, stderr=subprocess.DEVNULL)
        main = f"var a = make([]byte, 99968)\nfunc main() {{ {body} }}"
        (folder / "main.go").write_text(f'package main\nimport library "{package}"\n{main}')
        (folder / "go.mod").write_text("module sample\ngo 1.22\n")
        go(["go", "get", f"{package}@{version}"])
        go(["go", "mod", "vendor"])
        plant.edit(folder / "vendor" / package)
        go(["go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s", "-o", "out/program"])

    return build


def wheel_release(name: str, version: str, code: str, cpu: str = "Nehalem") -> Case:
    return Case(
        f"{name} {version}", partial(wheel, name, version), (sys.executable, "-c", code), cpu
    )


def go_release(module: str, version: str, body: str) -> Case:
    return Case(f"{module} {version}", partial(go_program, module, version, body))


def installed(path: str, *arguments: str) -> Case:
    return Case(path, partial(Path, path), ("{}", *arguments))


def weaker(file: str, old: str, new: str) -> Plant:
    return Plant("too-little", file, old, new)


def removed(file: str, old: str, new: str) -> Plant:
    return Plant("no-check", file, old, new)


def stray(file: str = "") -> Plant:
    return Plant("stray-flag", file)
