"""One run of the gate and the linter, from the options to the verdict."""

from collections.abc import Sequence
from typing import NamedTuple

from avxkit.binary.allow_file import Allowance
from avxkit.console.errors import BAD_INPUT, AvxkitError
from avxscan.baseline.side import Side
from avxscan.gate.limits import Limits
from avxscan.gate.policy import Verdict, judge
from avxscan.gate.reach import Examiner
from avxscan.gate.tested import Run, with_runs
from avxscan.model import Scan
from avxscan.scanner import Hinter, run_scan
from avxscan.targets.inventory import ScanRequest

_FAILED = 1
_CANNOT_TELL = 3


class Check(NamedTuple):
    limits: Limits
    lint: bool
    only_unguarded: bool

    def scan(
        self, request: ScanRequest, hinter: Hinter, runs: Sequence[Run] = ()
    ) -> tuple[Scan, Examiner]:
        forbidden = self.limits.forbidden()
        examiner = Examiner(forbidden, self.limits.cpus)
        request = request._replace(level=self.limits.level, with_digests=bool(runs))
        scan = run_scan(
            request, lint=self.lint, forbidden=forbidden, hinter=hinter, observer=examiner
        )
        lowest = min(scanned.lowest_level for scanned in scan.objects)
        if self.limits.must_run and lowest > (self.limits.level or 1):
            raise AvxkitError(
                f"the target has no build for {self.limits.spec}, only for x86-64-v{lowest} and "
                "above. Add one, or ask about a newer CPU."
            )
        scan = examiner.conclude(scan)
        return with_runs(scan, runs, self.limits) if runs else scan, examiner

    def verdict(self, scan: Scan, allowances: Sequence[Allowance], known: Side | None) -> Verdict:
        """With `known`, what that build had already does not fail."""
        verdict = judge(
            scan, allowances, self.limits, lint=self.lint, only_unguarded=self.only_unguarded
        )
        return verdict._replace(scan=known.mark_known(verdict.scan)) if known else verdict

    def exit_status(self, verdict: Verdict) -> int:
        if self.limits.cpus and not verdict.scan.is_complete:
            return BAD_INPUT
        reaches = {finding.reach for finding in verdict.failing}
        if self.limits.must_run and reaches == {"unknown"}:
            return _CANNOT_TELL
        return _FAILED if reaches else 0
