"""Holds `avxprof run` against QEMU on the gate's corpus, by the function that faults first.

python -m benchmarks.run_verdicts [NAME...]
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.gate_corpus import HELD_OUT, TUNING
from benchmarks.gate_verdicts import Fault, command_of, fault_of, names
from benchmarks.measure import print_table


def _verdict(outcome: dict, fault: Fault | None) -> str:
    if not outcome["crashes"]:
        return "no crash, with unchecked code" if outcome["unchecked"] else "no crash"
    first = outcome["crashes"][0]
    if first["function"] is None:
        return "a crash in generated code"
    return "a crash in that function" if fault and names(first, fault) else "a crash elsewhere"


def main() -> None:
    results: Counter[tuple[str, str]] = Counter()
    for case in (*TUNING, *HELD_OUT):
        if not case.name.startswith(tuple(sys.argv[1:]) or ""):
            continue
        target = case.fetch()
        fault = fault_of(case, target)
        words, environment = command_of(case, target)
        with tempfile.TemporaryDirectory() as folder:
            command = ["avxprof", "run", "--cpu", case.cpu, "-o", "run.json", "--", *words]
            subprocess.run(command, input=b"", capture_output=True, cwd=folder, env=environment)
            (outcome,) = json.loads(Path(folder, "run.json").read_text())["runs"]
        row = ("a crash" if fault else "no crash", _verdict(outcome, fault))
        print(case.name, *row, sep="; ", file=sys.stderr)
        results[row] += 1
    print_table(("QEMU", "`run`", "Builds"), ((*row, count) for row, count in results.items()))


if __name__ == "__main__":
    main()
