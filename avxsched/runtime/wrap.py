"""The names of library functions to wrap, as the runtime takes them."""

import re
from collections.abc import Iterable

from avxkit.console.errors import AvxkitError

# These three must agree with runtime/targets.c.
_NAMES_HEADING = "avxsched marks v1: "
_MAX_NAMES = 256
_MAX_NAME_BYTES = 16384

_SYMBOL = re.compile(r"[\w$.]+")
_UNWRAPPABLE = {
    "it returns twice": r"_*(sig)?setjmp|_*vfork|getcontext|_*clone",
    "it does not return": r"_*(sig)?longjmp(_chk)?|setcontext|f?exec(l[ep]?|v(e|p|pe|eat)?)",
    "what it does depends on who calls it": r"dlm?open|dlv?sym",
    "the wrapper itself needs it": r"_Unwind_\w+|__gmon_start__|avxsched_\w+",
}


def parse_names(lists: Iterable[str]) -> tuple[str, ...]:
    """Split comma-separated lists into distinct symbols, each of which can be wrapped."""
    names = tuple(dict.fromkeys(name.strip() for text in lists for name in text.split(",")))
    if len(names) > _MAX_NAMES or len(",".join(names).encode()) > _MAX_NAME_BYTES:
        raise AvxkitError(
            f"too many functions; wrap at most {_MAX_NAMES}, in {_MAX_NAME_BYTES} bytes of names"
        )
    for name in names:
        if not _SYMBOL.fullmatch(name):
            raise AvxkitError(
                f"{name!r} is not a symbol; spell it as `nm -D` does, mangled and with no @version"
            )
        for reason, pattern in _UNWRAPPABLE.items():
            if re.fullmatch(pattern, name):
                remedy = "wrap the function with the wide code"
                raise AvxkitError(f"{name} cannot be wrapped, because {reason}; {remedy}")
    return names


def segment_content(names: Iterable[str]) -> bytes:
    """What a program carries, in a segment of its own, to have these functions wrapped."""
    return f"{_NAMES_HEADING}{','.join(names)}\0".encode()
