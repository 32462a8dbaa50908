"""The cost model, on the figures of Gottschlag and Bellosa's nginx."""

import math

import pytest

from annotate.cost import CostModel
from avxkit.host.frequencies import PAPER_FREQUENCIES, Frequencies

# Two type changes make a pair.
PAPER_RATE = 55_000 / 2
ALL_L1, ALL_L2 = (0, 1, 0), (0, 0, 1)


def paper(pair_seconds, ghz=PAPER_FREQUENCIES):
    """Twelve busy cores, of which the marked calls nearly fill two."""
    return CostModel(ghz, pair_seconds, busy=12, outside=10.5)


@pytest.mark.parametrize("licenses", [ALL_L1, (0, 3, 2), ALL_L2])
@pytest.mark.parametrize("rate", [PAPER_RATE, 2 * PAPER_RATE])
def test_yes_at_450_ns_and_no_at_50_us(licenses, rate):
    slowdown = paper(450e-9).slowdown(licenses)
    assert paper(450e-9).net_gain(slowdown, rate) > 0 > paper(50e-6).net_gain(slowdown, rate)


def test_the_measured_gain_lies_between_those_for_the_two_licenses():
    model = paper(450e-9)
    least, most = (model.net_gain(model.slowdown(each), PAPER_RATE) for each in (ALL_L1, ALL_L2))
    assert least < 0.112 - 0.032 < most
    assert model.avx_cores(PAPER_RATE) == 2


@pytest.mark.parametrize("pair_seconds", [450e-9, 4e-6, 50e-6])
def test_the_gain_changes_sign_at_the_break_even_rate(pair_seconds):
    model = paper(pair_seconds)
    rate = model.break_even_rate(0.25)
    assert model.net_gain(0.25, rate * 0.99) > 0 > model.net_gain(0.25, rate * 1.01)


def test_at_high_rates_break_even_is_the_whole_gain_over_the_pair_cost():
    expected = 0.5 * (1 - 2.4 / 2.8) * 10.5 / 450e-9
    model = paper(450e-9)
    assert math.isclose(model.break_even_rate(model.slowdown(ALL_L1)), expected, rel_tol=1e-6)


@pytest.mark.parametrize(
    ("model", "licenses"),
    [
        (paper(450e-9), (1, 0, 0)),
        (paper(450e-9, Frequencies(3.0, 3.0, 3.0)), ALL_L2),
        (paper(1e-3), ALL_L2),
        (CostModel(PAPER_FREQUENCIES, 450e-9, busy=4, outside=0), ALL_L2),
    ],
    ids=["light code", "no penalty", "marks cost more than the slowdown", "no scalar work"],
)
def test_never_pays(model, licenses):
    assert model.break_even_rate(model.slowdown(licenses)) == 0
