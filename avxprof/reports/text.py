"""The report for a reader: the verdict, what to try, then the tables behind them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product

from avxkit.console.tables import lay_out
from avxkit.console.terminal import PIPE, Screen, paragraph, printable, stdout_screen
from avxkit.console.units import counted, describe_duration, percent
from avxprof.analysis.amounts import Amount, Sums, regroup
from avxprof.analysis.breakdown import FunctionPart, Split
from avxprof.analysis.changes import Changes, Side
from avxprof.analysis.event_meanings import LEVELS, LOWERED_LEVELS
from avxprof.analysis.findings import Findings
from avxprof.analysis.report import Report
from avxprof.analysis.whereabouts import CallChain, brief, short
from avxprof.profile.columns import Key, grouped
from avxprof.profile.model import BITS, CODE_CLASSES, UNKNOWN, SourceLine, display_name, file_name

Row = Mapping[str, object]
"""Its cells by their columns' headings. A float is a share, and None is unknown."""

_EXAMPLES = 2
# The highest level of detail, which --all asks for.
_EVERYTHING = 3
_MOST_LINES, _ROWS, _FEWEST_ROWS = 50, 10, 3
_PIPE_WIDTH, _SHORTEST_CALLER = 160, 16
# A function with less is left out of the short report.
_LEAST_SHARE = 0.005
_NOTICEABLE = 0.05
# Of the wide code. JSON has the lesser functions too.
_LEAST_PART = 0.03
_MOST_CHAINS, _LEAST_CHAIN = 3, 0.1
_NEAREST_CALLS, _OUTERMOST_CALLS = 2, 3
_LEGEND = (
    "At license 1 a Skylake-SP slows down, and at 2 more so. Density is the share of the "
    "instructions that ran there that are wide."
)
_UNKNOWN_WIDTHS = {"scalar": "<256", "unscanned": "unscanned"}
_MORE = "--all adds callers and lines, shares by process, CPU and license, and unsampled wide code."
# As `lay_out` spells it, by heading. Other columns hold numbers.
_ALIGNMENT = {
    "file": "p",
    **dict.fromkeys(("function", "called from", "such as"), "n"),
    **dict.fromkeys(("why", "class", "rule", "event", "host", "process", "stands out in"), "<"),
}


