"""Where a mark would change what the program does, or stop it from building."""

import re

from tree_sitter import Node

from annotate.rewrite.conditionals import Conditionals
from annotate.rewrite.constants import needs_constant
from annotate.rewrite.macro_arguments import (
    MacroArguments,
    Treatment,
    is_spelled_like_macro,
    open_calls,
)
from annotate.rewrite.macros import COMPOUND_LITERAL, Macros
from annotate.rewrite.source import Source, is_one_call, outline, word_at
from annotate.rewrite.syntax import FUNCTIONS, Use, text

IN_MACRO_BODY = "it is in a macro body; mark the macro's uses with --call, or edit the macro"
NOT_PARSED = "the code around it did not parse"
AMBIGUOUS = "without the build's types, it could be a declaration, a cast or a comparison"
RETURNS_RVALUE_REFERENCE = "it may return an rvalue reference, which the mark would copy"
IN_CONSTANT = "it may be needed in a constant expression"
NEVER_RETURNS = "it does not return, so the mark would never end"

_RETURNS_TWICE = {b"setjmp", b"_setjmp", b"sigsetjmp", b"vfork", b"getcontext"}
_UNEVALUATED_NODES = {"sizeof_expression", "alignof_expression", "decltype", "noexcept"}
_UNEVALUATED_NODES |= {"requires_expression", "requires_clause", "attribute_declaration"}
_UNEVALUATED_OPERATORS = {
    *b"sizeof typeof __typeof __typeof__ typeof_unqual decltype noexcept __builtin_assume".split(),
    *b"__builtin_constant_p __builtin_object_size __builtin_types_compatible_p".split(),
}
_OWN_STATEMENT = {"compound_statement", "field_declaration_list", "declaration_list"}
_INITIALIZERS = {"init_declarator", "field_declaration", "optional_parameter_declaration"}
_CERTAIN_TYPES = {"primitive_type", "sized_type_specifier", "struct_specifier"}
_SUSPENDS = re.compile(rb"\bco_(?:await|yield)\b")
_TAIL_CALL = re.compile(rb"must_?tail", re.IGNORECASE)
_CAST_OR_CALL = re.compile(rb"\(\s*(?!(?:int|long|char|void|unsigned)\b)[\w:]+\s*\)\s*\(")
_COMPARISON = re.compile(rb"\s<\s|(?:&&|\|\|)(?!\s*[>,.])")
_POINTER_DECLARATOR = re.compile(rb"\s*\*(?!=)")
_USED_AS_OBJECT = re.compile(rb"[\s)]*(?:\+\+|--|[.\[]|(?:[-+*/%&|^]|<<|>>)?=(?!=))")


def is_unevaluated(use: Use) -> bool:
    """Under `sizeof` and its kin there is no call."""
    if not _UNEVALUATED_NODES.isdisjoint(use.kinds):
        return True
    selection = use.enclosing({"generic_expression"})
    if selection and use.owner.end_byte <= selection.named_children[0].end_byte:
        return True
    return not _UNEVALUATED_OPERATORS.isdisjoint(name for name, _ in use.enclosing_calls())


def may_be_misread_call(use: Use) -> bool:
    """In a block, `T f(x);` may be a macro T and then a call."""
    declaration = use.enclosing({"declaration", "function_definition", "parameter_declaration"})
    holder = use.enclosing({*_OWN_STATEMENT, "ERROR"})
    if not holder or holder.type not in ("compound_statement", "ERROR"):
        return False
    declared_type = declaration and declaration.child_by_field_name("type")
    if text(declaration).startswith(b"extern"):
        return False
    return not declared_type or declared_type.type not in _CERTAIN_TYPES


