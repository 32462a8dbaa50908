"""One run of the gate and the linter, from the options to the verdict."""

from collections.abc import Sequence
from typing import NamedTuple

from avxkit.binary.allow_file import Allowance
from avxkit.console.progress import progress_bar
from avxscan.baseline.known import mark_known
from avxscan.baseline.side import Side
from avxscan.gate.policy import Limits, Verdict, judge
from avxscan.gate.reach import Examiner
from avxscan.hints import Hinter
from avxscan.model import Scan
from avxscan.scanner import run_scan
from avxscan.targets.inventory import ScanRequest


class Check(NamedTuple):
    limits: Limits
    lint: bool
    only_unguarded: bool

    def scan(self, request: ScanRequest, hinter: Hinter) -> tuple[Scan, Examiner]:
        forbidden = self.limits.forbidden()
        examiner = Examiner(forbidden, self.limits.max_level)
        with progress_bar() as progress:
            scan = run_scan(
                request,
                lint=self.lint,
                forbidden=forbidden,
                progress=progress,
                hinter=hinter,
                observer=examiner,
            )
        return examiner.conclude(scan), examiner

    def verdict(self, scan: Scan, allowances: Sequence[Allowance], known: Side | None) -> Verdict:
        """With `known`, what that build had already does not fail."""
        verdict = judge(
            scan, allowances, self.limits, lint=self.lint, only_unguarded=self.only_unguarded
        )
        return verdict._replace(scan=mark_known(verdict.scan, known)) if known else verdict
