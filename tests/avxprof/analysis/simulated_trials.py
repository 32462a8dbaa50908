"""Trials on a made-up thread, whose exposed share can be added up exactly."""

import random
from bisect import bisect_right
from dataclasses import dataclass, replace

from avxprof.profile.model import Block, Place, Trial, Trials
from tests.avxprof.constructed import MAIN, PARSE, function, profile, sample, with_bursts

US = 1000
SECONDS = 8


def wide_function(place):
    return function(f"wide{place}", code_class="ymm", license=1)


@dataclass
class Thread:
    """Each round is wide code in some places, then scalar code. Times are in nanoseconds."""

    rounds: list[tuple[int, int, range]]
    """When its wide part starts and ends, and the places in that."""
    places: int

    @classmethod
    def of(cls, places, wide_us, scalar_us, chance, together=1):
        rounds, time = [], 0
        while time < (SECONDS + 1) * 1e9:
            first = chance.randrange(places // together) * together if together < places else 0
            rounds.append((time, time + wide_us * US, range(first, first + together)))
            time += wide_us * US + round(scalar_us * US * chance.uniform(0.25, 1.75))
        return cls(rounds, places)

    def exposed(self, recovery_us=680):
        pairs = zip(self.rounds, self.rounds[1:], strict=False)
        return sum(min(b[0] - a[1], recovery_us * US) for a, b in pairs) / self.rounds[-1][0]

    def hits(self, start, length, places):
        first = {}
        for index in range(bisect_right(self.rounds, (start,)) - 1, len(self.rounds)):
            begins, ends, its_places = self.rounds[index]
            if begins > start + length:
                break
            for place in its_places if ends > start else ():
                first.setdefault(place, max(begins - start, 0))
        return [first.get(place) for place in places]

    def recorded(self, chance, trials_a_second=100, samples_a_second=200):
        count, rows = SECONDS * trials_a_second, []
        weight = SECONDS * 10**9 // count
        for number in range(count):
            start = number * weight + chance.randrange(1, weight)
            places = chance.sample(range(self.places), min(self.places, 4))
            length = chance.choice([800, 800, 800, 2100]) * US
            hits = self.hits(start, length, places)
            rows.append(trial(places, hits, time=start, weight=weight, planned=length))
            rows[-1] = rows[-1]._replace(drawn_from=self.places)
        moments = [chance.randrange(1, SECONDS * 10**9) for _ in range(SECONDS * samples_a_second)]
        wide = sum(0 in self.hits(moment, 0, range(self.places)) for moment in moments)
        return with_trials(rows, wide=wide, scalar=len(moments) - wide)


def trial(places, hits, *, time=0, weight=10_000 * US, planned=800 * US, **fields):
    licenses = [int(hit is not None) for hit in hits]
    row = Trial(time, weight, False, planned, planned, 0, 0, 0, len(places), places, hits, licenses)
    return row._replace(**fields)


def with_trials(rows, *others, wide=0, scalar=1000, missed=0.0, **fields):
    """A profile of these trials, with so many timer samples in wide and in scalar code."""
    count = 1 + max(place for row in rows for place in row.places)
    hit = {
        p for row in rows for p, when in zip(row.places, row.hits, strict=True) if when is not None
    }
    total = sum(row.weight for row in rows)
    places = [Place(wide_function(p) if p in hit else None, 0, total) for p in range(count)]
    samples = profile(
        sample(MAIN, PARSE, count=scalar),
        sample(MAIN, wide_function(0), count=wide, block=Block(1, 4, 4)),
        *others,
    )
    whole = with_bursts(samples, 0, trials=Trials(rows, places, missed), **fields)
    return replace(whole, seconds=SECONDS)


def seeded(count):
    return [random.Random(seed) for seed in range(count)]