class Hazards:
    """Those of one file."""

    def __init__(self, source: Source, conditionals: Conditionals, macros: Macros) -> None:
        self._source = source
        self._conditionals = conditionals
        self._macros = macros
        self._arguments = MacroArguments(macros)

    def refusal(self, use: Use) -> str | None:
        """Why no kind of mark can go around this call."""
        if not self._is_parsed(use):
            return NOT_PARSED
        if text(use.wrappers[0]) in _RETURNS_TWICE:
            return "it can return twice, which would unbalance the marks"
        if needs_constant(use, self._source, self._macros):
            return IN_CONSTANT
        for name, call in use.enclosing_calls():
            treatments, macro = self._treatments(name, call, use), name.decode(errors="replace")
            if "spelled" in treatments:
                return f"it is an argument of {macro}, which uses its spelling"
            if "prefixed" in treatments:
                return f"it is an argument of {macro}, which puts code in front of it"
            if "unknown" in treatments:
                return f"it is an argument of {macro}, which may use a macro from outside the tree"
        return None

    def called_by_macro(self, use: Use) -> str | None:
        """What to say of a bare name that is handed to a macro which calls it."""
        call = use.ancestors[0] if use.owner.type == "argument_list" else None
        name = text(call and call.child_by_field_name("function"))
        if call and "called" in self._treatments(name, call, use):
            macro = name.decode(errors="replace")
            return f"the macro {macro} calls it; mark the macro's uses with --call {macro}"
        return None

    def expression_refusal(self, use: Use) -> str | None:
        """Why AVXSCHED_CALL cannot go around this call, though lines of marks might."""
        source, (start, end) = self._source, use.owner.byte_range
        before = self._conditionals.bytes_before(start)
        continues = any(code.endswith((b".", b"->", b"::")) for code in before)
        if continues or source.directives_before(start) != source.directives_before(end):
            return "a preprocessor directive is inside the call"
        if reason := self._macro_callee_refusal(use, before):
            return reason
        if self._is_ambiguous(use):
            return AMBIGUOUS
        # The grammar takes `*p++->f()` for a call on `*p++`.
        if not is_one_call(source.code[start:end]):
            return NOT_PARSED
        if source.may_be_c and self._has_compound_literal(use.owner):
            return "an argument is a compound literal, whose life the mark would cut short"
        if source.is_cpp and _SUSPENDS.search(text(_full_expression(use))):
            return "the coroutine may be suspended while the thread is marked"
        if use.kinds[0] == "return_statement":
            head = source.code[source.statement_start(start) : start]
            if _TAIL_CALL.search(head) or self._macros.may_expand_to(_TAIL_CALL, head):
                return "it must stay a tail call"
        return None

    def _treatments(self, name: bytes, call: Node, use: Use) -> set[Treatment]:
        opened = open_calls(self._source.code, call.start_byte, use.wrappers[-1].start_byte)
        is_named = opened and opened[0][0] == name
        return self._arguments.treatments(name, opened[0][1]) if is_named else set()

    def _macro_callee_refusal(self, use: Use, before: set[bytes]) -> str | None:
        source, macros, callee = self._source, self._macros, text(use.wrappers[0])
        first = word_at(source.code, use.owner.start_byte)
        for name in (first, callee):
            if not macros.is_one_operand(name):
                return f"the macro {name.decode()} expands to a statement, or to more than a call"
        # Logging and mocking libraries chain methods onto macros that open a statement.
        is_foreign = first != callee and first not in macros and is_spelled_like_macro(first)
        if source.is_cpp and is_foreign and use.is_member:
            return f"it starts with {first.decode()}, which may be a macro from outside the tree"
        if source.may_be_c and self._may_be_used_as_object(use, callee, before):
            return "it is a macro that may name an object, which the mark would copy"
        return None

    def _may_be_used_as_object(self, use: Use, callee: bytes, before: set[bytes]) -> bool:
        may_name_object = self._macros.may_name_object(callee)
        # What looks like a call in a macro's body may be another macro, from outside the tree.
        if not (may_name_object or any(d.parameters for d in self._macros.definitions(callee))):
            return False
        has_operator = any(b != b"&&" and b.endswith((b"&", b"++", b"--")) for b in before)
        if has_operator or _USED_AS_OBJECT.match(self._source.code, use.owner.end_byte):
            return True
        # Any name with arguments may be a macro that assigns to this one, or takes its size.
        return may_name_object and (any(use.enclosing_calls()) or "gnu_asm_expression" in use.kinds)

    def _is_ambiguous(self, use: Use) -> bool:
        """As are `(T)(p)->f(x)`, `f(T) *p;` and `a < b && f > (x)`."""
        code, start, callee = self._source.code, use.owner.start_byte, use.wrappers[-1]
        outer = use.ancestors[0].start_byte if use.kinds[0] == "cast_expression" else start
        opens_so = _CAST_OR_CALL.match(code, outer, start + 1) or _CAST_OR_CALL.match(code, start)
        if use.is_member and opens_so:
            return True
        if _POINTER_DECLARATOR.match(code, use.owner.end_byte):
            statement = use.enclosing({"expression_statement"})
            if statement and statement.start_byte == start:
                return True
        return bool(self._source.is_cpp and _COMPARISON.search(outline(text(callee))))

    def _has_compound_literal(self, call: Node) -> bool:
        code = text(call)
        written = b"{" in code and _contains_compound_literal(call)
        return written or self._macros.may_expand_to(COMPOUND_LITERAL, code)

    def _is_parsed(self, use: Use) -> bool:
        """Errors in other statements, as a strange macro makes them, do not matter."""
        if use.owner.has_error or "ERROR" in use.kinds:
            return False
        for kind, node in zip(use.kinds, use.ancestors, strict=True):
            if _holds_expressions(kind):
                break
            if node.has_error:
                return False
        if not FUNCTIONS.isdisjoint(use.kinds):
            return True
        # A block with no function is the body under a macro such as TEST(...).
        return "compound_statement" in use.kinds or (
            self._source.is_cpp and not _INITIALIZERS.isdisjoint(use.kinds)
        )


def _holds_expressions(kind: str) -> bool:
    return kind in _OWN_STATEMENT or kind.endswith(("_statement", "_loop")) or kind in FUNCTIONS


def _full_expression(use: Use) -> Node:
    expression = use.owner
    for kind, node in zip(use.kinds, use.ancestors, strict=True):
        if kind == "co_yield_statement":
            return node
        if _holds_expressions(kind) or kind == "translation_unit":
            break
        expression = node
    return expression


def _contains_compound_literal(node: Node) -> bool:
    # The grammar gives C++'s `T{...}` the same name.
    if node.type == "compound_literal_expression" and text(node).startswith(b"("):
        return True
    return any(map(_contains_compound_literal, node.named_children))
