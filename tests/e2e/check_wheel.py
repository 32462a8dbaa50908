"""The wheel in dist/, installed away from the checkout with no compiler: `make test-wheel`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from avxkit.host.perf import find_perf
from fixtures.cache import CHECKOUT
from fixtures.debian import NoSuite
from fixtures.guest.disk import build_disk
from fixtures.guest.kernel import fetch_kernel
from fixtures.guest.machine import booted
from fixtures.toolchain import build
from tests.commands import needs_cpu, needs_two_cpus, run
from tests.guest.control import Scheduler

(WHEEL,) = CHECKOUT.glob("dist/*.whl")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [folder / "bin/pip", "install", "-q", "--only-binary=:all:", WHEEL]
    subprocess.run(install, env=os.environ | {"PATH": str(folder / "bin")}, check=True)
    (folder / "bin/perf").symlink_to(find_perf())
    return folder


def test_one_abi3_wheel_for_glibc_2_28_and_an_sdist():
    assert WHEEL.name.endswith("-cp310-abi3-manylinux_2_28_x86_64.whl")
    assert len(list(CHECKOUT.glob("dist/*.tar.gz"))) == 1
    shown = " ".join(run("auditwheel", "show", WHEEL).stdout.split())
    assert int(re.search(r'following platform tag: "manylinux_2_(\d+)_x86_64"', shown)[1]) <= 28


def test_its_own_code_runs_on_any_x86_64():
    gate = "--max-level", "x86-64-v1", "--unguarded", "--format", "json"
    names = {
        Path(o["path"]).name for o in json.loads(run("avxscan", WHEEL, *gate).stdout)["objects"]
    }
    assert {"avxsched-loader", "libavxsched.so", "native.abi3.so"} <= names


@needs_cpu("fma")
@needs_two_cpus
def test_the_four_steps(prefix, tmp_path):
    def shell(line):
        environment = {"PATH": str(prefix / "bin"), "HOME": str(tmp_path)}
        result = subprocess.run(
            line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    source = tmp_path / "service.c"
    source.write_bytes((CHECKOUT / "examples/service.c").read_bytes())
    build(tmp_path / "service", source, "-O2", "-g")
    assert " score " in shell("avxscan --no-deps service")
    assert "score" in shell("avxprof record -- ./service && avxprof flame")
    assert "Wrapped 1 call" in shell("annotate --apply --ghz 2.8,2.4,1.9")
    build(tmp_path / "marked", source, "-O2")
    assert "affinity backend" in shell("avxsched run -- ./marked")
    runtime = shell("avxsched --runtime-object").strip()
    build(tmp_path / "linked", source, runtime, "-O2", "-static")
    assert shell("AVXSCHED_AVX_CPUS=0 ./linked") == shell("./service")


def test_its_runtime_leaves_the_vector_registers_of_a_wrapped_call_alone(prefix):
    (runtime,) = prefix.glob("lib/*/site-packages/avxsched/_built/libavxsched.so")
    listing = subprocess.check_output(["objdump", "-d", runtime], text=True)
    assert "<avxsched_enter_v1" in listing
    assert not re.search("%[xyz]mm", listing)


def test_manuals_and_completion_are_installed(prefix):
    for path in ("man/man1/avxprof-record.1", "zsh/site-functions/_avxscan"):
        assert (prefix / "share" / path).read_text() == (
            Path(sys.prefix) / "share" / path
        ).read_text()


def test_its_scheduler_is_found_and_loads(prefix, tmp_path):
    (loader,) = prefix.glob("lib/*/site-packages/avxsched/_built/avxsched-loader")
    find = "from avxsched.scheduler.loader import find_loader; print(find_loader())"
    found = subprocess.check_output([prefix / "bin/python", "-c", find], cwd="/", env={}, text=True)
    assert found.strip() == str(loader)
    try:
        kernel = fetch_kernel("oldest")
    except NoSuite as reason:
        pytest.skip(str(reason))
    build_disk(tmp_path / "disk.img", [loader])
    with booted(kernel, tmp_path / "disk.img", tmp_path) as guest:
        scheduler = Scheduler(guest)
        with scheduler.running("--avx-cpus", "2"):
            assert scheduler.snapshot().avx_cpus == {2, 3}
