"""Which of the variables that force narrower code the recorded processes were started with."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from avxprof.importing.inspection import SWITCHES
from avxprof.profile.model import Profile


class SwitchesSet:
    def __init__(self) -> None:
        self._by_pid: dict[int, set[str]] = {}

    def look_at(self, pids: Iterable[int]) -> None:
        for pid in pids:
            with suppress(OSError):
                # A process that is ending has none left.
                if environment := os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()):
                    pairs = (entry.partition("=") for entry in environment.split("\0"))
                    self._by_pid[pid] = {
                        name
                        for name, _, value in pairs
                        if value and SWITCHES.get(name, "\0") in value
                    }

    def noted_in(self, profile: Profile) -> Profile:
        names = frozenset(name for p in profile.processes for name in self._by_pid.get(p.pid, ()))
        inspection = profile.inspection and replace(profile.inspection, variables=names)
        return replace(profile, inspection=inspection)
