"""Why hot code is no wider or no faster, each reason in a sentence with the next step."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from avxkit.console.units import counted, percent
from avxprof.analysis.amounts import tally
from avxprof.analysis.event_meanings import main_event
from avxprof.analysis.switches import PREBUILT
from avxprof.analysis.whereabouts import INTRINSICS, short
from avxprof.profile.model import (
    BITS,
    WIDE_CLASSES,
    Function,
    HotFunction,
    Inspection,
    Loop,
    Object,
    Profile,
    Sibling,
    SourceLine,
    Stack,
    display_name,
    file_name,
    is_nameless,
    width_of,
)

Kind = Literal["fallback", "intrinsic-not-inlined", "dirty-upper", "scalar-loop", "narrow-loop"]

_NOTICEABLE, _FEWEST_SAMPLES = 0.05, 10
# Instructions that do a whole algorithm's step, and beat wider general code that lacks them.
_SPECIAL = {"sha_ni": "sha_ni", "adx": "avx512ifma", "aes": "vaes", "pclmulqdq": "vpclmulqdq"}
_RUST_INTRINSIC = re.compile(r"core::core_arch::x86(_64)?::(\w+)::(_mm\w+)")
# The source of the compilers' own libraries, and of Go's, whose import paths have no domain.
_LIBRARY_SOURCE = re.compile(r"/rustc/|/rust/|/usr/(include|lib)|.*/include/c\+\+/")
_GO_OWN = re.compile(r"main\.|[^/]*\.[^/]*/")
_WHERE_TO_LOOK = "look for an option, a mask or an input that rules the wide one out."
_LINKS = {
    "pointer": "A CPU check picks between them",
    "branch": "They lie on two sides of a CPU check",
    "table": "They fill the same entry of a dispatch table",
    "flag": "A test of a flag picks between them",
    "name": "Their names mark them as variants of one function",
}


@dataclass(frozen=True)
class Missed:
    kind: Kind
    function: Function
    share: float
    instead: str | None
    """The sibling that never ran, the intrinsic, or the function that lacks `vzeroupper`."""
    text: str
    others: Sequence[Function] = ()
    """The other functions whose time is in `share`."""


def missed_in(profile: Profile) -> list[Missed] | None:
    """The largest first. None if the profile holds nothing about the binaries."""
    if not (inspection := profile.inspection):
        return None
    reasons = _Reasons(profile, inspection)
    found: list[Missed] = []
    for missed in (*reasons.intrinsics(), *reasons.fallbacks(), *reasons.dirty(), *reasons.loops()):
        # A fallback is meant to be narrow, and a loop of calls to intrinsics cannot be vectorized.
        explained = {f for earlier in found for f in (earlier.function, *earlier.others)}
        is_news = missed.kind == "dirty-upper" or missed.function not in explained
        if is_news and missed.share >= reasons.least_share:
            found.append(missed)
    return sorted(found, key=lambda missed: -missed.share)


class _Reasons:
    def __init__(self, profile: Profile, inspection: Inspection) -> None:
        self._profile, self._inspection = profile, inspection
        self._samples = profile.events[main_event(profile)]
        self._whole = sum(self._samples.weights) or 1
        self.least_share = max(_NOTICEABLE, _FEWEST_SAMPLES / len(self._samples.weights))
        self._shares: dict[Function, list[tuple[Stack, float]]] = defaultdict(list)
        for index, amount in tally(self._samples.stacks, self._samples.weights).items():
            stack = profile.stacks[index]
            self._shares[stack.frames[0].function].append((stack, amount.weight / self._whole))
        # These are of the whole recording, whatever part of it was selected.
        wide = (stack for stack in profile.stacks if stack.code_class in WIDE_CLASSES)
        self._ran_wide = {(stack.frames[0].function, width_of(stack)) for stack in wide}
        self._ran = {frame.function for stack in profile.stacks for frame in stack.frames}

    def _share(self, function: Function, below: int = 1024) -> float:
        return sum(share for stack, share in self._shares[function] if width_of(stack) < below)

    def intrinsics(self) -> Iterator[Missed]:
        calls: dict[Function, Counter[Function]] = defaultdict(Counter)
        for function in filter(lambda f: _RUST_INTRINSIC.match(f.name), self._shares):
            for stack, share in self._shares[function]:
                callers = (f.function for f in stack.frames if "core_arch" not in f.function.name)
                calls[next(callers, function)][function] += share  # type: ignore[assignment]
        for caller, shares in calls.items():
            modules = {f.name.split("::")[3] for f in shares}
            features = ",".join(sorted(re.sub(r"sse4(\d)", r"sse4.\1", name) for name in modules))
            share = sum(shares.values()) + self._share(caller) * (caller not in shares)
            intrinsic = shares.most_common(1)[0][0].name.rpartition("::")[2]
            text = (
                f"{_name(caller)} calls {intrinsic} as a function, and takes {percent(share)} with "
                "such calls. rustc inlines an intrinsic only into optimized code that enables its "
                f'feature, so add #[target_feature(enable = "{features}")] to this function.'
            )
            yield Missed("intrinsic-not-inlined", caller, share, intrinsic, text, list(shares))

    def fallbacks(self) -> Iterator[Missed]:
        """A codec falls back in dozens of functions, so a file's lesser ones count together."""
        lesser: dict[str, list[tuple[float, HotFunction, Sibling]]] = defaultdict(list)
        groups = []
        for hot in self._inspection.hot:
            if sibling := self._unused_sibling(hot):
                found = (self._share(hot.function, sibling.bits), hot, sibling)
                if found[0] >= self.least_share and _is_own(hot.function):
                    groups.append([found])
                else:
                    lesser[hot.function.object.path].append(found)
        for group in (*groups, *lesser.values()):
            (own, hot, sibling), *rest = sorted(group, key=lambda found: -found[0])
            share, instead = sum(found[0] for found in group), sibling.function
            text = self._fallback_text(hot, sibling, own)
            if rest:
                more = counted(len(rest), "more function")
                text += f" The same holds for {more} there: {percent(share)} in all."
            others = [other.function for _, other, _ in rest]
            yield Missed("fallback", hot.function, share, instead.name, text, others)

    def _unused_sibling(self, hot: HotFunction) -> Sibling | None:
        """The best one that this CPU can run, if none that is wider than the hot code ever ran."""
        cpu, stacks = self._inspection.cpu_features, self._shares[hot.function]
        if cpu is None or not stacks:
            return None
        width = width_of(max(stacks, key=lambda pair: pair[1])[0])
        wider = [s for s in hot.siblings if s.bits > width]
        if any(map(self._did_run, wider)):
            return None
        is_forced, is_own = bool(self._variables(hot)), _is_own(hot.function)
        passed = self._widest_picked(hot.function.object)

        def is_missed(sibling: Sibling) -> bool:
            special = _SPECIAL.keys() & set(hot.features) - set(sibling.features)
            if not cpu >= set(sibling.features) or any(
                _SPECIAL[f] not in sibling.features for f in special
            ):
                return False
            if is_forced or (is_own and sibling.evidence not in ("table", "flag")):
                return True
            # Libraries prefer 256 bits to 512 on purpose, since that keeps the clock up.
            if width == BITS["ymm"] or (is_own and sibling.evidence == "flag"):
                return False
            # If other code of that width ran in the file, its CPU check passed, and this
            # is a case that the library has no such code for.
            return sibling.evidence in ("pointer", "branch") or passed < sibling.bits

        direct = {sibling.function for sibling in wider if sibling.replaces == hot.function}
        named = {sibling.function for sibling in wider if sibling.evidence == "name"}

        def rank(sibling: Sibling) -> tuple[int, ...]:
            function, bits, needs = sibling.function, sibling.bits, len(sibling.features)
            return function in direct, bits, function in named, needs, sibling.evidence != "name"

        return max(filter(is_missed, wider), key=rank, default=None)

    def _widest_picked(self, file: Object) -> int:
        """The widest code that ran in a file, of that which needs a CPU check. SSE2 needs none."""
        packed = (
            width_of(stack)
            for hot in self._inspection.hot
            if hot.function.object == file and "ssse3" in hot.features
            for stack, _ in self._shares[hot.function]
        )
        wide = (bits for function, bits in self._ran_wide if function.object == file)
        return max((0, *packed, *wide))

    def _did_run(self, sibling: Sibling) -> bool:
        if sibling.function == sibling.replaces:
            return (sibling.function, sibling.bits) in self._ran_wide
        return sibling.function in self._ran

    def _variables(self, hot: HotFunction) -> list[str]:
        return [name for name in hot.switches if name in self._inspection.variables]

    def _fallback_text(self, hot: HotFunction, sibling: Sibling, share: float) -> str:
        function, bits = hot.function, sibling.bits
        is_variant = sibling.replaces == function or sibling.evidence in ("branch", "flag")
        under = "" if is_variant else f", under {_name(sibling.replaces)},"
        unused = f"its {bits}-bit sibling {short(sibling.function.name)}"
        if sibling.function == sibling.replaces:
            unused = f"the {bits}-bit path in {_name(sibling.function)}"
        step = f"{_LINKS.get(sibling.evidence, 'They are variants')}: {_WHERE_TO_LOOK}"
        if variables := self._variables(hot):
            step = f"{' and '.join(variables)} was set, which can force that. Run without it."
        return (
            f"{_name(function)}{under} takes {percent(share)}, and {unused} never ran, though this "
            f"CPU can run it. {step}"
        )

    def dirty(self) -> Iterator[Missed]:
        sampled = self._after_dirty_samples()
        for hot in self._inspection.hot:
            culprit, share = hot.after_dirty, self._share(hot.function, BITS["ymm"])
            if not culprit and hot.has_legacy_sse and (weights := sampled.get(hot.function)):
                culprit, share = weights.most_common(1)[0][0], weights.total() / self._whole
            if culprit:
                where = f" in {file_name(culprit)}" * (
                    culprit.object != hot.function.object and not is_nameless(culprit)
                )
                text = (
                    f"{_name(hot.function)} takes {percent(share)} in SSE code that runs after "
                    f"{_name(culprit)}{where}, which returns with no vzeroupper. That slows SSE on "
                    "Intel cores. End that function with _mm256_zeroupper(); `avxscan --lint` "
                    "shows where."
                )
                yield Missed("dirty-upper", hot.function, share, culprit.name, text)

    def _after_dirty_samples(self) -> dict[Function, Counter[Function]]:
        """Each function's weight, by the dirty function that was its thread's last wide sample."""
        samples, dirty = self._samples, set(self._inspection.dirty)
        weights: dict[Function, Counter[Function]] = defaultdict(Counter)
        last_wide: dict[int, Function] = {}
        columns = zip(
            samples.times, samples.processes, samples.stacks, samples.weights, strict=True
        )
        for _, thread, index, weight in sorted(columns) if dirty else ():
            stack = self._profile.stacks[index]
            if stack.code_class in WIDE_CLASSES:
                last_wide[thread] = stack.frames[0].function
            elif last_wide.get(thread) in dirty:
                weights[stack.frames[0].function][last_wide[thread]] += weight
        return weights

    def loops(self) -> Iterator[Missed]:
        has_avx2 = "avx2" in (self._inspection.cpu_features or ())
        for hot in self._inspection.hot:
            stacks = self._shares[hot.function]
            shares = [
                (sum(share for s, share in stacks if loop.holds(s.frames[0].address)), loop)
                for loop in hot.loops
                if _is_own(hot.function) and _is_compiled_from_own_source(hot.function, loop)
            ]
            for share, loop in sorted(shares, key=lambda pair: -pair[0]):
                where = f"The loop{_at(loop.lines)} in {_name(hot.function)} takes {percent(share)}"
                missed = Missed("scalar-loop", hot.function, share, None, "")
                if not loop.is_packed:
                    yield replace(missed, text=f"{where}{_why_scalar(hot, loop)}{_built(loop)}")
                elif has_avx2 and "avx" not in hot.features:
                    yield replace(
                        missed,
                        kind="narrow-loop",
                        text=f"{where}{_why_narrow(hot, loop)}{_built(loop)}",
                    )


