"""Tells the platform's code from a user's, and finds threads that run only a library's code."""

import posixpath
import re
from collections.abc import Collection

from avxkit.binary.runtimes import runtime_part
from avxprof.analysis.event_meanings import events_and_bursts
from avxprof.profile.model import Function, Object, Profile, Stack, is_program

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
# By the library's file name: how to pin its pool, or to do without one.
_SWITCHES = {
    "openblas": "set OPENBLAS_NUM_THREADS=1, which keeps the work in the calling thread",
    "onnxruntime": "set intra_op_num_threads=1, or session.intra_op_thread_affinities",
    "mkl": "set MKL_NUM_THREADS=1, which keeps the work in the calling thread",
    "blis": "set BLIS_NUM_THREADS=1, which keeps the work in the calling thread",
    "x265": "pass --pools none --frame-threads 1",
}
_OPENMP_SWITCH = "set OMP_PLACES to the AVX CPUs with OMP_PROC_BIND=true, or OMP_NUM_THREADS=1"
_ANY_SWITCH = "use the library's setting for one thread, or for narrower code"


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


def pool_stacks(profile: Profile, own: Collection[Object]) -> set[Stack]:
    """Those seen only in secondary threads that never ran the program's code, or the user's."""
    events = events_and_bursts(profile).values()
    pairs = {pair for each in events for pair in zip(each.stacks, each.processes, strict=True)}
    in_program = {
        number
        for number in {number for number, _ in pairs}
        for recorded in {frame.function.object for frame in profile.stacks[number].frames}
        if recorded in own or is_program(recorded) or is_python(recorded)
    }
    callers = {thread for number, thread in pairs if number in in_program}
    callers |= {n for n, thread in enumerate(profile.processes) if thread.tid == thread.pid}
    reached = {number for number, thread in pairs if thread in callers}
    return {profile.stacks[number] for number, _ in pairs if number not in reached}


def describe_pool(stack: Stack) -> tuple[str, str]:
    """The library that runs the thread, which is the outermost on the stack, and the advice."""
    objects = [frame.function.object for frame in reversed(stack.frames)]
    library = next((recorded for recorded in objects if not is_platform(recorded)), objects[-1])
    names = " ".join(posixpath.basename(recorded.path) for recorded in objects).lower()
    known = (switch for name, switch in _SWITCHES.items() if name in names)
    switch = next(known, _OPENMP_SWITCH if is_in_openmp_region(stack) else _ANY_SWITCH)
    return posixpath.basename(library.path), (
        "it runs in the library's own thread pool, which a mark cannot reach; "
        f"pin those threads to the AVX CPUs with `taskset -pc CPUS TID`, or {switch}"
    )
