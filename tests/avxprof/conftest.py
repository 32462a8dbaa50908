import pytest

from fixtures.profiling import build_workload
from fixtures.profiling.newer_perf import newer_perf


@pytest.fixture(scope="session")
def workload(tmp_path_factory):
    return build_workload(tmp_path_factory.mktemp("workload") / "workload")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Away from the user's own cache of binaries, ~/.debug.
    if request.path.parent.name in ("recording", "importing"):
        monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(params=["system perf", "newer perf"])
def each_perf(request, monkeypatch):
    if request.param == "newer perf":
        monkeypatch.setenv("PATH", str(newer_perf().parent), prepend=":")
