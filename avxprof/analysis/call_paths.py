"""The call paths of one event, labelled for drawing."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Literal

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import printable
from avxprof.analysis.builds import CommonNames
from avxprof.analysis.caveats import UNCERTAIN_CALLERS, caveats_of
from avxprof.analysis.cross_filter import CrossFilter, Keep
from avxprof.analysis.event_meanings import BURSTS, choose_event, events_and_bursts
from avxprof.analysis.whereabouts import own_lines
from avxprof.profile import model
from avxprof.profile.model import UNKNOWN, CodeClass, Frame, Profile, Stack

FrameKind = CodeClass | Literal["xmm", "uncertain", "group"]

# Readers of folded stacks take a leading # for a comment, and a last number for a second count.
_MISREAD = re.compile(r"^#| (?=[\d.]+$)")

_TITLES = {
    "throttle": "Cycles throttled while the license changes",
    **{f"lvl{level}": f"Cycles at license {level}" for level in range(3)},
    "time": "Time",
    BURSTS: "Bursts",
}


class FlameGraph:
    def __init__(
        self, profile: Profile, event: str, keep: Keep = "wide", common: CommonNames | None = None
    ) -> None:
        filtered, labels = CrossFilter(profile, event, keep), _Labels(profile, common)
        self.paths, shown = Counter[str](), Counter[int]()
        """A path's labels run from the root, and are joined by semicolons."""
        for (stack, process), amount in filtered.kept.items():
            shown[stack] += amount.samples
            if amount.weight:
                path = labels.roots[process] + labels.of_stack(profile.stacks[stack])
                self.paths[path] += amount.weight
        title = _TITLES.get(event, f"Samples of {event}")
        self.title = f"{title} in {filtered.name}" + " (simulated)" * profile.simulated
        self.summary, self.kinds = filtered.summary, labels.kinds
        self.caveats = caveats_of(profile, shown)
        self.unit = BURSTS if event == BURSTS else profile.events[event].unit
        self.why_empty = None if self.paths else filtered.why_empty
        self.whole = profile.seconds if event == BURSTS else filtered.whole.weight
        """What two graphs are scaled by. Bursts compare by rate, and all else by share."""
        self.baseline: Mapping[str, int] | None = None
        """The paths of an older profile, scaled to this one."""


def flame_changes(old: Profile, new: Profile, event: str | None, keep: Keep = "wide") -> FlameGraph:
    """Processes and inlined frames are left out, since they need not match across builds."""
    if event is None:
        # Bursts that only the baseline had are a change too.
        wanted = [choose_event(each, wide_only=keep == "wide") for each in (new, old)]
        shared = events_and_bursts(old).keys() & events_and_bursts(new).keys()
        choices = (*[BURSTS] * (BURSTS in wanted), *wanted, "time")
        event = next((name for name in choices if name in shared), wanted[0])
    if choose_event(new, event) not in events_and_bursts(old):
        advice = "Choose an --event that both profiles have."
        raise AvxkitError(f"the baseline has no {event} samples. {advice}")
    names = CommonNames(old, new)
    before, after = (FlameGraph(profile, event, keep, names) for profile in (old, new))
    scale = after.whole / before.whole if before.whole and after.whole else 1
    after.caveats.sentences.extend(f"In the baseline: {each}" for each in before.caveats.sentences)
    after.caveats.frames.update(before.caveats.frames)
    after.title += ", against a baseline"
    after.summary += f" The baseline, scaled to match: {before.summary}"
    after.kinds = before.kinds | after.kinds
    after.why_empty = before.why_empty and after.why_empty
    after.baseline = {path: max(1, round(weight * scale)) for path, weight in before.paths.items()}
    return after


class _Labels:
    """Makes frame labels. Each spells out its class, since tools color a frame by its label."""

    def __init__(self, profile: Profile, common: CommonNames | None) -> None:
        self.kinds: dict[str, FrameKind] = {}
        self._common, self._shows_xmm = common, not common or common.know_packed
        self._label = cache(self._new_label)
        # By identity: stacks share their frames, and hashing one costs more than all the rest.
        self._callers: dict[int, str] = {}
        has_hosts = len({process.host.name for process in profile.processes}) > 1
        names = (() if common else (*[p.host.name] * has_hosts, p.name) for p in profile.processes)
        self.roots = ["".join(f"{self._label(name, 'group')};" for name in own) for own in names]
        """By process."""

    def of_stack(self, stack: Stack) -> str:
        callers, known = stack.frames[:0:-1], self._callers
        if self._common:
            callers = tuple(frame for frame in callers if self._common.can_match(frame.function))
        labels = [known.get(id(frame)) or self._of_caller(frame) for frame in callers]
        if stack.uncertain:
            labels.append(self._label(UNCERTAIN_CALLERS, "uncertain"))
        is_xmm = stack.is_packed and self._shows_xmm
        leaf = self._of_frame(stack.frames[0], "xmm" if is_xmm else stack.code_class)
        return ";".join((*labels, leaf))

    def _of_caller(self, frame: Frame) -> str:
        is_jit = model.is_made_at_run_time(frame.function.object.path)
        is_unscanned = frame.function.code_class == "unscanned" and not is_jit
        label = self._of_frame(frame, "unscanned" if is_unscanned else "scalar")
        self._callers[id(frame)] = label
        return label

    def _of_frame(self, frame: Frame, kind: FrameKind) -> str:
        if self._common:
            return self._label(self._common.label(frame.function), kind)
        label = self._label(model.display_name(frame.function), kind)
        for line in own_lines(frame)[-2::-1]:
            label += ";" + self._label(f"{line.function or UNKNOWN} (inlined)", kind)
        return label

    def _new_label(self, name: str, kind: FrameKind) -> str:
        label = _MISREAD.sub("_", printable(name).replace(";", ":").strip()) or UNKNOWN
        if kind in ("zmm", "ymm", "xmm", "unscanned"):
            label += f" [{kind}]"
        self.kinds[label] = kind
        return label
