"""A timeline as an SVG."""

from collections import defaultdict

from avxkit.console import svg
from avxkit.console.units import percent
from avxprof.analysis.lanes import Band, Lane, Timeline

_LICENSE_COLORS = {"lvl2": "#4a1486", "lvl1": "#9e7fd0", "lvl0": "#e4dff0"}
_THROTTLE_COLORS = {"throttle": "#000000"}
_COLORS = {**svg.CLASS_COLORS, **_LICENSE_COLORS, **_THROTTLE_COLORS}

_LEFT, _PLOT_WIDTH = 110, 960
_BAND_HEIGHTS = {"class": 30, "license": 10, "throttle": 4}
_LANE_HEIGHT, _HOST_HEIGHT = 56, 22
_GHZ_HEIGHT, _GHZ_COLOR = 44, "#1b7837"
# One stray wide sample is what the reader looks for, so nothing is drawn thinner than this.
_THINNEST = 1.5


def draw(timeline: Timeline) -> str:
    heading, y = svg.draw_heading(_heading(timeline), _legend(timeline))
    parts, host, ghz_range = [heading], None, timeline.ghz_range
    for (name, cpu), lane in sorted(timeline.lanes.items()):
        if name != host:
            host, y = name, y + _HOST_HEIGHT
            parts.append(svg.text(svg.MARGIN, y - 6, host, 'font-weight="bold"'))
        parts.append(_lane(cpu, lane, y, _PLOT_WIDTH / timeline.columns))
        y += _LANE_HEIGHT
        if ghz_range and lane.ghz:
            parts.append(_frequency(lane, y - 6, _PLOT_WIDTH / timeline.columns, *ghz_range))
            y += _GHZ_HEIGHT + 12
    parts.append(svg.time_axis(_LEFT, y, _PLOT_WIDTH, timeline.seconds))
    return svg.page(y + 34, parts)


def _heading(timeline: Timeline) -> svg.Heading:
    lower = "the highest license that this code can ask of a Skylake-SP, going by the scan"
    lower = "the license that the counters saw" if timeline.licenses_counted else lower
    rate = timeline.profile.bursts.per_second if timeline.profile.bursts else 0
    bursts = f" About {rate:,.0f} bursts a second are not drawn, and may be too short to sample."
    return svg.Heading(
        "Wide code by CPU" + (" (simulated)" if timeline.profile.simulated else ""),
        f"Upper band: the class of the {timeline.event} samples. Lower band: {lower}. "
        "Blank: no samples. The cross-filter is off." + bursts * (rate >= 1),
        timeline.caveats.sentences,
    )


def _legend(timeline: Timeline) -> dict[str, str]:
    licenses = {f"license {level[-1]}": color for level, color in _LICENSE_COLORS.items()}
    bands = (band for lane in timeline.lanes.values() for band in lane.bands.values())
    drawn = {category for band in bands for column in band.values() for category in column}
    # Older profiles do not tell packed 128-bit code from scalar.
    classes = {name: c for name, c in svg.CLASS_COLORS.items() if name in drawn or name != "xmm"}
    return {
        **classes,
        **licenses,
        **(_THROTTLE_COLORS if "throttle" in drawn else {}),
        **({"frequency, as read": _GHZ_COLOR} if timeline.ghz_range else {}),
    }


def _lane(cpu: int, lane: Lane, y: int, column_width: float) -> str:
    name = f"CPU {cpu}" if cpu >= 0 else "unknown CPU"
    parts = [
        svg.text(svg.MARGIN, y + 24, name),
        svg.text(_LEFT + _PLOT_WIDTH + 10, y + 24, f"{percent(lane.wide_share):>6} wide"),
        svg.rectangle(_LEFT, y, _PLOT_WIDTH, _BAND_HEIGHTS["class"], "#f7f7f7"),
    ]
    for band, height in _BAND_HEIGHTS.items():
        parts += _band(lane.bands[band], y, height, column_width)
        y += height + 1
    return f'<g class="lane" shape-rendering="crispEdges">{"".join(parts)}</g>'


def _frequency(lane: Lane, y: int, column_width: float, low: float, high: float) -> str:
    """A line that breaks where there are no readings."""
    steps = []
    for column, ghz in lane.ghz.items():
        at = y + _GHZ_HEIGHT * (high - min(high, max(low, ghz))) / (high - low)
        move = "V" if column - 1 in lane.ghz else f"M{_LEFT + column * column_width:.2f} "
        steps.append(f"{move}{at:.1f}h{column_width:.2f}")
    right = _LEFT + _PLOT_WIDTH + 10
    parts = (
        svg.rectangle(_LEFT, y, _PLOT_WIDTH, _GHZ_HEIGHT, "#f7f7f7"),
        svg.text(right, y + 9, f"{high:.1f} GHz"),
        svg.text(right, y + _GHZ_HEIGHT, f"{low:.1f} GHz"),
        f'<path fill="none" stroke="{_GHZ_COLOR}" d="{"".join(steps)}"/>',
    )
    return f'<g class="frequency">{"".join(parts)}</g>'


def _band(band: Band, y: int, height: int, column_width: float) -> list[str]:
    """One path a category, which keeps the file small for a few hundred CPUs."""
    outlines = defaultdict(list)
    for column, weights in sorted(band.items()):
        x, top = _LEFT + column * column_width, float(y + height)
        whole = weights.total()
        sizes = {c: max(_THINNEST, height * weights[c] / whole) for c in _COLORS if weights[c]}
        for category in sizes:
            size = sizes[category] * height / sum(sizes.values())
            top -= size
            outlines[category].append(f"M{x:.2f} {top:.1f}h{column_width:.2f}v{size:.1f}H{x:.2f}z")
    return [
        f'<path class="{category}" fill="{_COLORS[category]}" d="{"".join(outline)}"/>'
        for category, outline in outlines.items()
    ]
