"""The report for a reader: the verdict, what to try, then the tables behind them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product

from avxkit.console.tables import lay_out
from avxkit.console.terminal import PIPE, Screen, paragraph, stdout_screen
from avxkit.console.units import counted, percent
from avxprof.analysis.amounts import NOTHING, Amount, regroup
from avxprof.analysis.breakdown import Density, FunctionPart, Split
from avxprof.analysis.changes import Changes, Side
from avxprof.analysis.event_meanings import LEVELS, LOWERED_LEVELS
from avxprof.analysis.findings import Findings
from avxprof.analysis.report import Report
from avxprof.analysis.whereabouts import brief, short
from avxprof.profile.model import CODE_CLASSES, Function, file_name
from avxprof.reports.bursts import exposure_text, rate_heading, rate_text
from avxprof.reports.whereabouts import in_your_code

_EXAMPLES = 2
_MOST_LINES, _ROWS, _FEWEST_ROWS = 50, 10, 3
_PIPE_WIDTH, _SHORTEST_CALLER = 160, 16
# A function with less is left out of the short report.
_LEAST_SHARE = 0.005
_NOTICEABLE = 0.05
_LEGEND = (
    "At license 1 a Skylake-SP slows down, and at 2 more so. Density is the share of the "
    "instructions that ran there that are wide."
)
_UNKNOWN_WIDTHS = {"scalar": "<256", "unscanned": "unscanned"}
_MORE = "--all adds callers and lines, shares by process, CPU and license, and unsampled wide code."


def as_text(report: Report, top: int | None = None, *, everything: bool = False) -> str:
    """`top` limits the rows of each table. Without it, they shrink until the report fits."""
    if everything:
        return _joined(_all_sections(report, top or _ROWS))
    if top:
        return _joined(_main_sections(report, top, detail=2))
    for detail, rows in product((2, 1, 0), range(_ROWS, _FEWEST_ROWS - 1, -1)):
        text = _joined(_main_sections(report, rows, detail))
        if text.count("\n") < _MOST_LINES and (rows > _ROWS // 2 or not detail):
            return text
    return "\n".join([*text.split("\n")[: _MOST_LINES - 1], "--all prints the rest."])


def _joined(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _main_sections(report: Report, top: int, detail: int) -> Iterator[list[str]]:
    """With less `detail`, the lines and callers go, and then the lesser reasons and remedies."""
    findings, verdict = report.findings, report.verdict
    yield from _opening(report, top)
    yield _hot_code(report, top, _LEAST_SHARE)
    yield _reasons(report, None if detail else top)
    if verdict.answer != "nothing":
        yield _remedies(report, None if detail else 1)
        yield _culprits(findings, top // 2) if findings.slowdowns else []
        yield _bursts(findings, top // 2) if findings.bursts and findings.bursts.functions else []
    yield _hosts(findings, top)
    yield in_your_code(findings, 2, least_share=_NOTICEABLE) if detail == 2 else []
    # The notes say how to see more of unscanned code, and of the callers of wide code.
    has_use = findings.main.classes.share("zmm", "ymm", "unscanned") >= _NOTICEABLE
    notes = report.notes[: 1 + detail] if has_use else ()
    yield [line for note in (*notes, _MORE) for line in paragraph(note)]


def _all_sections(report: Report, top: int) -> Iterator[list[str]]:
    findings = report.findings
    yield from _opening(report, top)
    yield from (
        _hot_code(report, top, 0),
        _reasons(report, None),
        _remedies(report, None),
        _hosts(findings, top),
        _culprits(findings, top),
        _bursts(findings, top),
        in_your_code(findings, top),
        _frequencies(findings),
        _classes(findings),
        _licenses(findings),
        _victims(findings, top),
        _spin_loops(findings, top),
        _processes(findings, top),
        _cpus(findings, top if findings.fleet else None),
        _never_sampled(findings.never_sampled, top),
    )
    if report.notes:
        yield ["Notes", *(line for note in report.notes for line in paragraph(note, 2))]


def _opening(report: Report, top: int) -> Iterator[list[str]]:
    sentences = (report.scope, report.evidence, *report.findings.caveats.sentences)
    yield paragraph(report.verdict.text)
    yield [line for sentence in sentences for line in paragraph(sentence)]
    yield _changes(report.changes, top) if report.changes else []


def _hot_code(report: Report, top: int, least_share: float) -> list[str]:
    findings, main = report.findings, report.findings.main
    kinds = {f: m.kind for m in reversed(report.missed or ()) for f in (m.function, *m.others)}
    parts = regroup(
        ((code, width), amount)
        for code in main.functions
        for width, amount in main.widths(code).items()
    )
    rows = [
        (
            percent(main.share(amount)),
            str(width or ("scalar" if width == 0 else _UNKNOWN_WIDTHS[code.code_class])),
            *_whereabouts(findings, code),
            kinds.get(code.function, ""),
        )
        for rank, ((code, width), amount) in enumerate(parts.items())
        if main.share(amount) >= least_share or rank < _FEWEST_ROWS or top > _ROWS
    ]
    header = (findings.main_event, "width", "function", "file", "called from", "why" * bool(kinds))
    return _section("Hot code", header, ">>npn<", rows, top, spare=[4])


def _reasons(report: Report, most: int | None) -> list[str]:
    if report.missed is None:
        return paragraph("128-bit code and the reasons for narrow code were not recorded.")
    lines = []
    for missed in report.missed[:most]:
        first, *rest = paragraph(f"{missed.kind}: {missed.text}", indent=4)
        lines += [first[2:], *rest]
    return lines and ["Why", *lines]


def _remedies(report: Report, most: int | None) -> list[str]:
    if not report.verdict.advisable:
        return []
    if not report.remedies and not report.switches:
        return paragraph("No remedy is known for the wide code that is left.")
    title = "What to try, cheapest first."
    if report.verdict.answer == "nothing":
        title = "What to try, but only if other programs on the same cores are being slowed."
    lines = paragraph(f"{title} Narrowing can cost more than it saves, so measure each.")
    for switch in report.switches:
        lines += paragraph(switch.effect, indent=2) if switch.kind == "none" else []
    for remedy in report.remedies[:most]:
        lines += [f"  {remedy.action}", *paragraph(remedy.effect, indent=6)]
        lines += [f"      $ {remedy.compare}"] if remedy.compare else []
    if not all(remedy.compare for remedy in report.remedies):
        lines.append("  To measure a new build or option against the old one:")
        lines.append("      $ avxprof compare --try 'env P=./new' -- sh -c '${P:-./old} ARGUMENTS'")
    return lines


def _changes(changes: Changes, top: int) -> list[str]:
    shown = [change for change in changes.functions if change.is_clear]
    watched = changes.exposed is not None
    rows = [
        (
            _side(change.old),
            _side(change.new),
            *(_rate(side.per_second or 0) for side in (change.old, change.new) if watched),
            short(change.name),
            change.file,
        )
        for change in shown
    ]
    header = ("before", "now", *("bursts/s before", "now") * watched, "function", "file")
    table = _section(
        "Functions that clearly changed", header, ">>" + ">>" * watched + "np", rows, top
    )
    return [*paragraph(changes.conclusion), *(table and ["", *table])]


def _side(side: Side) -> str:
    shown = {name: share for name, share in side.shares.items() if share >= side.share / 20}
    return ", ".join(f"{percent(share)} {name}" for name, share in shown.items()) or "none"


def _bursts(findings: Findings, top: int) -> list[str]:
    if not (bursts := findings.bursts):
        return []
    rows = [
        (rate_text(row), str(row.license), *_whereabouts(findings, code))
        for code, row in bursts.functions
    ]
    header = (rate_heading(bursts), "license", "function", "file", "nearest named caller")
    title = "Bursts: entries into code that can lower a license"
    table = _section(title, header, ">>npn", rows, top) or ["Bursts: none were seen"]
    return [*table, *paragraph(exposure_text(bursts, findings.whole), indent=2)]


def _frequencies(findings: Findings) -> list[str]:
    if not (clock := findings.clock):
        return []
    figures = {
        "just after wide code": clock.after_wide,
        "otherwise": clock.otherwise,
        "all readings": clock.overall,
        **{f"CPU {cpu}": spread for cpu, spread in clock.cpus.items()},
    }
    rows = [
        (name, f"{s.median:.2f} ({s.low:.2f}-{s.high:.2f}) GHz") for name, s in figures.items() if s
    ]
    title = f"Frequency, from {counted(clock.readings, 'reading')}"
    return _section(title, ("when or where", "median (quartiles)"), "<<", rows)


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
        event = findings.main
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
            str(findings.license_of(code)),
            _density(findings.main.density.get(code)),
            *_whereabouts(findings, code),
        )
        for code in findings.culprits
    ]
    title = "Culprits: wide code" if findings.slowdowns else "Wide code"
    header = (*events, "class", "license", "density", "function", "file", "nearest named caller")
    lines = _section(title, header, ">" * len(events) + "<>>npn", rows, top)
    lines += paragraph(_LEGEND, indent=2) if lines else []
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
    return _section(title, header, ">" * len(events) + "npn", rows, top)


def _spin_loops(findings: Findings, top: int) -> list[str]:
    event = findings.main
    rows = [
        (
            percent(amount.share_of(event.classes.whole)),
            _weight(amount, event.unit),
            loop.rule,
            short(loop.function.name),
            file_name(loop.function),
        )
        for loop, amount in event.spin_loops.items()
    ]
    header = (findings.main_event, "total", "rule", "function", "file")
    return _section("Spin loops (`avxscan --lint` finds them)", header, ">><np", rows, top)


def _hosts(findings: Findings, top: int) -> list[str]:
    rows = [
        (
            row.host.name,
            *_shares(row.classes),
            percent(row.exposure.after_any) if row.exposure else "unknown",
            "unknown" if row.loss is None else percent(row.loss),
            ", ".join(oddity.measure for oddity in row.oddities),
        )
        for row in findings.fleet
    ]
    header = ("host", "samples", *CODE_CLASSES, "exposed", "estimated loss", "stands out in")
    return _section(f"By host ({findings.main_event})", header, "<>>>>>>><", rows, top)


def _processes(findings: Findings, top: int) -> list[str]:
    rows = [
        (key.host, f"{key.name} ({_number(key.pid)})", *_shares(split))
        for key, split in findings.main.processes.items()
    ]
    return _by_place(findings, ("process", "samples", *CODE_CLASSES), rows, top)


def _cpus(findings: Findings, top: int | None) -> list[str]:
    cpus = findings.main.cpus
    header = ["CPU", "samples", *CODE_CLASSES]
    rows = [[key.host, _number(key.cpu), *_shares(split)] for key, split in cpus.items()]
    if findings.cycles:
        header.append("cycles at license 1 or 2")
        for row, key in zip(rows, cpus, strict=True):
            row.append(percent(findings.lowered_share(key)))
    return _by_place(findings, header, rows, top)


def _by_place(
    findings: Findings, header: Sequence[str], rows: Sequence[Sequence[str]], top: int | None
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
            ", ".join(short(function.name) for function in group[:_EXAMPLES]),
        )
        for group in files.values()
    ]
    title = "Wide functions that were present but never sampled"
    return _section(title, ("file", "zmm", "ymm", "such as"), "p>>n", rows, top)


def _section(
    title: str,
    header: Sequence[str],
    alignment: str,
    rows: Sequence[Sequence[str]],
    top: int | None = None,
    spare: Sequence[int] = (),
) -> list[str]:
    if not rows:
        return []
    screen = Screen((stdout_screen().width or _PIPE_WIDTH) - 2, color=False)
    has_names = "n" in alignment
    lines = lay_out([header, *islice(rows, top)], alignment, screen if has_names else PIPE, spare)
    if top is not None and len(rows) > top:
        lines.append(f"and {len(rows) - top:,} more, which --top shows")
    return [title, *(f"  {line}" for line in lines)]


def _event_shares(findings: Findings, events: Iterable[str], code: FunctionPart) -> Iterator[str]:
    for name in events:
        event = findings.events[name]
        yield percent(event.functions.get(code, NOTHING).share_of(event.classes.whole))


def _whereabouts(findings: Findings, code: FunctionPart) -> tuple[str, str, str]:
    caller = findings.caller_of(code)
    length = max(_SHORTEST_CALLER, (stdout_screen().width or _PIPE_WIDTH) // 4)
    called_from = short(caller.name, length) + " (uncertain)" * caller.uncertain if caller else ""
    hint = f" ({code.function.hint}?)" if code.function.hint else ""
    return brief(code.function.name) + hint, file_name(code.function), called_from


def _shares(split: Split) -> tuple[str, ...]:
    return f"{split.whole.samples:,}", *(percent(split.share(name)) for name in CODE_CLASSES)


def _weight(amount: Amount, unit: str) -> str:
    return f"{amount.weight / 1e9:,.3f} s" if unit == "ns" else f"{amount.weight:,} {unit}"


def _rate(per_second: float) -> str:
    return f"{per_second:,.{1 if 0 < per_second < 10 else 0}f}"


def _density(density: Density | None) -> str:
    return "unknown" if density is None else f"{density.share:.0%}" + " (low)" * density.is_low


def _number(number: int) -> str:
    return str(number) if number >= 0 else "unknown"
