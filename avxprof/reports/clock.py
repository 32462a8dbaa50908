"""The clock's figures as a table or as JSON, and the wording that its picture shares."""

from collections.abc import Iterable

from avxkit.console.tables import lay_out
from avxkit.console.terminal import paragraph
from avxkit.console.units import time_unit
from avxprof.analysis.spread import Spread
from avxprof.measure.clock.analysis import BurstResult, ClockResult, WakeResult
from avxprof.measure.clock.experiment import BURST_END, CONTROL, TRIAL_END

_NO_DROP = "no measurable drop"
_INTERRUPTED = "hidden by interruptions"


def as_text(result: ClockResult, place: str) -> str:
    """`place` says which CPU was measured."""
    header = ("load", "trials", "frequency", "drop", "throttle phase", "recovery")
    rows = [
        (
            load,
            str(burst.trials),
            ghz(burst.ghz),
            drop(burst),
            duration(burst.throttle),
            recovery(burst),
        )
        for load, burst in result.bursts.items()
    ]
    wake = result.wake
    blocks = (
        paragraph(conclusion(result)),
        lay_out([header, *rows], "<><<<<"),
        paragraph(
            f"Idle to busy, {wake.trials} trials: starts at {ghz(wake.ghz)}; "
            f"delay to full speed: {latency(wake)}."
        ),
        paragraph(
            f"Medians, with quartiles, on {place}. The scalar row is the control. "
            "The throttle phase is a stall when wide code starts, and recovery is how long the "
            "core stays slow after it. "
            "With all cores busy, frequencies can be lower and drops larger."
        ),
        [f"For annotate and avxsched on other hosts of this kind: --ghz {ghz_option(result)}"],
    )
    return "\n\n".join("\n".join(block) for block in blocks)


def as_json(result: ClockResult, cpu: int) -> dict[str, object]:
    return {
        "schema": 1,
        "cpu": cpu,
        "conclusion": conclusion(result),
        "ghz": ghz_option(result),
        "loads": {
            load: {
                "trials": burst.trials,
                "ghz": _spread(burst.ghz),
                "drop": _spread(burst.drop),
                "noise": round(burst.noise, 4),
                "throttle_us": _spread(burst.throttle),
                "recovery_us": _spread(burst.recovery),
            }
            for load, burst in result.bursts.items()
        },
        "idle_to_busy": {
            "trials": result.wake.trials,
            "ghz": _spread(result.wake.ghz),
            "latency_us": _spread(result.wake.latency),
        },
    }


def _spread(values: Spread | None) -> dict[str, float] | None:
    return values and {name: round(value, 4) for name, value in values._asdict().items()}


def conclusion(result: ClockResult) -> str:
    wide = {load: burst for load, burst in result.bursts.items() if load != CONTROL}
    if not wide:
        return "This CPU has neither AVX2 nor AVX-512, so there is nothing to measure."
    if result.bursts[CONTROL].drop:
        return "No conclusion: even the scalar control slowed. Try when the machine is quieter."
    drops = [(burst.drop.median, load) for load, burst in wide.items() if burst.drop]
    if not drops and result.faster_ghz:
        return (
            f"No conclusion: this core reached {result.faster_ghz:.2f} GHz, but mostly ran at "
            f"{result.license_ghz[0]:.2f}. Something else, such as wide code on its SMT sibling, "
            "holds it down and would hide a drop. Try again, or choose another --cpu."
        )
    if not drops:
        noise = max(burst.noise for burst in wide.values())
        return (
            f"Wide code causes {_NO_DROP} in frequency on this core; "
            f"a drop of {noise:.1%} or more would have shown."
        )
    drop, load = max(drops)
    return f"Wide code slows this core, by up to {drop:.1%} under {load} work."


def ghz_option(result: ClockResult) -> str:
    return ",".join(f"{ghz:.2f}" for ghz in result.license_ghz)


def ghz(values: Spread) -> str:
    return _with_range(f"{value:.2f}" for value in values) + " GHz"


def drop(burst: BurstResult) -> str:
    if burst.drop is None:
        return _NO_DROP
    return _with_range(f"{100 * value:.1f}" for value in burst.drop) + " %"


def duration(microseconds: Spread | None) -> str:
    if microseconds is None:
        return "none seen"
    scale, unit = time_unit(1e3 * microseconds.median)
    decimals = 2 if unit == "ms" else 0
    return _with_range(f"{1e3 * value / scale:.{decimals}f}" for value in microseconds) + f" {unit}"


def recovery(burst: BurstResult) -> str:
    watched = TRIAL_END - BURST_END
    if burst.recovery and burst.recovery.median > 0.95 * watched:
        return f"{watched // 1000} ms or more"
    return _INTERRUPTED if burst.drop and not burst.recovery else duration(burst.recovery)


def latency(wake: WakeResult) -> str:
    return _INTERRUPTED if wake.starts_slow and not wake.latency else duration(wake.latency)


def _with_range(quartiles: Iterable[str]) -> str:
    low, median, high = quartiles
    return f"{median} ({low}-{high})"
