"""The clock's figures as a table or as JSON, and its traces as an SVG."""

from collections.abc import Iterator

from avxkit.console import svg
from avxkit.console.tables import lay_out
from avxkit.console.terminal import paragraph
from avxkit.console.units import time_unit
from avxprof.analysis.live_clock import Quartiles
from avxprof.measure.clock import BURST_END, BURST_START, Burst, ClockResult, Wake

_NO_DROP = "no measurable drop"
_INTERRUPTED = "hidden by interruptions"
_LEFT, _PLOT_WIDTH, _PLOT_HEIGHT = 70, 1090, 84
_CAPTION_HEIGHT, _AXIS_HEIGHT = 30, 28
_COLORS = _MEDIAN, _QUARTILES, _BURST, _THROTTLE = "#14508c", "#a6cee8", "#fdeec4", "#f6b8a6"
_LEGEND = "median frequency", "middle half of the trials", "burst of the load", "throttle phase"


def as_text(result: ClockResult, place: str) -> str:
    """`place` says which CPU was measured."""
    header = ("load", "trials", "frequency", "drop", "throttle phase", "recovery")
    rows = [(load, burst.trials, *_figures(burst)) for load, burst in result.bursts.items()]
    wake = result.wake
    waking = f"starts at {_ghz(wake.ghz)}; delay to full speed: {_latency(wake)}."
    blocks = (
        paragraph(_conclusion(result)),
        lay_out([header, *rows], "<><<<<"),
        paragraph(f"Idle to busy, {wake.trials} trials: {waking}"),
        paragraph(
            f"Medians, with quartiles, on {place}. The scalar row is the control. The throttle "
            "phase is a stall when wide code starts, and recovery is how long the core stays slow "
            "after it. With all cores busy, frequencies can be lower and drops larger."
        ),
        [f"For annotate and avxsched on other hosts of this kind: --ghz {_ghz_option(result)}"],
    )
    return "\n\n".join(map("\n".join, blocks))


def as_json(result: ClockResult, cpu: int) -> dict[str, object]:
    trials, ghz, latency = result.wake.trials, result.wake.ghz, result.wake.latency
    return {
        "schema": 1,
        "cpu": cpu,
        "conclusion": _conclusion(result),
        "ghz": _ghz_option(result),
        "loads": {
            load: {
                "trials": burst.trials,
                "ghz": _rounded(burst.ghz),
                "drop": _rounded(burst.drop),
                "noise": round(burst.noise, 4),
                "throttle_us": _rounded(burst.throttle),
                "recovery_us": _rounded(burst.recovery),
            }
            for load, burst in result.bursts.items()
        },
        "idle_to_busy": {"trials": trials, "ghz": _rounded(ghz), "latency_us": _rounded(latency)},
    }


def _rounded(values: Quartiles | None) -> dict[str, float] | None:
    return values and {name: round(value, 4) for name, value in values._asdict().items()}


def draw(result: ClockResult, place: str) -> str:
    """One panel a load, and one for waking from idle."""
    subtitle = f"{_conclusion(result)} --ghz {_ghz_option(result)}"
    legend = dict(zip(_LEGEND, _COLORS, strict=True))
    heading, top = svg.draw_heading(svg.Heading(f"Frequency of {place}", subtitle), legend)
    curves = {series: series.curve() for series in (*result.bursts.values(), result.wake)}
    most_ghz = 1.1 * max(ghz.high for curve in curves.values() for ghz in curve.values())
    parts = [heading]
    for load, burst in result.bursts.items():
        ghz, drop, throttle, recovery = _figures(burst)
        drop = f"drop: {drop}" if burst.drop else drop
        caption = f"{load}: {ghz}; {drop}; throttle phase: {throttle}; recovery: {recovery}"
        parts += _panel(burst, caption, curves[burst], top + _CAPTION_HEIGHT, most_ghz)
        top += _CAPTION_HEIGHT + _PLOT_HEIGHT
    parts.append(svg.time_axis(_LEFT, top, _PLOT_WIDTH, Burst.end / 1e6))
    top += _AXIS_HEIGHT + _CAPTION_HEIGHT
    caption = f"idle to busy: delay to full speed: {_latency(result.wake)}"
    parts += _panel(result.wake, caption, curves[result.wake], top, most_ghz)
    parts.append(svg.time_axis(_LEFT, top + _PLOT_HEIGHT, _PLOT_WIDTH, Wake.end / 1e6))
    return svg.page(top + _PLOT_HEIGHT + _AXIS_HEIGHT, parts)


