"""Hot loops in the user's code that are scalar, or only 128 bits wide."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from avxkit.console.units import percent
from avxprof.analysis.missed.hot_code import HotCode, Kind, Missed, is_own, name_of
from avxprof.analysis.whereabouts import INTRINSICS
from avxprof.profile.model import (
    WIDE_CLASSES,
    Function,
    HotFunction,
    Loop,
    SourceLine,
    is_nameless,
)

# The source of the compilers' own libraries, and of Go's, whose import paths have no domain.
_LIBRARY_SOURCE = re.compile(r"/rustc/|/rust/|/usr/(include|lib)|.*/include/c\+\+/")
_GO_OWN = re.compile(r"main\.|[^/]*\.[^/]*/")
# With no lines: Rust's and C++'s libraries, and all of Go, but not gcc's clones such as f.isra.0.
_LIBRARY_NAME = re.compile(
    r"<?(std|core|alloc)::|[\w/.-]+\.(?!constprop|isra|part|lto_priv|llvm|\d)"
)


def loops(hot_code: HotCode) -> Iterator[Missed]:
    """The copies that inlining makes of one loop count together."""
    copies: dict[object, list[tuple[float, HotFunction, Loop]]] = defaultdict(list)
    has_avx2 = "avx2" in (hot_code.inspection.cpu_features or ())
    for hot in hot_code.inspection.hot:
        stacks, could_widen = hot_code.stacks[hot.function], has_avx2 and "avx" not in hot.features
        for loop in hot.loops:
            if _is_compiled_from_own_source(hot.function, loop) and (
                could_widen or not loop.is_packed
            ):
                share = sum(share for s, share in stacks if loop.holds(s.frames[0].address))
                copies[loop.is_packed, _own_line(loop) or hot.function].append((share, hot, loop))
    found = []
    for group in copies.values():
        (_, hot, loop), *rest = sorted(group, key=lambda copy: -copy[0])
        share, line = sum(copy[0] for copy in group), _own_line(loop)
        at = f" at {os.path.basename(line.file)}:{line.line}" if line else ""
        why = _why_narrow(hot, loop) if loop.is_packed else _why_scalar(hot, loop)
        text = f"The loop{at} in {name_of(hot.function)} takes {percent(share)}{why}{_built(loop)}"
        kind: Kind = "narrow-loop" if loop.is_packed else "scalar-loop"
        others = list(dict.fromkeys(o.function for _, o, _ in rest if o is not hot))
        found.append(Missed(kind, hot.function, share, None, text, others))
    yield from sorted(found, key=lambda missed: -missed.share)


def _compiler(function: Function, loop: Loop) -> str:
    producer, symbol = loop.producer or "", function.symbol or ""
    if "rustc" in producer or re.match(r"_R|_ZN.*17h[0-9a-f]{16}E", symbol):
        return "rustc"
    starts = {"GNU AS": "as", "NASM": "as", "yasm": "as", "GNU": "gcc", "Go ": "go"}
    named = (name for start, name in starts.items() if producer.startswith(start))
    return next(named, "clang" if "clang" in producer else "")


def _is_compiled_from_own_source(function: Function, loop: Loop) -> bool:
    """No flag changes assembly or intrinsics, nor a library that came with the compiler."""
    compiler = _compiler(function, loop)
    if not is_own(function):
        return False
    if not loop.lines:
        return not is_nameless(function) and not _LIBRARY_NAME.match(function.name)
    if compiler == "go":
        return bool(_GO_OWN.match(function.name)) and not loop.lines[0].file.endswith(".s")
    is_library = all(_LIBRARY_SOURCE.match(line.file) for line in loop.lines)
    return (
        compiler != "as"
        and not is_library
        and not (loop.is_packed and any(INTRINSICS.search(at.file) for at in loop.lines))
    )


def _own_line(loop: Loop) -> SourceLine | None:
    """A line of a Rust dependency will do if the loop has none of the user's."""
    lines = (line for line in loop.lines if not _LIBRARY_SOURCE.match(line.file))
    return min(lines, key=lambda line: "/registry/src/" in line.file, default=None)


def _built(loop: Loop) -> str:
    if not loop.producer:
        return " Build with -g to have its line and flags."
    compiler = re.sub(r"clang LLVM \(|version | \(.*| \d{8}|;.*", "", loop.producer.split(" -")[0])
    flags = re.findall(r" -(?:O|m(?!tune)|f[\w-]*(?:math|vector))\S*", loop.producer)
    return f" Built by {compiler}{''.join(flags)}."


def _why_scalar(hot: HotFunction, loop: Loop) -> str:
    compiler = _compiler(hot.function, loop)
    if compiler == "go":
        return ", and is scalar. Go's compiler vectorizes no loop, so SIMD takes assembly."
    if hot.function.code_class in WIDE_CLASSES or any(other.is_packed for other in hot.loops):
        rest = " If it finishes a vectorized loop, the inputs are too short for that."
    elif not loop.is_float:
        rest = ""
    elif compiler == "rustc":
        rest = " A sum of floats must keep its order, unless you split it into several."
    else:
        rest = " A sum of floats needs -ffast-math, or `#pragma omp simd reduction`."
    option = {
        "gcc": "-O3 -fopt-info-vec-missed",
        "clang": "-O3 -Rpass-analysis=loop-vectorize",
        "rustc": "-O -C remark=loop-vectorize",
    }.get(compiler, "gcc's -fopt-info-vec-missed or clang's -Rpass-analysis=loop-vectorize")
    return f", and is not vectorized. Compiling with {option} says why.{rest}"


def _why_narrow(hot: HotFunction, loop: Loop) -> str:
    option, attribute = "-march=x86-64-v3", '__attribute__((target_clones("avx2", "default")))'
    if _compiler(hot.function, loop) == "rustc":
        option, attribute = "-C target-cpu=x86-64-v3", "a copy with #[target_feature]"
    return (
        f", in 128 bits, because it was compiled without AVX. This CPU has AVX2: use {option}, or "
        f"{attribute} if older CPUs must run it."
    )
