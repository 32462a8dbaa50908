"""The part of the text report that leads from wide code to the user's own."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TypeVar

from avxkit.console.terminal import paragraph, printable
from avxprof.analysis.amounts import NOTHING, Amount, total
from avxprof.analysis.findings import Findings
from avxprof.analysis.whereabouts import Call, CallChain, short
from avxprof.profile.model import UNKNOWN, SourceLine, display_name

Key = TypeVar("Key")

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
    sampled = (
        c
        for c in sampled
        if findings.main.share(findings.main.functions.get(c, NOTHING)) >= least_share
    )
    bursts = [code for code, _ in findings.bursts.functions[:1]] if findings.bursts else []
    lines = []
    for code in islice(dict.fromkeys((*suspects, *sampled, *bursts)), top):
        if not (found := findings.whereabouts_of(code)) or not (found.callers or found.lines):
            continue
        lines.append(f"  {printable(short(display_name(code.function)))} [{code.code_class}]")
        for share, source in _main_ones(found.lines, found.whole):
            lines += _row(share, _inline_chain(source))
        for share, chain in _main_ones(found.callers, found.whole):
            lines += _row(share, _call_chain(chain))
    return lines and [
        "Where it is in your code: each function's samples by line, and by caller",
        *lines,
    ]


def _main_ones(amounts: Mapping[Key, Amount], whole: Amount) -> Iterator[tuple[float, Key]]:
    for rank, (key, amount) in enumerate(islice(amounts.items(), _MOST_ROWS)):
        if not rank or amount.share_of(whole) >= _LEAST_SHARE:
            yield amount.share_of(whole), key


def _row(share: float, text: str) -> list[str]:
    first, *rest = paragraph(text, indent=_INDENT)
    return [f"{share:{_INDENT - 2}.0%}  {first[_INDENT:]}", *rest]


def _inline_chain(lines: tuple[SourceLine, ...]) -> str:
    if len(lines) == 1:
        return f"at {_place(lines[0])}"
    return "at " + ", inlined at ".join(
        f"{_place(at)} in {short(at.function or UNKNOWN)}" for at in lines
    )


def _call_chain(chain: CallChain) -> str:
    calls = list(map(_call, chain.calls))
    if len(calls) > _NEAREST_CALLS + 1 + _OUTERMOST_CALLS:
        calls[_NEAREST_CALLS:-_OUTERMOST_CALLS] = ["..."]
    return f"{'perhaps ' * chain.uncertain}called from {' < '.join(calls)}"


def _call(call: Call) -> str:
    return f"{short(call.name)} ({_place(call.line)})" if call.line else short(call.name)


def _place(line: SourceLine) -> str:
    return f"{os.path.basename(line.file)}:{line.line}"
