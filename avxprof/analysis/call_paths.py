"""The call paths of one event, labelled for drawing."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

from avxkit.console.terminal import printable
from avxprof.analysis.caveats import UNCERTAIN_CALLERS, Caveats, caveats_of
from avxprof.analysis.cross_filter import Filtered, cross_filter
from avxprof.analysis.event_meanings import meaning
from avxprof.profile.model import (
    CodeClass,
    Frame,
    Process,
    Profile,
    Stack,
    display_name,
    has_several_hosts,
)

FrameKind = CodeClass | Literal["uncertain", "group"]

# Readers of folded stacks take a leading # for a comment, and a last number for a second count.
_MISREAD = re.compile(r"^#| (?=[\d.]+$)")


@dataclass(frozen=True)
class FlameGraph:
    title: str
    summary: str
    caveats: Caveats
    unit: str
    paths: Mapping[str, int]
    """The weight of each path, whose labels run from the root and are joined by semicolons."""
    kinds: Mapping[str, FrameKind]
    """Of each label."""
    why_empty: str | None


def flame_graph(profile: Profile, event: str, *, filtering: bool = True) -> FlameGraph:
    filtered = cross_filter(profile, event, enabled=filtering)
    labels = _Labels(profile)
    roots = [labels.of_process(process) for process in profile.processes]
    paths: Counter[str] = Counter()
    for (stack, process), amount in filtered.kept.items():
        if amount.weight:
            paths[f"{roots[process]};{labels.of_stack(profile.stacks[stack])}"] += amount.weight
    return FlameGraph(
        title=_title(filtered) + (" (simulated)" if profile.simulated else ""),
        summary=filtered.summary,
        caveats=caveats_of(profile),
        unit=profile.events[event].unit,
        paths=paths,
        kinds=labels.kinds,
        why_empty=None if paths else _why_empty(filtered),
    )


def folded(graph: FlameGraph) -> str:
    """The paths as flamegraph.pl and its kin read them."""
    return "".join(f"{path} {weight}\n" for path, weight in sorted(graph.paths.items()))


class _Labels:
    """Makes frame labels. Each spells out its class, since tools color a frame by its label."""

    def __init__(self, profile: Profile) -> None:
        self.kinds: dict[str, FrameKind] = {}
        self._label = cache(self._new_label)
        # By identity: stacks share their frames, and hashing one costs more than all the rest.
        self._callers: dict[int, str] = {}
        self._show_host = has_several_hosts(profile)
        # Folded stacks have no other place for a warning.
        warnings = {"[simulated]": profile.simulated, "[samples lost]": profile.lost}
        self._warnings = [label for label, applies in warnings.items() if applies]

    def of_process(self, process: Process) -> str:
        host = [process.host.name] if self._show_host else []
        names = (*self._warnings, *host, process.name)
        return ";".join(self._label(name, "group") for name in names)

    def of_stack(self, stack: Stack) -> str:
        leaf, callers, known = stack.frames[0].function, stack.frames[:0:-1], self._callers
        labels = [known.get(id(frame)) or self._of_caller(frame) for frame in callers]
        if stack.uncertain:
            labels.append(self._label(UNCERTAIN_CALLERS, "uncertain"))
        return ";".join((*labels, self._label(display_name(leaf), stack.code_class)))

    def _of_caller(self, frame: Frame) -> str:
        kind: FrameKind = "scalar" if frame.function.object.scanned else "unscanned"
        label = self._callers[id(frame)] = self._label(display_name(frame.function), kind)
        return label

    def _new_label(self, name: str, kind: FrameKind) -> str:
        label = _MISREAD.sub("_", printable(name).replace(";", ":").strip()) or "[unknown]"
        if kind in ("zmm", "ymm", "unscanned"):
            label += f" [{kind}]"
        self.kinds[label] = kind
        return label


def _title(filtered: Filtered) -> str:
    kept = "wide or unscanned" if filtered.unscanned.samples else "wide"
    return f"{meaning(filtered.event)} in {kept if filtered.enabled else 'all'} code"


def _why_empty(filtered: Filtered) -> str:
    if not filtered.dropped.weight:
        return f"Nothing to draw: {filtered.event} counted nothing. Choose another --event."
    return (
        f"Nothing to draw: every {filtered.event} sample is in scalar code, so the cross-filter "
        "dropped them all. --no-filter draws them."
    )