def _name(function: Function) -> str:
    return short(display_name(function))


def _is_own(function: Function) -> bool:
    return not re.search(PREBUILT, function.object.path)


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
    if not loop.lines:
        return not is_nameless(function) and not re.match(
            r"<?(std|core|alloc)::|\S+\.\D", function.name
        )
    if compiler == "go":
        return bool(_GO_OWN.match(function.name)) and not loop.lines[0].file.endswith(".s")
    is_library = all(_LIBRARY_SOURCE.match(line.file) for line in loop.lines)
    return (
        compiler != "as"
        and not is_library
        and not (loop.is_packed and any(map(INTRINSICS.search, loop.files)))
    )


def _at(lines: Sequence[SourceLine]) -> str:
    own = (line for line in lines if not _LIBRARY_SOURCE.match(line.file))
    return next((f" at {os.path.basename(line.file)}:{line.line}" for line in own), "")


def _built(loop: Loop) -> str:
    if not loop.producer:
        return " Build with -g to have its line and flags."
    compiler = re.sub(r"clang LLVM \(|version | \(.*| \d{8}|;.*", "", loop.producer.split(" -")[0])
    flags = re.findall(r" -(?:O|m(?!tune)|f[\w-]*(?:math|vector))\S*", loop.producer)
    return f" Built by {compiler}{''.join(flags) or ', which recorded no flags'}."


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
