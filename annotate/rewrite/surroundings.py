"""What the code around a call allows: its expression, its statement and its loops."""

import re
from collections.abc import Iterator
from functools import lru_cache

from tree_sitter import Node

from annotate.rewrite.macros import Macros, is_spelled_like_macro
from annotate.rewrite.source import FILE_START, Source, Span, outline, word_at
from annotate.rewrite.syntax import BLOCKS, FUNCTIONS, LOOPS, Use, holds_expressions, text

CONSTEXPR = re.compile(rb"const(?:expr|eval|init)", re.IGNORECASE)

_UNEVALUATED_NODES = {"sizeof_expression", "alignof_expression", "decltype", "noexcept"}
_UNEVALUATED_NODES |= {"requires_expression", "requires_clause", "attribute_declaration"}
_UNEVALUATED_OPERATORS = {
    *b"sizeof typeof __typeof __typeof__ typeof_unqual decltype noexcept __builtin_assume".split(),
    *b"__builtin_constant_p __builtin_object_size __builtin_types_compatible_p".split(),
}
_INITIALIZERS = {"init_declarator", "field_declaration", "optional_parameter_declaration"}
_DECLARING = {"function_declarator", "init_declarator", "field_initializer"}
_CERTAIN_TYPES = {"primitive_type", "sized_type_specifier", "struct_specifier"}
_CAST_OR_CALL = re.compile(rb"\(\s*(?!(?:int|long|char|void|unsigned)\b)[\w:]+\s*\)\s*\(")
_COMPARISON = re.compile(rb"\s<\s|(?:&&|\|\|)(?!\s*[>,.])")
_POINTER_DECLARATOR = re.compile(rb"\s*\*(?!=)")
_TESTS = {b"==", b"!=", b"<", b"<=", b">", b">="}
_SUSPENDS = re.compile(rb"\bco_(?:await|yield)\b")

# Where a value is needed at compile time.
_CONSTANT_NODES = {"template_argument_list", "template_parameter_list", "concept_definition"}
_CONSTANT_NODES |= {"static_assert_declaration", "enumerator", "explicit_function_specifier"}
_CONSTANT_NODES |= {"array_declarator", "subscript_designator", "bitfield_clause"}
_CONSTANT_NODES |= {"alignas_qualifier", "abstract_array_declarator", "gnu_asm_expression"}
_DECLARATIONS = {"declaration", "field_declaration"}
_STATIC = re.compile(rb"\b(?:static|_Thread_local|__thread)\b")
_CONST_OR_STATIC = re.compile(rb"\b(?:const|static|thread_local)\b")

# Statements and loops.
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

# The destination of an assignment.
_PASS_THE_VALUE = {"parenthesized_expression", "cast_expression", "comma_expression"}
_ARITHMETIC = {"parenthesized_expression", "binary_expression", "update_expression"}
_ARITHMETIC |= {"unary_expression", "cast_expression", "subscript_argument_list"}
_CONSTANTS = {"number_literal", "char_literal", "sizeof_expression", "type_descriptor", "this"}
_DECLARATORS = {"init_declarator", "pointer_declarator", "array_declarator"}


def is_surely_no_call(use: Use) -> bool:
    """As is a keyword, a name that is being declared, or anything under `sizeof` and its kin."""
    name = use.wrappers[0]
    if not name.is_named or name.type == "primitive_type" or use.enclosing(_UNEVALUATED_NODES):
        return True
    if use.owner.type in _DECLARING and not _may_be_misread_call(use):
        return True
    selection = use.enclosing({"generic_expression"})
    if selection and use.owner.end_byte <= selection.named_children[0].end_byte:
        return True
    return not _UNEVALUATED_OPERATORS.isdisjoint(name for name, _ in use.enclosing_calls())


def _may_be_misread_call(use: Use) -> bool:
    """In a block, `T f(x);` may be a macro T and then a call."""
    declaration = use.enclosing({"declaration", "function_definition", "parameter_declaration"})
    holder = use.enclosing({*BLOCKS, "ERROR"})
    if not holder or holder.type not in ("compound_statement", "ERROR"):
        return False
    declared_type = declaration and declaration.child_by_field_name("type")
    if text(declaration).startswith(b"extern"):
        return False
    return not declared_type or declared_type.type not in _CERTAIN_TYPES


def is_parsed(use: Use) -> bool:
    """Errors in other statements, as a strange macro makes them, do not matter."""
    if use.full_expression.has_error or "ERROR" in use.kinds:
        return False
    # A block with no function is the body under a macro such as TEST(...).
    is_in_body = use.enclosing({*FUNCTIONS, "compound_statement"})
    return bool(is_in_body or (use.source.is_cpp and use.enclosing(_INITIALIZERS)))


