"""`report --format prometheus`, through promtool, node_exporter and Prometheus on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from avxprof.profile.model import ClockTrace
from fixtures.cache import CHECKOUT, cached
from fixtures.debian import NoSuite, PrivateApt
from fixtures.profiling import build_sipping
from tests.avxprof.constructed import (
    CHACHA,
    MAIN,
    PARSE,
    SERVER,
    profile,
    sample,
    saved,
    with_bursts,
)
from tests.avxprof.in_process import avxprof
from tests.commands import needs_cpu, wait_until

UNITS = CHECKOUT / "examples/systemd"


@pytest.fixture(scope="module")
def programs():
    """Unpacked and not installed, since the packages start servers that listen everywhere."""

    def fetch(folder):
        with tempfile.TemporaryDirectory() as scratch:
            apt = PrivateApt(Path(scratch), "bookworm")
            files = apt.unpack("prometheus", "prometheus-node-exporter")
            shutil.copytree(files / "usr/bin", folder, dirs_exist_ok=True)

    try:
        return cached("prometheus", fetch)
    except NoSuite as reason:
        pytest.skip(str(reason))


def metrics(programs, path):
    text = avxprof("report", "-i", path, "--format", "prometheus").stdout
    subprocess.run([programs / "promtool", "check", "metrics"], input=text, text=True, check=True)
    return {name: float(value) for name, value in re.findall(r"^(avxprof\S+) (\S+)$", text, re.M)}


def test_the_values_and_that_no_label_comes_from_the_workload(programs, tmp_path):
    process = replace(SERVER, name='evil"\n')
    samples = profile(
        sample(MAIN, CHACHA, count=25, process=process),
        sample(MAIN, PARSE, count=75),
        sample(MAIN, CHACHA, event="bursts", weight=500),
    )
    trace = ClockTrace("probe", [0] * 60, range(60), [2.4, 2.8] * 30, [1000, 5_000_000] * 30)
    found = metrics(programs, saved(tmp_path, replace(with_bursts(samples, 0.7), clock=trace)))
    expected = {
        'avxprof_time_ratio{class="zmm"}': 0.25,
        'avxprof_verdict{answer="costs"}': 1,
        "avxprof_exposed_time_ratio": 0.7,
        "avxprof_estimated_loss_ratio": 0.1,
        "avxprof_burst_rate_hertz": 500,
        'avxprof_frequency_hertz{when="after_wide"}': 2.4e9,
        'avxprof_frequency_hertz{when="otherwise"}': 2.8e9,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert not re.search("evil|sub_1000|web1", "".join(found))


def test_what_was_not_recorded_is_no_zero(programs, tmp_path):
    found = metrics(programs, saved(tmp_path, profile(sample(MAIN, CHACHA))))
    assert found['avxprof_verdict{answer="unknown"}'] == 1
    assert not re.search("exposed|loss|frequency|cycles", "".join(found))
    counted = metrics(programs, CHECKOUT / "fixtures/profiling/version-1.avxprof")
    assert "avxprof_simulated" in counted


def test_the_units_are_valid():
    command = ["systemd-analyze", "verify", *(f"avxprof@dbus.{k}" for k in ("service", "timer"))]
    environment = os.environ | {"SYSTEMD_UNIT_PATH": f"{UNITS}:"}
    said = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "avxprof@" not in said.stdout + said.stderr


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def started(stack, *command):
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    return process


def query(address, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://{address}/api/v1/query?query={name}") as reply:
        return [float(row["value"][1]) for row in json.load(reply)["data"]["result"]]


@needs_cpu("fma")
def test_the_units_commands_reach_prometheus(programs, tmp_path):
    exporter, server = free_address(), free_address()
    job = {"job_name": "node", "scrape_interval": "1s", "static_configs": [{"targets": [exporter]}]}
    (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job]}))
    with ExitStack() as stack:
        started(
            stack,
            programs / "prometheus-node-exporter",
            f"--web.listen-address={exporter}",
            "--collector.disable-defaults",
            "--collector.textfile",
            f"--collector.textfile.directory={tmp_path}",
        )
        started(
            stack,
            programs / "prometheus",
            f"--web.listen-address={server}",
            f"--config.file={tmp_path}/config",
            f"--storage.tsdb.path={tmp_path}/data",
        )
        service = started(stack, build_sipping(tmp_path / "sipping"), "400", "60")
        # The service is ours and not systemd's.
        (tmp_path / "systemctl").write_text(f"#!/bin/sh\necho {service.pid}\n")
        (tmp_path / "systemctl").chmod(0o755)
        unit = (UNITS / "avxprof@.service").read_text().replace("--duration 10", "--duration 4")
        script = "\n".join(re.findall(r"^ExecStart\w*=(.*)", unit.replace("$$", "$"), re.M))
        variables = {"TEXTFILES": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | variables, check=True)
        written = metrics(programs, tmp_path / "avxprof.profile")
        assert wait_until(lambda: query(server, "avxprof_samples")) == [written["avxprof_samples"]]
        assert sum(query(server, "avxprof_time_ratio")) == pytest.approx(1)
        assert query(server, "node_textfile_scrape_error") == [0]
