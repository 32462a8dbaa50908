"""Where a call's value is needed at compile time, which a mark's never is."""

import re

from annotate.rewrite.macros import Macros
from annotate.rewrite.source import Source
from annotate.rewrite.syntax import FUNCTIONS, Use

_CONSTANT_NODES = {"template_argument_list", "template_parameter_list", "concept_definition"}
_CONSTANT_NODES |= {"static_assert_declaration", "enumerator", "explicit_function_specifier"}
_CONSTANT_NODES |= {"array_declarator", "subscript_designator", "bitfield_clause"}
_CONSTANT_NODES |= {"alignas_qualifier", "abstract_array_declarator", "gnu_asm_expression"}
_DECLARATIONS = {"declaration", "field_declaration"}
CONSTEXPR = re.compile(rb"const(?:expr|eval|init)", re.IGNORECASE)
_STATIC = re.compile(rb"\b(?:static|_Thread_local|__thread)\b")
_CONST_OR_STATIC = re.compile(rb"\b(?:const|static|thread_local)\b")


def needs_constant(use: Use, source: Source, macros: Macros) -> bool:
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


def is_only_run(use: Use, source: Source, macros: Macros) -> bool:
    """Whether C++ makes no use of a value here at compile time, even if the callee is constexpr."""
    function = use.enclosing(FUNCTIONS)
    if function is None or function.type == "lambda_expression":
        return False
    # A constant may be narrowed in braces.
    if not {"initializer_list", "new_declarator", "parameter_list"}.isdisjoint(use.kinds):
        return False
    declaration = use.enclosing(_DECLARATIONS)
    start = source.statement_start(declaration.start_byte) if declaration else use.owner.start_byte
    return not macros.finds(_CONST_OR_STATIC, source.code[start : use.owner.start_byte])
