import pytest
from hypothesis import given
from hypothesis import strategies as st

from avxkit.console.errors import AvxkitError
from avxkit.host.cpus import format_cpus, parse_cpus
from avxsched.backends import choose_avx_cpus, choose_backend


@pytest.fixture
def smt_machine(tmp_path, monkeypatch):
    """Makes a machine of two-thread cores, numbered as Linux numbers Intel's. Returns its CPUs."""

    def make(cores):
        for cpu in range(2 * cores):
            topology = tmp_path / f"cpu{cpu}/topology"
            topology.mkdir(parents=True)
            (topology / "thread_siblings_list").write_text(f"{cpu % cores},{cpu % cores + cores}\n")
        (tmp_path / "online").write_text(f"0-{2 * cores - 1}\n")
        monkeypatch.setattr("avxkit.host.cpus.SYSFS_CPUS", tmp_path)
        monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(2 * cores)))
        return frozenset(range(2 * cores))

    return make


@given(st.frozensets(st.integers(0, 40), min_size=1))
def test_a_formatted_list_reads_back(cpus):
    assert parse_cpus(format_cpus(cpus)) == cpus


def test_lists_are_written_as_the_kernel_writes_them():
    assert format_cpus(parse_cpus(" 7, 0 - 2,1,9-10\r\n")) == "0-2,7,9-10"


@pytest.mark.parametrize("text", ["", "x", "1,", "-1", "3-1", "1 2", "0-999999999", "9" * 5000])
def test_bad_lists_are_refused(text):
    with pytest.raises(ValueError, match=r"CPU|backwards"):
        parse_cpus(text)


def test_the_default_is_the_papers_two_cores_of_twelve(smt_machine):
    assert choose_avx_cpus(None, smt_machine(12)) == {10, 11, 22, 23}


def test_siblings_are_added_and_named(smt_machine, capsys):
    assert choose_avx_cpus(frozenset({3}), smt_machine(4)) == {3, 7}
    assert "CPU 7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cpus", "cause"), [({9}, "choose among 0-3"), ({0, 1}, "no core is left")]
)
def test_unusable_choices_are_refused(smt_machine, cpus, cause):
    with pytest.raises(AvxkitError, match=cause):
        choose_avx_cpus(frozenset(cpus), smt_machine(2))


def test_affinity_takes_half_a_core_as_given_and_warns(smt_machine, capsys):
    smt_machine(1)
    assert choose_backend("affinity", frozenset({1})).avx_cpus == {1}
    assert "scalar work on CPU 0 will share a core" in capsys.readouterr().err
