"""What all pictures share: colors, heading, legend, axes and page."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from avxkit.console.terminal import printable
from avxkit.console.units import time_unit

WIDTH = 1200
MARGIN = 10
CHARACTER_WIDTH = 7.25
LINE_HEIGHT = 17

CLASS_COLORS = {
    "zmm": "#f0623c",
    "ymm": "#f7c548",
    "xmm": "#8fd4b0",
    "scalar": "#a6cee8",
    "unscanned": "#c8c8c8",
}
RULE_COLOR = "#dddddd"
_WARNING_COLOR = "#b3261e"
_LEFT = "text-anchor:start"
_LINE_LENGTH = int((WIDTH - 2 * MARGIN) / CHARACTER_WIDTH)


@dataclass(frozen=True)
class Heading:
    title: str
    subtitle: str
    warnings: Sequence[str] = ()


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    """A line of text. `content` may be untrusted."""
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(printable(content))}</text>'


def rectangle(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{color}"/>'


def draw_heading(heading: Heading, legend: Mapping[str, str]) -> tuple[str, int]:
    """The top of a picture, and its height. `legend` maps labels to colors."""
    y, parts = 44, [text(MARGIN, 24, heading.title, f'id="title" style="font-size:17px;{_LEFT}"')]
    for paragraphs, attributes in (
        ([printable(heading.subtitle)], f'id="subtitle" style="{_LEFT}"'),
        (heading.warnings, f'id="warnings" fill="{_WARNING_COLOR}"'),
    ):
        lines = [line for each in paragraphs for line in textwrap.wrap(each, _LINE_LENGTH)]
        rows = (text(MARGIN, y + LINE_HEIGHT * row, line) for row, line in enumerate(lines))
        parts.append(f"<g {attributes}>{' '.join(rows)}</g>")
        y += LINE_HEIGHT * len(lines)
    x, keys = float(MARGIN), ""
    for label, color in legend.items():
        keys += rectangle(x, y - 4, 12, 12, color) + text(x + 17, y + 6, label)
        x += 36 + CHARACTER_WIDTH * len(label)
    return "\n".join([*parts, f'<g id="legend">{keys}</g>']), y + 14


def round_step(least: float) -> float:
    """The distance between an axis's ticks: 1, 2 or 5 times a power of ten, and `least` or more."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def time_axis(x: float, y: float, width: float, seconds: float) -> str:
    """A horizontal axis from zero, with up to ten steps of a round size."""
    scale, unit = time_unit(seconds * 1e9)
    end = seconds * (1e9 / scale)
    step = round_step(end / 10)
    parts = [rectangle(x, y, width, 1, "black")]
    for tick in (n * step for n in range(int(end / step) + 1)):
        at = x + width * tick / end
        label = text(at, y + 18, f"{tick:g} {unit}", 'text-anchor="middle"')
        parts += [rectangle(at, y, 1, 5, "black"), label]
    return "".join(parts)


def page(height: float, parts: Iterable[str], width: int = WIDTH) -> str:
    start = (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="12">'
    )
    return "\n".join((start, rectangle(0, 0, width, height, "white"), *parts, "</svg>\n"))
