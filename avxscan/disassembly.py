"""Finds the functions that --disasm asks for."""

import re
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from avxkit.binary.debug_files import with_debug_symbols
from avxkit.binary.debuginfod import Debuginfod
from avxkit.binary.loader import Binary
from avxkit.binary.native import CodeFile, CodeFileError, Line
from avxkit.console.errors import AvxkitError
from avxscan.model import Function
from avxscan.scanner import to_function
from avxscan.targets.inventory import Inventory, ScanRequest


class Listing(NamedTuple):
    function: Function
    lines: list[Line]
    loops: list[tuple[int, int]]
    asked_for: int | None
    """The address by which it was found."""


def disassemble(request: ScanRequest, wanted: str, *, is_crash: bool) -> list[Listing]:
    """Every function called `wanted`; failing that, the function at that address."""
    number = re.fullmatch(r"(0x|sub_)?([0-9a-f]{1,16})", wanted, re.IGNORECASE)
    address = int(number[2], 16) if number else None
    inventory = Inventory(request)
    debuginfod = Debuginfod()
    named, holding = [], []
    with closing(iter(inventory)) as binaries:
        for binary in binaries:
            try:
                for build, bare in inventory.open(binary):
                    with_names = with_debug_symbols(bare, build.inner_path, build.root)
                    if with_names is bare and build.named and not bare.has_symtab:
                        with_names = debuginfod.with_symbols(bare, build.path)
                    named += _listings(with_names, build, name=wanted)
                    if address is not None:
                        holding += _listings(with_names, build, address=address)
            except (CodeFileError, OSError) as error:
                inventory.omissions.fail(binary, error)
    # Every library has its own addresses, so one where a function starts there is the likeliest.
    starting = [listing for listing in holding if listing.function.address == address]
    # A sub_ name from another build must not bring up whatever lies there now.
    inside = [] if wanted.lower().startswith("sub_") else holding
    in_first = [each for each in inside if each.function.object == inside[0].function.object]
    # A crash can be anywhere in a function, so there the target comes before its libraries.
    if listings := named or ((in_first or starting) if is_crash else (starting or in_first)):
        return listings
    omitted = [*inventory.omissions.missing, *inventory.omissions.unscanned]
    raise AvxkitError(
        f"no function has the name or address {wanted!r}. Copy one from avxscan --top 0."
        + (f" Not searched, being missing or unreadable: {', '.join(omitted)}." if omitted else "")
    )


def _listings(
    code_file: CodeFile, binary: Binary, *, name: str | None = None, address: int | None = None
) -> list[Listing]:
    listings = code_file.listings(name=name, address=address)
    hints = code_file.hints([found.function.address for found in listings])
    return [
        Listing(
            replace(to_function(found.function, binary), hint=hint),
            found.lines,
            found.loops,
            address,
        )
        for found, hint in zip(listings, hints, strict=True)
    ]
