"""The report as JSON. Scripts depend on these keys."""

from avxkit.host.slowdown import SKYLAKE_SP
from avxprof.analysis.breakdown import Breakdown, FunctionPart, Sampled, Split
from avxprof.analysis.changes import Changes, Side
from avxprof.analysis.findings import BurstFindings
from avxprof.analysis.live_clock import LiveClock
from avxprof.analysis.missed import Missed
from avxprof.analysis.report import Report
from avxprof.profile.model import CAUSES, CODE_CLASSES, BurstFunction, Function

Json = dict[str, object]


def as_json(report: Report) -> Json:
    findings, verdict, slowdown = report.findings, report.verdict, report.verdict.slowdown
    return {
        "schema": 1,
        **_fields(findings.profile, "source", "simulated", "user_only", "lost"),
        "unseen": findings.caveats.unseen,
        "conclusion": report.conclusion,
        "verdict": {
            **_fields(verdict, "answer", "text", "loss", "loss_low", "loss_high", "loss_origin"),
            "estimated_loss": verdict.loss,
            "ghz": slowdown and slowdown.ghz and str(slowdown.ghz),
            "ghz_origin": slowdown and slowdown.origin,
        },
        "warnings": findings.caveats.sentences,
        "notes": report.notes,
        "missed": report.missed and list(map(_missed, report.missed)),
        "remedies": [remedy._asdict() for remedy in report.remedies],
        "events": {name: _event(event) for name, event in findings.events.items()},
        "bursts": findings.bursts and _bursts(findings.bursts, verdict.loss),
        "clock": findings.clock and _clock(findings.clock),
        "baseline": report.changes and _changes(report.changes),
        "hosts": [
            {
                "name": row.host.name,
                **_split(row.classes),
                "exposed": row.exposed,
                "estimated_loss": row.loss,
                "stands_out": list(row.oddities),
            }
            for row in findings.fleet
        ],
        "never_sampled": [
            {**_function(function), "class": function.code_class, "license": function.license}
            for function in findings.never_sampled
        ],
    }


def _fields(record: object, *names: str) -> Json:
    return {name: getattr(record, name) for name in names}


def _missed(missed: Missed) -> Json:
    keys = _fields(missed, "kind", "share", "instead", "text")
    return {**keys, **_function(missed.function), "others": list(map(_function, missed.others))}


def _event(event: Breakdown) -> Json:
    return {
        **_split(event.classes),
        "unit": event.unit,
        "xmm": event.xmm_share,
        "unscanned": {cause: event.unscanned_share(cause) for cause in CAUSES},
        "uncertain": event.uncertain._asdict(),
        "cut_short": event.cut_short._asdict(),
        "cpus": [
            {"host": host, "cpu": cpu if cpu >= 0 else None, **_split(split)}
            for (host, cpu), split in event.cpus.items()
        ],
        "processes": [
            {"host": host, "pid": pid if pid >= 0 else None, "name": name, **_split(split)}
            for (host, pid, name), split in event.processes.items()
        ],
        "functions": [_code(event, code) for code in event.functions],
        "spin_loops": [
            {**_function(function), "rule": rule, **amount._asdict()}
            for (function, rule), amount in event.spin_loops.items()
        ],
    }


def _split(split: Split) -> Json:
    return {**split.whole._asdict(), "share": {name: split.share(name) for name in CODE_CLASSES}}


def _code(event: Breakdown, code: FunctionPart) -> Json:
    found = event.sampled[code]
    return {
        **_function(code.function),
        "class": code.code_class,
        "width": next(iter(found.widths)),
        "xmm": event.share(found.widths.amount(128)) if event.knows_packed else None,
        "license": None if code.code_class == "unscanned" else found.license,
        "density": 0.0 if code.code_class == "scalar" else found.density,
        "caller": found.caller and found.caller._asdict(),
        **found.amount._asdict(),
        **_whereabouts(found),
    }


def _whereabouts(found: Sampled | None) -> Json:
    callers, lines = [], []
    for (chain, uncertain), amount in found.callers.items() if found else ():
        calls = [{"name": n, "file": at and at.file, "line": at and at.line} for n, at in chain]
        callers.append({"calls": calls, "uncertain": uncertain, **amount._asdict()})
    for (line, *outer), amount in found.lines.items() if found else ():
        inlined_into = [each._asdict() for each in outer]
        lines.append({**line._asdict(), "inlined_into": inlined_into, **amount._asdict()})
    return {"callers": callers, "lines": lines}


def _bursts(bursts: BurstFindings, loss: float | None) -> Json:
    known = None if bursts.exposed is None else bursts.exposure.figure
    return {
        "exposed": bursts.exposed,
        "exposed_low": bursts.share.low,
        "exposed_high": bursts.share.high,
        "exposed_to_license_2": known and known.after_license_2,
        "recovery_us": round(bursts.recovery_us),
        **_fields(bursts.recorded, "watched", "unwatched", "lowest_per_second"),
        "undercount": bursts.recorded.undercount or None,
        "estimated_loss": loss,
        "estimated_loss_on_skylake_sp": known and known.loss(SKYLAKE_SP),
        "functions": [
            _burst(row) | _whereabouts(bursts.breakdown.sampled.get(code))
            for code, row in bursts.functions
        ],
    }


def _burst(row: BurstFunction) -> Json:
    rates = _fields(row, "count", "per_second", "per_cpu_second")
    return {
        **_function(row.function),
        "license": row.license,
        **(rates if row.at_least is None else dict.fromkeys(rates)),
        "per_cpu_second_at_least": row.at_least,
    }


def _clock(clock: LiveClock) -> Json:
    ghz = {
        "ghz": clock.overall,
        "ghz_after_wide": clock.after_wide,
        "ghz_otherwise": clock.otherwise,
    }
    return {
        **{key: each and each.median for key, each in ghz.items()},
        "quartiles": {key: each and [each.low, each.high] for key, each in ghz.items()},
        "ghz_mean": clock.loss and clock.mean_ghz,
        "ghz_baseline": clock.loss and clock.baseline_ghz,
        **_fields(clock, "drop", "noise", "method", "readings"),
        "cpus": [{"cpu": cpu, "ghz": median} for cpu, median in clock.cpus.items()],
    }


def _changes(changes: Changes) -> Json:
    return {
        "conclusion": changes.conclusion,
        **_split(changes.old.main.classes),
        "exposed": changes.exposed,
        "functions": [
            {"file": file, "name": name, "old": _side(old), "new": _side(new), "clear": is_clear}
            for file, name, old, new, is_clear in changes.functions
        ],
    }


def _side(side: Side) -> Json:
    share = {name: side.shares.get(name, 0.0) for name in CODE_CLASSES}
    return {"share": share, "per_second": side.per_second}


def _function(function: Function) -> Json:
    address = None if function.address is None else hex(function.address)
    return {"object": function.object.path, "name": function.name, "address": address}
