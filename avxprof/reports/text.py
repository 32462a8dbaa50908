"""The report for a reader: the verdict, what to try, then the tables behind them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

from avxkit.console.tables import lay_out
from avxkit.console.terminal import PIPE, Screen, paragraph, stdout_screen
from avxkit.console.units import counted, percent
from avxprof.analysis.amounts import NOTHING, Amount, grouped, regroup
from avxprof.analysis.breakdown import FunctionPart, Split
from avxprof.analysis.changes import Changes, Side
from avxprof.analysis.event_meanings import LEVELS, LOWERED_LEVELS
from avxprof.analysis.findings import Findings
from avxprof.analysis.report import Report
from avxprof.analysis.whereabouts import brief, short
from avxprof.profile.model import CODE_CLASSES, WIDE_CLASSES, file_name
from avxprof.reports.bursts import exposure_text, rate_heading, rate_text
from avxprof.reports.whereabouts import in_your_code

Row = Mapping[str, object]
"""Its cells, by their columns' headings."""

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
_WIDTHS = {0: "scalar", "scalar": "<256"}
_MORE = "--all adds callers and lines, shares by process, CPU and license, and unsampled wide code."
# As `lay_out` spells it, by heading. Other columns hold numbers.
_ALIGNMENT = {
    "file": "p",
    **dict.fromkeys(("function", "called from", "such as"), "n"),
    **dict.fromkeys(("why", "class", "rule", "event", "host", "process", "stands out in"), "<"),
}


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
    findings = report.findings
    yield from _opening(report, top, _LEAST_SHARE if top <= _ROWS else 0)
    yield _reasons(report, None if detail else top)
    if report.verdict.answer != "nothing":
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
    findings, main = report.findings, report.findings.main
    yield from _opening(report, top, 0)
    yield from (_reasons(report, None), _remedies(report, None), _hosts(findings, top))
    yield from (_culprits(findings, top), _bursts(findings, top), in_your_code(findings, top))
    rows: list[Row]
    if clock := findings.clock:
        spreads = {"just after wide code": clock.after_wide, "otherwise": clock.otherwise}
        spreads |= {"all readings": clock.overall} | {f"CPU {c}": s for c, s in clock.cpus.items()}
        rows = [
            {
                "readings": name,
                "median (quartiles)": f"{s.median:.2f} ({s.low:.2f}-{s.high:.2f}) GHz",
            }
            for name, s in spreads.items()
            if s
        ]
        yield _table(f"Frequency, from {counted(clock.readings, 'reading')}", rows)

    rows = [
        {"event": name, **_total(event.classes.whole, event.unit), **_shares(event.classes)}
        for name, event in findings.events.items()
    ]
    yield _table("By class", rows)

    title = "By the highest license that the code can ask of a Skylake-SP (from the scan)"
    unit, whole = main.unit, main.classes.whole
    amounts = [main.licenses.get(level, NOTHING) for level in range(3) if main.licenses]
    if findings.cycles:
        title, unit, whole = "By license, as counted", findings.events["lvl0"].unit, findings.cycles
        amounts = list(map(findings.weight_of, LEVELS))
    rows = [
        {"license": level, **_total(amount, unit), "share": percent(amount.share_of(whole))}
        for level, amount in enumerate(amounts)
    ]
    yield _table(title, rows)

    events = [name for name in findings.slowdowns if name in LOWERED_LEVELS]
    rows = [_code(findings, code, events) for code in findings.victims]
    yield _table("Victims: scalar code at a lowered license", rows, top)

    rows = [
        {
            findings.main_event: percent(main.share(amount)),
            **_total(amount, main.unit),
            "rule": rule,
        }
        | {"function": short(function.name), "file": file_name(function)}
        for (function, rule), amount in main.spin_loops.items()
    ]
    yield _table("Spin loops (`avxscan --lint` finds them)", rows, top)

    has_hosts = len({host for host, _ in main.cpus}) > 1
    rows = [
        {"host": has_hosts and host, "process": f"{name} ({_number(pid)})", **_shares(split)}
        for (host, pid, name), split in main.processes.items()
    ]
    yield _table(f"By process ({findings.main_event})", rows, top)
    rows = [
        {"host": has_hosts and key[0], "CPU": _number(key[1]), **_shares(split)}
        | {
            "cycles at license 1 or 2": bool(findings.cycles)
            and percent(findings.lowered_share(key))
        }
        for key, split in main.cpus.items()
    ]
    yield _table(f"By CPU ({findings.main_event})", rows, top if findings.fleet else None)

    rows = [
        {"file": file_name(group[0])}
        | {name: sum(function.code_class == name for function in group) for name in WIDE_CLASSES}
        | {"such as": ", ".join(short(function.name) for function in group[:_EXAMPLES])}
        for group in grouped((f.object.path, f) for f in findings.never_sampled).values()
    ]
    yield _table("Wide functions that were present but never sampled", rows, top)
    if report.notes:
        yield ["Notes", *(line for note in report.notes for line in paragraph(note, 2))]


