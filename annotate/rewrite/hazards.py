"""Whether a call is shown to be safe to mark: a run-time call of a function, used as a value."""

import re

from annotate.rewrite.assignments import may_move_its_destination
from annotate.rewrite.call import Span
from annotate.rewrite.conditionals import Conditionals
from annotate.rewrite.constants import CONSTEXPR, is_only_run, needs_constant
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.macro_arguments import CALLS_IT, MacroArguments, Opening, Parentheses
from annotate.rewrite.macros import is_spelled_like_macro
from annotate.rewrite.rounding import Rounding
from annotate.rewrite.source import Source, is_one_call, outline, word_at
from annotate.rewrite.statements import is_in_governed_loop, lines_can_go_around
from annotate.rewrite.syntax import BLOCKS, FUNCTIONS, Use, holds_expressions, text

NOT_PARSED = "the code around it did not parse"
AMBIGUOUS = "without the build's types, it could be a declaration, a cast or a comparison"

_IN_CONSTANT = "it may be needed in a constant expression"
_COMPILERS_OWN = re.compile(
    rb"__builtin_\w+|(?:static|dynamic|const|reinterpret)_cast|_Generic|_Pragma|alloca|typeid"
    rb"|_Static_assert|static_assert"
)
_NORETURN = re.compile(rb"no_?return", re.IGNORECASE)
_SAYS_RETURNS_TWICE = re.compile(rb"returns_twice")
# As an intrinsic does, for an instruction's immediate operand.
_TAKES_CONSTANTS = re.compile(rb"consteval|always_inline")
_MAKES_CONSTANTS = re.compile(rb"\b(?:static|case|enum)\b")
_FORMAT_ARG = re.compile(rb"format_arg")
_NO_SIDE_EFFECTS = re.compile(rb"(?:\(\(|,|gnu::)\s*(?:__)?(?:const|pure)(?:__)?\s*[,)\]]")
_RVALUE_REFERENCE = re.compile(rb"&&\s*\w*\s*$|decltype\s*\(\s*auto\s*\)|add_rvalue_reference")
_WIDE_VECTOR = re.compile(rb"\b__m(?:256|512)|vector_size")
_OWN_TARGET = re.compile(rb"\b(?:__)?target(?:__|_clones)?\s*\(")
_FROM_LIBC = re.compile(rb"\bextern\b.*\bnoexcept \(true\)", re.DOTALL)
_COMPOUND_LITERAL = re.compile(rb"(?<![\w\s\]])\s*\([^(){};]*\)\s*\{|^\s*\([^(){};]*\)\s*\{")
_NAMED_ONCE = re.compile(rb"\bgoto\b|\b(?:struct|union|enum)\s+\w+\s*\{|\benum\s*\{")
_RETURNS_TWICE = {b"setjmp", b"_setjmp", b"sigsetjmp", b"__sigsetjmp", b"vfork", b"getcontext"}
_UNEVALUATED_NODES = {"sizeof_expression", "alignof_expression", "decltype", "noexcept"}
_UNEVALUATED_NODES |= {"requires_expression", "requires_clause", "attribute_declaration"}
_UNEVALUATED_OPERATORS = {
    *b"sizeof typeof __typeof __typeof__ typeof_unqual decltype noexcept __builtin_assume".split(),
    *b"__builtin_constant_p __builtin_object_size __builtin_types_compatible_p".split(),
}
_INITIALIZERS = {"init_declarator", "field_declaration", "optional_parameter_declaration"}
_CERTAIN_TYPES = {"primitive_type", "sized_type_specifier", "struct_specifier"}
_WARNED_OF = {"binary_expression", "condition_clause", "argument_list"}
_TESTS = {b"==", b"!=", b"<", b"<=", b">", b">="}
_SUSPENDS = re.compile(rb"\bco_(?:await|yield)\b")
_TAIL_CALL = re.compile(rb"must_?tail", re.IGNORECASE)
_CAST_OR_CALL = re.compile(rb"\(\s*(?!(?:int|long|char|void|unsigned)\b)[\w:]+\s*\)\s*\(")
_COMPARISON = re.compile(rb"\s<\s|(?:&&|\|\|)(?!\s*[>,.])")
_POINTER_DECLARATOR = re.compile(rb"\s*\*(?!=)")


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
    holder = use.enclosing({*BLOCKS, "ERROR"})
    if not holder or holder.type not in ("compound_statement", "ERROR"):
        return False
    declared_type = declaration and declaration.child_by_field_name("type")
    if text(declaration).startswith(b"extern"):
        return False
    return not declared_type or declared_type.type not in _CERTAIN_TYPES


