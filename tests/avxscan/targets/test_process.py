"""--pid scans what is mapped, whatever has happened to the files since."""

import os
import subprocess
from contextlib import contextmanager

import pytest

import avxscan
from tests.avxscan.samples import YMM, ZMM, library, names, program, run_avxscan, scan_json

HOST = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>

int main(int argc, char **argv) {
    if (!dlopen(argv[1], RTLD_NOW))
        return 1;
    if (argc > 2)
        mmap(0, 8192, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    puts("ready");
    fflush(stdout);
    return getchar() != EOF;
}
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return program(tmp_path_factory.mktemp("host") / "host", source=HOST)


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        yield process.pid


def test_a_plugin_and_its_library_are_seen(tmp_path, host):
    helper = library(tmp_path / "libhelper.so", {"helper": YMM})
    plugin = library(tmp_path / "my plugin.so", {"plugin": ZMM}, helper, "-Wl,-rpath,$ORIGIN")
    with running(host, plugin) as pid:
        document = scan_json("--pid", pid)
        alone = avxscan.scan(pid=pid, deps=False)
    needers = {entry["path"]: entry["needed_by"] for entry in document["objects"]}
    assert {"plugin", "helper"} <= set(names(document)) and not document["unscanned"]
    assert (needers[str(plugin)], needers[str(helper)]) == (None, str(plugin))
    assert [scanned.path for scanned in alone.objects] == [str(host)]


def test_a_replaced_file_is_never_taken_for_its_successor(tmp_path, host):
    plugin = library(tmp_path / "plugin.so", {"loaded": ZMM})
    with running(host, plugin) as pid:
        library(tmp_path / "next.so", {"successor": ZMM}).replace(plugin)
        scan = avxscan.scan(pid=pid)
        privileged = os.path.exists(next(os.scandir(f"/proc/{pid}/map_files")))
    found = [function.name for function in scan.functions if function.object == str(plugin)]
    assert (found, list(scan.unscanned)) == (
        (["loaded"], []) if privileged else ([], [str(plugin)])
    )


def test_a_deleted_program_is_scanned(tmp_path, host):
    copy = program(tmp_path / "copy", source=HOST)
    with running(copy, library(tmp_path / "plugin.so")) as pid:
        copy.unlink()
        assert avxscan.scan(pid=pid).objects[0].path == str(copy)


def test_another_mount_namespace(tmp_path, host):
    unshare = ["unshare", "--mount"] + ["--map-root-user"] * (os.geteuid() != 0)
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this machine does not let us create a mount namespace")
    outer = library(tmp_path / "outer/plugin.so", {"outer": ZMM})
    inner = library(tmp_path / "inner/plugin.so", {"inner": ZMM})
    script = 'mount --bind "$1" "$2" && exec "$3" "$2/plugin.so"'
    with running(*unshare, "sh", "-c", script, "sh", inner.parent, outer.parent, host) as pid:
        functions = avxscan.scan(pid=pid).functions
    assert [function.name for function in functions if function.object == str(outer)] == ["inner"]


def test_generated_code_keeps_the_gate_from_passing(tmp_path, host):
    with running(host, library(tmp_path / "plugin.so"), "jit") as pid:
        result = run_avxscan("--pid", pid, "--forbid", "avx512", status=2)
    assert "8 KiB of executable memory is in no file" in result.stderr


def test_no_such_process():
    assert "no process has the id" in run_avxscan("--pid", 2**22 + 1, status=2).stderr
