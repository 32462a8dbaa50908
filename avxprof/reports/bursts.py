"""The verdict, the bursts and the clock, as the text and JSON reports give them."""

from avxkit.console.units import counted, describe_duration, percent
from avxprof.analysis.findings import BurstFindings
from avxprof.analysis.live_clock import LiveClock
from avxprof.analysis.verdict import Verdict, span
from avxprof.profile.model import BurstFunction


def rate_text(row: BurstFunction) -> str:
    """Bursts in a CPU second or, in a profile that lacks those, in a second."""
    if row.at_least is not None:
        return f"over {row.at_least:,.0f}" if row.at_least >= 1 else "unknown"
    rate = row.per_second if row.per_cpu_second is None else row.per_cpu_second
    return f"{rate:,.0f}" if rate >= 1 else "under 1"


def rate_heading(bursts: BurstFindings) -> str:
    return "a CPU second" if bursts.low else "a second"


def exposure_text(bursts: BurstFindings, whole: str) -> str:
    recorded = bursts.recorded
    share = "an unknown share" if bursts.exposed is None else percent(bursts.exposed)
    share += span(bursts.low and bursts.low.after_any, bursts.high and bursts.high.after_any)
    text = (
        f"Exposed: {share} of the {whole} is outside wide code, but within "
        f"{describe_duration(bursts.exposure.recovery_us * 1e3)} after a burst. Watched "
        f"{recorded.watched:,} of {counted(recorded.watched + recorded.unwatched, 'function')}."
    )
    if recorded.undercount:
        return f"{text} These figures are lower bounds, because {recorded.undercount}."
    if rate := recorded.lowest_per_second:
        text += f" One that runs under {rate:,.0f} times a second could have been missed."
    return text


def verdict_json(verdict: Verdict) -> dict[str, object]:
    slowdown = verdict.slowdown
    return {
        "answer": verdict.answer,
        "text": verdict.text,
        "loss": verdict.loss,
        "loss_low": verdict.loss_low,
        "loss_high": verdict.loss_high,
        "loss_origin": verdict.loss_origin,
        "estimated_loss": verdict.loss,
        "ghz": slowdown and slowdown.ghz and str(slowdown.ghz),
        "ghz_origin": slowdown and slowdown.origin,
    }


def exposure_json(bursts: BurstFindings) -> dict[str, object]:
    recorded, is_known = bursts.recorded, bursts.exposed is not None
    return {
        "exposed": bursts.exposed,
        "exposed_low": bursts.low and bursts.low.after_any,
        "exposed_high": bursts.high and bursts.high.after_any,
        "exposed_to_license_2": bursts.exposure.after_license_2 if is_known else None,
        "recovery_us": round(bursts.exposure.recovery_us),
        "watched": recorded.watched,
        "unwatched": recorded.unwatched,
        "lowest_per_second": recorded.lowest_per_second,
        "undercount": recorded.undercount or None,
    }


def rate_json(row: BurstFunction) -> dict[str, object]:
    rates = {"count": row.count, "per_second": row.per_second, "per_cpu_second": row.per_cpu_second}
    return {
        "license": row.license,
        **(rates if row.at_least is None else dict.fromkeys(rates)),
        "per_cpu_second_at_least": row.at_least,
    }


def clock_json(clock: LiveClock) -> dict[str, object]:
    figures = {
        "ghz": clock.overall,
        "ghz_after_wide": clock.after_wide,
        "ghz_otherwise": clock.otherwise,
    }
    return {
        **{key: spread and spread.median for key, spread in figures.items()},
        "quartiles": {key: s and [s.low, s.high] for key, s in figures.items()},
        "ghz_mean": clock.loss and clock.loss.mean_ghz,
        "ghz_baseline": clock.loss and clock.loss.baseline_ghz,
        "drop": clock.drop,
        "noise": clock.noise,
        "method": clock.method,
        "readings": clock.readings,
        "cpus": [{"cpu": cpu, "ghz": spread.median} for cpu, spread in clock.cpus.items()],
    }
