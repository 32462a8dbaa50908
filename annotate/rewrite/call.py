"""A call in the source, and a description of the calls that are wanted."""

from dataclasses import dataclass

Span = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Call:
    path: str
    line: int
    column: int
    """Line and column count from 1, and point at the callee's name."""
    end_line: int
    callee: str
    caller: str | None = None
    marked: bool = False
    in_loop: bool = False
    refusal: str | None = None
    """Why it cannot be wrapped safely."""
    scope: str = ""
    """The `a::b` written before the callee's name."""
    through_c_member: bool = False
    span: Span = (0, 0)
    """The bytes of the call expression."""
    statement: Span | None = None
    """The whole lines of its statement, if it is a plain one, even if the call is refused."""
    gets_lines: bool = False
    """Its marks go on lines of their own, around `statement`."""
    deferred_from: int = 0
    """Where its function or lambda starts. Marks that open before this do not cover the call."""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}:{self.column}"

    @property
    def extent(self) -> Span:
        """The bytes that its marks go around."""
        return self.statement if self.statement and self.gets_lines else self.span


@dataclass(frozen=True, slots=True)
class Target:
    """The calls to `callee`, narrowed by whichever other fields are given."""

    callee: str
    path: str | None = None
    line: int | None = None
    column: int | None = None
    caller: str | None = None

    @property
    def name(self) -> str:
        return self.callee.rpartition("::")[2]

    def matches(self, call: Call) -> bool:
        wanted_scopes = reversed(self.callee.split("::")[:-1])
        written_scopes = reversed(call.scope.split("::"))
        return (
            call.callee == self.name
            and all(a == b for a, b in zip(wanted_scopes, written_scopes, strict=False) if a and b)
            and self.path in (None, call.path)
            and self.line in (None, call.line)
            and self.column in (None, call.column)
            and self.caller in (None, call.caller)
        )
