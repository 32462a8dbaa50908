"""The default report: the top functions, then a line for each library."""

import os
from collections.abc import Sequence

from avxkit.binary.native import outline
from avxkit.console.tables import lay_out
from avxkit.console.terminal import Screen
from avxkit.console.units import counted
from avxscan.model import Function, Scan, grouped

COUNTS = ("ymm", "zmm", "heavy", "license")
WIDTH_COLORS = {"zmm": "red", "ymm": "yellow"}
# Past this many objects, those with nothing to show share one line.
_MOST_OBJECT_LINES = 100


def render_table(scan: Scan, shown: Sequence[Function], screen: Screen) -> list[str]:
    if scan.functions:
        lines = _function_lines(shown, screen)
    else:
        lines = [f"No wide instructions{'' if scan.is_complete else ' in what could be scanned'}."]
    if hidden := len(scan.functions) - len(shown):
        lines.append(f"... and {hidden:,} more (--top 0 shows all)"[: screen.width])
    return [*lines, "", *_object_lines(scan, screen)]


def function_label(function: Function) -> str:
    """An IFUNC variant shows the public name that it stands for, and a nameless one its hint."""
    if function.ifunc:
        return f"{function.name} [{function.ifunc}]"
    return f"{function.name} ({function.hint})" if function.hint else function.name


def library_label(function: Function) -> str:
    name = os.path.basename(function.object)
    return f"{name}({member})" if (member := archive_member(function)) else name


def archive_member(function: Function) -> str | None:
    """A wheel's member is part of the path already."""
    return None if function.object.endswith(f"/{function.member}") else function.member


def _function_lines(functions: Sequence[Function], screen: Screen) -> list[str]:
    rows = [
        (f"{f.ratio:.1%}", f.ymm, f.zmm, f.heavy, f.license, function_label(f), library_label(f))
        for f in functions
    ]
    titles = ("ratio", *COUNTS, "name", "library")
    header, *lines = with_header([titles, *rows], ">>>>>np", screen, spare=(3, 4, 6))
    colors = (WIDTH_COLORS["zmm"] if function.zmm else None for function in functions)
    return [header, *map(screen.paint, lines, colors)]


def _object_lines(scan: Scan, screen: Screen) -> list[str]:
    by_object = grouped(scan.functions, lambda function: function.object)
    few = len(scan.objects) <= _MOST_OBJECT_LINES
    rows: list[tuple[object, ...]] = []
    for scanned in (each for each in scan.objects if few or each.path in by_object):
        functions = by_object[scanned.path]
        wide = sum(function.ratio > 0 for function in functions)
        sums = (sum(getattr(f, key) for f in functions) for key in ("ymm", "zmm", "heavy"))
        license = max((function.license for function in functions), default=0)
        rows.append((scanned.function_count, wide, *sums, license, scanned.path))
    if plain := len(scan.objects) - len(rows):
        rows.append(("", 0, 0, 0, 0, 0, f"({counted(plain, 'other file')})"))
    rows += [("not found", *"-----", name) for name in scan.missing]
    rows += [("not scanned", *"-----", path) for path in scan.unscanned]
    titles = ("functions", "wide", *COUNTS, "library")
    return with_header([titles, *rows], ">>>>>>p", screen, spare=(0, 4, 5))


def _abbreviate(label: str) -> str:
    """A hint is not a list of parameters."""
    return label if label.startswith("sub_") else outline(label)


def with_header(
    rows: Sequence[Sequence[object]], alignment: str, screen: Screen, spare: Sequence[int]
) -> list[str]:
    header, *body = lay_out(rows, alignment, screen, spare, abbreviate=_abbreviate)
    return [screen.paint(header, bold=True), *body]
