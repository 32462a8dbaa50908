import click
import pytest

from avxkit.host.frequencies import PAPER_FREQUENCIES, parse_ghz


@pytest.mark.parametrize("text", ["2.8,2.4,1.9", " 2.80, 2.4, 1.9 GHz", str(PAPER_FREQUENCIES)])
def test_frequencies_are_indexed_by_license(text):
    assert tuple(parse_ghz(text)) == (2.8, 2.4, 1.9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2.8,2.4", "not L0,L1,L2"),
        ("2,8,2,4,1,9", "not L0,L1,L2"),
        ("2800,2400,1900", "outside"),
        ("nan,2,1", "outside"),
        ("2,1,0", "outside"),
        ("1.9,2.4,2.8", "rises"),
    ],
)
def test_bad_frequencies_are_refused_with_the_cause(text, cause):
    with pytest.raises(click.BadParameter, match=cause):
        parse_ghz(text)
