"""A function's instructions, with the wide and heavy ones and the loops marked."""

from avxkit.binary.native import Line
from avxkit.console.terminal import Screen, printable
from avxkit.console.units import counted
from avxscan.disassembly import Listing
from avxscan.reports.table import WIDTH_COLORS, function_label, library_label

_DEEPEST_DRAWN = 6


def render_listing(listing: Listing, screen: Screen) -> list[str]:
    function = listing.function
    lines = [
        screen.paint(
            printable(f"{function_label(function)} in {library_label(function)}"), bold=True
        ),
        f"{counted(function.instructions, 'instruction')}: {function.ymm} ymm, {function.zmm} zmm, "
        f"{function.heavy} heavy; license {function.license}",
        f"features: {' '.join(function.features) or 'baseline'}",
        f"fingerprint: {function.fingerprint}",
        "",
    ]
    gutter = min(max((line.loop_depth for line in listing.lines), default=0), _DEEPEST_DRAWN)
    digits = len(hex(function.address + function.size))
    starts, ends = {first for first, _ in listing.loops}, {last for _, last in listing.loops}
    for line in listing.lines:
        bars = "|" * min(line.loop_depth, gutter)
        notes = [f"<{line.target}>"] if line.target else []
        notes += ["; loop"] * (line.address in starts) + ["; end of loop"] * (line.address in ends)
        text = "  ".join([line.text, *notes])
        text = f"{line.address:#{digits}x}  {_mark(line):9}  {bars:{gutter}} {text}"
        lines.append(screen.paint(printable(text), WIDTH_COLORS.get(line.width), bold=line.heavy))
    return [*lines, ""]


def _mark(line: Line) -> str:
    if line.width == "scalar":
        return ""
    return f"{line.width} heavy" if line.heavy else line.width
