"""The report for a reader: the conclusion, what to try, then the tables behind them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from avxkit.console.tables import lay_out
from avxkit.console.terminal import paragraph
from avxkit.console.units import counted, percent
from avxprof.analysis.amounts import NOTHING, Amount
from avxprof.analysis.breakdown import FunctionPart, Split
from avxprof.analysis.event_meanings import LEVELS, LOWERED_LEVELS
from avxprof.analysis.findings import Findings
from avxprof.analysis.report import Report
from avxprof.profile.model import CODE_CLASSES, Function, file_name, is_nameless

_LONGEST_NAME = 44
_EXAMPLES = 2


def as_text(report: Report, top: int) -> str:
    """`top` limits the rows of the tables that can be long."""
    findings = report.findings
    caveats = [line for sentence in findings.caveats.sentences for line in paragraph(sentence)]
    sections = (
        [*paragraph(report.conclusion), *caveats],
        _remedies(report),
        _classes(findings),
        _licenses(findings),
        _culprits(findings, top),
        _victims(findings, top),
        _spin_loops(findings, top),
        _processes(findings, top),
        _cpus(findings),
        _never_sampled(findings.never_sampled, top),
    )
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _remedies(report: Report) -> list[str]:
    lines = (
        ["What to try, cheapest first (narrower code is itself slower, so measure)"]
        if report.remedies
        else []
    )
    for remedy in report.remedies:
        lines += [f"  {remedy.action}", *paragraph(remedy.effect, indent=6)]
    return lines


def _classes(findings: Findings) -> list[str]:
    rows = [
        (name, _weight(event.classes.whole, event.unit), *_shares(event.classes))
        for name, event in findings.events.items()
    ]
    return _section("By class", ("event", "total", "samples", *CODE_CLASSES), "<>>>>>>", rows)


def _licenses(findings: Findings) -> list[str]:
    if cycles := findings.cycles:
        title, unit, whole = "By license, as counted", findings.events["lvl0"].unit, cycles
        amounts = [findings.weight_of(level) for level in LEVELS]
    else:
        event = findings.events[findings.main_event]
        title = "By the highest license that the code can ask of a Skylake-SP (from the scan)"
        unit, whole = event.unit, event.classes.whole
        amounts = [event.licenses.get(level, NOTHING) for level in range(3) if event.licenses]
    rows = [
        (str(level), _weight(amount, unit), percent(amount.share_of(whole)))
        for level, amount in enumerate(amounts)
    ]
    return _section(title, ("license", "total", "share"), "<>>", rows)


def _culprits(findings: Findings, top: int) -> list[str]:
    events = list(dict.fromkeys((*findings.slowdowns, findings.main_event)))
    rows = [
        (
            *_event_shares(findings, events, code),
            code.code_class,
            str(code.function.license),
            *_whereabouts(findings, code),
        )
        for code in findings.culprits
    ]
    title = "Culprits: wide code" if findings.slowdowns else "Wide code"
    header = (*events, "class", "license", "function", "file", "nearest named caller")
    lines = _section(title, header, ">" * len(events) + "<><<<", rows, top)
    if "throttle" in findings.slowdowns:
        throttle = findings.events["throttle"].classes
        dropped = counted(throttle.amount("scalar").samples, "throttle sample")
        lines += paragraph(
            f"The cross-filter dropped {dropped} in scalar code "
            f"({percent(throttle.share('scalar'))}) as false positives.",
            indent=2 if lines else 0,
        )
    return lines


def _victims(findings: Findings, top: int) -> list[str]:
    events = [name for name in findings.slowdowns if name in LOWERED_LEVELS]
    rows = [
        (*_event_shares(findings, events, code), *_whereabouts(findings, code))
        for code in findings.victims
    ]
    header = (*events, "function", "file", "nearest named caller")
    title = "Victims: scalar code at a lowered license"
    return _section(title, header, ">" * len(events) + "<<<", rows, top)


def _spin_loops(findings: Findings, top: int) -> list[str]:
    event = findings.events[findings.main_event]
    rows = [
        (
            percent(amount.share_of(event.classes.whole)),
            _weight(amount, event.unit),
            loop.rule,
            _short(loop.function.name),
            file_name(loop.function),
        )
        for loop, amount in event.spin_loops.items()
    ]
    header = (findings.main_event, "total", "rule", "function", "file")
    return _section("Spin loops (`avxscan --lint` finds them)", header, ">><<<", rows, top)


def _processes(findings: Findings, top: int) -> list[str]:
    rows = [
        (key.host, f"{key.name} ({_number(key.pid)})", *_shares(split))
        for key, split in findings.events[findings.main_event].processes.items()
    ]
    return _by_place(findings, ("process", "samples", *CODE_CLASSES), rows, top)


def _cpus(findings: Findings) -> list[str]:
    cpus = findings.events[findings.main_event].cpus
    header = ["CPU", "samples", *CODE_CLASSES]
    rows = [[key.host, _number(key.cpu), *_shares(split)] for key, split in cpus.items()]
    if findings.cycles:
        header.append("cycles at license 1 or 2")
        for row, key in zip(rows, cpus, strict=True):
            row.append(percent(findings.lowered_share(key)))
    return _by_place(findings, header, rows)


def _by_place(
    findings: Findings, header: Sequence[str], rows: Sequence[Sequence[str]], top: int | None = None
) -> list[str]:
    """Each row starts with its host, which is shown only if there are several."""
    title = f"By {header[0]} ({findings.main_event})"
    alignment = "<" + ">" * (len(header) - 1)
    if len(findings.hosts) > 1:
        return _section(title, ("host", *header), "<" + alignment, rows, top)
    return _section(title, header, alignment, [row[1:] for row in rows], top)


def _never_sampled(functions: Iterable[Function], top: int) -> list[str]:
    files: dict[str, list[Function]] = {}
    for function in functions:
        files.setdefault(function.object.path, []).append(function)
    rows = [
        (
            file_name(group[0]),
            *(str(sum(f.code_class == name for f in group)) for name in ("zmm", "ymm")),
            ", ".join(_short(function.name) for function in group[:_EXAMPLES]),
        )
        for group in files.values()
    ]
    title = "Wide functions that were present but never sampled"
    return _section(title, ("file", "zmm", "ymm", "such as"), "<>><", rows, top)


def _section(
    title: str,
    header: Sequence[str],
    alignment: str,
    rows: Sequence[Sequence[str]],
    top: int | None = None,
) -> list[str]:
    if not rows:
        return []
    lines = lay_out([header, *islice(rows, top)], alignment)
    if top is not None and len(rows) > top:
        lines.append(f"and {len(rows) - top:,} more, which --top shows")
    return [title, *(f"  {line}" for line in lines)]


def _event_shares(findings: Findings, events: Iterable[str], code: FunctionPart) -> Iterator[str]:
    for name in events:
        event = findings.events[name]
        yield percent(event.functions.get(code, NOTHING).share_of(event.classes.whole))


def _whereabouts(findings: Findings, code: FunctionPart) -> tuple[str, str, str]:
    caller = findings.caller_of(code) if is_nameless(code.function) else None
    called_from = _short(caller.name) + " (uncertain)" * caller.uncertain if caller else ""
    return _short(code.function.name), file_name(code.function), called_from


def _shares(split: Split) -> tuple[str, ...]:
    return f"{split.whole.samples:,}", *(percent(split.share(name)) for name in CODE_CLASSES)


def _weight(amount: Amount, unit: str) -> str:
    return f"{amount.weight / 1e9:,.3f} s" if unit == "ns" else f"{amount.weight:,} {unit}"


def _number(number: int) -> str:
    return str(number) if number >= 0 else "unknown"


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
