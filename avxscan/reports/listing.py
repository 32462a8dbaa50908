"""A function's instructions, with marks on wide and heavy ones, loops, and what a CPU lacks."""

from avxkit.binary.native import Cpu, Line
from avxkit.console.terminal import Screen, printable
from avxkit.console.units import counted
from avxscan.disassembly import Listing
from avxscan.reports.table import WIDTH_COLORS, function_label, library_label

_DEEPEST_DRAWN = 6


def render_listing(listing: Listing, cpu: Cpu | None, screen: Screen) -> list[str]:
    function = listing.function
    lines = [
        screen.paint(
            printable(f"{function_label(function)} in {library_label(function)}"), bold=True
        ),
        f"{counted(function.instructions, 'instruction')}: {function.ymm} ymm, {function.zmm} zmm, "
        f"{function.heavy} heavy; license {function.license}",
        f"features: {' '.join(function.features) or 'baseline'}",
        f"fingerprint: {function.fingerprint}",
        *([_summary(listing, cpu)] if cpu else ()),
        "",
    ]
    lacks = set(cpu.lacks if cpu else ())
    gutter = min(max((line.loop_depth for line in listing.lines), default=0), _DEEPEST_DRAWN)
    digits = len(hex(function.address + function.size))
    starts, ends = {first for first, _ in listing.loops}, {last for _, last in listing.loops}
    for line in listing.lines:
        bars = "|" * min(line.loop_depth, gutter)
        notes = [f"<{line.target}>"] if line.target else []
        notes += ["; loop"] * (line.address in starts) + ["; end of loop"] * (line.address in ends)
        if lacked := sorted(lacks.intersection(line.features)):
            notes.append(f"; LACKS {' '.join(lacked)}")
        if cpu and _holds(line, listing.asked_for):
            notes.append("<== here")
        text = "  ".join([line.text, *notes])
        text = f"{line.address:#{digits}x}  {_mark(line):9}  {bars:{gutter}} {text}"
        color = ("red" if lacked else None) if cpu else WIDTH_COLORS.get(line.width)
        lines.append(screen.paint(printable(text), color, bold=line.heavy))
    return [*lines, ""]


def _summary(listing: Listing, cpu: Cpu) -> str:
    lacks, name = set(cpu.lacks), printable(cpu.name)
    if not (lacked := " ".join(sorted(lacks.intersection(listing.function.features)))):
        return f"{name} has all that this function needs"
    count = sum(not lacks.isdisjoint(line.features) for line in listing.lines)
    return f"{name} lacks {lacked}, for {counted(count, 'instruction')}"


def _holds(line: Line, address: int | None) -> bool:
    return address is not None and 0 <= address - line.address < len(line.encoding)


def _mark(line: Line) -> str:
    if line.width == "scalar":
        return ""
    return f"{line.width} heavy" if line.heavy else line.width
