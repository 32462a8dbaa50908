"""The part of the text report that leads from wide code to the user's own."""

import os
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from avxkit.console.terminal import paragraph, printable
from avxprof.analysis.amounts import Amount, Key, total
from avxprof.analysis.findings import Findings
from avxprof.analysis.whereabouts import CallChain, short
from avxprof.profile.model import UNKNOWN, SourceLine, display_name

_MOST_ROWS, _LEAST_SHARE = 3, 0.1
# Of the wide code. JSON has the lesser functions too.
_LEAST_PART = 0.03
_NEAREST_CALLS, _OUTERMOST_CALLS = 2, 3
_INDENT = 10


def in_your_code(findings: Findings, top: int, *, least_share: float = 0) -> list[str]:
    """Wide code that is no suspect must have `least_share` of the main event."""
    suspects = (code for code, share in findings.suspects().items() if share >= _LEAST_PART)
    wide = total(findings.culprits.values())
    sampled = (code for code, a in findings.culprits.items() if a.share_of(wide) >= _LEAST_PART)
    sampled = (code for code in sampled if findings.main.share_in(code) >= least_share)
    bursts = [code for code, _ in findings.bursts.functions[:1]] if findings.bursts else []
    lines = []
    for code in islice(dict.fromkeys((*suspects, *sampled, *bursts)), top):
        found = max(findings.sampled(code), key=lambda each: each.amount.samples, default=None)
        if found and (found.callers or found.lines):
            lines.append(f"  {printable(short(display_name(code.function)))} [{code.code_class}]")
            lines += _rows(found.lines, found.amount, _inline_chain)
            lines += _rows(found.callers, found.amount, _call_chain)
    title = "Where it is in your code: each function's samples by line, and by caller"
    return lines and [title, *lines]


def _rows(parts: Mapping[Key, Amount], whole: Amount, text: Callable[[Key], str]) -> Iterator[str]:
    for rank, (key, amount) in enumerate(islice(parts.items(), _MOST_ROWS)):
        if (share := amount.share_of(whole)) >= _LEAST_SHARE or not rank:
            first, *rest = paragraph(text(key), indent=_INDENT)
            yield from (f"{share:{_INDENT - 2}.0%}  {first[_INDENT:]}", *rest)


def _inline_chain(lines: tuple[SourceLine, ...]) -> str:
    named = (f"{_place(at)} in {short(at.function or UNKNOWN)}" for at in lines)
    return f"at {', inlined at '.join(named) if lines[1:] else _place(lines[0])}"


def _call_chain(chain: CallChain) -> str:
    calls = [short(name) + (f" ({_place(at)})" if at else "") for name, at in chain.calls]
    if len(calls) > _NEAREST_CALLS + 1 + _OUTERMOST_CALLS:
        calls[_NEAREST_CALLS:-_OUTERMOST_CALLS] = ["..."]
    return f"{'perhaps ' * chain.uncertain}called from {' < '.join(calls)}"


def _place(line: SourceLine) -> str:
    return f"{os.path.basename(line.file)}:{line.line}"