def _opening(report: Report, top: int, least_share: float) -> Iterator[list[str]]:
    findings, main = report.findings, report.findings.main
    sentences = (report.scope, report.evidence, *findings.caveats.sentences)
    yield paragraph(report.verdict.text)
    yield [line for sentence in sentences for line in paragraph(sentence)]
    if report.changes:
        yield paragraph(report.changes.conclusion)
        yield _changes(report.changes, top)
    kinds = {f: m.kind for m in reversed(report.missed or ()) for f in (m.function, *m.others)}
    parts = regroup(((c, w), a) for c in main.functions for w, a in main.sampled[c].widths.items())
    rows = [
        {findings.main_event: percent(main.share(amount))}
        | {"width": _WIDTHS.get(code.code_class if width is None else width, width or "unscanned")}
        | _code(findings, code)
        | {"why": kinds.get(code.function, "") if kinds else False}
        for rank, ((code, width), amount) in enumerate(parts.items())
        if main.share(amount) >= least_share or rank < _FEWEST_ROWS
    ]
    yield _table("Hot code", rows, top, spare=[4])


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
    def shares(side: Side) -> str:
        least = sum(side.shares.values()) / 20
        shown = (
            f"{percent(share)} {name}" for name, share in side.shares.items() if share >= least
        )
        return ", ".join(shown) or "none"

    def rate(side: Side) -> str | bool:
        return (n := side.per_second) is not None and f"{n:,.{1 if 0 < n < 10 else 0}f}"

    rows = [
        {"before": shares(old), "now": shares(new)}
        | {"bursts/s before": rate(old), "bursts/s now": rate(new)}
        | {"function": short(name), "file": file}
        for file, name, old, new, is_clear in changes.functions
        if is_clear
    ]
    return _table("Functions that clearly changed", rows, top)


def _bursts(findings: Findings, top: int) -> list[str]:
    if not (bursts := findings.bursts):
        return []
    rows = [
        {rate_heading(bursts): rate_text(row), "license": row.license, **_code(findings, code)}
        for code, row in bursts.functions
    ]
    table = _table("Bursts: entries into code that can lower a license", rows, top)
    return (table or ["Bursts: none were seen"]) + paragraph(
        exposure_text(bursts, findings.whole), 2
    )


def _culprits(findings: Findings, top: int) -> list[str]:
    rows = []
    for code in findings.culprits:
        density, timed = "unknown", findings.main.sampled.get(code)
        if timed and timed.density:
            density = f"{timed.density:.0%}" + " (low)" * timed.is_sparse
        license = findings.sampled(code)[0].license
        cells = {"class": code.code_class, "license": license, "density": density}
        rows.append(_code(findings, code, (*findings.slowdowns, findings.main_event), **cells))
    lines = _table("Culprits: wide code" if findings.slowdowns else "Wide code", rows, top)
    lines += paragraph(_LEGEND, indent=2) if lines else []
    if "throttle" in findings.slowdowns:
        throttle = findings.events["throttle"].classes
        dropped = counted(throttle.amount("scalar").samples, "throttle sample")
        share = percent(throttle.share("scalar"))
        text = f"The cross-filter dropped {dropped} in scalar code ({share}) as false positives."
        lines += paragraph(text, indent=2 if lines else 0)
    return lines


def _hosts(findings: Findings, top: int) -> list[str]:
    rows = [
        {"host": row.host.name, **_shares(row.classes)}
        | {"exposed": "unknown" if row.exposed is None else percent(row.exposed)}
        | {"estimated loss": "unknown" if row.loss is None else percent(row.loss)}
        | {"stands out in": ", ".join(row.oddities)}
        for row in findings.fleet
    ]
    return _table(f"By host ({findings.main_event})", rows, top)


def _table(
    title: str, rows: Sequence[Row], top: int | None = None, spare: Sequence[int] = ()
) -> list[str]:
    """A column whose cells are False is left out."""
    if not rows:
        return []
    headings = [heading for heading, cell in rows[0].items() if cell is not False]
    alignment = "".join(_ALIGNMENT.get(heading, ">") for heading in headings)
    screen = Screen((stdout_screen().width or _PIPE_WIDTH) - 2, color=False)
    cells = ([row[heading] for heading in headings] for row in rows[:top])
    lines = lay_out([headings, *cells], alignment, screen if "n" in alignment else PIPE, spare)
    if top is not None and len(rows) > top:
        lines.append(f"and {len(rows) - top:,} more, which --top shows")
    return [title, *(f"  {line}" for line in lines)]


def _code(
    findings: Findings, code: FunctionPart, events: Iterable[str] = (), **cells: object
) -> dict[str, object]:
    """Its share of each event, the other cells, and then where it is."""
    function, caller = code.function, findings.caller_of(code)
    length = max(_SHORTEST_CALLER, (stdout_screen().width or _PIPE_WIDTH) // 4)
    return {
        **{event: percent(findings.events[event].share_in(code)) for event in events},
        **cells,
        "function": brief(function.name) + f" ({function.hint}?)" * bool(function.hint),
        "file": file_name(function),
        "called from": short(caller.name, length) + " (uncertain)" * caller.uncertain
        if caller
        else "",
    }


def _shares(split: Split) -> Row:
    return {"samples": f"{split.whole.samples:,}"} | {
        c: percent(split.share(c)) for c in CODE_CLASSES
    }


def _total(amount: Amount, unit: str) -> Row:
    return {
        "total": f"{amount.weight / 1e9:,.3f} s" if unit == "ns" else f"{amount.weight:,} {unit}"
    }


def _number(number: int) -> str:
    return str(number) if number >= 0 else "unknown"
