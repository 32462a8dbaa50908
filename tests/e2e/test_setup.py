"""What `make` says where Rust is missing or old."""

import shutil
import subprocess

import pytest

from fixtures.cache import CHECKOUT


@pytest.mark.parametrize(
    ("programs", "remedy"),
    [
        ({}, "apt-get install -y curl ca-certificates && curl "),
        ({"curl": "", "cargo": "cargo 1.85.0"}, "  curl "),
        ({"rustup": "", "cargo": "cargo 1.9.0"}, "  rustup toolchain install stable"),
        ({"cargo": "cargo 1.88.0 (873a06493 2025-05-10)"}, None),
        ({"cargo": "cargo 1.100.0-nightly"}, None),
    ],
)
def test_one_line_installs_rust(tmp_path, programs, remedy):
    for name in ("bash", "cut", "dirname", "sed", "sort"):
        (tmp_path / name).symlink_to(shutil.which(name))
    for name, version in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{version}'\n")
        (tmp_path / name).chmod(0o755)
    command = [CHECKOUT / "scripts/need-rust"]
    said = subprocess.run(command, env={"PATH": tmp_path}, capture_output=True, text=True)
    assert (said.returncode, said.stderr) == (2 if remedy else 0, "")
    assert remedy in said.stdout.splitlines()[-1] if remedy else said.stdout == ""
