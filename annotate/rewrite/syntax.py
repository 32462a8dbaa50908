"""Parses C and C++, and tells what a name is doing at one place."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from itertools import groupby, pairwise

from tree_sitter import Language, Node, Parser, Range

from annotate.rewrite.macros import Macros
from annotate.rewrite.source import BRACE, WORD, Source, any_word

FUNCTIONS = {"function_definition", "lambda_expression"}
BLOCKS = {"compound_statement", "field_declaration_list", "declaration_list"}
LOOPS = {"for_statement", "for_range_loop", "while_statement", "do_statement"}

# Nodes that can stand between a name and the call or declarator that it belongs to.
_NAME_WRAPPERS = {
    "qualified_identifier",
    "template_function",
    "template_method",
    "dependent_name",
    "destructor_name",
    "field_expression",
    "parenthesized_expression",
    "parenthesized_declarator",
    "pointer_expression",
    "pointer_declarator",
}
# Nodes that may pick the function to call, and the field of each that holds no candidate.
_SELECTORS = {
    "conditional_expression": "condition",
    "cast_expression": "type",
    "binary_expression": "left",
    "generic_expression": "",
}
# The parser takes up to 150 bytes of memory for each byte, and each call costs time by its depth.
_MOST_PIECE_MEGABYTES = 2
_MOST_DEPTH = 500
_TOO_LARGE = (
    f"the function, class or namespace around it has over {_MOST_PIECE_MEGABYTES} MB of code"
)
_TOO_DEEP = f"it is nested over {_MOST_DEPTH} levels deep"
_DEFINITION_END = re.compile(rb"[ \t\r;]*\n(?!\s*(?:[,()]|catch\b))")
_LAST_NAME = re.compile(rb"(operator\W+|~?[\w\x80-\xff]+)\s*(?:<.*>)?[\s)]*$", re.DOTALL)

_PARENTHESES = rb"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
# The grammar lacks these forms. Each pattern comes with what takes its place, padded with spaces.
_UNPARSABLE = (
    (any_word([b"__attribute__", b"_Pragma"]) + rb"\s*" + _PARENTHESES, b""),
    # As in `container_of(p, struct item, link)`.
    (rb"(?:struct|union)(?=\s+\w+\s*,)", b""),
    # `class EXPORT Widget {` would be read as a function. But `struct STAT s{};` is a variable.
    (
        rb"(class\s+|struct\s+(?=\w*(?:API|EXPORT)))[A-Z][A-Z0-9_]+(?:\([^()]*\))?"
        rb"(?=\s+(?!final\b)\w+\s*(?:final\s*)?[:{])",
        rb"\1",
    ),
    # A macro between two strings, a type as an argument, and a pointer to a member.
    (rb'" *[A-Za-z]\w* *(?=")', b'"'),
    (rb"(va_arg\s*\([^(),]*,)[^()]+", rb"\g<1>0"),
    (rb"->\*|\.(?<!\d\.)\*", b"%"),
)


def simplified(code: bytes, macros: Macros) -> bytes:
    """Without what would derail the parser. No byte moves."""
    for pattern, replacement in _UNPARSABLE:
        code = _overwritten(code, pattern, replacement)
    words = set(WORD.findall(code))
    if decorations := words & macros.decorations:
        code = _overwritten(code, any_word(decorations) + rb"(?!\s*\()", b"")
    # A macro that opens a statement becomes the first keyword that fits.
    for keyword in (b"while", b"if"):
        if heads := {word for word in words & macros.statement_heads if len(word) >= len(keyword)}:
            code = _overwritten(code, any_word(heads) + rb"(?=\s*\()", keyword)
    return code


def _overwritten(code: bytes, pattern: bytes, replacement: bytes) -> bytes:
    return re.sub(pattern, lambda found: found.expand(replacement).ljust(len(found[0])), code)


@cache
def _parser(cpp: bool) -> Parser:
    return Parser(Language(import_module("tree_sitter_cpp" if cpp else "tree_sitter_c").language()))


def parse(code: bytes) -> Node:
    """As C++, whose grammar takes nearly all C too."""
    parser = _parser(cpp=True)
    del parser.included_ranges
    return parser.parse(code).root_node


def text(node: Node | None, field: str | None = None) -> bytes:
    """Of the node, or of its child in that field."""
    node = node.child_by_field_name(field) if node and field else node
    return (node and node.text) or b""


def holds_expressions(kind: str) -> bool:
    """Whether a full expression ends at a node of this type."""
    return kind in BLOCKS or kind.endswith(("_statement", "_loop", "_unit")) or kind in FUNCTIONS


class Use:
    """A name, with the construct that it is the name of."""

    def __init__(self, source: Source, nodes: list[Node]) -> None:
        """`nodes` lead from the name to the root."""
        count = 1
        while count < len(nodes) - 1 and _wraps_name(nodes[count], nodes[count - 1]):
            count += 1
        count += _selectors_up_to_call(nodes[count - 1 :])
        self.source = source
        self.wrappers = nodes[:count]
        """The name, then the nodes between it and `owner`."""
        self.owner, *self.ancestors = nodes[count:] or nodes
        self.kinds = [node.type for node in self.ancestors]
        is_first = self.owner.start_byte == self.wrappers[-1].start_byte
        self.is_call = is_first and self.owner.type == "call_expression"
        self.is_member = any(node.type == "field_expression" for node in self.wrappers)

    @property
    def full_expression(self) -> Node:
        outermost = (inner for kind, _, inner in self.steps() if holds_expressions(kind))
        return next(outermost, self.owner)

    @property
    def scope(self) -> bytes:
        """The `a::b` before the name, without template arguments."""
        scopes = (text(n, "scope") for n in self.wrappers[::-1] if n.type == "qualified_identifier")
        return b"::".join(scope.partition(b"<")[0].strip() for scope in scopes)

    @property
    def in_loop(self) -> bool:
        holder = self.enclosing(LOOPS | FUNCTIONS)
        return bool(holder and holder.type in LOOPS)

    @property
    def caller(self) -> str | None:
        """The unqualified name of the function around it."""
        node, name = self.enclosing({"function_definition"}), None
        while node and node.type.endswith(("_declarator", "_definition")):
            inner = node.child_by_field_name("declarator") or node.named_child(0)
            if node.type == "function_declarator":
                name = inner
            node = inner
        found = _LAST_NAME.search(text(name))
        return found[1].strip().decode(errors="replace") if found else None

    def steps(self) -> Iterator[tuple[str, Node, Node]]:
        """Each ancestor's type, the ancestor, and its child that leads here."""
        return zip(self.kinds, self.ancestors, [self.owner, *self.ancestors], strict=False)

    def enclosing(self, kinds: set[str]) -> Node | None:
        return next((node for kind, node, _ in self.steps() if kind in kinds), None)

    def enclosing_calls(self) -> Iterator[tuple[bytes, Node]]:
        """The calls and macro uses that have `owner` among their arguments, innermost first."""
        for kind, node, inner in self.steps():
            if kind == "call_expression" and inner.type == "argument_list":
                yield text(node, "function"), node


