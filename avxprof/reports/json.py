"""The report as JSON. Scripts depend on these keys."""

from dataclasses import asdict

from avxprof.analysis.amounts import Amount
from avxprof.analysis.breakdown import Breakdown, Caller, FunctionPart, Split
from avxprof.analysis.report import Report
from avxprof.profile.model import CODE_CLASSES, Function

Json = dict[str, object]


def as_json(report: Report) -> Json:
    findings = report.findings
    return {
        "schema": 1,
        "source": findings.source,
        "simulated": findings.caveats.simulated,
        "user_only": findings.user_only,
        "lost": findings.caveats.lost,
        "conclusion": report.conclusion,
        "remedies": [asdict(remedy) for remedy in report.remedies],
        "events": {name: _event(event) for name, event in findings.events.items()},
        "never_sampled": [
            {**_function(function), "class": function.code_class, "license": function.license}
            for function in findings.never_sampled
        ],
    }


def _event(event: Breakdown) -> Json:
    return {
        **_split(event.classes),
        "unit": event.unit,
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
        "functions": [
            _code(code, amount, event.callers.get(code)) for code, amount in event.functions.items()
        ],
        "spin_loops": [
            {**_function(loop.function), "rule": loop.rule, **asdict(amount)}
            for loop, amount in event.spin_loops.items()
        ],
    }


def _split(split: Split) -> Json:
    return {**asdict(split.whole), "share": {name: split.share(name) for name in CODE_CLASSES}}


def _code(code: FunctionPart, amount: Amount, caller: Caller | None) -> Json:
    return {
        **_function(code.function),
        "class": code.code_class,
        "license": code.function.license if code.function.object.scanned else None,
        "caller": caller._asdict() if caller else None,
        **asdict(amount),
    }


def _function(function: Function) -> Json:
    address = None if function.address is None else hex(function.address)
    return {"object": function.object.path, "name": function.name, "address": address}


def _known(number: int) -> int | None:
    return number if number >= 0 else None
