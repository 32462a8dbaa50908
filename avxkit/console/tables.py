"""Aligned columns, with names and paths cut to fit the terminal."""

from collections.abc import Callable, Iterable, Sequence

from avxkit.console.terminal import PIPE, Screen, printable

_GAP = "  "
_NARROWEST = 8
_LEGIBLE = 14
# Where nothing is cut, one huge C++ name overflows its column and does not widen every row.
_WIDEST_PADDING = 60
_CUT = ".."


def lay_out(
    rows: Iterable[Sequence[object]],
    alignment: str,
    screen: Screen = PIPE,
    spare: Sequence[int] = (),
    abbreviate: Callable[[str], str] = str,
) -> list[str]:
    """One line a row. Cells may be untrusted.

    `alignment` has a character a column: <, >, n for a name that may be cut, or p for a path.
    On a narrow screen the `spare` columns go, in that order, and a name is abbreviated before it
    is cut.
    """
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = dict(enumerate(max(map(cells_wide, column)) for column in zip(*cells, strict=True)))
    if screen.width is not None:
        _shrink(widths, alignment, screen.width, spare)

    def fit(text: str, index: int) -> str:
        letter, width = alignment[index], widths[index]
        if screen.width is None:
            width = min(width, _WIDEST_PADDING)
        elif cells_wide(text) > width:
            text = _cut_path(text, width) if letter == "p" else _cut_name(abbreviate(text), width)
        padding = " " * (width - cells_wide(text))
        return padding + text if letter == ">" else text + padding

    lines = (_GAP.join(fit(row[index], index) for index in widths) for row in cells)
    return [line[: screen.width].rstrip() for line in lines]


def _shrink(widths: dict[int, int], alignment: str, room: int, spare: Sequence[int]) -> None:
    """Drop spare columns until the others can fit, then take from the widest until they do."""
    flexible = {index for index, letter in enumerate(alignment) if letter in "np"}

    def needed(most: int) -> int:
        cut = (min(width, most) if index in flexible else width for index, width in widths.items())
        return sum(cut) + len(_GAP) * (len(widths) - 1)

    for index in spare:
        if needed(_LEGIBLE) > room:
            del widths[index]
    most = next((n for n in range(room, _NARROWEST, -1) if needed(n) <= room), _NARROWEST)
    widths.update({index: min(widths[index], most) for index in flexible & widths.keys()})


def cells_wide(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import category, east_asian_width

    return sum(1 + (east_asian_width(c) in "WF") for c in text if category(c) not in ("Mn", "Me"))


def _cut_name(name: str, width: int) -> str:
    """The middle goes: variants of a function differ at the end."""
    if cells_wide(name) <= width:
        return name
    room = width - len(_CUT)
    tail = _start(name[::-1], room // 2)[::-1]
    return _start(name, room - cells_wide(tail)) + _CUT + tail


def _cut_path(path: str, width: int) -> str:
    """The folders go first, then the end of the name, where its version is."""
    name = path.rpartition("/")[2]
    return name if cells_wide(name) <= width else _start(name, width - len(_CUT)) + _CUT


def _start(text: str, width: int) -> str:
    start = text[:width]
    while cells_wide(start) > width:
        start = start[:-1]
    return start
