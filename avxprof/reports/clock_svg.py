"""The clock's traces as an SVG: one panel a load, and one for waking from idle."""

from dataclasses import dataclass

from avxkit.console import svg
from avxprof.measure.clock.analysis import BurstResult, ClockResult, Curve, Curves
from avxprof.measure.clock.experiment import BURST_END, BURST_START, TRIAL_END, WAKE_END
from avxprof.reports import clock

_LEFT, _PLOT_WIDTH, _PLOT_HEIGHT = 70, 1090, 84
_CAPTION_HEIGHT, _AXIS_HEIGHT = 30, 28
_MEDIAN, _QUARTILES, _BURST, _THROTTLE = "#14508c", "#a6cee8", "#fdeec4", "#f6b8a6"
_LEGEND = {
    "median frequency": _MEDIAN,
    "middle half of the trials": _QUARTILES,
    "burst of the load": _BURST,
    "throttle phase": _THROTTLE,
}


@dataclass(frozen=True)
class _Panel:
    top: float
    microseconds: float
    most_ghz: float

    def x(self, microseconds: float) -> float:
        return _LEFT + _PLOT_WIDTH * microseconds / self.microseconds

    def y(self, ghz: float) -> float:
        return self.top + _PLOT_HEIGHT * (1 - ghz / self.most_ghz)

    @property
    def bottom(self) -> float:
        return self.top + _PLOT_HEIGHT


def draw(result: ClockResult, curves: Curves, place: str) -> str:
    subtitle = f"{clock.conclusion(result)} --ghz {clock.ghz_option(result)}"
    heading, height = svg.draw_heading(svg.Heading(f"Frequency of {place}", subtitle), _LEGEND)
    every_curve = (*curves.bursts.values(), curves.wake)
    most_ghz = 1.1 * max(ghz.high for curve in every_curve for ghz in curve.values())
    parts, y = [heading], float(height)
    for load, burst in result.bursts.items():
        panel = _Panel(y + _CAPTION_HEIGHT, TRIAL_END, most_ghz)
        parts += [*_phases(panel, burst), *_plot(panel, _caption(load, burst), curves.bursts[load])]
        y = panel.bottom
    parts.append(svg.time_axis(_LEFT, y, _PLOT_WIDTH, TRIAL_END / 1e6))

    panel = _Panel(y + _AXIS_HEIGHT + _CAPTION_HEIGHT, WAKE_END, most_ghz)
    caption = f"idle to busy: delay to full speed: {clock.latency(result.wake)}"
    parts += _plot(panel, caption, curves.wake)
    parts.append(svg.time_axis(_LEFT, panel.bottom, _PLOT_WIDTH, WAKE_END / 1e6))
    return svg.page(panel.bottom + _AXIS_HEIGHT, parts)


def _caption(load: str, burst: BurstResult) -> str:
    return (
        f"{load}: {clock.ghz(burst.ghz)}; {'drop: ' if burst.drop else ''}{clock.drop(burst)}; "
        f"throttle phase: {clock.duration(burst.throttle)}; recovery: {clock.recovery(burst)}"
    )


def _phases(panel: _Panel, burst: BurstResult) -> list[str]:
    ends = {_BURST: float(BURST_END)}
    if burst.throttle:
        ends[_THROTTLE] = BURST_START + burst.throttle.median
    start = panel.x(BURST_START)
    return [
        svg.rectangle(start, panel.top, max(2, panel.x(end) - start), _PLOT_HEIGHT, color)
        for color, end in ends.items()
    ]


def _plot(panel: _Panel, caption: str, curve: Curve) -> list[str]:
    parts = [svg.text(_LEFT, panel.top - 6, caption)]
    for ghz in range(int(panel.most_ghz) + 1):
        parts.append(svg.rectangle(_LEFT, panel.y(ghz), _PLOT_WIDTH, 1, svg.RULE_COLOR))
        parts.append(svg.text(_LEFT - 6, panel.y(ghz) + 4, f"{ghz} GHz", 'text-anchor="end"'))
    low, median, high = (
        [f"{panel.x(time):.1f},{panel.y(ghz[quartile]):.1f}" for time, ghz in curve.items()]
        for quartile in range(3)
    )
    return [
        *parts,
        f'<polygon points="{" ".join((*low, *reversed(high)))}" fill="{_QUARTILES}"/>',
        f'<polyline points="{" ".join(median)}" fill="none" stroke="{_MEDIAN}"/>',
    ]
