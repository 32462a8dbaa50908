import json
import tempfile
from pathlib import Path

from tests.commands import run


def run_as(cpu, *command, status=0, options=(), **more):
    """The finished process, and the one run in its JSON."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "run.json")
        words = ("run", "--cpu", cpu, "-o", saved, *options, "--", *command)
        result = run("avxprof", *words, status=status, **more)
        return result, json.loads(saved.read_text())["runs"][-1]


def crashed(outcome):
    return {(crash["name"], crash["feature"]) for crash in outcome["crashes"]}
