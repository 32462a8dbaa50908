"""Why hot code is no wider or no faster, each reason in a sentence with the next step."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from avxkit.console.units import counted, percent
from avxprof.analysis.amounts import weighed
from avxprof.analysis.event_meanings import main_event
from avxprof.analysis.switches import PREBUILT
from avxprof.analysis.whereabouts import INTRINSICS, short
from avxprof.profile import model
from avxprof.profile.columns import grouped
from avxprof.profile.model import BITS, Function, HotFunction, Loop, Profile, Sibling, width_of

Kind = Literal["fallback", "intrinsic-not-inlined", "dirty-upper", "scalar-loop", "narrow-loop"]

_NOTICEABLE, _FEWEST_SAMPLES = 0.05, 10
# Version managers build interpreters on the user's machine, with debug information.
_INSTALLED = re.compile(PREBUILT + r"|/\.(pyenv|rbenv|rustup|nvm|sdkman)/")
# Instructions that do a whole algorithm's step, and beat wider general code that lacks them.
# Each has its wide successor beside it.
_SPECIAL = {"sha_ni": "sha_ni", "adx": "avx512ifma", "aes": "vaes", "pclmulqdq": "vpclmulqdq"}
_WHERE_TO_LOOK = "look for an option, a mask or an input that rules the wide one out."
_LINKS = {
    "pointer": "A CPU check picks between them",
    "branch": "They lie on two sides of a CPU check",
    "table": "They fill the same entry of a dispatch table",
    "flag": "A test of a flag picks between them",
    "name": "Their names mark them as variants of one function",
}
# The source of the compilers' own libraries, and of Go's, whose import paths have no domain.
_LIBRARY_SOURCE = re.compile(r"/rustc/|/rust/|/usr/(include|lib)|.*/include/c\+\+/")
_GO_OWN = re.compile(r"main\.|[^/]*\.[^/]*/")
# With no lines: Rust's and C++'s libraries, and all of Go, but not gcc's clones such as f.isra.0.
_LIBRARY_NAME = re.compile(
    r"<?(std|core|alloc)::|[\w/.-]+\.(?!constprop|isra|part|lto_priv|llvm|\d)"
)
_RUST_INTRINSIC = re.compile(r"core::core_arch::x86(_64)?::(\w+)::(_mm\w+)")


class Missed(NamedTuple):
    kind: Kind
    function: Function
    share: float
    instead: str | None
    """The sibling that never ran, the intrinsic, or the function that lacks `vzeroupper`."""
    text: str
    others: Sequence[Function] = ()
    """The other functions whose time is in `share`."""


class _HotCode:
    def __init__(self, profile: Profile, inspection: model.Inspection) -> None:
        self.profile, self.inspection = profile, inspection
        self.samples = profile.events[main_event(profile)]
        self.whole = sum(self.samples.weights) or 1
        self.least_share = max(_NOTICEABLE, _FEWEST_SAMPLES / len(self.samples.weights))
        shares = ((s, amount.weight / self.whole) for s, amount in weighed(profile, self.samples))
        self.stacks = grouped((stack.function, (stack, share)) for stack, share in shares)
        """By their leaf's function, each with its share."""
        # These are of the whole recording, whatever part of it was selected.
        wide = (stack for stack in profile.stacks if stack.code_class in BITS)
        self.ran_wide = {(stack.function, width_of(stack)) for stack in wide}
        self.ran = profile.functions

    def share(self, function: Function, below: float = math.inf) -> float:
        """Of its code that is narrower than `below` bits."""
        return sum(share for stack, share in self.stacks[function] if width_of(stack) < below)


