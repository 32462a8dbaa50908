"""Names from separate debug files and debuginfod, and advice where there are none."""

import base64
import shutil
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import avxscan
from tests.avxscan.samples import SCALAR, ZMM, library, names, run_avxscan, scan_json


def split(path, functions, *flags):
    """A stripped library with a debuglink, and its debug file."""
    library(path, functions, *flags, hidden=True)
    debug = path.with_suffix(".debug")
    subprocess.run(["objcopy", "--only-keep-debug", path, debug], check=True)
    subprocess.run(["objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", path], check=True)
    return path, debug


def only_name(target, **options):
    (function,) = avxscan.scan(target, **options).functions
    return function.symbol


def move(file, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(file, destination)


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_a_debuglink_is_followed_only_to_the_same_build(tmp_path, build_id):
    flag = f"-Wl,--build-id={build_id}"
    stripped, debug = split(tmp_path / "libx.so", {"secret": ZMM}, flag)
    assert only_name(stripped) == "secret"
    move(debug, tmp_path / ".debug" / debug.name)
    assert only_name(stripped) == "secret"
    _, stale = split(tmp_path / "old/libx.so", {"stale": f"{ZMM}; nop"}, flag)
    stale.replace(tmp_path / ".debug" / debug.name)
    assert only_name(stripped) is None


def test_a_sysroot_has_its_own_debug_folder(tmp_path):
    _, debug = split(tmp_path / "libx.so", {"secret": ZMM}, "-Wl,--build-id=0xabcdef0123456789")
    move(debug, tmp_path / "usr/lib/debug/.build-id/ab/cdef0123456789.debug")
    assert only_name("/libx.so", sysroot=tmp_path) == "secret"


def test_a_debug_file_is_no_target(tmp_path):
    _, debug = split(tmp_path / "libx.so", {"secret": ZMM})
    assert "separate debug file" in run_avxscan(debug, status=2).stderr
    assert avxscan.scan(tmp_path).passed_over == {"a separate debug file": 1}


def test_advice_names_the_package_and_the_server(tmp_path):
    library(tmp_path / "usr/lib/libx.so.1", {"secret": ZMM}, "-s", hidden=True)
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/os-release").write_text('NAME="Ubuntu"\nID=ubuntu\n')
    advice = run_avxscan("--sysroot", tmp_path, "/usr/lib/libx.so.1").stderr
    assert "no symbol, in libx.so.1" in advice
    assert "DEBUGINFOD_URLS=https://debuginfod.ubuntu.com" in advice


class TestDebuginfod:
    BUILD_ID = "0123456789abcdef"

    @pytest.fixture
    def stripped(self, tmp_path):
        flag = f"-Wl,--build-id=0x{self.BUILD_ID}"
        stripped, debug = split(tmp_path / "libx.so", {"secret": ZMM}, flag)
        self.served = tmp_path / f"served/buildid/{self.BUILD_ID}/debuginfo"
        move(debug, self.served)
        return stripped

    @pytest.fixture
    def env(self, tmp_path):
        self.requests = requests = []

        class Handler(SimpleHTTPRequestHandler):
            def log_request(self, *_):
                requests.append(self.headers["Authorization"])

        handler = partial(Handler, directory=tmp_path / "served")
        with HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            url = f"http://127.0.0.1:{server.server_port}"
            yield {
                "DEBUGINFOD_URLS": f"{url}/has-nothing {url}/",
                "DEBUGINFOD_CACHE_PATH": tmp_path / "cache",
                "no_proxy": "*",
            }
            server.shutdown()

    def test_names_are_fetched_once(self, stripped, env):
        assert names(scan_json(stripped, env=env)) == ["secret"]
        assert names(scan_json(stripped, env=env)) == ["secret"]
        assert len(self.requests) == 2

    def test_disasm_finds_a_fetched_name(self, stripped, env):
        assert "vaddps" in run_avxscan(stripped, "--disasm", "secret", env=env).stdout

    def test_nothing_is_fetched_for_scalar_code(self, tmp_path, env):
        scan_json(library(tmp_path / "libx.so", {"plain": SCALAR}, "-s", hidden=True), env=env)
        assert self.requests == []

    def test_a_wrong_file_is_neither_used_nor_cached(self, stripped, env, tmp_path):
        split(tmp_path / "other.so", {"wrong": ZMM})[1].replace(self.served)
        result = run_avxscan(stripped, env=env)
        assert "no usable debug file" in result.stderr and "sub_" in result.stdout
        assert not any(path.is_file() for path in (tmp_path / "cache").rglob("*"))

    def test_the_size_limit(self, stripped, env):
        result = run_avxscan(stripped, env=env | {"DEBUGINFOD_MAXSIZE": 100})
        assert "DEBUGINFOD_MAXSIZE" in result.stderr and "sub_" in result.stdout

    def test_a_bad_setting_costs_only_the_names(self, stripped, env):
        result = run_avxscan(stripped, env=env | {"DEBUGINFOD_URLS": "no-scheme"})
        assert "Check DEBUGINFOD_URLS" in result.stderr and "sub_" in result.stdout

    def test_a_later_scan_tries_a_failed_server_again(self, stripped, monkeypatch, capfd):
        monkeypatch.setenv("DEBUGINFOD_URLS", "no-scheme")
        for _ in range(2):
            avxscan.scan(stripped)
            assert "Check DEBUGINFOD_URLS" in capfd.readouterr().err

    def test_a_password_goes_to_the_server(self, stripped, env):
        urls = env["DEBUGINFOD_URLS"].replace("//", "//me:p%40ss@")
        assert names(scan_json(stripped, env=env | {"DEBUGINFOD_URLS": urls})) == ["secret"]
        assert self.requests[-1] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"

    @pytest.mark.parametrize("start", ["http://me:hunter2@", "http://me:a/b@#hunter2@", "hunter2@"])
    def test_a_password_is_never_printed(self, stripped, env, start):
        urls = env["DEBUGINFOD_URLS"].replace("http://", start)
        result = run_avxscan(stripped, env=env | {"DEBUGINFOD_URLS": urls, "DEBUGINFOD_MAXSIZE": 9})
        assert "127.0.0.1" in result.stderr
        assert "hunter2" not in result.stderr + result.stdout
