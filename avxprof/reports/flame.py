"""A flame graph as folded stacks, or as an SVG: inferno's frames under a heading and a legend."""

import re
from collections import Counter
from collections.abc import Mapping

from avxkit.console import svg
from avxkit.console.terminal import printable
from avxprof.analysis.call_paths import FlameGraph
from avxprof.native import draw_flame_graph
from avxprof.profile.model import CODE_CLASSES

# With the heading, this many rows fit a laptop's screen.
_OUTER_ROWS, _INNER_ROWS = 10, 21
_LEFT_OUT = "[frames left out]"
_MORE, _LESS = "[more than in the baseline]", "[less than in the baseline]"
_COLORS = {**svg.CLASS_COLORS, "uncertain": "#cdb4e6", "group": "#ececec"}
_COLORS |= {"more": "#f58cc4", "less": "#2e9e5b"}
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


def folded(graph: FlameGraph, *, reverse: bool = False) -> str:
    """The paths as flamegraph.pl and its kin read them: with a baseline, its weight comes first."""
    new, old = _arranged(graph, reverse, shorten=False)
    if graph.baseline is None:
        return _folded(new)
    return "".join(f"{path} {old[path]} {new[path]}\n" for path in sorted(old | new))


def draw(graph: FlameGraph, *, reverse: bool = False, shorten: bool = False) -> str:
    """`reverse` puts the leaves at the bottom. `shorten` makes deep stacks fit on one screen."""
    paths, old = _arranged(graph, reverse, shorten or reverse)
    summary, title = graph.summary, graph.title + ", with callers above" * reverse
    if any(_LEFT_OUT in path for path in (*paths, *old)):
        summary += " Deep stacks lack some frames, which --format folded shows."
    kinds = {**graph.kinds, **dict.fromkeys(("", _LEFT_OUT, *graph.caveats.frames), "group")}
    if graph.baseline is not None:
        # A path that has gone would have no width, so a change becomes a frame atop its path.
        changes = (_MORE, paths - old), (_LESS, old - paths)
        paths &= old
        paths.update({f"{path};{top}": n for top, some in changes for path, n in some.items()})
        kinds |= {_MORE: "more", _LESS: "less"}
    shown = {*CODE_CLASSES, *kinds.values()}
    legend = {label: _COLORS[kind] for kind, label in _LEGEND.items() if kind in shown}
    heading, height = svg.draw_heading(svg.Heading(title, summary, graph.caveats.sentences), legend)
    if graph.why_empty:
        reason = svg.text(svg.MARGIN, height + 30, graph.why_empty, 'font-weight="bold"')
        return svg.page(height + 60, (heading, reason))
    colors = [(label, bytes.fromhex(_COLORS[kind][1:])) for label, kind in kinds.items()]
    picture = draw_flame_graph(_folded(paths), colors, printable(graph.unit))
    return _with_heading(picture, heading, height)


def _arranged(graph: FlameGraph, reverse: bool, shorten: bool) -> list[Counter[str]]:
    """The paths and the baseline's. Warnings go under both, so that equal paths stay equal."""
    warnings, rows = sorted(graph.caveats.frames, reverse=True), _OUTER_ROWS + _INNER_ROWS
    # The rows next to the leaf say most.
    below = rows if reverse else _OUTER_ROWS
    arranged = [Counter[str](), Counter[str]()]
    for paths, given in zip(arranged, (graph.paths, graph.baseline or {}), strict=True):
        for path, weight in given.items():
            labels = [*warnings, *path.split(";")[:: -1 if reverse else 1]]
            if shorten and len(labels) > rows + 1:
                labels[below : len(labels) - (rows - below)] = [_LEFT_OUT]
            paths[";".join(labels)] += weight
    return arranged


def _folded(paths: Mapping[str, int]) -> str:
    return "".join(f"{path} {weight}\n" for path, weight in sorted(paths.items()))


def _with_heading(picture: str, heading: str, height: int) -> str:
    """inferno has room for one subtitle and no legend, so move all that it drew down."""
    top, body = _TITLE.split(picture, maxsplit=1)
    top = _PAGE_SIZE.sub(
        lambda size: 'height="{0}"{1} {0}"'.format(int(size[1]) + height, size[2]), top, count=1
    )
    body = body.removesuffix("</svg>")
    backdrop = f'<rect width="100%" height="100%" fill="white"/><style>{_STYLE}</style>'
    return f'{top}{backdrop}{heading}<g transform="translate(0,{height})">{body}</g></svg>\n'
