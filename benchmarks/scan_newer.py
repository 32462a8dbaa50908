"""Every EVEX and REX2 opcode that binutils 2.46 knows and an older one does not, against the scan.

Give what comes before `objdump` and `as` in the newer programs' paths. For conda-forge's
binutils_impl_linux-64, that is PREFIX/bin/x86_64-conda-linux-gnu-.
Exits 1 if a length or a width differs, or if an APX or AVX10.2 instruction stays undecoded.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from avxkit.binary.native import FEATURES, CodeFile
from benchmarks.measure import print_table
from fixtures.toolchain import build_text

SLOT = 32
NOP = b"\x90"
# Other extensions that are newer than the decoder: AMX's latest, AMD's BMM, and those for MSRs.
NEITHER = re.compile(r"\b(tcvtrow|tilemovrow|tileloaddrs|t2rpn|vbmac|vbitrev|u?rdmsr|u?wrmsr)")


def encodings() -> Iterator[bytes]:
    """With a register operand and with one in memory. An immediate is made of the padding."""
    operands = (b"\xc1", b"\x44\x08\x01")
    for escape, opcode, operand in itertools.product((0, 0x80), range(256), operands):
        yield bytes([0xD5, escape | 0x58, opcode]) + operand
    fields = range(1, 7), range(4), (0, 0x80), (0x08, 0x28, 0x48, 0x18), range(256), operands
    for table, prefix, w, length, opcode, operand in itertools.product(*fields):
        high_base = 8 * (operand != operands[0] and table != 4 and opcode >= 0x80)
        first, second = 0xF0 | high_base | table, w | 0x7C | prefix
        yield bytes([0x62, first, second, length, opcode]) + operand


def read(objdump: str, path: Path) -> dict[int, tuple[int, str]]:
    """The length and text of the instruction in each slot that holds a valid one."""
    command = [objdump, "-D", "-b", "binary", "-mi386:x86-64", "--insn-width=16", str(path)]
    text = subprocess.check_output(command, text=True)
    rows = re.findall(r"^ *(\w*[02468ace]0|0):\t([\w ]+)\t(.*)", text, re.MULTILINE)
    valid = (row for row in rows if "bad" not in row[2] and not row[2].startswith(("{rex2", ".")))
    return {int(at, 16) // SLOT: (len(code.split()), text) for at, code, text in valid}


def newly_known(tools: str, slots: bytes, sweep: Path) -> dict[int, tuple[int, str]]:
    sweep.write_bytes(slots)
    known = read("objdump", sweep)
    rows = read(f"{tools}objdump", sweep).items()
    return {at: row for at, row in rows if at not in known and not NEITHER.search(row[1])}


def reassembled(tools: str, texts: list[str], output: Path) -> bytes:
    """objdump also reads encodings that no CPU runs, and which the assembler refuses."""
    source = [f"{text}; .balign {SLOT}, 0x90\n" for text in texts]
    command = [f"{tools}as", "-o", str(output)]
    errors = subprocess.run(command, input="".join(source), capture_output=True, text=True).stderr
    refused = set(map(int, re.findall(r":(\d+): Error", errors)))
    kept = (line for number, line in enumerate(source, 1) if number not in refused)
    subprocess.run(command, input="".join(kept), capture_output=True, text=True, check=True)
    subprocess.run([f"{tools}objcopy", "-Obinary", "-j.text", output], check=True)
    return output.read_bytes()


def main(tools: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        sweep = Path(scratch, "sweep")
        tried = newly_known(tools, b"".join(code.ljust(SLOT, NOP) for code in encodings()), sweep)
        code = reassembled(tools, [text for _, text in tried.values()], sweep)
        truth = newly_known(tools, code, sweep)
        slots = {at: code[at * SLOT :][:SLOT] for at in truth}
        # The assembler gives some a shorter form, which is neither EVEX nor REX2.
        truth = {at: row for at, row in truth.items() if {0x62, 0xD5} & set(slots[at][:2])}
        source = "".join(
            f".type f{at}, @function; f{at}: .byte {str(list(slots[at][:length]))[1:-1]}\n"
            f"ret; .size f{at}, . - f{at}\n"
            for at, (length, _) in truth.items()
        )
        code_file = CodeFile(build_text(Path(scratch, "all.o"), source, "-c", suffix=".s"))
        found = {
            function.name: function for function in code_file.scan(watch=list(FEATURES)).functions
        }
    tally: Counter[tuple[str, bool]] = Counter()
    for at, (_, text) in truth.items():
        width = next((name for name in ("zmm", "ymm") if f"%{name}" in text), "scalar")
        ours = found.get(f"f{at}")
        family = " ".join(sorted({"apx_f", "avx10_2"}.intersection(ours.features if ours else ())))
        agrees = bool(ours and family and (ours.width, ours.instructions) == (width, 2))
        tally[family, agrees] += 1
        if not agrees:
            print(slots[at].rstrip(NOP).hex(), text, file=sys.stderr)
    rows = [(name, tally[name, True], tally[name, False]) for name in sorted({n for n, _ in tally})]
    print_table(("Family", "Encodings that agree", "That differ"), rows)
    return not any(row[2] for row in rows)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
