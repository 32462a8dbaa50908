"""Names and paths cut to a column's width, keeping the part that tells them apart."""

from avxscan._native import outline

_CUT = ".."


def cells_wide(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def shorten_name(name: str, width: int) -> str:
    """Arguments go first, then the middle: variants of a function differ at the end."""
    if cells_wide(name) <= width:
        return name
    name = outline(name)
    if cells_wide(name) <= width:
        return name
    room = width - len(_CUT)
    tail = _start(name[::-1], room // 2)[::-1]
    return _start(name, room - cells_wide(tail)) + _CUT + tail


def shorten_path(path: str, width: int) -> str:
    """The folders go first, then the end of the name, where its version is."""
    if cells_wide(path) <= width:
        return path
    name = path.rpartition("/")[2]
    return name if cells_wide(name) <= width else _start(name, width - len(_CUT)) + _CUT


def _start(text: str, width: int) -> str:
    start = text[:width]
    while cells_wide(start) > width:
        start = start[:-1]
    return start
