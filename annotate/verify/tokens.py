"""Whether two preprocessed texts are the same program but for their marks."""

import re
from itertools import zip_longest

from annotate.rewrite.source import is_one_call, mask, outline

_TOKEN = re.compile(
    r"""R"([^\s(]*)\(.*?\)\1"|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|\w+|\S""", re.S
)
_LINE_MARKS = ("with_avx", "without_avx")
_SHOWN = 60


def difference(before: str, after: str) -> str | None:
    """Both texts have their marks unexpanded."""
    (old, old_faults), (new, new_faults) = _without_marks(before), _without_marks(after)
    for was, now in zip_longest(old, new, fillvalue=""):
        if was != now:
            return f"the preprocessed program has {now[:_SHOWN]} in place of {was[:_SHOWN]}"
    return new_faults[-1] if len(new_faults) > len(old_faults) else None


def _without_marks(text: str) -> tuple[list[str], list[str]]:
    """The other tokens, and a line for each mark that changes how they are grouped."""
    tokens = (token[0] for token in _TOKEN.finditer(text))
    kept: list[str] = []
    faults: list[str] = []
    # For each open parenthesis, where the marked call starts, or None if it is no mark's.
    opened: list[int | None] = []
    for token in tokens:
        if token == "(" and kept[-1:] == ["AVXSCHED_CALL"]:
            kept.pop()
            opened.append(len(kept))
            continue
        if token == "(":
            opened.append(None)
        elif token == ")" and opened and (start := opened.pop()) is not None:
            if not _is_one_operand(kept[start:]):
                faults.append(f"it expands to more than a call: {' '.join(kept[start:])[:_SHOWN]}")
            continue
        kept.append(token)
        if token == ";" and kept[-3:-1] == ["(", ")"] and kept[-4] in _LINE_MARKS:
            del kept[-4:]
            if kept[-1] not in ";{}:":
                faults.append("the marks would split the statement that it is part of")
    return kept, faults


def _is_one_operand(tokens: list[str]) -> bool:
    spaced = (f"{token} " if token[-1].isalnum() else token for token in tokens)
    code = mask("".join(spaced).encode(errors="replace"))
    return is_one_call(code) or outline(code) == b"$"
