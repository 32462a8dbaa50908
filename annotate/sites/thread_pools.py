"""Threads that a library starts for itself, where no mark in the user's code can act."""

import posixpath
import re
from collections.abc import Collection

from annotate.sites.system_code import is_in_openmp_region, is_platform, is_python
from avxprof.analysis.event_meanings import events_and_bursts
from avxprof.profile.model import Object, Profile, Stack, is_program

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


def pool_library(stack: Stack) -> str:
    """The outermost library on the stack, which is the one that runs the thread."""
    objects = [frame.function.object for frame in reversed(stack.frames)]
    library = next((recorded for recorded in objects if not is_platform(recorded)), objects[-1])
    return posixpath.basename(library.path)


def pool_advice(stack: Stack) -> str:
    paths = " ".join(posixpath.basename(frame.function.object.path) for frame in stack.frames)
    known = (switch for name, switch in _SWITCHES.items() if re.search(name, paths, re.IGNORECASE))
    switch = next(known, _OPENMP_SWITCH if is_in_openmp_region(stack) else _ANY_SWITCH)
    return (
        "it runs in the library's own thread pool, which a mark cannot reach; "
        f"pin those threads to the AVX CPUs with `taskset -pc CPUS TID`, or {switch}"
    )
