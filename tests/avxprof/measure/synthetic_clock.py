"""Clock traces of an imagined core, with the noise of a real one."""

import math
import random
from dataclasses import dataclass, field

from avxprof.measure.clock import BURST_END, BURST_START, TRIAL_END, WAKE_END, Trace

LOADS = ("scalar", "light ymm", "heavy ymm", "light zmm", "heavy zmm")
STEP_CYCLES = 6000
CHAIN_CYCLES = 1024
CLOCK_TICK_NS = 10


@dataclass(frozen=True)
class Core:
    """Times are in microseconds."""

    ghz: float = 2.8
    lowered: dict = field(default_factory=dict)
    """The frequency under each load that lowers it."""
    throttle: float = 0
    throttles_chain: bool = True
    """If not, only the wide instructions are slow while the core is throttled."""
    recovery: float = 0
    recovering_ghz: float | None = None
    """For a core that climbs part of the way back as soon as the burst ends."""
    idle_ghz: float | None = None
    ramp: float = 0
    jitter: float = 0.02
    wander: float = 0.003
    """How far the frequency drifts each millisecond or so, as turbo does."""
    between_preemptions: float = 12_000


PAPER = Core(
    lowered={"heavy ymm": 2.4, "light zmm": 2.4, "heavy zmm": 1.9},
    throttle=500,
    recovery=2000,
    idle_ghz=1.0,
    ramp=29_000,
)


def trials(core, seed=0, loads=LOADS, rounds=16):
    chance = random.Random(seed)
    bursts = {
        load: [_trace(core, chance, TRIAL_END, _burst(core, load)) for _ in range(rounds)]
        for load in loads
    }
    return bursts, [_trace(core, chance, WAKE_END, _wake(core)) for _ in range(8)]


def heavy_bursts(core, rounds=16):
    chance = random.Random(0)
    return [_trace(core, chance, TRIAL_END, _burst(core, "heavy zmm")) for _ in range(rounds)]


def _burst(core, load):
    def speeds(time):
        if load not in core.lowered or not BURST_START <= time < BURST_END + core.recovery:
            return core.ghz, core.ghz
        if time < BURST_START + core.throttle:
            return core.ghz / 4, core.ghz / (4 if core.throttles_chain else 1)
        if time >= BURST_END and core.recovering_ghz:
            return core.recovering_ghz, core.recovering_ghz
        return core.lowered[load], core.lowered[load]

    return speeds


def _wake(core):
    return lambda time: (core.idle_ghz,) * 2 if time < core.ramp else (core.ghz,) * 2


def _trace(core, chance, end, speeds):
    """`speeds` gives, for a moment, the GHz at which the load and the chain run."""
    times, readings = [], []
    time, drift, next_drift = 0.0, 1.0, 0.0
    next_preemption = chance.expovariate(1 / core.between_preemptions)
    while time < end:
        if time >= next_drift:
            drift, next_drift = chance.gauss(1, core.wander), time + chance.uniform(500, 1500)
        load_ghz, chain_ghz = speeds(time)
        nanoseconds = CHAIN_CYCLES / (chain_ghz * drift) * chance.gauss(1, core.jitter)
        stolen = chance.uniform(2, 30) if chance.random() < 0.002 else 0
        if time >= next_preemption:
            stolen = chance.uniform(200, 3000)
            next_preemption = time + stolen + chance.expovariate(1 / core.between_preemptions)
        if chance.random() < 0.3:
            nanoseconds += 1000 * stolen
        time += STEP_CYCLES / load_ghz / 1000 + stolen
        ticks = math.floor(nanoseconds / CLOCK_TICK_NS + chance.random())
        times.append(time)
        readings.append(CHAIN_CYCLES / (ticks * CLOCK_TICK_NS))
    return Trace(times, readings)
