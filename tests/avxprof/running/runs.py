import json
import tempfile
from pathlib import Path

from tests.commands import run


def run_as_each(cpus, *command, status=0, options=(), **more):
    """The finished process, and the runs in its JSON. One process scans each file only once."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "run.json")
        words = ("run", *(f"--cpu={cpu}" for cpu in cpus), "-o", saved, *options, "--", *command)
        result = run("avxprof", *words, status=status, **more)
        return result, json.loads(saved.read_text())["runs"]


def run_as(cpu, *command, **more):
    result, (outcome,) = run_as_each([cpu], *command, **more)
    return result, outcome


def crashed(outcome):
    return {(crash["name"], crash["feature"]) for crash in outcome["crashes"]}