def missed_in(profile: Profile) -> list[Missed] | None:
    """The largest first. None if the profile holds nothing about the binaries."""
    if not (inspection := profile.inspection):
        return None
    code = _HotCode(profile, inspection)
    found: list[Missed] = []
    loops = sorted(_loops(code), key=lambda missed: -missed.share)
    for missed in (*_intrinsics(code), *_fallbacks(code), *_dirty(code), *loops):
        # A fallback is meant to be narrow, and a loop of calls to intrinsics cannot be vectorized.
        explained = {f for earlier in found for f in (earlier.function, *earlier.others)}
        is_news = missed.kind == "dirty-upper" or missed.function not in explained
        if is_news and missed.share >= code.least_share:
            found.append(missed)
    return sorted(found, key=lambda missed: -missed.share)


def _fallbacks(code: _HotCode) -> Iterator[Missed]:
    """A codec falls back in dozens of functions, so a library's count together."""
    groups: dict[object, list[tuple[float, HotFunction, Sibling]]] = defaultdict(list)
    for hot in code.inspection.hot:
        if sibling := _unused_sibling(code, hot):
            share = code.share(hot.function, sibling.bits)
            is_alone = share >= code.least_share and _is_own(sibling.function)
            key = hot.function if is_alone else sibling.function.object.path
            groups[key].append((share, hot, sibling))
    for group in groups.values():
        (own, hot, sibling), *rest = sorted(group, key=lambda found: -found[0])
        share, instead = sum(found[0] for found in group), sibling.function
        text = _fallback_text(code, hot, sibling, own)
        if rest:
            more = counted(len(rest), "more function")
            text += f" The same holds for {more}: {percent(share)} in all."
        others = [other.function for _, other, _ in rest]
        yield Missed("fallback", hot.function, share, instead.name, text, others)


def _unused_sibling(code: _HotCode, hot: HotFunction) -> Sibling | None:
    """The best one that this CPU can run, if none that is wider than the hot code ever ran."""
    cpu, stacks = code.inspection.cpu_features, code.stacks[hot.function]
    if cpu is None or not stacks:
        return None
    width = width_of(max(stacks, key=lambda pair: pair[1])[0])
    wider = [s for s in hot.siblings if s.bits > width]
    for sibling in wider:
        # One function may hold both paths.
        ran_wide = (sibling.function, sibling.bits) in code.ran_wide
        if ran_wide if sibling.function == sibling.replaces else sibling.function in code.ran:
            return None
    is_forced = code.inspection.variables.intersection(hot.switches)

    def is_missed(sibling: Sibling) -> bool:
        needs, is_users = set(sibling.features), _is_own(sibling.function)
        gives_up = any(f in hot.features and not needs & {f, w} for f, w in _SPECIAL.items())
        if gives_up or not needs <= cpu:
            return False
        if is_forced or (is_users and sibling.evidence not in ("table", "flag")):
            return True
        # Libraries prefer 256 bits to 512 on purpose, since that keeps the clock up.
        if width == BITS["ymm"] or (is_users and sibling.evidence == "flag"):
            return False
        # If other code of that width ran in the file, its CPU check passed, and this
        # is a case that the library has no such code for.
        passed = _widest_picked(code, sibling.function.object)
        return sibling.evidence in ("pointer", "branch") or passed < sibling.bits

    direct = {sibling.function for sibling in wider if sibling.replaces == hot.function}
    named = {sibling.function for sibling in wider if sibling.evidence == "name"}

    def rank(sibling: Sibling) -> tuple[int, ...]:
        function, bits, needs = sibling.function, sibling.bits, len(sibling.features)
        return function in direct, bits, function in named, needs, sibling.evidence != "name"

    return max(filter(is_missed, wider), key=rank, default=None)


def _widest_picked(code: _HotCode, file: model.Object) -> int:
    """The widest code that ran in a file, of that which needs a CPU check. SSE2 needs none."""
    packed = (
        width_of(stack)
        for hot in code.inspection.hot
        if hot.function.object == file and "ssse3" in hot.features
        for stack, _ in code.stacks[hot.function]
    )
    wide = (bits for function, bits in code.ran_wide if function.object == file)
    return max((0, *packed, *wide))


