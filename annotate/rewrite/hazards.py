"""Whether a call is shown to be safe to mark: a run-time call of a function, used as a value."""

import re
from collections.abc import Iterator

from annotate.rewrite import surroundings
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.macros import CALLS_IT, Arguments, Opening, is_spelled_like_macro
from annotate.rewrite.rounding import Rounding
from annotate.rewrite.source import Span, is_one_call, outline, word_at
from annotate.rewrite.syntax import Use, text

NOT_PARSED = "the code around it did not parse"
AMBIGUOUS = "without the build's types, it could be a declaration, a cast or a comparison"

_IN_CONSTANT = "it may be needed in a constant expression"
_COMPILERS_OWN = re.compile(
    rb"__builtin_\w+|(?:static|dynamic|const|reinterpret)_cast|_Generic|_Pragma|alloca|typeid"
    rb"|_Static_assert|static_assert"
)
_RETURNS_TWICE = {b"setjmp", b"_setjmp", b"sigsetjmp", b"__sigsetjmp", b"vfork", b"getcontext"}
_SAYS_RETURNS_TWICE = re.compile(rb"returns_twice")
_NORETURN = re.compile(rb"no_?return", re.IGNORECASE)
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
_WARNED_OF = {"binary_expression", "condition_clause", "argument_list"}
_TAIL_CALL = re.compile(rb"must_?tail", re.IGNORECASE)


class Hazards:
    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._macros = declarations.macros
        self._arguments = Arguments(declarations.macros, declarations.of)
        self._rounding = Rounding(declarations)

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
        return not may_move and surroundings.lines_can_go_around(lines, use.source, self._macros)

    def of_call(self, use: Use, opened: list[Opening], *, gets_lines: bool) -> Iterator[str]:
        """The reasons to refuse it, the plainest first. `opened` are the parentheses around it."""
        if surroundings.needs_constant(use, self._macros):
            yield _IN_CONSTANT
        if surroundings.is_in_governed_loop(use, self._macros):
            yield "a pragma governs the loop around it; mark the whole loop by hand"
        for opening in reversed(opened):
            for doubt in self._arguments.doubts(opening):
                yield f"it is an argument of {opening.name.decode(errors='replace')}, {doubt}"
        if not (functions := sorted(self._macros.called_by(text(use.wrappers[0])) or ())):
            yield "it is a macro that is not shown to be one plain call"
        around = [opening.name for opening in opened]
        for name in functions:
            yield from self._of_callee(name, use, gets_lines)
            if self._may_be_used_as_constant(name, use, around):
                yield _IN_CONSTANT
        if not gets_lines:
            yield from self._of_expression(use, around)
        yield from filter(None, (self._rounding.refusal(use, name) for name in functions))

    def of_bare_name(self, opened: list[Opening]) -> str | None:
        """What to say of a name that is handed to a macro which calls it."""
        for opening in opened[-1:]:
            if opening.name in self._macros and CALLS_IT in self._arguments.doubts(opening):
                return f"the macro {opening.name.decode()} calls it; mark it there by hand"
        return None

    def _of_callee(self, name: bytes, use: Use, gets_lines: bool) -> Iterator[str]:
        source, declarations = use.source, self._declarations
        declared, shown = declarations.of(name), name.decode(errors="replace")
        if name in _RETURNS_TWICE or declarations.says(name, _SAYS_RETURNS_TWICE):
            yield "it can return twice, which would unbalance the marks"
        if _COMPILERS_OWN.fullmatch(name):
            yield f"{shown} is built into the compiler, and is no function"
        if not use.is_member and (declared.is_type or (declared.is_tag and not source.is_only_c)):
            yield f"{shown} is a type, so this may be a conversion or a declaration"
        is_behind_macro = name != text(use.wrappers[0])
        if not declared and (is_behind_macro or not re.search(rb"[a-z]", name)):
            yield f"{shown} may be a macro from outside the tree"
        if not (declared or gets_lines or surroundings.is_whole_value(use)) and declarations.unread:
            yield (
                f"{shown} may be a macro: nothing declares it, and a header such as "
                f"{declarations.unread[-1]} was not found; add its folder to CPATH"
            )
        if declarations.says(name, _NORETURN):
            yield "it does not return, so the mark would never end"
        if declarations.says(name, _FORMAT_ARG):
            yield "the compiler checks its result as a format string, and could not through a mark"
        if not source.is_only_c and declarations.returns(name, _RVALUE_REFERENCE):
            yield "it may return an rvalue reference, which the mark would copy"
        is_wide = source.is_cpp and declarations.returns(name, _WIDE_VECTOR)
        if is_wide and (_OWN_TARGET.search(source.code) or declarations.says(name, _OWN_TARGET)):
            yield "it returns a wide vector under a target attribute, so it could leave its marks"

    def _may_be_used_as_constant(self, name: bytes, use: Use, around: list[bytes]) -> bool:
        """gcc works out `strlen("abc")` as if it were constexpr, and a lambda is so by default."""
        declarations, declared = self._declarations, self._declarations.of(name)
        has_variable = re.search(rb"\b[a-z_]", text(use.owner, "arguments"))
        if use.source.is_only_c:
            makes_constant = self._macros.may_expand_to(_MAKES_CONSTANTS, b" ".join(around))
            return makes_constant and not has_variable
        if declarations.says(name, surroundings.CONSTEXPR):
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
        return in_macro or not surroundings.is_only_run(use, self._macros)

    def _of_expression(self, use: Use, around: list[bytes]) -> Iterator[str]:
        """Why AVXSCHED_CALL cannot go around this call, though lines of marks might."""
        source, macros, (start, end) = use.source, self._macros, use.owner.byte_range
        code, first = source.code[start:end], word_at(source.code, start)
        continues = any(each.endswith((b".", b"->", b"::")) for each in source.bytes_before(start))
        if continues or source.last_directive(start) is not source.last_directive(end):
            yield "a preprocessor directive is inside the call"
        is_foreign = use.is_member and source.is_cpp and is_spelled_like_macro(first)
        if not macros.is_one_operand(first) or (
            is_foreign and first not in macros and not self._declarations.of(first)
        ):
            yield f"it starts with {first.decode()}, which may be a macro for a statement"
        in_macro = any(outer in macros for outer in around)
        if surroundings.is_ambiguous(use) or (in_macro and b"," in outline(code)):
            yield AMBIGUOUS
        # The grammar takes `*p++->f()` for a call on `*p++`.
        if not is_one_call(code):
            yield NOT_PARSED
        if source.may_be_c and macros.finds(_COMPOUND_LITERAL, code):
            yield "an argument is a compound literal, whose life the mark would cut short"
        if source.may_be_c and macros.finds(_NAMED_ONCE, code):
            yield "an argument has a goto or defines a type, and the mark would repeat its names"
        if surroundings.may_move_its_destination(use):
            yield "the call may change where its result is stored; assign it to a variable first"
        if source.is_cpp and self._declarations.has_greedy_comma:
            yield "the code overloads the comma for any operand, and the mark would call that"
        if source.is_cpp and surroundings.may_suspend(use):
            yield "the coroutine may be suspended while the thread is marked"
        head = source.statement_start(start) if use.kinds[0] == "return_statement" else start
        if macros.finds(_TAIL_CALL, source.code[head:start]):
            yield "it must stay a tail call"
