"""Whether a call may change the place to which its result is assigned.

In `a[n] = f()`, gcc reads `n` before the call, but after a mark around the call. The language
allows either, and yet the program would change.
"""

from collections.abc import Iterator
from functools import lru_cache

from tree_sitter import Node

from annotate.rewrite.macros import is_spelled_like_macro
from annotate.rewrite.syntax import FUNCTIONS, Use, text

_PASS_THE_VALUE = {"parenthesized_expression", "cast_expression", "comma_expression"}
_ARITHMETIC = {"parenthesized_expression", "binary_expression", "update_expression"}
_ARITHMETIC |= {"unary_expression", "cast_expression", "subscript_argument_list"}
_CONSTANTS = {"number_literal", "char_literal", "sizeof_expression", "type_descriptor", "this"}
_DECLARATORS = {"init_declarator", "pointer_declarator", "array_declarator"}


def may_move_its_destination(use: Use, *, has_references: bool) -> bool:
    outer = (node for node in use.ancestors if node.type not in _PASS_THE_VALUE)
    if not (holder := next(outer, None)) or text(holder, "operator") != b"=":
        return False
    place = holder.named_children[0]
    if place.end_byte > use.owner.start_byte or place.type == "identifier":
        return False
    names = _private_names(function) if (function := use.enclosing(FUNCTIONS)) else set()
    if has_references and (arguments := use.owner.child_by_field_name("arguments")):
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
