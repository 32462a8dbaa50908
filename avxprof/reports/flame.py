"""A flame graph as an interactive SVG: inferno's frames under a heading and a legend."""

import re

from avxkit.console import svg
from avxkit.console.terminal import printable
from avxprof.analysis.call_paths import FlameGraph, folded
from avxprof.native import draw_flame_graph
from avxprof.profile.model import CODE_CLASSES

_COLORS = {
    **svg.CLASS_COLORS,
    "uncertain": "#cdb4e6",
    "group": "#ececec",
    "more": "#f58cc4",
    "less": "#2e9e5b",
}
_LEGEND = {
    "zmm": "zmm (512-bit)",
    "ymm": "ymm (256-bit)",
    "xmm": "xmm (packed 128-bit)",
    "scalar": "scalar, or a caller",
    "unscanned": "unscanned",
    "uncertain": "uncertain callers",
    "more": "more than in the baseline",
    "less": "less, or gone",
}

_PAGE_SIZE = re.compile(r'height="(\d+)"( onload="[^"]*" viewBox="0 0 \d+) \d+"')
_TITLE = re.compile(r'<text id="title".*?</text>')
# Search is all but invisible as inferno styles it, and frames of one color would run together.
_STYLE = "#search{opacity:0.7} #frames>g:not(:hover) rect{stroke:#0004;stroke-width:0.5}"


def draw(graph: FlameGraph) -> str:
    kinds = {*CODE_CLASSES, *graph.kinds.values()}
    legend = {label: _COLORS[kind] for kind, label in _LEGEND.items() if kind in kinds}
    heading, height = svg.draw_heading(
        svg.Heading(graph.title, graph.summary, graph.caveats.sentences), legend
    )
    if graph.why_empty:
        reason = svg.text(svg.MARGIN, height + 30, graph.why_empty, 'font-weight="bold"')
        return svg.page(height + 60, (heading, reason))
    kinds_by_label = {**graph.kinds, "": "group"}.items()
    colors = [(label, bytes.fromhex(_COLORS[kind][1:])) for label, kind in kinds_by_label]
    picture = draw_flame_graph(folded(graph), colors, printable(graph.unit))
    return _with_heading(picture, heading, height)


def _with_heading(picture: str, heading: str, height: int) -> str:
    """inferno has room for one subtitle and no legend, so move all that it drew down."""
    top, body = _TITLE.split(picture, maxsplit=1)
    top = _PAGE_SIZE.sub(
        lambda size: 'height="{0}"{1} {0}"'.format(int(size[1]) + height, size[2]), top, count=1
    )
    body = body.removesuffix("</svg>")
    backdrop = f'<rect width="100%" height="100%" fill="white"/><style>{_STYLE}</style>'
    return f'{top}{backdrop}{heading}<g transform="translate(0,{height})">{body}</g></svg>\n'
