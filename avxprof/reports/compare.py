"""A comparison as a table or as JSON."""

import statistics
from collections.abc import Sequence

from avxkit.console.tables import lay_out
from avxkit.console.terminal import paragraph, printable
from avxkit.console.units import counted
from avxprof.measure.compare.comparison import Comparison
from avxprof.measure.compare.intervals import CONFIDENCE
from avxprof.measure.compare.rounds import Outcome


def as_text(comparison: Comparison) -> str:
    blocks = (
        *(_table(comparison) if comparison.outcomes[0].values else ()),
        *map(paragraph, comparison.remarks),
        # Not wrapped, so that the prefix can be copied.
        [printable(comparison.conclusion)],
    )
    return "\n\n".join("\n".join(block) for block in blocks)


def _table(comparison: Comparison) -> tuple[Sequence[str], Sequence[str]]:
    header = ("median", "change", f"{CONFIDENCE:.0%} interval", "verdict", "prefix")
    rows = [_row(comparison, outcome) for outcome in comparison.outcomes]
    direction = "higher" if comparison.higher_is_better else "lower"
    measured = "The metric" if comparison.metric else "Wall time"
    rounds = counted(len(comparison.outcomes[0].values), "round")
    caption = paragraph(f"{measured} in {rounds}; {direction} is better.")
    return lay_out([header, *rows], ">>><<"), caption


def as_json(comparison: Comparison) -> dict[str, object]:
    return {
        "schema": 1,
        "metric": comparison.metric,
        "higher_is_better": comparison.higher_is_better,
        "confidence": CONFIDENCE,
        "variants": [
            {
                "prefix": outcome.variant.prefix,
                "values": outcome.values,
                **outcome.change._asdict(),
                "verdict": outcome.verdict,
                "removed": trial.removed if (trial := comparison.trial_of(outcome)) else None,
            }
            for outcome in comparison.outcomes
        ],
        "use": comparison.best and comparison.best.variant.prefix,
        "remarks": comparison.remarks,
        "conclusion": comparison.conclusion,
    }


def progress_line(number: int, planned: str, values: Sequence[float], *, timed: bool) -> str:
    name = f"Round {number} of {planned}" if number else "Warm-up"
    return f"{name}: {', '.join(_value(value, timed=timed) for value in values)}"


def _row(comparison: Comparison, outcome: Outcome) -> tuple[str, ...]:
    median = _value(statistics.median(outcome.values), timed=not comparison.metric)
    if outcome.verdict == "base":
        return median, "", "", "base", "(none)"
    change, low, high = outcome.change
    trial = comparison.trial_of(outcome)
    checked = "" if not trial else ", wide code gone" if trial.removed else ", wide code still ran"
    interval = f"{low:+.1%} to {high:+.1%}"
    return median, f"{change:+.1%}", interval, outcome.verdict + checked, outcome.variant.prefix


def _value(value: float, *, timed: bool) -> str:
    return (f"{value:.0f}" if value >= 1000 else f"{value:#.4g}") + " s" * timed
