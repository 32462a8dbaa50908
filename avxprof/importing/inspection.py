"""Reads what the binaries say about the hot functions, so that a report needs no binaries."""

import mmap
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice

from avxkit.binary.runtimes import runtime_part
from avxprof.importing.join import Join
from avxprof.importing.spots import ScannedFile
from avxprof.profile.model import (
    BITS,
    WIDE_CLASSES,
    Frame,
    Function,
    HotFunction,
    Inspection,
    Loop,
    Object,
    Samples,
    Sibling,
    Stack,
)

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
        if (function := stacks[index].frames[0].function).address is not None:
            groups[function].append(stacks[index])
            sums[function] += weight
    least = _LEAST_SHARE * weights.total()
    hot = [groups[f] for f, weight in sums.most_common(_MOST_FUNCTIONS) if weight >= least]
    files = {recorded: _File(file) for recorded, file in join.files.items()}
    frames = {frame for group in hot for frame in _variant_frames(group[0], join)}
    try:
        for recorded, file in files.items():
            file.find_siblings([frame for frame in frames if frame.function.object == recorded])
        found = [_hot_function(group, files, join) for group in hot]
    except OSError:  # A file was rewritten since it was scanned, and has no more to say.
        return Inspection([], [], cpu_features)
    is_exposed = any(function.has_legacy_sse for function in found)
    dirty = [f for f, group in groups.items() if is_exposed and _stays_dirty(group[0], join)]
    return Inspection(found, dirty, cpu_features)


def _stays_dirty(stack: Stack, join: Join) -> bool:
    """It returns with no `vzeroupper`, and none of its nearest callers has one."""

    def upper_halves(frame: Frame) -> tuple[bool, bool, bool]:
        file = join.files.get(frame.function.object)
        return file.module.upper_halves(frame.address) if file else (False, False, False)

    leaf, *callers = stack.frames[:_VARIANT_FRAMES]
    if leaf.function.code_class not in WIDE_CLASSES or not upper_halves(leaf)[2]:
        return False
    return not any(upper_halves(frame)[1] for frame in callers)


def _variant_frames(stack: Stack, join: Join) -> list[Frame]:
    """The leaf and its nearest callers. Those in other files count if the file has wide code."""
    leaf, *callers = stack.frames[: 1 if stack.uncertain else _VARIANT_FRAMES]
    files = ((frame, join.files.get(frame.function.object)) for frame in callers)
    own = leaf.function.object
    return [leaf, *(f for f, file in files if file and (file.object == own or file.wide_functions))]


def _hot_function(
    stacks: Sequence[Stack], files: Mapping[Object, "_File"], join: Join
) -> HotFunction:
    """`stacks` are all those of one function, the heaviest first."""
    leaf, frames = stacks[0].frames[0], _variant_frames(stacks[0], join)
    siblings = [s for frame in frames for s in files[frame.function.object].siblings[frame]]
    switches = {name for s in siblings for name in files[s.function.object].switches}
    module = join.files[leaf.function.object].module
    has_legacy_sse = module.upper_halves(leaf.address)[0]
    return HotFunction(
        leaf.function,
        features=tuple(module.features_at(leaf.address)),
        siblings=tuple(siblings),
        switches=tuple(sorted(switches)),
        loops=tuple(_loops([stack.frames[0] for stack in stacks], join)),
        has_legacy_sse=has_legacy_sse,
        after_dirty=_dirty_before(stacks[0], join) if has_legacy_sse else None,
    )


def _loops(leaves: Sequence[Frame], join: Join) -> Iterator[Loop]:
    for blocks, is_packed, is_float in join.files[leaves[0].function.object].module.narrow_loops(
        leaves[0].address
    ):
        loop = Loop(tuple(blocks), is_packed, is_float)
        if inside := [leaf for leaf in leaves if loop.holds(leaf.address)]:
            addresses = (at for start, end in blocks for at in range(start, end, _SSE_BYTES))
            frames = (Frame(inside[0].function, at) for at in islice(addresses, _MOST_LOOKUPS))
            lines = (at for frame in (inside[0], *frames) for at in join.with_lines(frame).lines)
            # Line 0 stands for code that the compiler merged from several lines.
            distinct = tuple(at for at in dict.fromkeys(lines) if at.line)
            yield loop._replace(lines=distinct, producer=join.producer(inside[0]))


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


class _File:
    def __init__(self, file: ScannedFile) -> None:
        self._file, self._module = file, file.module
        self.siblings: dict[Frame, list[Sibling]] = {}

    def find_siblings(self, frames: Sequence[Frame]) -> None:
        found = self._module.siblings([frame.address for frame in frames]) if frames else []
        for frame, rows in zip(frames, found, strict=True):
            self.siblings[frame] = [
                Sibling(self._file.function(row), frame.function, bits, tuple(needs), evidence)
                for row, bits, needs, evidence in rows
            ]
            self.siblings[frame] += self._named_alike(frame.function)

    def _named_alike(self, function: Function) -> Iterator[Sibling]:
        if function.symbol:
            for other in self._by_stem.get(_stem(function.name), ()):
                if BITS[other.code_class] > BITS.get(function.code_class, 0):
                    needs = tuple(self._module.features_at(other.address or 0))
                    yield Sibling(other, function, BITS[other.code_class], needs, "name")

    @cached_property
    def _by_stem(self) -> Mapping[tuple[str, ...], list[Function]]:
        functions = defaultdict(list)
        for function in self._file.wide_functions:
            if function.symbol and any(map(_WIDE_WORD.fullmatch, _words(function.name))):
                functions[_stem(function.name)].append(function)
        return functions

    @cached_property
    def switches(self) -> tuple[str, ...]:
        """Those whose names the file holds. ld.so reads glibc's on behalf of the C library."""
        if runtime_part(self._file.object.path):
            return ("GLIBC_TUNABLES",)
        with (
            self._file.path.open("rb") as stream,
            mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as content,
        ):
            return tuple(name for name in SWITCHES if content.find(name.encode()) >= 0)


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)


def _stem(name: str) -> tuple[str, ...]:
    return tuple(
        word
        for word in _words(name)
        if not (_WIDE_WORD.fullmatch(word) or _OTHER_WORD.fullmatch(word))
    )
