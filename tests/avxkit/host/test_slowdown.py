import os
from dataclasses import replace

import pytest

from avxkit.host.frequencies import Frequencies
from avxkit.host.machine import Host
from avxkit.host.slowdown import SKYLAKE_SP, Slowdown, keep_slowdown, kept_slowdown, slowdown_of

SKYLAKE = Host("../web 1", "Xeon Gold", "GenuineIntel-6-55-4")
MEASURED = Slowdown("measured", Frequencies(3.0, 2.7, 2.4), 0.0011, 0.02)


def test_a_measurement_beats_the_table():
    assert slowdown_of(SKYLAKE, None) == SKYLAKE_SP
    assert keep_slowdown(SKYLAKE, MEASURED).is_relative_to(os.environ["XDG_STATE_HOME"])
    assert slowdown_of(SKYLAKE, kept_slowdown(SKYLAKE)) == MEASURED
    assert [MEASURED.drop(license) for license in range(3)] == pytest.approx([0, 0.1, 0.2])


def test_it_holds_for_one_host_with_one_cpu():
    keep_slowdown(SKYLAKE, MEASURED)
    assert kept_slowdown(replace(SKYLAKE, name="web2")) is None
    assert not slowdown_of(replace(SKYLAKE, cpu_id="AuthenticAMD-25-11-1"), None).drops
    assert kept_slowdown(replace(SKYLAKE, cpu_id="GenuineIntel-6-6A-6")) is None


def test_the_default_place_is_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert keep_slowdown(SKYLAKE, MEASURED).parent == tmp_path / ".local/state/avxkit"


@pytest.mark.parametrize(
    "text", ["", "[]", '{"ghz": "1,2,3"}', '{"ghz": "3,2,1", "recovery_us": NaN, "noise": 0}']
)
def test_a_damaged_file_is_named_and_ignored(capsys, text):
    path = keep_slowdown(SKYLAKE, MEASURED)
    path.write_text(text)
    assert kept_slowdown(SKYLAKE) is None
    assert str(path) in capsys.readouterr().err
