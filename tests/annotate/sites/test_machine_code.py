"""Call targets, against objdump."""

import re
import subprocess

import pytest

from avxkit.binary.code_map import CodeMap
from tests.annotate.recorded_programs import Program

_CALL = re.compile(r"^ *(\w+):\t([\w ]+)\t(?:addr32 )?call +(.*)", re.M)


@pytest.mark.parametrize(
    "flags",
    [
        "-Wl,-z,lazy",
        "-fno-pie -no-pie",
        "-fno-plt",
        "-fcf-protection -Wl,-z,ibtplt,-z,now",
        "-fuse-ld=lld",
    ],
)
def test_every_call_is_decoded_as_objdump_does(tmp_path, library, flags):
    binary = Program.create(tmp_path, "shapes.c", library).build(*flags.split()).binary
    listing = subprocess.check_output(["objdump", "-dw", "-j.text", binary], text=True)
    code, symbols = CodeMap(binary), set()
    for address, encoding, operand in _CALL.findall(listing):
        call = code.call_ending_at(int(address, 16) + len(encoding.split()))
        imported = re.search(r"<(\w+)@", operand)
        direct = not imported and not operand.startswith("*")
        assert call.address == int(address, 16)
        assert call.symbol == (imported and imported[1])
        assert call.target == (int(operand.split()[0], 16) if direct else None)
        symbols.add(call.symbol)
    assert {"wide_encode", "memset", None} <= symbols
