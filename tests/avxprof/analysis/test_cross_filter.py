import pytest
from hypothesis import given
from hypothesis import strategies as st

from avxkit.console.errors import AvxkitError
from avxprof.analysis.amounts import Amount, total
from avxprof.analysis.cross_filter import CrossFilter
from avxprof.analysis.event_meanings import choose_event
from tests.avxprof.constructed import CHACHA, KERNEL, MAIN, MEMMOVE, PARSE, WRITE, profile, sample


def kept_leaves(constructed, filtered):
    return {constructed.stacks[stack].frames[0].function for stack, _ in filtered.kept}


def test_late_throttle_samples_go_and_true_ones_stay():
    constructed = profile(
        sample(MAIN, WRITE, CHACHA, event="throttle", count=30, weight=10),
        sample(MAIN, MEMMOVE, event="throttle", count=5, weight=10),
        sample(MAIN, KERNEL, event="throttle", count=5, weight=10),
        sample(MAIN, WRITE, event="throttle", count=20, weight=10),
        sample(MAIN, PARSE, event="throttle", count=10, weight=40),
    )
    filtered = CrossFilter(constructed, "throttle")
    assert kept_leaves(constructed, filtered) == {CHACHA, MEMMOVE}
    assert (total(filtered.hidden.values()), filtered.whole) == (Amount(35, 650), Amount(70, 1000))
    assert "60.0% scalar code (false positives), 5.0% unscanned kernel code." in filtered.summary
    with_unscanned = CrossFilter(constructed, "throttle", "unscanned")
    assert kept_leaves(constructed, with_unscanned) == {CHACHA, MEMMOVE, KERNEL}


def test_only_the_leaf_decides():
    constructed = profile(sample(MAIN, CHACHA, PARSE), sample(MAIN, CHACHA, code_class="scalar"))
    assert not CrossFilter(constructed, "time").kept


def test_scalar_code_at_a_lowered_license_is_called_the_victim():
    assert "victims" in CrossFilter(profile(sample(PARSE, event="lvl2")), "lvl2").summary


@given(
    st.lists(
        st.tuples(st.sampled_from([CHACHA, MEMMOVE, PARSE, KERNEL]), st.integers(0, 10**9)),
        min_size=1,
    ),
    st.sampled_from([("wide", {PARSE, KERNEL}), ("unscanned", {PARSE}), ("all", set())]),
)
def test_the_totals_add_up(leaves, choice):
    keep, hidden_leaves = choice
    constructed = profile(*(sample(MAIN, leaf, weight=weight) for leaf, weight in leaves))
    filtered = CrossFilter(constructed, "time", keep)
    hidden = total(filtered.hidden.values())
    whole = Amount(len(leaves), sum(weight for _, weight in leaves))
    assert total([*filtered.kept.values(), hidden]) == filtered.whole == whole
    assert hidden.weight == sum(w for leaf, w in leaves if leaf in hidden_leaves)


@pytest.mark.parametrize(
    ("counts", "chosen"),
    [
        ({"time": 1, "lvl1": 1, "lvl2": 1, "throttle": 1}, "throttle"),
        ({"time": 1, "lvl1": 1, "lvl2": 1, "throttle": 0}, "lvl2"),
        ({"time": 1, "lvl1": 1, "lvl2": 0}, "lvl1"),
        ({"lvl0": 1, "time": 1, "lvl1": 0}, "time"),
        ({"branches": 0, "cycles": 1}, "cycles"),
    ],
)
def test_the_default_event(counts, chosen):
    samples = (sample(MAIN, event=event, count=count) for event, count in counts.items())
    assert choose_event(profile(*samples)) == chosen


def test_an_unknown_event_lists_the_known_ones():
    with pytest.raises(AvxkitError, match="Choose one of: time"):
        choose_event(profile(sample(MAIN)), "throttle")
