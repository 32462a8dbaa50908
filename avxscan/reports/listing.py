"""A function's instructions, with marks on wide and heavy ones, loops, and what a CPU lacks."""

from collections.abc import Iterator

from avxkit.binary.native import Cpu
from avxkit.console.terminal import Screen, printable
from avxkit.console.units import counted
from avxscan.disassembly import Listing
from avxscan.reports.table import WIDTH_COLORS, function_label, library_label

_DEEPEST_DRAWN = 6


def render_listing(listing: Listing, cpu: Cpu | None, screen: Screen) -> Iterator[str]:
    function, lacks = listing.function, set(cpu.lacks if cpu else ())
    title = f"{function_label(function)} in {library_label(function)}"
    yield screen.paint(printable(title), bold=True)
    counts = f"{function.ymm} ymm, {function.zmm} zmm, {function.heavy} heavy"
    yield f"{counted(function.instructions, 'instruction')}: {counts}; license {function.license}"
    yield f"features: {' '.join(function.features) or 'baseline'}"
    yield f"fingerprint: {function.fingerprint}"
    if cpu and (lacked := " ".join(sorted(lacks.intersection(function.features)))):
        count = sum(not lacks.isdisjoint(line.features) for line in listing.lines)
        yield f"{printable(cpu.name)} lacks {lacked}, for {counted(count, 'instruction')}"
    elif cpu:
        yield f"{printable(cpu.name)} has all that this function needs"
    yield ""
    gutter = min(max((line.loop_depth for line in listing.lines), default=0), _DEEPEST_DRAWN)
    digits, asked_for = len(hex(function.address + function.size)), listing.asked_for
    starts, ends = {first for first, _ in listing.loops}, {last for _, last in listing.loops}
    for line in listing.lines:
        mark = "" if line.width == "scalar" else line.width + " heavy" * line.heavy
        bars = "|" * min(line.loop_depth, gutter)
        notes = [f"<{line.target}>"] if line.target else []
        notes += ["; loop"] * (line.address in starts) + ["; end of loop"] * (line.address in ends)
        if lacked := " ".join(sorted(lacks.intersection(line.features))):
            notes.append(f"; LACKS {lacked}")
        if cpu and asked_for is not None and 0 <= asked_for - line.address < len(line.encoding):
            notes.append("<== here")
        text = f"{line.address:#{digits}x}  {mark:9}  {bars:{gutter}} {line.text}"
        color = ("red" if lacked else None) if cpu else WIDTH_COLORS.get(line.width)
        yield screen.paint(printable("  ".join([text, *notes])), color, bold=line.heavy)
    yield ""
