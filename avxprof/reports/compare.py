"""A comparison as a table or as JSON."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from avxkit.console.tables import lay_out
from avxkit.console.terminal import paragraph, printable
from avxkit.console.units import counted
from avxprof.measure.compare.intervals import CONFIDENCE
from avxprof.measure.compare.runs import Outcome, best_of
from avxprof.measure.compare.trials import Trials

_CHECKED = {None: "", True: ", wide code gone", False: ", wide code still ran"}


class Comparison(NamedTuple):
    outcomes: Sequence[Outcome]
    """The plain command's comes first."""
    metric: str | None
    """None for wall time in seconds."""
    higher_is_better: bool
    trials: Trials

    def as_text(self) -> str:
        rows = [("median", "change", f"{CONFIDENCE:.0%} interval", "verdict", "prefix")]
        blocks: list[Sequence[str]] = []
        if rounds := len(self.outcomes[0].values):
            measured = "The metric" if self.metric else "Wall time"
            better = "higher" if self.higher_is_better else "lower"
            caption = f"{measured} in {counted(rounds, 'round')}; {better} is better."
            blocks = [lay_out([*rows, *map(self._row, self.outcomes)], ">>><<"), paragraph(caption)]
        # The conclusion is not wrapped, so that its prefix can be copied.
        blocks += [*map(paragraph, self._remarks()), [printable(self._conclusion())]]
        return "\n\n".join(map("\n".join, blocks))

    def as_json(self) -> dict[str, object]:
        best = best_of(self.outcomes)
        return {
            "schema": 1,
            "metric": self.metric,
            "higher_is_better": self.higher_is_better,
            "confidence": CONFIDENCE,
            "variants": [
                {
                    "prefix": variant.prefix,
                    "values": values,
                    **change._asdict(),
                    "verdict": verdict,
                    "removed": variant.removed,
                }
                for variant, values, change, verdict in self.outcomes
            ],
            "use": best and best.variant.prefix,
            "remarks": self._remarks(),
            "conclusion": self._conclusion(),
        }

    def _row(self, outcome: Outcome) -> tuple[str, ...]:
        variant, values, (change, low, high), verdict = outcome
        median = _value(statistics.median(values), timed=not self.metric)
        if verdict == "base":
            return median, "", "", "base", "(none)"
        changes = f"{change:+.1%}", f"{low:+.1%} to {high:+.1%}"
        return median, *changes, verdict + _CHECKED[variant.removed], variant.prefix

    def _remarks(self) -> list[str]:
        start_up = "The start-up of `avxprof run`, and its scans, are not counted."
        is_traced = any(outcome.variant.is_traced for outcome in self.outcomes)
        return [*self.trials.remarks, *[start_up] * (is_traced and not self.metric)]

    def _conclusion(self) -> str:
        if best := best_of(self.outcomes):
            change, low, high = best.change
            return (
                f"Use {best.variant}: it {'raised' if change > 0 else 'cut'} the "
                f"{'metric' if self.metric else 'wall time'} by {abs(change):.1%} "
                f"({low:+.1%} to {high:+.1%})."
            )
        if len(self.outcomes) == 1:
            return self.trials.why_none
        verdicts = {outcome.verdict for outcome in self.outcomes}
        worked = " that removed the wide code" * ("better" in verdicts)
        text = f"Change nothing: no variant{worked} was clearly better."
        gain = max(o.change.high if self.higher_is_better else -o.change.low for o in self.outcomes)
        if gain > 0 and "unclear" in verdicts:
            text += f" A gain of up to {gain:.1%}" if gain < 1 else " Any gain"
            text += " could hide in the noise; more --rounds narrow that."
        return text


def progress_line(number: int, planned: str, values: Sequence[float], *, timed: bool) -> str:
    name = f"Round {number} of {planned}" if number else "Warm-up"
    return f"{name}: {', '.join(_value(value, timed=timed) for value in values)}"


def _value(value: float, *, timed: bool) -> str:
    return (f"{value:.0f}" if value >= 1000 else f"{value:#.4g}") + " s" * timed