def uses_at(
    source: Source, view: bytes, offsets: Iterable[int], *, limited: bool
) -> Iterator[tuple[int, Use | str]]:
    """For each offset, in order, the use of the name there, or else the limit that it is past.

    Parsing each top-level piece by itself is quicker, and keeps an error from spreading.
    """
    parser, cuts = _parser(source.is_cpp), _top_level_cuts(view)
    for piece, in_piece in groupby(offsets, key=lambda offset: bisect_right(cuts, offset)):
        start, end = cuts[piece - 1], cuts[piece]
        if limited and end - start - view.count(b" ", start, end) > _MOST_PIECE_MEGABYTES * 10**6:
            yield from ((offset, _TOO_LARGE) for offset in in_piece)
            continue
        parser.included_ranges = [Range((0, 0), (0, 1), start, end)]
        path = [parser.parse(view).root_node]
        for offset in in_piece:
            _move_to(path, offset)
            is_too_deep = limited and len(path) > _MOST_DEPTH
            yield offset, _TOO_DEEP if is_too_deep else Use(source, path[::-1])


def _top_level_cuts(view: bytes) -> list[int]:
    cuts, depth = [0], 0
    for brace in BRACE.finditer(view):
        depth = depth + 1 if brace[0] == b"{" else max(depth - 1, 0)
        if depth == 0 and (line_end := _DEFINITION_END.match(view, brace.end())):
            cuts.append(line_end.end())
    return [*cuts, len(view)]


def _move_to(path: list[Node], offset: int) -> None:
    """Make `path` lead from the root to the name at `offset`, which is past the one before."""
    while len(path) > 1 and path[-1].end_byte <= offset:
        path.pop()
    name = path[-1].descendant_for_byte_range(offset, offset + 1) or path[-1]
    # Node.parent searches from the root each time, so go down once instead.
    while path[-1] != name and (child := path[-1].child_with_descendant(name)):
        # The grammar nests each `else if` in the one before, which has no bearing on it.
        if child.type == "if_statement" and path[-1].type == "else_clause":
            del path[-2:]
        path.append(child)


def _wraps_name(node: Node, inner: Node) -> bool:
    if node.type == "field_expression":
        return inner != node.child_by_field_name("argument")
    return node.type in _NAME_WRAPPERS


def _selectors_up_to_call(nodes: list[Node]) -> int:
    """How many nodes lead from f to the call in `(c ? f : g)(x)`, `f[i](x)` or `(a.*f)(x)`."""
    for count, (inner, node) in enumerate(pairwise(nodes)):
        if node.type == "call_expression":
            return count if node.start_byte == inner.start_byte else 0
        if node.type in _SELECTORS:
            passes = inner != node.child_by_field_name(_SELECTORS[node.type])
        elif node.type == "subscript_expression":
            passes = node.start_byte == inner.start_byte
        else:
            passes = node.type in ("parenthesized_expression", "pointer_expression")
        if not passes:
            break
    return 0
