"""Holds the answers of `avxscan --cpu` against QEMU, on one half of the corpus.

python -m benchmarks.gate_verdicts tuning|held-out [NAME...]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from avxkit.binary.native import CodeFile
from benchmarks.gate_builds import Case
from benchmarks.gate_corpus import HELD_OUT, TUNING
from fixtures.releases import wheel

# ld.so opens a library and maps all of it. Threads may cut a call from its result in the log.
_OPENED_OR_MAPPED = r'openat\(\S*?"([^"]+)"|mmap\(NULL,(\d+),\S*DENYWRITE(?s:.*?) = (0x\w+)'

_opened = cache(CodeFile)


class Fault(NamedTuple):
    file: str
    address: int


def command_of(case: Case, target: Path) -> tuple[list[str], dict[str, str]]:
    """With its environment."""
    words = [word.replace("{}", str(target)) for word in case.command]
    modules = f"{target}:{wheel('numpy', '2.2.6')}:{wheel('packaging', '24.2')}"
    modules += f":{wheel('scoring-matrices', '0.2.2')}:{wheel('archspec', '0.2.5')}"
    return words, os.environ | {"PYTHONPATH": modules, "PYTHONDONTWRITEBYTECODE": "1"}


def fault_of(case: Case, target: Path) -> Fault | None:
    """Where the case meets an illegal instruction under QEMU, if it does."""
    words, environment = command_of(case, target)
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            ["qemu-x86_64", "-cpu", case.cpu, "-d", "strace,page", "-D", "log", *words],
            input=b"",
            capture_output=True,
            check=False,
            cwd=folder,
            env=environment,
            timeout=600,
        )
        log = Path(folder, "log").read_text(errors="replace")
    if not (signal := re.search(r"si_signo=SIGILL, .*si_addr=(0x\w+)", log)):
        if result.returncode:
            raise RuntimeError(f"{words} failed for another cause: {result.stderr[-500:]!r}")
        return None
    address = int(signal[1], 16)
    opened = ""
    # QEMU loads a position-independent program at 0x4000000000.
    fault = Fault(os.path.basename(words[0]), address % (0x40 << 32))
    for path, size, start in re.findall(_OPENED_OR_MAPPED, log[: signal.start()]):
        opened = path or opened
        if size and 0 <= address - int(start, 16) < int(size):
            fault = Fault(os.path.basename(opened), address - int(start, 16))
    return fault


def names(finding: dict[str, Any], fault: Fault) -> bool:
    """Whether a finding is about the function that faulted."""
    if os.path.basename(finding["object"]) != fault.file:
        return False
    function = _opened(finding["object"]).function_at(fault.address)
    return (
        function is not None and 0 <= int(finding["address"], 16) - function.address < function.size
    )


def main() -> None:
    half, *wanted = sys.argv[1:]
    print("| Build | CPU | Truth | Answer | Unguarded | Guarded | Unknown |\n" + "|---" * 7 + "|")
    results: Counter[tuple[str, str]] = Counter()
    for case in {"tuning": TUNING, "held-out": HELD_OUT}[half]:
        if wanted and not case.name.startswith(tuple(wanted)):
            continue
        target = case.fetch()
        fault = fault_of(case, target)
        command = [sys.executable, "-m", "avxscan", target, f"--cpu={case.cpu}", "--format=json"]
        scan = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
        findings, answer = scan["findings"], scan["answer"]
        unguarded = [finding for finding in findings if finding["reach"] == "unguarded"]
        if fault and unguarded and not any(names(finding, fault) for finding in unguarded):
            answer = "crashes, elsewhere"
        truth = "crashes" if fault else "runs" if findings else "runs, with no findings"
        results[truth, answer] += 1
        found = Counter(finding["reach"] for finding in findings)
        counts = " | ".join(str(found[reach]) for reach in ("unguarded", "guarded", "unknown"))
        print(f"| {case.name} | {case.cpu} | {truth} | {answer} | {counts} |", flush=True)
    print("\n| Truth | Answer | Builds |\n|---|---|---|")
    for (truth, answer), count in sorted(results.items()):
        print(f"| {truth} | {answer} | {count} |")


if __name__ == "__main__":
    main()
