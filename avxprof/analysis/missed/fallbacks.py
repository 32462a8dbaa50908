"""Hot functions that have a wider sibling which never ran."""

from collections import defaultdict
from collections.abc import Iterator

from avxkit.console.units import counted, percent
from avxprof.analysis.missed.hot_code import HotCode, Missed, is_own, name_of
from avxprof.analysis.whereabouts import short
from avxprof.profile.model import (
    BITS,
    WIDE_CLASSES,
    HotFunction,
    Object,
    Sibling,
    width_of,
)

# Instructions that do a whole algorithm's step, and beat wider general code that lacks them.
# Each has its wide successor beside it.
_SPECIAL = {"sha_ni": "sha_ni", "adx": "avx512ifma", "aes": "vaes", "pclmulqdq": "vpclmulqdq"}
_WHERE_TO_LOOK = "look for an option, a mask or an input that rules the wide one out."
_LATTER = "the latter's"
_LINKS = {
    "pointer": "A CPU check picks between them",
    "branch": "They lie on two sides of a CPU check",
    "table": "They fill the same entry of a dispatch table",
    "flag": "A test of a flag picks between them",
    "name": "Their names mark them as variants of one function",
}


class Fallbacks:
    def __init__(self, hot_code: HotCode) -> None:
        self._code = hot_code
        # These are of the whole recording, whatever part of it was selected.
        wide = (stack for stack in hot_code.profile.stacks if stack.code_class in WIDE_CLASSES)
        self._ran_wide = {(stack.frames[0].function, width_of(stack)) for stack in wide}
        self._ran = {frame.function for stack in hot_code.profile.stacks for frame in stack.frames}

    def __iter__(self) -> Iterator[Missed]:
        """A codec falls back in dozens of functions, so a library's count together."""
        by_file: dict[str, list[tuple[float, HotFunction, Sibling]]] = defaultdict(list)
        groups = []
        for hot in self._code.inspection.hot:
            if sibling := self._unused_sibling(hot):
                found = (self._code.share(hot.function, sibling.bits), hot, sibling)
                if found[0] >= self._code.least_share and is_own(sibling.function):
                    groups.append([found])
                else:
                    by_file[sibling.function.object.path].append(found)
        for group in (*groups, *by_file.values()):
            (own, hot, sibling), *rest = sorted(group, key=lambda found: -found[0])
            share, instead = sum(found[0] for found in group), sibling.function
            text = self._fallback_text(hot, sibling, own)
            if rest:
                more = counted(len(rest), "more function")
                text += f" The same holds for {more}: {percent(share)} in all."
            others = [other.function for _, other, _ in rest]
            yield Missed("fallback", hot.function, share, instead.name, text, others)

    def _unused_sibling(self, hot: HotFunction) -> Sibling | None:
        """The best one that this CPU can run, if none that is wider than the hot code ever ran."""
        cpu, stacks = self._code.inspection.cpu_features, self._code.stacks[hot.function]
        if cpu is None or not stacks:
            return None
        width = width_of(max(stacks, key=lambda pair: pair[1])[0])
        wider = [s for s in hot.siblings if s.bits > width]
        if any(map(self._did_run, wider)):
            return None
        is_forced = bool(self._variables(hot))

        def is_missed(sibling: Sibling) -> bool:
            needs, is_users = set(sibling.features), is_own(sibling.function)
            gives_up = any(
                f in hot.features and not needs & {f, wide} for f, wide in _SPECIAL.items()
            )
            if gives_up or not needs <= cpu:
                return False
            if is_forced or (is_users and sibling.evidence not in ("table", "flag")):
                return True
            # Libraries prefer 256 bits to 512 on purpose, since that keeps the clock up.
            if width == BITS["ymm"] or (is_users and sibling.evidence == "flag"):
                return False
            # If other code of that width ran in the file, its CPU check passed, and this
            # is a case that the library has no such code for.
            passed = self._widest_picked(sibling.function.object)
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
            for hot in self._code.inspection.hot
            if hot.function.object == file and "ssse3" in hot.features
            for stack, _ in self._code.stacks[hot.function]
        )
        wide = (bits for function, bits in self._ran_wide if function.object == file)
        return max((0, *packed, *wide))

    def _did_run(self, sibling: Sibling) -> bool:
        if sibling.function == sibling.replaces:
            return (sibling.function, sibling.bits) in self._ran_wide
        return sibling.function in self._ran

    def _variables(self, hot: HotFunction) -> list[str]:
        return [name for name in hot.switches if name in self._code.inspection.variables]

    def _fallback_text(self, hot: HotFunction, sibling: Sibling, share: float) -> str:
        function, bits = hot.function, sibling.bits
        is_variant = sibling.replaces == function or sibling.evidence in ("branch", "flag")
        under = "" if is_variant else f", under {name_of(sibling.replaces)},"
        unused = (
            f"{'its' if is_variant else _LATTER} {bits}-bit sibling {short(sibling.function.name)}"
        )
        if sibling.function == sibling.replaces:
            unused = f"the {bits}-bit path in {name_of(sibling.function)}"
        step = f"{_LINKS.get(sibling.evidence, 'They are variants')}: {_WHERE_TO_LOOK}"
        if variables := self._variables(hot):
            step = f"{' and '.join(variables)} was set, which can force that. Run without it."
        return (
            f"{name_of(function)}{under} takes {percent(share)}, and {unused} never ran, "
            f"though this CPU can run it. {step}"
        )
