"""A line chart in SVG, of repeated readings at a few named steps."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from avxkit.console import svg

_WIDTH, _HEIGHT = 880, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 630, 70, 380
# Okabe and Ito's palette, which color-blind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = 'stroke-dasharray="6 4"'


@dataclass(frozen=True)
class Series:
    name: str
    readings: Sequence[Sequence[float]]
    """For each tick; empty where there are none. Drawn as the median and the range."""
    dashed: bool = False


@dataclass(frozen=True)
class _Axes:
    tick_count: int
    levels: Sequence[float]

    def x(self, tick: int) -> float:
        return _LEFT + (tick + 0.5) * (_RIGHT - _LEFT) / self.tick_count

    def y(self, value: float) -> float:
        share = (value - self.levels[0]) / (self.levels[-1] - self.levels[0])
        return _BOTTOM - share * (_BOTTOM - _TOP)


def plot_svg(
    *,
    title: str,
    subtitle: str,
    x_label: str,
    y_label: str,
    ticks: Sequence[str],
    series: Sequence[Series],
) -> str:
    values = [value for one in series for readings in one.readings for value in readings]
    axes = _Axes(len(ticks), _round_levels(min([0, *values]), max([0, *values])))
    turned = f'text-anchor="middle" transform="rotate(-90 22 {(_TOP + _BOTTOM) / 2})"'
    parts = [
        svg.text(_LEFT, 28, title, 'font-size="17"'),
        svg.text(_LEFT, 48, subtitle, 'fill="#555"'),
        svg.text((_LEFT + _RIGHT) / 2, _BOTTOM + 44, x_label, 'text-anchor="middle"'),
        svg.text(22, (_TOP + _BOTTOM) / 2, y_label, turned),
        *_grid(axes, ticks),
    ]
    for index, one in enumerate(series):
        parts += _draw(axes, one, index, nudge=4 * (index - (len(series) - 1) / 2))
    return svg.page(_HEIGHT, parts, _WIDTH)


def _round_levels(least: float, most: float) -> list[float]:
    step = svg.round_step((most - least or 1) / 6)
    first = math.floor(least / step)
    return [step * n for n in range(first, max(first + 1, math.ceil(most / step)) + 1)]


def _grid(axes: _Axes, ticks: Sequence[str]) -> Iterator[str]:
    for level in axes.levels:
        y, color = axes.y(level), "#ddd" if level else "#555"
        yield f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="{color}"/>'
        yield svg.text(_LEFT - 8, y + 4, f"{level:,g}", 'text-anchor="end"')
    for index, tick in enumerate(ticks):
        yield svg.text(axes.x(index), _BOTTOM + 20, tick, 'text-anchor="middle"')


def _draw(axes: _Axes, series: Series, index: int, nudge: float) -> Iterator[str]:
    """`nudge` moves a series sideways, so that ranges do not hide each other."""
    color = _COLORS[index % len(_COLORS)]
    stroke = f'fill="none" stroke="{color}" stroke-width="2" {_DASHES if series.dashed else ""}'
    medians = []
    for tick, readings in enumerate(series.readings):
        if readings:
            x, y = axes.x(tick) + nudge, axes.y(statistics.median(readings))
            low, high = axes.y(min(readings)), axes.y(max(readings))
            medians.append(f"{x:.1f},{y:.1f}")
            yield f'<path d="M{x:.1f} {low:.1f}V{high:.1f}" stroke="{color}"/>'
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{color}"/>'
    yield f'<polyline points="{" ".join(medians)}" {stroke}/>'
    legend_y = _TOP + 10 + 22 * index
    yield f'<path d="M{_RIGHT + 16} {legend_y}h26" {stroke}/>'
    yield svg.text(_RIGHT + 48, legend_y + 4, series.name)