def _panel(
    series: Burst | Wake, caption: str, curve: dict[float, Quartiles], top: int, most_ghz: float
) -> Iterator[str]:
    scale = _PLOT_WIDTH / series.end

    def y(ghz: float) -> float:
        return top + _PLOT_HEIGHT * (1 - ghz / most_ghz)

    if isinstance(series, Burst):
        x, stall = _LEFT + scale * BURST_START, series.throttle
        yield svg.rectangle(x, top, scale * (BURST_END - BURST_START), _PLOT_HEIGHT, _BURST)
        if stall:
            yield svg.rectangle(x, top, max(2, scale * stall.median), _PLOT_HEIGHT, _THROTTLE)
    yield svg.text(_LEFT, top - 6, caption)
    for ghz in range(int(most_ghz) + 1):
        yield svg.rectangle(_LEFT, y(ghz), _PLOT_WIDTH, 1, svg.RULE_COLOR)
        yield svg.text(_LEFT - 6, y(ghz) + 4, f"{ghz} GHz", 'text-anchor="end"')
    low, median, high = (
        [f"{_LEFT + scale * time:.1f},{y(ghz[quartile]):.1f}" for time, ghz in curve.items()]
        for quartile in range(3)
    )
    yield f'<polygon points="{" ".join((*low, *reversed(high)))}" fill="{_QUARTILES}"/>'
    yield f'<polyline points="{" ".join(median)}" fill="none" stroke="{_MEDIAN}"/>'


def _conclusion(result: ClockResult) -> str:
    if not result.wide:
        return "This CPU has neither AVX2 nor AVX-512, so there is nothing to measure."
    if result.control.drop:
        return "No conclusion: even the scalar control slowed. Try when the machine is quieter."
    if result.held_below:
        return (
            f"No conclusion: this core reached {result.held_below:.2f} GHz, but mostly ran at "
            f"{result.license_ghz.l0:.2f}. Something else, such as wide code on its SMT sibling, "
            "holds it down and would hide a drop. Try again, or choose another --cpu."
        )
    if not result.drops:
        noise = max(burst.noise for burst in result.wide.values())
        text = f"Wide code causes {_NO_DROP} in frequency on this core"
        return f"{text}; a drop of {noise:.1%} or more would have shown."
    load = max(result.drops, key=result.drops.__getitem__)
    return f"Wide code slows this core, by up to {result.drops[load]:.1%} under {load} work."


def _ghz_option(result: ClockResult) -> str:
    return ",".join(f"{ghz:.2f}" for ghz in result.license_ghz)


def _figures(burst: Burst) -> tuple[str, str, str, str]:
    """Its frequency, drop, throttle phase and recovery."""
    watched = burst.end - BURST_END
    recovery = _INTERRUPTED if burst.drop and not burst.recovery else _duration(burst.recovery)
    if burst.recovery and burst.recovery.median > 0.95 * watched:
        recovery = f"{watched // 1000} ms or more"
    drop = _with_range(burst.drop, 100, 1, "%") if burst.drop else _NO_DROP
    return _ghz(burst.ghz), drop, _duration(burst.throttle), recovery


def _latency(wake: Wake) -> str:
    return _INTERRUPTED if wake.starts_slow and not wake.latency else _duration(wake.latency)


def _ghz(values: Quartiles) -> str:
    return _with_range(values, 1, 2, "GHz")


def _duration(microseconds: Quartiles | None) -> str:
    if microseconds is None:
        return "none seen"
    nanoseconds, unit = time_unit(1e3 * microseconds.median)
    return _with_range(microseconds, 1e3 / nanoseconds, 2 if unit == "ms" else 0, unit)


def _with_range(values: Quartiles, scale: float, decimals: int, unit: str) -> str:
    low, median, high = (f"{scale * value:.{decimals}f}" for value in values)
    return f"{median} ({low}-{high}) {unit}"
