"""`make demo`: all four commands on Debian's nginx, then on a patched build of it."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fixtures import nginx
from fixtures.cache import CHECKOUT
from scripts.demo import MARKED_PROFILE, wide_samples_by_cpu
from tests.commands import needs_cpu, needs_two_cpus, run

pytestmark = needs_cpu("avx2")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-m", "scripts.demo", folder]
    with open(folder / "output", "w") as output:
        status = subprocess.call(command, cwd=CHECKOUT, stdout=output, stderr=output)
    assert status == 0, (folder / "output").read_text()
    return folder


def marked_calls(patch):
    return re.findall(r"\+ +with_avx\(\);\n +n = (\w+)\(.*\n\+ +without_avx\(\);\n", patch)


def test_the_flame_graph_leads_from_nginx_into_wide_code(demo):
    titles = [node.text for node in ElementTree.parse(demo / "out.svg").iterfind(".//{*}title")]
    for name in ("ngx_ssl_write", "SSL_write", "sub_"):
        assert any(title.startswith(name) for title in titles), name
    folded = run("avxprof", "flame", "--format", "folded", cwd=demo).stdout
    wide_leaf = r"sub_[0-9a-f]+ in libcrypto\S+ \((ChaCha20|Poly1305)\?\) \[[yz]mm\] \d+$"
    assert re.search(rf";ngx_ssl_write;SSL_write;.*;{wide_leaf}", folded, re.MULTILINE)


def test_the_profile_nominates_openssl_calls_and_not_memcpy(demo):
    patch = (demo / "profile.patch").read_text()
    calls = marked_calls(patch)
    assert "SSL_write" in calls
    assert set(calls) <= set(nginx.PAPER_CALLS)
    assert "AVXSCHED_CALL(" not in patch.partition("--- /dev/null")[0]
    assert set(re.findall(r"^--- a/(.*)", patch, re.MULTILINE)) == {"src/event/ngx_event_openssl.c"}


def test_the_four_call_patch_only_adds_marks(demo):
    patch = (demo / "nginx.patch").read_text()
    # nginx 1.28 has a second handshake call, for QUIC.
    assert sorted(marked_calls(patch)) == sorted([*nginx.PAPER_CALLS, "SSL_do_handshake"])
    assert not re.search(r"^-(?!--)", patch, re.MULTILINE)


def test_the_patched_tree_built_with_warnings_as_errors(demo):
    assert "-Werror" in (demo / "nginx/objs/Makefile").read_text()
    assert b"avxsched_enter_v1" in (demo / "nginx/objs/nginx").read_bytes()


@needs_two_cpus
def test_marked_calls_run_wide_on_the_avx_core_only(demo):
    avx_cpu = sorted(os.sched_getaffinity(0))[1]
    topology = Path(f"/sys/devices/system/cpu/cpu{avx_cpu}/topology/thread_siblings_list")
    core = {int(cpu) for cpu in re.findall(r"\d+", topology.read_text())}
    counts = wide_samples_by_cpu(demo / MARKED_PROFILE)
    assert counts.total() >= 5
    assert set(counts) <= core


@needs_two_cpus
def test_it_ends_with_the_verdict_that_its_measurements_give(demo):
    output = (demo / "output").read_text()
    rows = re.findall(r"% +(better|worse|unclear) +(.*)", output)
    (marking,) = (verdict for verdict, prefix in rows if prefix.startswith("avxsched"))
    assert ("Why marking did not win" in output) == (marking != "better")
    any_better = any(verdict == "better" for verdict, _ in rows)
    assert output.splitlines()[-1].startswith("Use " if any_better else "Change nothing")


def test_it_fits_three_screens(demo):
    lines = (demo / "output").read_text().splitlines()
    assert sum(len(line) // 100 + 1 for line in lines) <= 120


def test_the_stripped_nginx_is_matched_to_the_source_by_names(demo):
    output = (demo / "output").read_text()
    assert re.search(r": wrap \(SSL_write in ngx_ssl_write; .*callee's names", output)
    assert "tight loop" not in output
    advice = output.partition("> ../profile.patch)")[2].partition("\n$ ")[0]
    assert all(name in advice for name in nginx.PAPER_CALLS)
    assert re.search(r"avxsched run --wrap \S*SSL_write\S* -- /usr/sbin/nginx$", output, re.M)


def test_the_load_generator_gives_nginx_no_site(tmp_path):
    site = nginx.make_site(tmp_path / "site")
    profile = tmp_path / "client.profile"
    with nginx.serving(site, site.command()):
        run("avxprof", "record", "-o", profile, "--", *site.load_command(1))
    result = run("annotate", nginx.copy_source(tmp_path / "source"), "-i", profile)
    assert result.stdout == ""
    assert re.search(r"wrk .*: this program is not built from this tree", result.stderr)


def test_nothing_is_left_running(demo):
    assert not (demo / "site/nginx.pid").exists()
