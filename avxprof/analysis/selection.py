"""The part of a profile that --focus, --from and --to select."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxprof.analysis.event_meanings import LEVELS, main_event
from avxprof.profile.columns import grouped, only, with_samples
from avxprof.profile.model import Profile, Samples, Stack, display_name


class Selection(NamedTuple):
    focus: re.Pattern[str] | None = None
    start: float | None = None
    """In seconds on the timeline's axis."""
    end: float | None = None

    def __bool__(self) -> bool:
        return self != Selection()

    def __str__(self) -> str:
        through = f" through `{self.focus.pattern}`" if self.focus else ""
        limits = ("from", self.start), ("to", self.end)
        times = "".join(f" {word} {time:g} s" for word, time in limits if time is not None)
        return f"the stacks{through}{times}"

    def of(self, profile: Profile) -> Profile:
        """Only the samples change. The figures of bursts and of the clock stay the same."""
        if not self:
            return profile
        is_focused = list(map(self._passes_through, profile.stacks))
        if not any(is_focused):
            raise AvxkitError(
                "no sampled function matches --focus. `avxprof report --top 50` lists the hottest."
            )
        spans = {} if self.start is None and self.end is None else time_spans(profile)
        zeros = [spans[p.host.name].start if p.host.name in spans else 0 for p in profile.processes]
        start = -math.inf if self.start is None else self.start * 1e9
        end = math.inf if self.end is None else self.end * 1e9

        def kept(samples: Samples) -> Samples:
            rows = zip(samples.stacks, samples.processes, samples.times, strict=True)
            wanted = [is_focused[s] and start <= time - zeros[p] < end for s, p, time in rows]
            return only(samples, wanted)

        part = with_samples(profile, kept)
        if not any(samples.stacks for samples in part.events.values()):
            length = max(map(len, spans.values()), default=0) / 1e9
            raise AvxkitError(
                f"no sample is among {self}. The timeline runs from 0 to {length:.3g} s."
            )
        # Trials must be held against all of the timer's samples, so the saved figures stand in.
        bursts = part.bursts and replace(part.bursts, trials=None)
        # The CPU time that the selected part really used is not known.
        return replace(part, bursts=bursts, cpu_seconds=None)

    def _passes_through(self, stack: Stack) -> bool:
        names = [name for f in stack.frames for name in (f.function.name, display_name(f.function))]
        names += (at.function for frame in stack.frames for at in frame.lines if at.function)
        return not self.focus or any(map(self.focus.search, names))


def time_spans(profile: Profile) -> dict[str, range]:
    """By host, in nanoseconds. Hosts share no clock, so each starts at its own first sample."""
    hosts = [process.host.name for process in profile.processes]
    drawn = {main_event(profile), "throttle", *LEVELS} & profile.events.keys()
    rows = (zip(s.processes, s.times, strict=True) for s in map(profile.events.__getitem__, drawn))
    times = grouped((hosts[process], time) for some in rows for process, time in some)
    if not all(map(all, times.values())):
        raise AvxkitError(
            "some samples have no timestamp, so they cannot go on a timeline. Record with "
            "`avxprof record`, or keep the time field in `perf script` text."
        )
    return {host: range(min(some), max(some) + 1) for host, some in times.items()}
