"""A line chart in SVG, of repeated readings at a few named steps."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from avxkit.console import svg

_WIDTH, _HEIGHT = 880, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 630, 70, 380
# Okabe and Ito's palette, which color-blind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_CENTERED = 'text-anchor="middle"'


class Series(NamedTuple):
    name: str
    readings: Sequence[Sequence[float]]
    """For each tick; empty where there are none. Drawn as the median and the range."""
    dashed: bool = False


def plot_svg(
    title: str, subtitle: str, x_label: str, y_label: str, ticks: list[str], series: list[Series]
) -> str:
    values = [0, *(value for one in series for readings in one.readings for value in readings)]
    step = svg.round_step((max(values) - min(values) or 1) / 6)
    lowest = math.floor(min(values) / step)
    highest = max(lowest + 1, math.ceil(max(values) / step))
    xs = [_LEFT + (tick + 0.5) * (_RIGHT - _LEFT) / len(ticks) for tick in range(len(ticks))]

    def y_of(value: float) -> float:
        return round(_BOTTOM - (value / step - lowest) / (highest - lowest) * (_BOTTOM - _TOP), 1)

    middle = (_TOP + _BOTTOM) / 2
    parts = [
        svg.text(_LEFT, 28, title, 'font-size="17"'),
        svg.text(_LEFT, 48, subtitle, 'fill="#555"'),
        svg.text((_LEFT + _RIGHT) / 2, _BOTTOM + 44, x_label, _CENTERED),
        svg.text(22, middle, y_label, f'{_CENTERED} transform="rotate(-90 22 {middle})"'),
    ]
    for level in (step * n for n in range(lowest, highest + 1)):
        color = "#ddd" if level else "#555"
        parts.append(f'<path d="M{_LEFT} {y_of(level)}H{_RIGHT}" stroke="{color}"/>')
        parts.append(svg.text(_LEFT - 8, y_of(level) + 4, f"{level:,g}", 'text-anchor="end"'))
    parts += (svg.text(x, _BOTTOM + 20, tick, _CENTERED) for x, tick in zip(xs, ticks, strict=True))
    for index, one in enumerate(series):
        color, medians, legend_y = _COLORS[index % len(_COLORS)], [], _TOP + 10 + 22 * index
        # Each series is moved a little sideways, so that ranges do not hide each other.
        nudge = 4 * (index - (len(series) - 1) / 2)
        for tick_x, readings in zip(xs, one.readings, strict=True):
            if readings:
                x, y = round(tick_x + nudge, 1), y_of(statistics.median(readings))
                low, high = y_of(min(readings)), y_of(max(readings))
                medians.append(f"{x},{y}")
                parts.append(f'<path d="M{x} {low}V{high}" stroke="{color}"/>')
                parts.append(f'<circle cx="{x}" cy="{y}" r="3.5" fill="{color}"/>')
        dashes = 'stroke-dasharray="6 4"' if one.dashed else ""
        stroke = f'fill="none" stroke="{color}" stroke-width="2" {dashes}'
        parts.append(f'<polyline points="{" ".join(medians)}" {stroke}/>')
        parts.append(f'<path d="M{_RIGHT + 16} {legend_y}h26" {stroke}/>')
        parts.append(svg.text(_RIGHT + 48, legend_y + 4, one.name))
    return svg.page(_HEIGHT, parts, _WIDTH)