class Hazards:
    """Those of one file."""

    def __init__(self, source: Source, declarations: Declarations, rounding: Rounding) -> None:
        self._source = source
        self._conditionals = Conditionals(source)
        self._rounding = rounding
        self._declarations = declarations
        self._macros = declarations.macros
        self._arguments = MacroArguments(declarations)

    def lines_will_do(self, use: Use, lines: Span) -> bool:
        """Only AVXSCHED_CALL holds a call in place if the compiler may find it has no effects."""
        declarations, written = self._declarations, text(use.wrappers[0])
        may_move = "assignment_expression" in use.kinds[:2] and any(
            use.is_member
            or declarations.of(name).is_variable
            or any(function.has_body for function in declarations.of(name).functions)
            or declarations.says(name, _NO_SIDE_EFFECTS)
            for name in self._macros.called_by(written) or ()
        )
        return not may_move and lines_can_go_around(lines, self._source, self._macros)

    def refusal(self, use: Use, opened: list[Opening], *, gets_lines: bool) -> str | None:
        """`opened` are the parentheses around the call."""
        if needs_constant(use, self._source, self._macros):
            return _IN_CONSTANT
        if is_in_governed_loop(use, self._source, self._macros):
            return "a pragma governs the loop around it; mark the whole loop by hand"
        for opening in reversed(opened):
            for doubt in self._arguments.doubts(opening):
                return f"it is an argument of {opening.name.decode(errors='replace')}, {doubt}"
        if not (functions := self._macros.called_by(text(use.wrappers[0]))):
            return "it is a macro that is not shown to be one plain call"
        for name in sorted(functions):
            if reason := self._callee_refusal(name, use, gets_lines):
                return reason
            if self._may_be_used_as_constant(name, use, opened):
                return _IN_CONSTANT
        in_macro = any(opening.name in self._macros for opening in opened)
        if reason := None if gets_lines else self._expression_refusal(use, in_macro):
            return reason
        reasons = (self._rounding.refusal(self._source, use, name) for name in sorted(functions))
        return next(filter(None, reasons), None)

    def called_by_macro(self, parentheses: Parentheses, offset: int) -> str | None:
        """What to say of a bare name that is handed to a macro which calls it."""
        for opening in parentheses.open_at(offset)[-1:]:
            if opening.name in self._macros and CALLS_IT in self._arguments.doubts(opening):
                return f"the macro {opening.name.decode()} calls it; mark it there by hand"
        return None

    def _callee_refusal(self, name: bytes, use: Use, gets_lines: bool) -> str | None:
        source, declarations = self._source, self._declarations
        declared, shown = declarations.of(name), name.decode(errors="replace")
        if name in _RETURNS_TWICE or declarations.says(name, _SAYS_RETURNS_TWICE):
            return "it can return twice, which would unbalance the marks"
        if _COMPILERS_OWN.fullmatch(name):
            return f"{shown} is built into the compiler, and is no function"
        if not use.is_member and (declared.is_type or (declared.is_tag and not source.is_only_c)):
            return f"{shown} is a type, so this may be a conversion or a declaration"
        is_behind_macro = name != text(use.wrappers[0])
        if not declared and (is_behind_macro or not re.search(rb"[a-z]", name)):
            return f"{shown} may be a macro from outside the tree"
        if not declared and declarations.unread and not (gets_lines or _is_whole_value(use)):
            return (
                f"{shown} may be a macro: nothing declares it, and a header such as "
                f"{declarations.unread[-1]} was not found; add its folder to CPATH"
            )
        if declarations.says(name, _NORETURN):
            return "it does not return, so the mark would never end"
        if declarations.says(name, _FORMAT_ARG):
            return "the compiler checks its result as a format string, and could not through a mark"
        if source.is_only_c:
            return None
        if declarations.returns(name, _RVALUE_REFERENCE):
            return "it may return an rvalue reference, which the mark would copy"
        is_wide = source.is_cpp and declarations.returns(name, _WIDE_VECTOR)
        if is_wide and (_OWN_TARGET.search(source.code) or declarations.says(name, _OWN_TARGET)):
            return "it returns a wide vector under a target attribute, so it could leave its marks"
        return None

    def _may_be_used_as_constant(self, name: bytes, use: Use, opened: list[Opening]) -> bool:
        """gcc works out `strlen("abc")` as if it were constexpr, and a lambda is so by default."""
        declarations, declared = self._declarations, self._declarations.of(name)
        around = [opening.name for opening in opened]
        has_variable = re.search(rb"\b[a-z_]", text(use.owner, "arguments"))
        if self._source.is_only_c:
            makes_constant = self._macros.may_expand_to(_MAKES_CONSTANTS, b" ".join(around))
            return makes_constant and not has_variable
        if declarations.says(name, CONSTEXPR):
            # Compilers warn less of a constant: it is known to fit, or to keep a loop going.
            if not has_variable and use.kinds[0] in _WARNED_OF:
                return True
            if any(outer and declarations.says(outer, _TAKES_CONSTANTS) for outer in around):
                return True
        elif not (
            declared.is_variable
            or declarations.says(name, _FROM_LIBC)
            or (not declared and (use.scope or declarations.unread))
        ):
            return False
        in_macro = any(outer in self._macros for outer in around)
        return in_macro or not is_only_run(use, self._source, self._macros)

    def _expression_refusal(self, use: Use, in_macro: bool) -> str | None:
        """Why AVXSCHED_CALL cannot go around this call, though lines of marks might."""
        source, (start, end) = self._source, use.owner.byte_range
        before = self._conditionals.bytes_before(start)
        continues = any(code.endswith((b".", b"->", b"::")) for code in before)
        if continues or source.directives_before(start) != source.directives_before(end):
            return "a preprocessor directive is inside the call"
        first = word_at(source.code, start)
        is_foreign = use.is_member and source.is_cpp and is_spelled_like_macro(first)
        if not self._macros.is_one_operand(first) or (
            is_foreign and first not in self._macros and not self._declarations.of(first)
        ):
            return f"it starts with {first.decode()}, which may be a macro for a statement"
        if self._is_ambiguous(use) or (in_macro and b"," in outline(source.code[start:end])):
            return AMBIGUOUS
        # The grammar takes `*p++->f()` for a call on `*p++`.
        if not is_one_call(source.code[start:end]):
            return NOT_PARSED
        if source.may_be_c and self._macros.finds(_COMPOUND_LITERAL, source.code[start:end]):
            return "an argument is a compound literal, whose life the mark would cut short"
        if source.may_be_c and self._macros.finds(_NAMED_ONCE, source.code[start:end]):
            return "an argument has a goto or defines a type, and the mark would repeat its names"
        if may_move_its_destination(use, has_references=source.is_cpp):
            return "the call may change where its result is stored; assign it to a variable first"
        if source.is_cpp and self._declarations.has_greedy_comma:
            return "the code overloads the comma for any operand, and the mark would call that"
        if source.is_cpp and _may_suspend(use):
            return "the coroutine may be suspended while the thread is marked"
        if use.kinds[0] == "return_statement":
            head = source.code[source.statement_start(start) : start]
            if self._macros.finds(_TAIL_CALL, head):
                return "it must stay a tail call"
        return None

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


