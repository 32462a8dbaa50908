"""Bad, oversized and interrupted input: a clear error, little memory, and nothing left behind."""

import os
import resource
import signal
import socket
import struct
import subprocess
import zipfile

import pytest

import avxscan
from tests.avxscan.samples import ZMM, library
from tests.commands import BIN, run

HUGE = 3 << 30


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return library(tmp_path_factory.mktemp("wide") / "libwide.so", {"wide": ZMM})


@pytest.mark.parametrize(
    "target", ["", "a\0b", "\ud800", "x" * 5000, "/dev/null", "/proc/self/mem", b"no", None, 3, []]
)
def test_scan_refuses_a_bad_target(target):
    with pytest.raises(avxscan.AvxkitError):
        avxscan.scan(target)


@pytest.mark.parametrize("pid", [None, 0, -1, 1 << 99, 10**300, "self", 1.5])
def test_scan_refuses_a_bad_pid(pid):
    with pytest.raises(avxscan.AvxkitError):
        avxscan.scan(pid=pid)


@pytest.mark.parametrize("sysroot", ["/dev/null", "a\0b", 3])
def test_scan_refuses_a_bad_sysroot(wide, sysroot):
    with pytest.raises(avxscan.AvxkitError):
        avxscan.scan(wide, sysroot=sysroot)


def refusal(*arguments):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (200 << 20, 200 << 20))

    return run("avxscan", *arguments, status=2, preexec_fn=cap_memory).stderr


@pytest.mark.parametrize(("option", "limit"), [("--allow", 16), ("--baseline", 256)])
def test_oversized_text_is_refused_in_little_memory(tmp_path, wide, option, limit):
    (tmp_path / "big.json").touch()
    os.truncate(tmp_path / "big.json", HUGE)
    for source in (tmp_path / "big.json", "/dev/zero"):
        assert f"{limit} MiB limit" in refusal(wide, "--forbid=zmm", option, source)


def test_a_wheel_with_an_oversized_list_is_refused_in_little_memory(tmp_path):
    with open(tmp_path / "big.whl", "wb") as wheel:
        wheel.seek(HUGE)
        wheel.write(struct.pack("<4s4xHHIIH", b"PK\5\6", 1, 1, HUGE, 0, 0))
    assert "128 MiB limit" in refusal(tmp_path / "big.whl")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_scratch_folder(tmp_path, stop):
    nameless = library(tmp_path / "ext.so", {"wide": ZMM}, "-s", "-Wl,--build-id", hidden=True)
    with zipfile.ZipFile(tmp_path / "p.whl", "w") as wheel:
        wheel.write(nameless, "ext.so")
    (scratch := tmp_path / "scratch").mkdir()
    # A server that never answers holds the scan still while the wheel is unpacked.
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        env = os.environ | {
            "TMPDIR": str(scratch),
            "DEBUGINFOD_URLS": f"http://127.0.0.1:{server.getsockname()[1]}",
            "DEBUGINFOD_CACHE_PATH": str(tmp_path / "cache"),
            "no_proxy": "*",
        }
        with (
            subprocess.Popen(
                [BIN / "avxscan", tmp_path / "p.whl"],
                env=env,
                preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL),
            ) as scan,
            server.accept()[0],
        ):
            assert any(scratch.iterdir())
            scan.send_signal(stop)
            assert scan.wait() == -stop
    assert not any(scratch.iterdir())