def _fallback_text(code: _HotCode, hot: HotFunction, sibling: Sibling, share: float) -> str:
    function, bits = hot.function, sibling.bits
    is_variant = sibling.replaces == function or sibling.evidence in ("branch", "flag")
    under = "" if is_variant else f", under {_name_of(sibling.replaces)},"
    whose = "its" if is_variant else "the latter's"
    unused = f"{whose} {bits}-bit sibling {short(sibling.function.name)}"
    if sibling.function == sibling.replaces:
        unused = f"the {bits}-bit path in {_name_of(sibling.function)}"
    step = f"{_LINKS.get(sibling.evidence, 'They are variants')}: {_WHERE_TO_LOOK}"
    if variables := sorted(code.inspection.variables.intersection(hot.switches)):
        step = f"{' and '.join(variables)} was set, which can force that. Run without it."
    return (
        f"{_name_of(function)}{under} takes {percent(share)}, and {unused} never ran, "
        f"though this CPU can run it. {step}"
    )


def _intrinsics(code: _HotCode) -> Iterator[Missed]:
    calls: dict[Function, dict[Function, float]] = defaultdict(lambda: defaultdict(float))
    for function in filter(lambda f: _RUST_INTRINSIC.match(f.name), code.stacks):
        for stack, share in code.stacks[function]:
            callers = (f.function for f in stack.frames if "core_arch" not in f.function.name)
            calls[next(callers, function)][function] += share
    for caller, shares in calls.items():
        modules = {f.name.split("::")[3] for f in shares}
        features = ",".join(sorted(re.sub(r"sse4(\d)", r"sse4.\1", name) for name in modules))
        share = sum(shares.values()) + code.share(caller) * (caller not in shares)
        intrinsic = max(shares, key=shares.__getitem__).name.rpartition("::")[2]
        text = (
            f"{_name_of(caller)} calls {intrinsic} as a function, and takes {percent(share)} with "
            "such calls. rustc inlines an intrinsic only into optimized code that enables its "
            f'feature, so add #[target_feature(enable = "{features}")] to this function.'
        )
        yield Missed("intrinsic-not-inlined", caller, share, intrinsic, text, list(shares))


def _dirty(code: _HotCode) -> Iterator[Missed]:
    sampled = _after_dirty_samples(code)
    for hot in code.inspection.hot:
        culprit, share = hot.after_dirty, code.share(hot.function, BITS["ymm"])
        if not culprit and hot.has_legacy_sse and (weights := sampled.get(hot.function)):
            culprit, share = weights.most_common(1)[0][0], weights.total() / code.whole
        if culprit:
            is_elsewhere = culprit.object != hot.function.object and not model.is_nameless(culprit)
            where = f" in {model.file_name(culprit)}" * is_elsewhere
            text = (
                f"{_name_of(hot.function)} takes {percent(share)} in SSE code that runs after "
                f"{_name_of(culprit)}{where}, which returns with no vzeroupper. That slows SSE on "
                "Intel cores. End that function with _mm256_zeroupper(); `avxscan --lint` "
                "shows where."
            )
            yield Missed("dirty-upper", hot.function, share, culprit.name, text)


def _after_dirty_samples(code: _HotCode) -> dict[Function, Counter[Function]]:
    """Each function's weight, by the dirty function that was its thread's last wide sample."""
    samples, dirty = code.samples, set(code.inspection.dirty)
    weights: dict[Function, Counter[Function]] = defaultdict(Counter)
    last_wide: dict[int, Function] = {}
    columns = zip(samples.times, samples.processes, samples.stacks, samples.weights, strict=True)
    for _, thread, index, weight in sorted(columns) if dirty else ():
        stack = code.profile.stacks[index]
        if stack.code_class in BITS:
            last_wide[thread] = stack.function
        elif last_wide.get(thread) in dirty:
            weights[stack.function][last_wide[thread]] += weight
    return weights