def is_parsed(use: Use, source: Source) -> bool:
    """Errors in other statements, as a strange macro makes them, do not matter."""
    if use.owner.has_error or "ERROR" in use.kinds:
        return False
    for kind, node, _ in use.steps():
        if holds_expressions(kind):
            break
        if node.has_error:
            return False
    # A block with no function is the body under a macro such as TEST(...).
    if not FUNCTIONS.isdisjoint(use.kinds) or "compound_statement" in use.kinds:
        return True
    return source.is_cpp and not _INITIALIZERS.isdisjoint(use.kinds)


def _is_whole_value(use: Use) -> bool:
    """Whether the call is only stored, returned or tested, as a macro's expansion could be too."""
    parent, kind = use.ancestors[0], use.kinds[0]
    if kind == "init_declarator":
        return b"[" not in text(parent, "declarator")
    if kind == "assignment_expression":
        return parent.child_by_field_name("right") == use.owner
    is_test = text(parent, "operator") in _TESTS
    is_condition = kind == "parenthesized_expression" and use.kinds[1].endswith("_statement")
    return is_test or is_condition or kind in ("return_statement", "condition_clause")


def _may_suspend(use: Use) -> bool:
    """Whether the call's full expression has a co_await or a co_yield."""
    for kind, _, inner in use.steps():
        if holds_expressions(kind):
            return kind == "co_yield_statement" or bool(_SUSPENDS.search(text(inner)))
    return False