def is_ambiguous(use: Use) -> bool:
    """As are `(T)(p)->f(x)`, `f(T) *p;` and `a < b && f > (x)`."""
    code, start = use.source.code, use.owner.start_byte
    outer = use.ancestors[0].start_byte if use.kinds[0] == "cast_expression" else start
    may_be_cast = _CAST_OR_CALL.match(code, outer, start + 1) or _CAST_OR_CALL.match(code, start)
    statement = use.enclosing({"expression_statement"})
    opens_statement = statement and statement.start_byte == start
    return bool(
        (use.is_member and may_be_cast)
        or (opens_statement and _POINTER_DECLARATOR.match(code, use.owner.end_byte))
        or (use.source.is_cpp and _COMPARISON.search(outline(text(use.wrappers[-1]))))
    )


def is_whole_value(use: Use) -> bool:
    """Whether the call is only stored, returned or tested, as a macro's expansion could be too."""
    parent, kind = use.ancestors[0], use.kinds[0]
    if kind == "init_declarator":
        return b"[" not in text(parent, "declarator")
    if kind == "assignment_expression":
        return parent.child_by_field_name("right") == use.owner
    is_test = text(parent, "operator") in _TESTS
    is_condition = kind == "parenthesized_expression" and use.kinds[1].endswith("_statement")
    return is_test or is_condition or kind in ("return_statement", "condition_clause")


def may_suspend(use: Use) -> bool:
    """Whether the call's full expression has a co_await or a co_yield."""
    is_yielded = next(filter(holds_expressions, use.kinds), None) == "co_yield_statement"
    return is_yielded or bool(_SUSPENDS.search(text(use.full_expression)))


def needs_constant(use: Use, macros: Macros) -> bool:
    """Whether the call's value is needed at compile time, which a mark's never is."""
    source = use.source
    if not _CONSTANT_NODES.isdisjoint(use.kinds):
        return True
    if any(name in (b"_Static_assert", b"static_assert") for name, _ in use.enclosing_calls()):
        return True
    for kind, node, inner in use.steps():
        if kind == "case_statement" and node.child_by_field_name("value") == inner:
            return True
        is_condition = kind == "if_statement" and inner.type == "condition_clause"
        if is_condition or kind in FUNCTIONS or kind in _DECLARATIONS:
            # A keyword here would bind the code in `inner`.
            head = source.code[source.statement_start(node.start_byte) : inner.start_byte]
            if not source.is_only_c and macros.finds(CONSTEXPR, head):
                return True
            if not source.is_cpp and kind == "declaration" and macros.finds(_STATIC, head):
                return True
    return False


def is_only_run(use: Use, macros: Macros) -> bool:
    """Whether C++ makes no use of a value here at compile time, even if the callee is constexpr."""
    function, declaration = use.enclosing(FUNCTIONS), use.enclosing(_DECLARATIONS)
    if function is None or function.type == "lambda_expression":
        return False
    # A constant may be narrowed in braces.
    if use.enclosing({"initializer_list", "new_declarator", "parameter_list"}):
        return False
    end = use.owner.start_byte
    start = use.source.statement_start(declaration.start_byte) if declaration else end
    return not macros.finds(_CONST_OR_STATIC, use.source.code[start:end])


def plain_statement_lines(use: Use, macros: Macros) -> Span | None:
    """The lines of `f();`, `(void) f();` or `x = f();` in a C block, if it has them to itself.

    --revert knows marks by this, so it must go on accepting all that any release has marked.
    """
    source, kinds, index = use.source, use.kinds, int(use.kinds[0] == "cast_expression")
    index += kinds[index] == "assignment_expression"
    if not source.is_only_c or kinds[index] != "expression_statement":
        return None
    statement = use.ancestors[index]
    holders = [kind for kind in kinds[index + 1 :] if kind not in _LABELS]
    # The last statement of ({ ... }) is its value.
    if holders[0] != "compound_statement" or holders[1] in _EXPRESSION_HOLDERS:
        return None
    start, end = statement.byte_range
    first, last = source.line_start(start), source.line_end(end)
    # Under another #if setting it could be a body or an operand, and a colon part of `?:`.
    before = {ending[-1:] for ending in source.bytes_before(start)}
    shares_a_line = source.data[first:start].strip() or source.code[end:last].strip()
    safe = (
        not (statement.has_error or shares_a_line)
        and not _FALLS_THROUGH.search(source.data, end, last)
        and source.last_directive(start).inside == source.last_directive(end - 1).inside
        and (before <= {b";", b"{", b"}"} or before == {b":"})
        and not macros.may_expand_to(_ENDS_STATEMENT_EXPRESSION, word_at(source.code, end))
    )
    return (first, last) if safe else None


