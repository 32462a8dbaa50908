"""One guest for all these tests. AVXKIT_GUEST_KERNEL picks its kernel, as for `fetch_kernel`."""

import os
import subprocess

import pytest

from avxsched.scheduler.loader import BUILT_IN_CHECKOUT
from fixtures.cache import CHECKOUT
from fixtures.debian import NoSuite
from fixtures.guest.disk import build_disk
from fixtures.guest.kernel import fetch_kernel
from fixtures.guest.machine import booted
from tests.guest.control import Scheduler
from tests.guest.workloads import Workloads


def pytest_collection_modifyitems(items):
    """Starting the scheduler takes seconds, so the tests that share the usual one go first."""
    places = [n for n, item in enumerate(items) if item.path.parent.name == "guest"]
    ordered = sorted((items[n] for n in places), key=lambda i: "specialized" not in i.fixturenames)
    for place, item in zip(places, ordered, strict=True):
        items[place] = item


@pytest.fixture(scope="session")
def boot(tmp_path_factory):
    """Boots a kernel on four CPUs: 0-1 and 2-3 are the SMT siblings of two cores."""
    disk = tmp_path_factory.mktemp("disk") / "disk.img"

    def boot(version):
        try:
            kernel = fetch_kernel(version)
        except NoSuite as reason:
            pytest.skip(str(reason))
        if not disk.exists():
            subprocess.run(["make", "-s", "-C", CHECKOUT / "avxsched/scheduler"], check=True)
            build_disk(disk, [BUILT_IN_CHECKOUT])
        return booted(kernel, disk, tmp_path_factory.mktemp("guest"))

    yield boot
    disk.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def guest(boot):
    """No scheduler is promised."""
    with boot(os.environ.get("AVXKIT_GUEST_KERNEL", "oldest")) as machine:
        yield machine


@pytest.fixture(scope="session")
def scheduler(guest):
    """Starts and stops the scheduler. It stays loaded from test to test, to save time."""
    return Scheduler(guest)


@pytest.fixture
def specialized(scheduler):
    """The scheduler, with AVX CPUs 2-3. The test fails if the kernel ejects it."""
    with scheduler.running("--avx-cpus", "2"):
        yield scheduler


@pytest.fixture(scope="session")
def workloads(guest, tmp_path_factory):
    return Workloads(guest, tmp_path_factory.mktemp("programs"))