def _loops(code: _HotCode) -> Iterator[Missed]:
    """The copies that inlining makes of one loop count together."""
    copies: dict[object, list[tuple[float, HotFunction, Loop]]] = defaultdict(list)
    has_avx2 = "avx2" in (code.inspection.cpu_features or ())
    for hot in code.inspection.hot:
        stacks, could_widen = code.stacks[hot.function], has_avx2 and "avx" not in hot.features
        for loop in hot.loops:
            if _is_from_own_source(hot.function, loop) and (could_widen or not loop.is_packed):
                share = sum(share for s, share in stacks if loop.holds(s.frames[0].address))
                copies[loop.is_packed, _own_line(loop) or hot.function].append((share, hot, loop))
    for group in copies.values():
        (_, hot, loop), *rest = sorted(group, key=lambda copy: -copy[0])
        share, line = sum(copy[0] for copy in group), _own_line(loop)
        at = f" at {line.place}" if line else ""
        why = _why_narrow(hot, loop) if loop.is_packed else _why_scalar(hot, loop)
        text = f"The loop{at} in {_name_of(hot.function)} takes {percent(share)}{why}{_built(loop)}"
        kind: Kind = "narrow-loop" if loop.is_packed else "scalar-loop"
        others = list(dict.fromkeys(o.function for _, o, _ in rest if o is not hot))
        yield Missed(kind, hot.function, share, None, text, others)


def _compiler(function: Function, loop: Loop) -> str:
    producer, symbol = loop.producer or "", function.symbol or ""
    if "rustc" in producer or re.match(r"_R|_ZN.*17h[0-9a-f]{16}E", symbol):
        return "rustc"
    starts = {"GNU AS": "as", "NASM": "as", "yasm": "as", "GNU": "gcc", "Go ": "go"}
    named = (name for start, name in starts.items() if producer.startswith(start))
    return next(named, "clang" if "clang" in producer else "")


def _is_from_own_source(function: Function, loop: Loop) -> bool:
    """No flag changes assembly or intrinsics, nor a library that came with the compiler."""
    compiler = _compiler(function, loop)
    if not _is_own(function):
        return False
    if not loop.lines:
        return not model.is_nameless(function) and not _LIBRARY_NAME.match(function.name)
    if compiler == "go":
        return bool(_GO_OWN.match(function.name)) and not loop.lines[0].file.endswith(".s")
    is_library = all(_LIBRARY_SOURCE.match(line.file) for line in loop.lines)
    has_intrinsics = loop.is_packed and any(INTRINSICS.search(at.file) for at in loop.lines)
    return not (compiler == "as" or is_library or has_intrinsics)


def _own_line(loop: Loop) -> model.SourceLine | None:
    """A line of a Rust dependency will do if the loop has none of the user's."""
    lines = (line for line in loop.lines if not _LIBRARY_SOURCE.match(line.file))
    return min(lines, key=lambda line: "/registry/src/" in line.file, default=None)


def _built(loop: Loop) -> str:
    if not loop.producer:
        return " Build with -g to see its line and flags here."
    compiler = re.sub(r"clang LLVM \(|version | \(.*| \d{8}|;.*", "", loop.producer.split(" -")[0])
    flags = re.findall(r" -(?:O|m(?!tune)|f[\w-]*(?:math|vector))\S*", loop.producer)
    return f" Built by {compiler}{''.join(flags)}."


def _why_scalar(hot: HotFunction, loop: Loop) -> str:
    compiler = _compiler(hot.function, loop)
    if compiler == "go":
        return ", and is scalar. Go's compiler vectorizes no loop, so SIMD takes assembly."
    if hot.function.code_class in BITS or any(other.is_packed for other in hot.loops):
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


def _name_of(function: Function) -> str:
    return short(model.display_name(function))


def _is_own(function: Function) -> bool:
    return not _INSTALLED.search(function.object.path)
