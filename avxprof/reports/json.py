"""The report as JSON. Scripts depend on these keys."""

from avxkit.host.slowdown import SKYLAKE_SP
from avxprof.analysis.amounts import NOTHING
from avxprof.analysis.breakdown import Breakdown, FunctionPart, Sampled, Split
from avxprof.analysis.changes import Changes, Side
from avxprof.analysis.findings import BurstFindings
from avxprof.analysis.missed import Missed
from avxprof.analysis.report import Report
from avxprof.profile.model import CAUSES, CODE_CLASSES, Function
from avxprof.reports.bursts import clock_json, exposure_json, rate_json, verdict_json

Json = dict[str, object]


def as_json(report: Report) -> Json:
    findings = report.findings
    return {
        "schema": 1,
        "source": findings.source,
        "simulated": findings.caveats.simulated,
        "user_only": findings.user_only,
        "lost": findings.caveats.lost,
        "unseen": findings.caveats.unseen,
        "conclusion": report.conclusion,
        "verdict": verdict_json(report.verdict),
        "warnings": findings.caveats.sentences,
        "notes": report.notes,
        "missed": report.missed and list(map(_missed, report.missed)),
        "remedies": [remedy._asdict() for remedy in report.remedies],
        "events": {name: _event(event) for name, event in findings.events.items()},
        "bursts": findings.bursts and _bursts(report, findings.bursts),
        "clock": findings.clock and clock_json(findings.clock),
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


def _missed(missed: Missed) -> Json:
    keys = {key: getattr(missed, key) for key in ("kind", "share", "instead", "text")}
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
            {"host": h, "cpu": _known(cpu), **_split(s)} for (h, cpu), s in event.cpus.items()
        ],
        "processes": [
            {"host": host, "pid": _known(pid), "name": name, **_split(split)}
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
        "xmm": event.share(found.widths.get(128, NOTHING)) if event.knows_packed else None,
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


def _bursts(report: Report, bursts: BurstFindings) -> Json:
    sampled = bursts.breakdown.sampled
    return {
        **exposure_json(bursts),
        "estimated_loss": report.verdict.loss,
        "estimated_loss_on_skylake_sp": bursts.loss_on(SKYLAKE_SP),
        "functions": [
            {**_function(row.function), **rate_json(row), **_whereabouts(sampled.get(code))}
            for code, row in bursts.functions
        ],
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


def _known(number: int) -> int | None:
    return number if number >= 0 else None
