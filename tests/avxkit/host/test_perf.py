"""Ubuntu's perf wrapper, and advice for containers."""

import os

import pytest

from avxkit.console.errors import AvxkitError
from avxkit.host import perf

WRAPPER = """#!/bin/bash
[ -f "/usr/lib/linux-tools/$(uname -r)/perf" ] || echo "WARNING: perf not found for kernel" >&2
exit 2
"""


def script(path, text):
    path.parent.mkdir(parents=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """An Ubuntu with the wrapper alone. The result installs the perf of a kernel release."""
    script(tmp_path / "bin/perf", WRAPPER)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(perf, "_UBUNTU_TOOLS", tmp_path / "tools")
    return lambda release: script(
        tmp_path / "tools" / release / "perf", f"#!/bin/sh\necho {release}"
    )


def test_the_newest_real_perf_is_run_unless_the_kernel_has_its_own(install):
    for release in ("6.8.0-9-generic", "6.11.0-8-generic", "5.15.0-100-generic"):
        install(release)
    assert perf.run_perf("version").stdout == "6.11.0-8-generic\n"
    install("99.0.0-1-generic")
    install(os.uname().release)
    assert perf.run_perf("version").stdout == f"{os.uname().release}\n"


def test_a_wrapper_alone_gets_a_package_that_exists_for_every_kernel(install):
    with pytest.raises(AvxkitError, match="`apt install linux-tools-generic`"):
        perf.run_perf("version")


@pytest.mark.parametrize(("level", "needs_more"), [(2, False), (3, True), (4, True)])
def test_perfmon_is_not_enough_at_debians_and_ubuntus_levels(monkeypatch, level, needs_more):
    monkeypatch.setattr(perf, "paranoid_level", lambda: level)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    advice = str(perf.perf_failure("No permission to enable cpu-clock event."))
    assert "--cap-add PERFMON" in advice
    assert ("SYS_ADMIN" in advice) == ("perf_event_paranoid=2" in advice) == needs_more