def lines_can_go_around(lines: Span, source: Source, macros: Macros) -> bool:
    """Whether the marks balance on every path, and three statements can stand for the one."""
    # What comes before its labels may govern it, as in `switch (c) case 1: f();`.
    start = source.statement_start(lines[0])
    labels = source.code[start : lines[0]]
    is_hidden = labels.strip() and source.is_in_directive(start - 1)
    may_jump = macros.finds(_JUMPS, source.code[slice(*lines)])
    return bool(_LABELS_ONLY.fullmatch(labels)) and not is_hidden and not may_jump


def is_in_governed_loop(use: Use, macros: Macros) -> bool:
    """A pragma needs its loop's head to stay simple, and the body too if it is to be vectorized."""
    for kind, node, inner in use.steps():
        if kind in FUNCTIONS:
            break
        if kind in LOOPS:
            start = use.source.statement_start(node.start_byte)
            if macros.finds(_PRAGMA_OPERATOR, use.source.code[start : node.start_byte]):
                return True
            is_in_head = inner != node.child_by_field_name("body")
            pragmas = _pragmas_ending_at(use.source, start)
            if any(is_in_head or _GOVERNS_BODY.search(pragma) for pragma in pragmas):
                return True
    return False


def _pragmas_ending_at(source: Source, offset: int) -> Iterator[bytes]:
    """Other directives, such as an `#endif`, may lie between."""
    above = source.last_directive(offset - 1)
    while above is not FILE_START and not _CODE.search(source.code, above.end, offset):
        if above.keyword == b"pragma":
            yield above.argument
        offset, above = above.start, source.last_directive(above.start - 1)


def may_move_its_destination(use: Use) -> bool:
    """In `a[n] = f()`, gcc reads `n` before the call, but after a mark around the call.

    The language allows either, and yet the program would change if `f` changes `n`.
    """
    outer = (node for node in use.ancestors if node.type not in _PASS_THE_VALUE)
    if not (holder := next(outer, None)) or text(holder, "operator") != b"=":
        return False
    place = holder.named_children[0]
    if place.end_byte > use.owner.start_byte or place.type == "identifier":
        return False
    names = _private_names(function) if (function := use.enclosing(FUNCTIONS)) else set()
    # C++ may pass an argument by reference.
    if use.source.is_cpp and (arguments := use.owner.child_by_field_name("arguments")):
        names = names - set(map(text, arguments.named_children))
    return not _is_fixed(place, names)


def _is_fixed(place: Node, names: set[bytes]) -> bool:
    operands = [child for child in place.named_children if child.type != "field_identifier"]
    if place.type == "parenthesized_expression" or text(place, "operator") == b".":
        return all(_is_fixed(operand, names) for operand in operands)
    if place.type in ("field_expression", "pointer_expression", "subscript_expression"):
        return all(_is_out_of_reach(operand, names) for operand in operands)
    return place.type in ("identifier", "qualified_identifier")


def _is_out_of_reach(value: Node, names: set[bytes]) -> bool:
    if value.type in _ARITHMETIC:
        return all(_is_out_of_reach(operand, names) for operand in value.named_children)
    if value.type != "identifier":
        return value.type in _CONSTANTS
    return is_spelled_like_macro(text(value)) or text(value) in names


@lru_cache(maxsize=8)
def _private_names(function: Node) -> set[bytes]:
    """Its automatic variables whose address it does not take, and that no lambda shares."""
    names: set[bytes] = set()
    lent: set[bytes] = set()
    pending = [function]
    while pending:
        pending += (node := pending.pop()).named_children
        if node.type in ("declaration", "parameter_declaration"):
            is_shared = text(node).startswith((b"static", b"extern"))
            (lent if is_shared else names).update(_declared_names(node))
        elif node.type == "pointer_expression" and text(node, "operator") == b"&":
            lent.add(text(node, "argument").strip(b"() "))
        elif node.type == "lambda_capture_specifier" and b"&" in text(node):
            return set()
    return names - lent


def _declared_names(declaration: Node) -> Iterator[bytes]:
    for node in declaration.children_by_field_name("declarator"):
        while node.type in _DECLARATORS and (inner := node.child_by_field_name("declarator")):
            node = inner
        yield text(node)
