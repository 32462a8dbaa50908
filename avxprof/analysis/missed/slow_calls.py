"""Calls that slow the code around them: to Rust's intrinsics, and to a function that leaves the
upper halves of the vector registers dirty."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from avxkit.console.units import percent
from avxprof.analysis.missed.hot_code import HotCode, Missed, name_of
from avxprof.profile.model import (
    BITS,
    WIDE_CLASSES,
    Function,
    file_name,
    is_nameless,
)

_RUST_INTRINSIC = re.compile(r"core::core_arch::x86(_64)?::(\w+)::(_mm\w+)")


def intrinsics(hot_code: HotCode) -> Iterator[Missed]:
    calls: dict[Function, dict[Function, float]] = defaultdict(lambda: defaultdict(float))
    for function in filter(lambda f: _RUST_INTRINSIC.match(f.name), hot_code.stacks):
        for stack, share in hot_code.stacks[function]:
            callers = (f.function for f in stack.frames if "core_arch" not in f.function.name)
            calls[next(callers, function)][function] += share
    for caller, shares in calls.items():
        modules = {f.name.split("::")[3] for f in shares}
        features = ",".join(sorted(re.sub(r"sse4(\d)", r"sse4.\1", name) for name in modules))
        share = sum(shares.values()) + hot_code.share(caller) * (caller not in shares)
        intrinsic = max(shares, key=shares.__getitem__).name.rpartition("::")[2]
        text = (
            f"{name_of(caller)} calls {intrinsic} as a function, and takes {percent(share)} with "
            "such calls. rustc inlines an intrinsic only into optimized code that enables its "
            f'feature, so add #[target_feature(enable = "{features}")] to this function.'
        )
        yield Missed("intrinsic-not-inlined", caller, share, intrinsic, text, list(shares))


def dirty(hot_code: HotCode) -> Iterator[Missed]:
    sampled = _after_dirty_samples(hot_code)
    for hot in hot_code.inspection.hot:
        culprit, share = hot.after_dirty, hot_code.share(hot.function, BITS["ymm"])
        if not culprit and hot.has_legacy_sse and (weights := sampled.get(hot.function)):
            culprit, share = weights.most_common(1)[0][0], weights.total() / hot_code.whole
        if culprit:
            where = f" in {file_name(culprit)}" * (
                culprit.object != hot.function.object and not is_nameless(culprit)
            )
            text = (
                f"{name_of(hot.function)} takes {percent(share)} in SSE code that runs after "
                f"{name_of(culprit)}{where}, which returns with no vzeroupper. That slows SSE on "
                "Intel cores. End that function with _mm256_zeroupper(); `avxscan --lint` "
                "shows where."
            )
            yield Missed("dirty-upper", hot.function, share, culprit.name, text)


def _after_dirty_samples(hot_code: HotCode) -> dict[Function, Counter[Function]]:
    """Each function's weight, by the dirty function that was its thread's last wide sample."""
    samples, dirty = hot_code.samples, set(hot_code.inspection.dirty)
    weights: dict[Function, Counter[Function]] = defaultdict(Counter)
    last_wide: dict[int, Function] = {}
    columns = zip(samples.times, samples.processes, samples.stacks, samples.weights, strict=True)
    for _, thread, index, weight in sorted(columns) if dirty else ():
        stack = hot_code.profile.stacks[index]
        if stack.code_class in WIDE_CLASSES:
            last_wide[thread] = stack.frames[0].function
        elif last_wide.get(thread) in dirty:
            weights[stack.frames[0].function][last_wide[thread]] += weight
    return weights
