"""Reads what the binaries say about the hot functions, so that a report needs no binaries."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from mmap import PROT_READ, mmap

from avxkit.binary.runtimes import runtime_part
from avxprof.importing.join import Join, ScannedFile
from avxprof.profile import model
from avxprof.profile.columns import grouped
from avxprof.profile.model import BITS, Frame, Function, Inspection, Loop, Samples, Sibling, Stack

# The variables that can make a library pick narrower code, each with what its value then holds.
SWITCHES = {
    "GLIBC_TUNABLES": "hwcaps",
    "GODEBUG": "cpu.",
    **dict.fromkeys(
        (
            "OPENBLAS_CORETYPE",
            "OPENSSL_ia32cap",
            "NPY_DISABLE_CPU_FEATURES",
            "NPY_ENABLE_CPU_FEATURES",
            "ATEN_CPU_CAPABILITY",
            "ONEDNN_MAX_CPU_ISA",
            "MKL_ENABLE_INSTRUCTIONS",
            "OPENCV_CPU_DISABLE",
            "JSIMD_FORCENONE",
            "JSIMD_FORCESSE2",
            "AOM_SIMD_CAPS_MASK",
            "VPX_SIMD_CAPS_MASK",
        ),
        "",
    ),
}

# Lower than what a report mentions, because --focus can make a share larger.
_LEAST_SHARE, _MOST_FUNCTIONS = 0.005, 50
# A variant may leave its work to helpers, so a hot function's nearest callers are searched too.
_VARIANT_FRAMES = 3
_DIRTY_FRAMES = 8
# No SSE instruction is shorter, so steps of this size meet them all.
_SSE_BYTES, _MOST_LOOKUPS = 3, 500

# The words by which the variants of one function differ, as in dot_plain and dot.arch_haswell.
_WIDE_WORD = re.compile(r"avx\w*|fma3?|haswell|skylakex|zen|v[34]", re.IGNORECASE)
_OTHER_WORD = re.compile(
    r"s?sse\d*|mmx\w*|c|scalar|plain|generic|portable|fallback|default|baseline|ref|soft"
    r"|arch|x86|64|v2|nehalem|westmere|prescott|",
    re.IGNORECASE,
)


def inspect(
    samples: Samples, stacks: Sequence[Stack], join: Join, cpu_features: frozenset[str] | None
) -> Inspection:
    weights = Counter[int]()
    for index, weight in zip(samples.stacks, samples.weights, strict=True):
        weights[index] += weight
    groups: dict[Function, list[Stack]] = defaultdict(list)
    sums = Counter[Function]()
    for index, weight in weights.most_common():
        if (function := stacks[index].function).address is not None:
            groups[function].append(stacks[index])
            sums[function] += weight
    least = _LEAST_SHARE * weights.total()
    # Each has all the stacks of one function, the heaviest first.
    hot = [groups[f] for f, weight in sums.most_common(_MOST_FUNCTIONS) if weight >= least]
    try:
        siblings = _siblings({f for group in hot for f in _variant_frames(group[0], join)}, join)
        switches_in = cache(lambda recorded: _switches(join.files[recorded]))
        found = []
        for group in hot:
            leaf = group[0].frames[0]
            file = join.files[leaf.function.object]
            own = tuple(s for frame in _variant_frames(group[0], join) for s in siblings[frame])
            switches = sorted({name for s in own for name in switches_in(s.function.object)})
            features = tuple(file.module.features_at(leaf.address))
            loops = tuple(_loops([stack.frames[0] for stack in group], file))
            has_sse = file.module.upper_halves(leaf.address)[0]
            after = _dirty_before(group[0], join) if has_sse else None
            found.append(
                model.HotFunction(leaf.function, features, own, (*switches,), loops, has_sse, after)
            )
    except OSError:  # A file was rewritten since it was scanned, and has no more to say.
        return Inspection([], [], cpu_features)
    is_exposed = any(function.has_legacy_sse for function in found)
    dirty = [f for f, group in groups.items() if is_exposed and _stays_dirty(group[0], join)]
    return Inspection(found, dirty, cpu_features)


def _stays_dirty(stack: Stack, join: Join) -> bool:
    """It returns with no `vzeroupper`, and none of its nearest callers has one."""
    leaf, *callers = stack.frames[:_VARIANT_FRAMES]
    if leaf.function.code_class not in BITS:
        return False
    files = ((frame, join.files.get(frame.function.object)) for frame in (leaf, *callers))
    own, *outer = (file.module.upper_halves(frame.address) for frame, file in files if file)
    return own[2] and not any(has_vzeroupper for _, has_vzeroupper, _ in outer)


def _variant_frames(stack: Stack, join: Join) -> list[Frame]:
    """The leaf and its nearest callers. Those in other files count if the file has wide code."""
    leaf, *callers = stack.frames[: 1 if stack.uncertain else _VARIANT_FRAMES]
    files = ((frame, join.files.get(frame.function.object)) for frame in callers)
    own = leaf.function.object
    return [leaf, *(f for f, file in files if file and (file.object == own or file.wide_functions))]


def _loops(leaves: Sequence[Frame], file: ScannedFile) -> Iterator[Loop]:
    for blocks, is_packed, is_float in file.module.narrow_loops(leaves[0].address):
        loop = Loop(tuple(blocks), is_packed, is_float)
        if inside := [leaf for leaf in leaves if loop.holds(leaf.address)]:
            addresses = (at for start, end in blocks for at in range(start, end, _SSE_BYTES))
            frames = (Frame(inside[0].function, at) for at in islice(addresses, _MOST_LOOKUPS))
            lines = (at for frame in (inside[0], *frames) for at in file.with_lines(frame).lines)
            # Line 0 stands for code that the compiler merged from several lines.
            distinct = tuple(at for at in dict.fromkeys(lines) if at.line)
            producer = file.debug_info.producer(inside[0].address) if file.debug_info else None
            yield loop._replace(lines=distinct, producer=producer)


def _dirty_before(stack: Stack, join: Join) -> Function | None:
    files = join.files
    # glibc's functions all end with vzeroupper, and there are thousands to look through.
    libraries = [f for f in files.values() if f.wide_functions and not runtime_part(f.object.path)]
    for frame in stack.frames[:_DIRTY_FRAMES] if libraries else ():
        if (file := files.get(frame.function.object)) and not runtime_part(file.object.path):
            if found := file.module.dirty_before(frame.address, [f.module for f in libraries]):
                return [file, *libraries][found[0]].function(found[1])
            if file.module.upper_halves(frame.address)[1]:
                break
    return None


def _siblings(frames: set[Frame], join: Join) -> dict[Frame, list[Sibling]]:
    """Each search takes a pass over its file, so all of a file's frames are asked about at once."""
    siblings: dict[Frame, list[Sibling]] = defaultdict(list)
    for file, own in grouped((join.files[f.function.object], f) for f in frames).items():
        by_stem = defaultdict(list)
        for wide in file.wide_functions:
            if wide.symbol and any(map(_WIDE_WORD.fullmatch, _words(wide.name))):
                by_stem[_stem(wide.name)].append(wide)
        for frame, rows in zip(own, file.module.siblings([f.address for f in own]), strict=True):
            hot, found = frame.function, siblings[frame]
            for row, bits, needs, evidence in rows:
                found.append(Sibling(file.function(row), hot, bits, tuple(needs), evidence))
            for other in by_stem[_stem(hot.name)] if hot.symbol else ():
                if (bits := BITS[other.code_class]) > BITS.get(hot.code_class, 0):
                    needs = file.module.features_at(other.address or 0)
                    found.append(Sibling(other, hot, bits, tuple(needs), "name"))
    return siblings


def _switches(file: ScannedFile) -> list[str]:
    """Those whose names the file holds. ld.so reads glibc's on behalf of the C library."""
    if runtime_part(file.object.path):
        return ["GLIBC_TUNABLES"]
    with file.path.open("rb") as stream, mmap(stream.fileno(), 0, prot=PROT_READ) as content:
        return [name for name in SWITCHES if content.find(name.encode()) >= 0]


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)


def _stem(name: str) -> tuple[str, ...]:
    words = (word for word in _words(name) if not _WIDE_WORD.fullmatch(word))
    return tuple(word for word in words if not _OTHER_WORD.fullmatch(word))
