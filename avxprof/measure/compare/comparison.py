"""All that `avxprof compare` prints: each variant's outcome, and the one to use."""

from collections.abc import Sequence
from dataclasses import dataclass

from avxprof.analysis.verdict import verdict_from
from avxprof.measure.compare.rounds import Outcome
from avxprof.measure.compare.trials import Trial, Trials


@dataclass(frozen=True)
class Comparison:
    outcomes: Sequence[Outcome]
    """The plain command's comes first."""
    metric: str | None
    """None for wall time in seconds."""
    higher_is_better: bool
    trials: Trials | None

    def trial_of(self, outcome: Outcome) -> Trial | None:
        tried = self.trials.tried if self.trials else ()
        return next((trial for trial in tried if trial.variant is outcome.variant), None)

    @property
    def best(self) -> Outcome | None:
        """A remedy that left its wide code running is not one, whatever its time."""
        better = (
            outcome
            for outcome in self.outcomes
            if outcome.verdict == "better" and ((t := self.trial_of(outcome)) is None or t.removed)
        )
        return max(better, key=lambda outcome: abs(outcome.change.change), default=None)

    @property
    def remarks(self) -> list[str]:
        """On the remedies that did not work, or could not be tried."""
        is_traced = any(outcome.variant.is_traced for outcome in self.outcomes) and not self.metric
        start_up = ["The start-up of `avxprof run`, and its scans, are not counted."] * is_traced
        if not (trials := self.trials):
            return start_up
        remarks = [
            f"{trial.variant} did not remove the wide code: {min(trial.left, 1):.0%} of it still "
            "ran. That code may not heed the switch, or the command may reset the variable."
            for trial in trials.tried
            if not trial.removed
        ]
        for switch in trials.untried:
            untried = f"Not tried, since no prefix can apply it: {switch.action}."
            remarks.append(f"{untried} {switch.effect}")
        remarks += (
            f"The command failed under {variant}. Most likely its wide code runs with no CPU "
            "check, and only a rebuild can narrow it."
            for variant in trials.failed
        )
        if not trials.tried:
            remarks.append(verdict_from(trials.findings).text)
        return remarks + start_up

    @property
    def conclusion(self) -> str:
        if best := self.best:
            change, low, high = best.change
            return (
                f"Use {best.variant}: it {'raised' if change > 0 else 'cut'} the "
                f"{'metric' if self.metric else 'wall time'} by {abs(change):.1%} "
                f"({low:+.1%} to {high:+.1%})."
            )
        if len(self.outcomes) > 1:
            gain = max(
                o.change.high if self.higher_is_better else -o.change.low for o in self.outcomes
            )
            unclear = gain > 0 and any(outcome.verdict == "unclear" for outcome in self.outcomes)
            hidden = (
                f" {f'A gain of up to {gain:.1%}' if gain < 1 else 'Any gain'} could hide in the "
                "noise; more --rounds narrow that."
            )
            worked = " that removed the wide code" * any(
                o.verdict == "better" for o in self.outcomes
            )
            return f"Change nothing: no variant{worked} was clearly better.{hidden * unclear}"
        if not self.trials:
            return "There is nothing to compare with. Give --try PREFIX or --remedies."
        if suspects := self.trials.findings.suspects():
            function = next(iter(suspects)).function
            return (
                "Change nothing yet. Nothing was timed, since no prefix is known to "
                f"narrow this wide code. The likeliest culprit is {function.name} in "
                f"{function.object.path}."
            )
        return (
            "Change nothing. Nothing was tried, since next to no code that can lower a license ran."
        )
