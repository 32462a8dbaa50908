"""Has the core work out hints for the nameless functions that a report will show."""

from collections.abc import Callable
from dataclasses import replace

from avxkit.binary.native import CodeFile
from avxscan.model import Finding, Function


class Hinter:
    """A file from an archive is gone by the end of a scan. So each file is asked in its turn, for
    its findings and for those of its functions that are among the `top` so far."""

    def __init__(
        self, top: int | None = None, rank: Callable[[Function], float] = lambda f: f.ratio
    ) -> None:
        self._top, self._rank = top, rank
        self._best: list[float] = []

    def add_hints(
        self, code_file: CodeFile, functions: list[Function], findings: list[Finding]
    ) -> None:
        """Changes both lists."""
        shown = [*self._leading(functions), *(finding.function for finding in findings)]
        addresses = list({function.address for function in shown if function.symbol is None})
        hints = {
            at: hint for at, hint in zip(addresses, code_file.hints(addresses), strict=True) if hint
        }
        for index, function in enumerate(functions):
            if hint := hints.get(function.address):
                functions[index] = replace(function, hint=hint)
        for index, finding in enumerate(findings):
            if hint := hints.get(finding.function.address):
                findings[index] = replace(finding, function=replace(finding.function, hint=hint))

    def _leading(self, functions: list[Function]) -> list[Function]:
        if self._top is None:
            return functions
        self._best = sorted([*self._best, *map(self._rank, functions)], reverse=True)[: self._top]
        return [f for f in functions if self._best and self._rank(f) >= self._best[-1]]
