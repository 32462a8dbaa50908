"""Debian's nginx, marked with no source: by `avxsched run --wrap` and by `annotate --binary`."""

import os
import re
import subprocess

import pytest

from avxkit.host.processes import process_tree
from fixtures.nginx import PAPER_CALLS, SYSTEM_NGINX, make_site, serving
from tests.avxsched.programs import AVX_CPU, ON_TWO_CPUS, SCALAR_CPU
from tests.commands import BIN, needs_two_cpus, run, wait_until

pytestmark = needs_two_cpus


def wrapped_command(site):
    options = ("--backend", "affinity", "--avx-cpus", str(AVX_CPU), "--wrap", ",".join(PAPER_CALLS))
    return [BIN / "avxsched", "run", "--no-adaptive", *options, "--", *site.command()]


def copied_command(site):
    copy, before = site.folder / "nginx", SYSTEM_NGINX.read_bytes()
    run("annotate", "--binary", SYSTEM_NGINX, "-o", copy, *(f"--call={n}" for n in PAPER_CALLS))
    assert SYSTEM_NGINX.read_bytes() == before
    variables = ("AVXSCHED_BACKEND=affinity", f"AVXSCHED_AVX_CPUS={AVX_CPU}")
    return ["env", *variables, *site.command(copy)]


def only_worker(server):
    _, worker = process_tree(server.pid)
    return worker


def sample_stacks(site, worker):
    """(CPU, stack as perf prints it) for each sample that perf takes under load."""
    data = site.folder / "perf.data"
    # Newer kernels refuse an ordinary user who asks for kernel frames.
    stacks = "--call-graph dwarf,32768 --user-callchains"
    record = f"perf record -q -N -e cpu-clock -F 997 --sample-cpu {stacks}"
    load = ("wrk", "-t1", "-c4", "-d1s", site.url)
    subprocess.run([*record.split(), "-o", data, "-p", str(worker), "--", *load], check=True)
    script = ["perf", "script", "--no-inline", "-F", "cpu,ip,sym,dso", "-i", data]
    samples = re.findall(r"\[(\d+)\] *\n((?:\t.*\n)+)", subprocess.check_output(script, text=True))
    return [(int(cpu), stack) for cpu, stack in samples]


@pytest.mark.parametrize("make_command", [wrapped_command, copied_command])
def test_openssl_runs_on_the_avx_cpu_and_perf_unwinds_through_the_wrapper(tmp_path, make_command):
    # Long writes need few migrations, each of which is slow on a busy machine.
    site = make_site(tmp_path, workers=1, page_size=4 << 20, http="ssl_buffer_size 1m;")
    samples = []
    with serving(site, [*ON_TWO_CPUS, *make_command(site)]) as server:
        assert site.fetch() == site.page.read_bytes()
        worker = only_worker(server)

        def enough_writes():
            samples.extend(sample_stacks(site, worker))
            return sum(" SSL_write " in stack for _, stack in samples) > 20

        wait_until(enough_writes)
        wait_until(lambda: os.sched_getaffinity(worker) == {SCALAR_CPU, AVX_CPU})

    writes = [(cpu, stack) for cpu, stack in samples if " SSL_write " in stack]
    assert {cpu for cpu, _ in writes} == {AVX_CPU}
    whole = re.compile(
        r" SSL_write .*\n.* avxsched_wrapped_call .*\n.* ngx_ssl_write (?s:.*) main "
    )
    # Now and then the kernel copies only a part of the stack.
    assert sum(bool(whole.search(stack)) for _, stack in writes) > 0.8 * len(writes)
