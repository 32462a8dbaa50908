"""Where a call's value is needed at compile time, which a mark's never is."""

import re

from tree_sitter import Node

from annotate.rewrite.macros import Macros
from annotate.rewrite.source import Source
from annotate.rewrite.syntax import FUNCTIONS, Use

_CONSTANT_NODES = {"template_argument_list", "template_parameter_list", "concept_definition"}
_CONSTANT_NODES |= {"static_assert_declaration", "enumerator", "explicit_function_specifier"}
_CONSTANT_NODES |= {"array_declarator", "subscript_designator", "bitfield_clause"}
_CONSTANT_NODES |= {"alignas_qualifier"}
_DECLARATIONS = {"declaration", "field_declaration"}
_CONSTEXPR = re.compile(rb"const(?:expr|eval|init)", re.IGNORECASE)
_STATIC = re.compile(rb"\b(?:static|_Thread_local|__thread)\b")
_CONST_OR_STATIC = re.compile(rb"\b(?:const|static|thread_local)\b")


def says_constexpr(code: bytes, macros: Macros) -> bool:
    return bool(_CONSTEXPR.search(code)) or macros.may_expand_to(_CONSTEXPR, code)


def needs_constant(use: Use, source: Source, macros: Macros) -> bool:
    if not _CONSTANT_NODES.isdisjoint(use.kinds):
        return True
    if any(name in (b"_Static_assert", b"static_assert") for name, _ in use.enclosing_calls()):
        return True
    inner = use.owner
    for kind, node in zip(use.kinds, use.ancestors, strict=True):
        if kind == "case_statement" and node.child_by_field_name("value") == inner:
            return True
        if head := _head(source, kind, node, inner):
            if not source.is_only_c and says_constexpr(head, macros):
                return True
            if not source.is_cpp and kind == "declaration" and _STATIC.search(head):
                return True
        inner = node
    return False


def may_need_constant(use: Use, source: Source) -> bool:
    """Whether it could matter here that the callee is `constexpr`, or a macro for a number."""
    function = use.enclosing(FUNCTIONS)
    if function is None or function.type == "lambda_expression":
        return source.is_cpp
    # A constant may be narrowed in braces.
    if not {"initializer_list", "new_declarator", "parameter_list"}.isdisjoint(use.kinds):
        return source.is_cpp
    declaration = use.enclosing(_DECLARATIONS)
    start = declaration.start_byte if declaration else use.owner.start_byte
    return source.is_cpp and bool(_CONST_OR_STATIC.search(source.code, start, use.owner.start_byte))


def _head(source: Source, kind: str, node: Node, inner: Node) -> bytes:
    """The part of a construct where a keyword would bind the code in `inner`."""
    governs = kind in FUNCTIONS or kind in _DECLARATIONS
    if governs or (kind == "if_statement" and inner.type == "condition_clause"):
        return source.code[source.statement_start(node.start_byte) : inner.start_byte]
    return b""
