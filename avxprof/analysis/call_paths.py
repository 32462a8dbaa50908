"""The call paths of one event, labelled for drawing."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Literal, NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import printable
from avxprof.analysis.builds import CommonNames
from avxprof.analysis.caveats import UNCERTAIN_CALLERS, Caveats, caveats_of
from avxprof.analysis.cross_filter import CrossFilter, Keep
from avxprof.analysis.event_meanings import BURSTS, choose_event, events_and_bursts
from avxprof.analysis.whereabouts import own_lines
from avxprof.profile import model
from avxprof.profile.model import UNKNOWN, CodeClass, Frame, Profile, Stack

FrameKind = CodeClass | Literal["xmm", "uncertain", "group", "more", "less"]

# Readers of folded stacks take a leading # for a comment, and a last number for a second count.
_MISREAD = re.compile(r"^#| (?=[\d.]+$)")

_SIMULATED, _LOST = "[simulated];", "[samples lost];"
# With the heading, this many rows fit a laptop's screen.
_OUTER_ROWS, _INNER_ROWS = 10, 21
_LEFT_OUT = "[frames left out]"
_MORE, _LESS = "[more than in the baseline]", "[less than in the baseline]"
_TITLES = {
    "throttle": "Cycles throttled while the license changes",
    **{f"lvl{level}": f"Cycles at license {level}" for level in range(3)},
    "time": "Time",
    BURSTS: "Bursts",
}


class FlameGraph(NamedTuple):
    title: str
    summary: str
    caveats: Caveats
    unit: str
    paths: Mapping[str, int]
    """The weight of each path, whose labels run from the root and are joined by semicolons."""
    kinds: Mapping[str, FrameKind]
    """Of each label."""
    why_empty: str | None
    baseline: Mapping[str, int] | None = None
    """The paths of an older profile, scaled to this one."""
    is_reversed: bool = False


def flame_graph(profile: Profile, event: str, keep: Keep = "wide") -> FlameGraph:
    return _graph(profile, CrossFilter(profile, event, keep), _Labels(profile))


def flame_changes(old: Profile, new: Profile, event: str | None, keep: Keep = "wide") -> FlameGraph:
    """Processes and inlined frames are left out, since they need not match across builds."""
    if event is None:
        # Bursts that only the baseline had are a change too.
        wanted = [choose_event(each, wide_only=keep == "wide") for each in (new, old)]
        shared = events_and_bursts(old).keys() & events_and_bursts(new).keys()
        choices = (*[BURSTS] * (BURSTS in wanted), *wanted, "time")
        event = next((name for name in choices if name in shared), wanted[0])
    if choose_event(new, event) not in events_and_bursts(old):
        raise AvxkitError(
            f"the baseline has no {event} samples. Choose an --event that both profiles have."
        )
    names, shows_xmm = CommonNames(old, new), bool(old.inspection and new.inspection)
    filtered = [CrossFilter(profile, event, keep) for profile in (old, new)]
    before, after = (
        _graph(profile, samples, _Labels(profile, names, shows_xmm=shows_xmm))
        for profile, samples in zip((old, new), filtered, strict=True)
    )
    # Bursts compare by their rate, and all else by its share.
    was, now = (old.seconds, new.seconds) if event == BURSTS else (f.whole.weight for f in filtered)
    scale = now / was if was and now else 1
    warnings = (f"In the baseline: {sentence}" for sentence in before.caveats.sentences)
    return after._replace(
        title=f"{after.title}, against a baseline",
        summary=f"{after.summary} The baseline, scaled to match: {before.summary}",
        caveats=after.caveats._replace(sentences=[*after.caveats.sentences, *warnings]),
        kinds={**before.kinds, **after.kinds},
        why_empty=before.why_empty and after.why_empty,
        baseline={path: max(1, round(weight * scale)) for path, weight in before.paths.items()},
    )


def leaves_first(graph: FlameGraph) -> FlameGraph:
    """Each function's samples then lie side by side, whatever called it."""

    def turned(path: str) -> str:
        warnings = "".join(label for label in (_SIMULATED, _LOST) if label in path)
        return warnings + ";".join(reversed(path.removeprefix(warnings).split(";")))

    return graph._replace(
        title=f"{graph.title}, with callers above",
        paths=_regrouped(graph.paths, turned),
        baseline=graph.baseline and _regrouped(graph.baseline, turned),
        is_reversed=True,
    )


