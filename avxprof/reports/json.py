"""The report as JSON. Scripts depend on these keys."""

from dataclasses import asdict

from avxprof.analysis.amounts import NOTHING
from avxprof.analysis.breakdown import Breakdown, FunctionPart, Split
from avxprof.analysis.changes import Changes, Side
from avxprof.analysis.findings import BurstFindings
from avxprof.analysis.missed import Missed
from avxprof.analysis.report import Report
from avxprof.analysis.whereabouts import Call, Whereabouts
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
        "remedies": [asdict(remedy) for remedy in report.remedies],
        "events": {name: _event(event) for name, event in findings.events.items()},
        "bursts": findings.bursts and _bursts(report, findings.bursts),
        "clock": findings.clock and clock_json(findings.clock),
        "baseline": report.changes and _changes(report.changes),
        "hosts": [
            {
                "name": row.host.name,
                **_split(row.classes),
                "exposed": row.exposure.after_any if row.exposure else None,
                "estimated_loss": row.loss,
                "stands_out": [oddity.measure for oddity in row.oddities],
            }
            for row in findings.fleet
        ],
        "never_sampled": [
            {**_function(function), "class": function.code_class, "license": function.license}
            for function in findings.never_sampled
        ],
    }


def _missed(missed: Missed) -> Json:
    return {
        "kind": missed.kind,
        **_function(missed.function),
        "share": missed.share,
        "instead": missed.instead,
        "text": missed.text,
        "others": list(map(_function, missed.others)),
    }


def _event(event: Breakdown) -> Json:
    return {
        **_split(event.classes),
        "unit": event.unit,
        "xmm": event.xmm_share,
        "unscanned": {cause: event.unscanned_share(cause) for cause in CAUSES},
        "uncertain": asdict(event.uncertain),
        "cut_short": asdict(event.cut_short),
        "cpus": [
            {"host": key.host, "cpu": _known(key.cpu), **_split(split)}
            for key, split in event.cpus.items()
        ],
        "processes": [
            {"host": key.host, "pid": _known(key.pid), "name": key.name, **_split(split)}
            for key, split in event.processes.items()
        ],
        "functions": [_code(event, code) for code in event.functions],
        "spin_loops": [
            {**_function(loop.function), "rule": loop.rule, **asdict(amount)}
            for loop, amount in event.spin_loops.items()
        ],
    }


def _split(split: Split) -> Json:
    return {**asdict(split.whole), "share": {name: split.share(name) for name in CODE_CLASSES}}


def _code(event: Breakdown, code: FunctionPart) -> Json:
    caller, density = event.callers.get(code), event.density.get(code)
    return {
        **_function(code.function),
        "class": code.code_class,
        "width": next(iter(event.widths(code))),
        "xmm": None if event.packed is None else event.share(event.packed.get(code, NOTHING)),
        "license": None if code.code_class == "unscanned" else event.license_of[code],
        "density": 0.0 if code.code_class == "scalar" else density and density.share,
        "caller": caller._asdict() if caller else None,
        **asdict(event.functions[code]),
        **_whereabouts(event.whereabouts.get(code)),
    }


def _whereabouts(found: Whereabouts | None) -> Json:
    return {
        "callers": [
            {"calls": list(map(_call, chain.calls)), "uncertain": chain.uncertain, **asdict(amount)}
            for chain, amount in (found.callers.items() if found else ())
        ],
        "lines": [
            {**line._asdict(), "inlined_into": [each._asdict() for each in outer], **asdict(amount)}
            for (line, *outer), amount in (found.lines.items() if found else ())
        ],
    }


def _call(call: Call) -> Json:
    return {
        "name": call.name,
        "file": call.line and call.line.file,
        "line": call.line and call.line.line,
    }


def _bursts(report: Report, bursts: BurstFindings) -> Json:
    return {
        **exposure_json(bursts),
        "estimated_loss": report.verdict.loss,
        "estimated_loss_on_skylake_sp": report.skylake_loss,
        "functions": [
            {
                **_function(row.function),
                **rate_json(row),
                **_whereabouts(bursts.breakdown.whereabouts.get(code)),
            }
            for code, row in bursts.functions
        ],
    }


def _changes(changes: Changes) -> Json:
    return {
        "conclusion": changes.conclusion,
        **_split(changes.old.main.classes),
        "exposed": changes.exposed,
        "functions": [
            {
                "file": change.file,
                "name": change.name,
                "old": _side(change.old),
                "new": _side(change.new),
                "clear": change.is_clear,
            }
            for change in changes.functions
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
