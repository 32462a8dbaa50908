"""Tells the platform's code from a user's."""

import posixpath
import re

from avxkit.binary.runtimes import runtime_part
from avxprof.profile.model import Function, Object, Stack

_STRING_ROUTINE = re.compile(
    r"""(?:__)?
    ( bcmp | bcopy | bzero | r?index | rawmemchr | (?:stp|wcp)n?cpy
    | w?mem(?:r?chr|cmp|cmpeq|[cp]?cpy|mem|move|set)
    | (?:str|wcs)(?:n?(?:cat|cmp|cpy|len|casecmp)|r?chr|chrnul|c?spn|pbrk|str) )
    (?:_chk|_l)? (?:_(?:avx|evex|sse|erms)\w*)?""",
    re.VERBOSE,
)
_PROBE_FRAMES = {"[uprobes]", "asm_exc_int3", "asm_exc_debug"}
_SYSTEM_HEADER = re.compile(r"^/usr/include/|/lib(64)?/(gcc|clang)/.*/include/|/include/c\+\+/")


def is_platform(recorded: Object) -> bool:
    """The kernel, the C and C++ runtimes, and code with no file."""
    return not recorded.path.startswith("/") or bool(runtime_part(recorded.path))


def is_python(recorded: Object) -> bool:
    return bool(re.match(r"(lib)?python[\d.]*t?(\.so|$)", posixpath.basename(recorded.path)))


def is_python_code(recorded: Object) -> bool:
    """The interpreter, or an extension module."""
    return is_python(recorded) or bool(re.search(r"\.(cpython-[\w-]+|abi3)\.so$", recorded.path))


def is_in_openmp_region(stack: Stack) -> bool:
    return any(runtime_part(f.function.object.path) == "openmp" for f in stack.frames)


def is_probe_cost(stack: Stack) -> bool:
    """The kernel was taking a uprobe's trap, or stepping over the instruction under it."""
    return any(frame.function.name in _PROBE_FRAMES for frame in stack.frames)


def is_system_header(path: str) -> bool:
    return bool(_SYSTEM_HEADER.search(path))


def string_routine(name: str | None) -> str | None:
    """`memcpy` for memcpy, __memcpy_chk and __memcpy_evex_unaligned; None for other functions."""
    match = _STRING_ROUTINE.fullmatch(name or "")
    return match[1] if match else None


def is_string_code(wide: Function) -> bool:
    """libc has no other wide code, and when stripped it has no names for this."""
    variant = (wide.symbol or "").startswith("__") and string_routine(wide.symbol)
    return bool(variant) or runtime_part(wide.object.path) == "libc"