def folded(graph: FlameGraph) -> str:
    """The paths as flamegraph.pl and its kin read them: with a baseline, its weight comes first."""
    new, old = graph.paths, graph.baseline
    if old is None:
        return "".join(f"{path} {weight}\n" for path, weight in sorted(new.items()))
    return "".join(f"{p} {old.get(p, 0)} {new.get(p, 0)}\n" for p in sorted({**old, **new}))


def for_drawing(graph: FlameGraph, *, on_one_screen: bool) -> FlameGraph:
    """A path that has gone would have no width, so a change becomes a frame atop its path."""
    shorten = _without_top if graph.is_reversed else _shortened if on_one_screen else str
    new, old = _regrouped(graph.paths, shorten), _regrouped(graph.baseline or {}, shorten)
    summary = graph.summary
    if any(_LEFT_OUT in path for path in (*new, *old)):
        summary += " Deep stacks lack some frames, which --format folded shows."
    kinds: dict[str, FrameKind] = {**graph.kinds, _LEFT_OUT: "group"}
    if graph.baseline is not None:
        more, less = new - old, old - new
        new &= old
        new.update({f"{path};{_MORE}": weight for path, weight in more.items()})
        new.update({f"{path};{_LESS}": weight for path, weight in less.items()})
        kinds |= {_MORE: "more", _LESS: "less"}
    return graph._replace(summary=summary, paths=new, kinds=kinds, baseline=None)


def _regrouped(paths: Mapping[str, int], rename: Callable[[str], str]) -> Counter[str]:
    regrouped = Counter[str]()
    for path, weight in paths.items():
        regrouped[rename(path)] += weight
    return regrouped


def _shortened(path: str) -> str:
    labels = path.split(";")
    if len(labels) <= _OUTER_ROWS + 1 + _INNER_ROWS:
        return path
    return ";".join((*labels[:_OUTER_ROWS], _LEFT_OUT, *labels[-_INNER_ROWS:]))


def _without_top(path: str) -> str:
    *labels, rest = path.split(";", _OUTER_ROWS + _INNER_ROWS)
    return ";".join((*labels, _LEFT_OUT if ";" in rest else rest))


def _graph(profile: Profile, filtered: CrossFilter, labels: "_Labels") -> FlameGraph:
    paths, shown = Counter[str](), Counter[int]()
    for (stack, process), amount in filtered.kept.items():
        shown[stack] += amount.samples
        if amount.weight:
            paths[labels.roots[process] + labels.of_stack(profile.stacks[stack])] += amount.weight
    caveats = caveats_of(profile, shown)
    # Folded stacks have no other place for a warning.
    warnings = _SIMULATED * caveats.simulated + _LOST * caveats.lost_many
    title = _TITLES.get(filtered.event, f"Samples of {filtered.event}")
    return FlameGraph(
        title=f"{title} in {filtered.name}" + " (simulated)" * profile.simulated,
        summary=filtered.summary,
        caveats=caveats,
        unit=BURSTS if filtered.event == BURSTS else profile.events[filtered.event].unit,
        paths={warnings + path: weight for path, weight in paths.items()} if warnings else paths,
        kinds={**labels.kinds, **dict.fromkeys(warnings.split(";"), "group")},
        why_empty=None if paths else filtered.why_empty,
    )


class _Labels:
    """Makes frame labels. Each spells out its class, since tools color a frame by its label."""

    def __init__(
        self, profile: Profile, common: CommonNames | None = None, *, shows_xmm: bool = True
    ) -> None:
        self.kinds: dict[str, FrameKind] = {}
        self._common, self._shows_xmm = common, shows_xmm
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
