"""Finds the functions that --disasm asks for."""

import re
from typing import NamedTuple

from avxkit.binary.debug_files import with_debug_symbols
from avxkit.binary.loader import Binary
from avxkit.binary.native import CodeFile, Line
from avxkit.console.errors import AvxkitError
from avxscan.model import Function
from avxscan.scanner import hinting, to_function, with_downloaded_symbols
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
    named: list[Listing] = []
    holding: list[Listing] = []
    failed_servers: set[str] = set()

    def search(binary: Binary, bare: CodeFile) -> None:
        code_file = with_debug_symbols(bare, binary.inner_path, binary.root)
        if code_file is bare and binary.named and not bare.has_symtab:
            code_file = with_downloaded_symbols(bare, binary.path, failed_servers)
        named.extend(_listings(code_file, binary, wanted, None))
        holding.extend(() if address is None else _listings(code_file, binary, None, address))

    inventory = Inventory(request, search)
    inventory.visit_all()
    # Every library has its own addresses, so one where a function starts there is the likeliest.
    starting = [listing for listing in holding if listing.function.address == address]
    # A sub_ name from another build must not bring up whatever lies there now.
    inside = [] if wanted.lower().startswith("sub_") else holding
    in_first = [each for each in inside if each.function.object == inside[0].function.object]
    # A crash can be anywhere in a function, so there the target comes before its libraries.
    if listings := named or ((in_first or starting) if is_crash else (starting or in_first)):
        return listings
    omitted = [*inventory.missing, *inventory.unscanned]
    raise AvxkitError(
        f"no function has the name or address {wanted!r}. Copy one from avxscan --top 0."
        + (f" Not searched, being missing or unreadable: {', '.join(omitted)}." if omitted else "")
    )


def _listings(code: CodeFile, binary: Binary, name: str | None, at: int | None) -> list[Listing]:
    found = code.listings(name=name, address=at)
    hinted = hinting(code, functions := [to_function(each.function, binary) for each in found])
    pairs = zip(map(hinted, functions), found, strict=True)
    return [Listing(function, each.lines, each.loops, at) for function, each in pairs]