def as_text(report: Report, top: int | None = None, *, everything: bool = False) -> str:
    """`top` limits the rows of each table. Without it, they shrink until the report fits."""
    if everything or top:
        return _joined(_sections(report, top or _ROWS, _EVERYTHING if everything else 2))
    for detail, rows in product((2, 1, 0), range(_ROWS, _FEWEST_ROWS - 1, -1)):
        text = _joined(_sections(report, rows, detail))
        if text.count("\n") < _MOST_LINES and (rows > _ROWS // 2 or not detail):
            return text
    return "\n".join([*text.split("\n")[: _MOST_LINES - 1], "--all prints the rest."])


def _joined(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _sections(report: Report, top: int, detail: int) -> Iterator[list[str]]:
    """At a `detail` of 1 the lines and callers go, and at 0 the lesser reasons and remedies."""
    findings, is_whole = report.findings, detail == _EVERYTHING
    yield paragraph(report.verdict.text)
    yield _paragraphs((report.scope, report.evidence, *findings.caveats.sentences))
    if report.changes:
        yield paragraph(report.changes.conclusion)
        yield _changes(report.changes, top)
    yield _hot_code(report, top, 0 if is_whole or top > _ROWS else _LEAST_SHARE)
    yield _reasons(report, None if detail else top)
    if is_whole:
        yield _remedies(report, None)
        for section in (_hosts, _culprits, _bursts, _in_your_code, _victims, _spin_loops):
            yield section(findings, top)
        yield from _totals(findings, top)
        yield _never_sampled(findings, top)
        yield ["Notes", *_paragraphs(report.notes, 2)] if report.notes else []
        return
    if report.verdict.answer != "nothing":
        yield _remedies(report, None if detail else 1)
        yield _culprits(findings, top // 2) if findings.slowdowns else []
        yield _bursts(findings, top // 2) if findings.burst_functions else []
    yield _hosts(findings, top)
    yield _in_your_code(findings, 2, _NOTICEABLE) if detail == 2 else []
    # The notes say how to see more of unscanned code, and of the callers of wide code.
    has_use = findings.main.classes.share("zmm", "ymm", "unscanned") >= _NOTICEABLE
    yield _paragraphs((*(report.notes[: 1 + detail] if has_use else ()), _MORE))


def _paragraphs(texts: Iterable[str], indent: int = 0) -> list[str]:
    return [line for text in texts for line in paragraph(text, indent)]


def _hanging(label: str, text: str, indent: int) -> list[str]:
    first, *rest = paragraph(text, indent)
    return [label + first[indent:], *rest]


def _hot_code(report: Report, top: int, least_share: float) -> list[str]:
    findings, main, rows = report.findings, report.findings.main, []
    kinds = {f: m.kind for m in reversed(report.missed or ()) for f in (m.function, *m.others)}
    parts = regroup(((c, w), a) for c in main.functions for w, a in main.sampled[c].widths.items())
    for rank, ((code, bits), amount) in enumerate(parts.items()):
        if main.share(amount) >= least_share or rank < _FEWEST_ROWS:
            width = _UNKNOWN_WIDTHS[code.code_class] if bits is None else bits or "scalar"
            row = {findings.main_event: main.share(amount), **_code(findings, code, width=width)}
            rows.append(row | ({"why": kinds.get(code.function, "")} if kinds else {}))
    return _table("Hot code", rows, top, spare=[4])


def _reasons(report: Report, most: int | None) -> list[str]:
    if report.missed is None:
        return paragraph("128-bit code and the reasons for narrow code were not recorded.")
    texts = (f"{missed.kind}: {missed.text}" for missed in report.missed[:most])
    lines = [line for text in texts for line in _hanging("  ", text, 4)]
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
    lines += _paragraphs((switch.effect for switch in report.switches if switch.kind == "none"), 2)
    for remedy in report.remedies[:most]:
        lines += [f"  {remedy.action}", *paragraph(remedy.effect, indent=6)]
        lines += [f"      $ {remedy.compare}"] if remedy.compare else []
    if not all(remedy.compare for remedy in report.remedies):
        lines.append("  To measure a new build or option against the old one:")
        lines.append("      $ avxprof compare --try 'env P=./new' -- sh -c '${P:-./old} ARGUMENTS'")
    return lines


def _changes(changes: Changes, top: int) -> list[str]:
    rows = []
    for file, name, old, new, _ in filter(lambda change: change.is_clear, changes.functions):
        row = {"before": _classes_of(old), "now": _classes_of(new)}
        for when, rate in (("before", old.per_second), ("now", new.per_second)):
            if rate is not None:
                row[f"bursts/s {when}"] = f"{rate:,.{1 if 0 < rate < 10 else 0}f}"
        rows.append({**row, "function": short(name), "file": file})
    return _table("Functions that clearly changed", rows, top)


def _classes_of(side: Side) -> str:
    shown = (name for name, share in side.shares.items() if share >= sum(side.shares.values()) / 20)
    return ", ".join(f"{percent(side.shares[name])} {name}" for name in shown) or "none"


def _bursts(findings: Findings, top: int) -> list[str]:
    if not (bursts := findings.bursts):
        return []
    rows, recorded = [], bursts.recorded
    # A profile from before there were trials has no rates by CPU time.
    heading = "a second" if bursts.share.low is None else "a CPU second"
    for code, row in bursts.functions:
        rate = row.per_second if row.per_cpu_second is None else row.per_cpu_second
        cell = f"{rate:,.0f}" if rate >= 1 else "under 1"
        if row.at_least is not None:
            cell = f"over {row.at_least:,.0f}" if row.at_least >= 1 else "unknown"
        rows.append({heading: cell, "license": row.license, **_code(findings, code)})
    share = f"an unknown share{bursts.share.span}" if bursts.exposed is None else bursts.share
    text = (
        f"Exposed: {share} of the {findings.whole} is outside wide code, but within "
        f"{describe_duration(bursts.recovery_us * 1e3)} after a burst. Watched "
        f"{recorded.watched:,} of {counted(recorded.watched + recorded.unwatched, 'function')}."
    )
    if recorded.undercount:
        text += f" These figures are lower bounds, because {recorded.undercount}."
    elif lowest := recorded.lowest_per_second:
        text += f" One that runs under {lowest:,.0f} times a second could have been missed."
    table = _table("Bursts: entries into code that can lower a license", rows, top)
    return [*(table or ["Bursts: none were seen"]), *paragraph(text, indent=2)]


def _in_your_code(findings: Findings, top: int, least_share: float = 0) -> list[str]:
    """Wide code that is no suspect must have `least_share` of the main event."""
    wide, main, lines = findings.culprits, findings.main.functions, []
    suspects = (code for code, share in findings.suspects.items() if share >= _LEAST_PART)
    sampled = (c for c in wide if wide.share(c) >= _LEAST_PART and main.share(c) >= least_share)
    bursts = [code for code, _ in findings.burst_functions[:1]]
    for code in islice(dict.fromkeys((*suspects, *sampled, *bursts)), top):
        found = max(findings.sampled(code), key=lambda each: each.amount.samples, default=None)
        if found and (found.callers or found.lines):
            lines.append(f"  {printable(short(display_name(code.function)))} [{code.code_class}]")
            lines += _chains(found.lines, found.amount, _inline_chain)
            lines += _chains(found.callers, found.amount, _call_chain)
    title = "Where it is in your code: each function's samples by line, and by caller"
    return lines and [title, *lines]


def _chains(chains: Sums[Key], whole: Amount, text: Callable[[Key], str]) -> Iterator[str]:
    for rank, (chain, amount) in enumerate(islice(chains.items(), _MOST_CHAINS)):
        if (share := amount.share_of(whole)) >= _LEAST_CHAIN or not rank:
            yield from _hanging(f"{share:8.0%}  ", text(chain), 10)


def _inline_chain(lines: tuple[SourceLine, ...]) -> str:
    named = (f"{at.place} in {short(at.function or UNKNOWN)}" for at in lines)
    return f"at {', inlined at '.join(named) if lines[1:] else lines[0].place}"


def _call_chain(chain: CallChain) -> str:
    calls = [short(name) + (f" ({at.place})" if at else "") for name, at in chain.calls]
    if len(calls) > _NEAREST_CALLS + 1 + _OUTERMOST_CALLS:
        calls[_NEAREST_CALLS:-_OUTERMOST_CALLS] = ["..."]
    return f"{'perhaps ' * chain.uncertain}called from {' < '.join(calls)}"


def _culprits(findings: Findings, top: int) -> list[str]:
    rows = []
    for code in findings.culprits:
        density, timed = None, findings.main.sampled.get(code)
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


def _victims(findings: Findings, top: int) -> list[str]:
    events = [name for name in findings.slowdowns if name in LOWERED_LEVELS]
    rows = [_code(findings, code, events) for code in findings.victims]
    return _table("Victims: scalar code at a lowered license", rows, top)


def _spin_loops(findings: Findings, top: int) -> list[str]:
    main, rows = findings.main, []
    for (function, rule), amount in main.spin_loops.items():
        time = {findings.main_event: main.share(amount), "total": _weight(amount, main.unit)}
        where = {"rule": rule, "function": short(function.name), "file": file_name(function)}
        rows.append({**time, **where})
    return _table("Spin loops (`avxscan --lint` finds them)", rows, top)


def _hosts(findings: Findings, top: int) -> list[str]:
    rows = []
    for row in findings.fleet:
        cost, odd = {"exposed": row.exposed, "estimated loss": row.loss}, ", ".join(row.oddities)
        rows.append({"host": row.host.name, **_shares(row.classes), **cost, "stands out in": odd})
    return _table(f"By host ({findings.main_event})", rows, top)


def _totals(findings: Findings, top: int) -> Iterator[list[str]]:
    main, events, cycles = findings.main, findings.events.items(), findings.cycles
    rows = [
        {"event": n, "total": _weight(e.whole, e.unit), **_shares(e.classes)} for n, e in events
    ]
    yield _table("By class", rows)
    title = "By the highest license that the code can ask of a Skylake-SP (from the scan)"
    amounts = [main.licenses.amount(level) for level in range(3) if main.licenses]
    unit, whole = (findings.events["lvl0"].unit, cycles) if cycles else (main.unit, main.whole)
    if cycles:
        title, amounts = "By license, as counted", list(map(findings.weight_of, LEVELS))
    rows = [
        {"license": level, "total": _weight(amount, unit), "share": amount.share_of(whole)}
        for level, amount in enumerate(amounts)
    ]
    yield _table(title, rows)
    processes, cpus = [], []
    for (host, pid, name), split in main.processes.items():
        process = {"process": f"{name} ({pid if pid >= 0 else 'unknown'})", **_shares(split)}
        processes.append({"host": host, **process} if findings.fleet else process)
    for (host, number), split in main.cpus.items():
        cpu = {"CPU": number if number >= 0 else None, **_shares(split)}
        if cycles:
            cpu["cycles at license 1 or 2"] = findings.lowered_share((host, number))
        cpus.append({"host": host, **cpu} if findings.fleet else cpu)
    yield _table(f"By process ({findings.main_event})", processes, top)
    yield _table(f"By CPU ({findings.main_event})", cpus, top if findings.fleet else None)


def _never_sampled(findings: Findings, top: int) -> list[str]:
    rows = []
    for group in grouped((f.object.path, f) for f in findings.never_sampled).values():
        counts: Row = {name: sum(f.code_class == name for f in group) for name in BITS}
        examples = ", ".join(short(function.name) for function in group[:_EXAMPLES])
        rows.append({"file": file_name(group[0]), **counts, "such as": examples})
    return _table("Wide functions that were present but never sampled", rows, top)


def _table(
    title: str, rows: Sequence[Row], top: int | None = None, spare: Sequence[int] = ()
) -> list[str]:
    if not rows:
        return []
    alignment = "".join(_ALIGNMENT.get(heading, ">") for heading in rows[0])
    screen = Screen((stdout_screen().width or _PIPE_WIDTH) - 2, color=False)
    cells = (list(map(_cell, row.values())) for row in rows[:top])
    lines = lay_out([list(rows[0]), *cells], alignment, screen if "n" in alignment else PIPE, spare)
    if top is not None and len(rows) > top:
        lines.append(f"and {len(rows) - top:,} more, which --top shows")
    return [title, *(f"  {line}" for line in lines)]


def _cell(value: object) -> object:
    if isinstance(value, float):
        return percent(value)
    return "unknown" if value is None else f"{value:,}" if isinstance(value, int) else value


def _code(
    findings: Findings, code: FunctionPart, events: Iterable[str] = (), **cells: object
) -> dict[str, object]:
    """Its share of each event, the other cells, and then where it is."""
    function, caller = code.function, findings.caller_of(code)
    length = max(_SHORTEST_CALLER, (stdout_screen().width or _PIPE_WIDTH) // 4)
    called_from = short(caller.name, length) + " (uncertain)" * caller.uncertain if caller else ""
    return {
        **{event: findings.events[event].functions.share(code) for event in events},
        **cells,
        "function": brief(function.name) + f" ({function.hint}?)" * bool(function.hint),
        "file": file_name(function),
        "called from": called_from,
    }


def _shares(split: Split) -> Row:
    return {"samples": split.whole.samples, **{name: split.share(name) for name in CODE_CLASSES}}


def _weight(amount: Amount, unit: str) -> str:
    return f"{amount.weight / 1e9:,.3f} s" if unit == "ns" else f"{amount.weight:,} {unit}"
