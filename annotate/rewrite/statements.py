"""The statements around a call: whether it can get lines of marks, and what governs its loops."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from annotate.rewrite.call import Span
from annotate.rewrite.conditionals import Conditionals
from annotate.rewrite.macros import Macros
from annotate.rewrite.source import Source, word_at
from annotate.rewrite.syntax import FUNCTIONS, LOOPS, Use

_JUMPS = re.compile(rb"\b(?:return|goto|break|continue)\b")
_LABELS = ("case_statement", "labeled_statement")
_LABELS_ONLY = re.compile(rb"(?:\s*(?:case\b[^:?]*|\w+\s*):)*\s*")
_EXPRESSION_HOLDERS = ("parenthesized_expression", "argument_list")
# gcc reads this comment, and only if it comes right before the next case.
_FALLS_THROUGH = re.compile(rb"fall.{0,2}thr", re.IGNORECASE)
_CODE = re.compile(rb"\S")
_PRAGMA_OPERATOR = re.compile(rb"_Pragma")
_GOVERNS_BODY = re.compile(rb"simd|vectorize|interleave|collapse|tile|target|\bacc\b")
_ENDS_STATEMENT_EXPRESSION = re.compile(rb"^\s*\}\s*\)")


def plain_statement_lines(
    use: Use, source: Source, conditionals: Conditionals, macros: Macros
) -> Span | None:
    """The lines of the call's statement, if it has them to itself.

    --revert knows marks by this, so it must go on accepting all that any release has marked.
    """
    statement = _plain_statement(use) if source.is_only_c else None
    if statement is None:
        return None
    start, end = statement.byte_range
    first, last = source.line_start(start), source.line_end(end)
    alone = not source.data[first:start].strip() and not source.code[end:last].strip()
    safe = (
        alone
        and not _FALLS_THROUGH.search(source.data, end, last)
        and conditionals.branches_at(start) == conditionals.branches_at(end - 1)
        and _starts_statement(conditionals.bytes_before(start))
        and not macros.may_expand_to(_ENDS_STATEMENT_EXPRESSION, word_at(source.code, end))
    )
    return (first, last) if safe else None


def lines_can_go_around(lines: Span, source: Source, macros: Macros) -> bool:
    """Whether the marks balance on every path, and three statements can stand for the one."""
    code = source.code[slice(*lines)]
    if macros.finds(_JUMPS, code):
        return False
    # What comes before its labels may govern it, as in `switch (c) case 1: f();`.
    start = source.statement_start(lines[0])
    labels = source.code[start : lines[0]]
    is_hidden = labels.strip() and source.directive_at(start - 1)
    return _LABELS_ONLY.fullmatch(labels) is not None and not is_hidden


def is_in_governed_loop(use: Use, source: Source, macros: Macros) -> bool:
    """A pragma needs its loop's head to stay simple, and the body too if it is to be vectorized."""
    for kind, node, inner in use.steps():
        if kind in FUNCTIONS:
            break
        if kind in LOOPS:
            start = source.statement_start(node.start_byte)
            if macros.finds(_PRAGMA_OPERATOR, source.code[start : node.start_byte]):
                return True
            is_in_head = inner != node.child_by_field_name("body")
            pragmas = _pragmas_ending_at(source, start)
            if any(is_in_head or _GOVERNS_BODY.search(pragma) for pragma in pragmas):
                return True
    return False


def _pragmas_ending_at(source: Source, offset: int) -> Iterator[bytes]:
    """Other directives, such as an `#endif`, may lie between."""
    for index in reversed(range(source.directives_before(offset - 1))):
        directive = source.directives[index]
        if _CODE.search(source.code, directive.end, offset):
            break
        if directive.keyword == b"pragma":
            yield directive.argument
        offset = directive.start


def _starts_statement(endings: set[bytes]) -> bool:
    """Under another #if setting, or after a macro, it could be a body or an operand."""
    last_bytes = {ending[-1:] for ending in endings}
    # The parser has seen one setting only, so in another a colon may belong to `?:`.
    return last_bytes <= {b";", b"{", b"}"} or last_bytes == {b":"}


def _plain_statement(use: Use) -> Node | None:
    """The statement, if it is `f();`, `(void) f();` or `x = f();` directly in a block."""
    kinds, index = use.kinds, int(use.kinds[0] == "cast_expression")
    index += kinds[index] == "assignment_expression"
    if kinds[index] != "expression_statement":
        return None
    statement = use.ancestors[index]
    holders = [kind for kind in kinds[index + 1 :] if kind not in _LABELS]
    # The last statement of ({ ... }) is its value.
    in_block = holders[0] == "compound_statement" and holders[1] not in _EXPRESSION_HOLDERS
    return statement if in_block and not statement.has_error else None
