"""The report in Prometheus's text format, for node_exporter's textfile collector.

Label values come from fixed lists, never from the workload, so the number of series is bounded.
What was not recorded is left out, since a zero would be a claim.
"""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from avxprof.analysis.event_meanings import LEVELS
from avxprof.analysis.report import Report
from avxprof.analysis.verdict import Answer, Origin
from avxprof.profile.model import CAUSES, CODE_CLASSES

Values = float | Mapping[Any, float | None] | None
Gauge = tuple[str, str, Values]
"""Its name, with its label in braces if it has one; its help; and its value for each label."""


def as_prometheus(report: Report) -> str:
    lines = []
    for spelled, meaning, values in _gauges(report):
        name, _, label = f"avxprof_{spelled}".rstrip("}").partition("{")
        series = (
            {f'{name}{{{label}="{key}"}}': value for key, value in values.items()}
            if isinstance(values, Mapping)
            else {name: values}
        )
        if known := [f"{key} {value:.10g}" for key, value in series.items() if value is not None]:
            lines += [f"# HELP {name} {meaning}", f"# TYPE {name} gauge", *known]
    return "\n".join(lines)


def _gauges(report: Report) -> Iterator[Gauge]:
    findings, verdict = report.findings, report.verdict
    profile, caveats = findings.profile, findings.caveats
    answers = {answer: answer == verdict.answer for answer in get_args(Answer)}
    yield "verdict{answer}", "1 for the answer to whether wide code costs anything.", answers
    if verdict.answer != "unknown" and verdict.loss is not None:
        yield "estimated_loss_ratio", "Share of CPU time lost to a lowered frequency.", verdict.loss
        bounds = {"low": verdict.loss_low, "high": verdict.loss_high}
        yield "loss_bound_ratio{bound}", "The range of the loss.", bounds
        origins = {origin: origin == verdict.loss_origin for origin in get_args(Origin)}
        yield "loss_origin{origin}", "1 for where the loss comes from.", origins
    if time := findings.events.get("time"):
        classes = {name: time.classes.share(name) for name in CODE_CLASSES}
        yield "time_ratio{class}", "Share of the sampled CPU time, by widest register.", classes
        causes = {cause: time.unscanned_share(cause) for cause in CAUSES}
        yield "unscanned_time_ratio{cause}", "Share of CPU time in unreadable code.", causes
    if cycles := findings.cycles:
        levels = {level[-1]: findings.weight_of(level).share_of(cycles) for level in LEVELS}
        yield "cycles_ratio{license}", "Share of the cycles at each frequency license.", levels
    # With no function watched, a zero would be no measurement.
    if (bursts := findings.bursts) and (bursts.recorded.watched or not bursts.recorded.unwatched):
        meaning = "Share of CPU time outside wide code, but within the recovery time after a burst."
        yield "exposed_time_ratio", meaning, bursts.exposed
        bounds = {"low": bursts.share.low, "high": bursts.share.high}
        yield "exposed_bound_ratio{bound}", "The range of the exposed share.", bounds
        if bursts.exposed is not None and bursts.recorded.has_sure_rate:
            meaning = "Entries into code that can lower a license"
            yield "burst_rate_hertz", f"{meaning}.", bursts.recorded.per_second
            rates = [row.per_cpu_second or 0 for row in bursts.recorded.functions]
            per_cpu_second = None if bursts.share.low is None else sum(rates)
            yield "bursts_per_cpu_second", f"{meaning}, in a second of CPU time.", per_cpu_second
        if bursts.recorded.undercount:
            yield "bursts_undercounted", "The exposed share and the rate are lower bounds.", 1
    if clock := findings.clock:
        ghz = {"any": clock.overall, "after_wide": clock.after_wide, "otherwise": clock.otherwise}
        hertz = {when: round(s.median * 1e9, -6) if s else None for when, s in ghz.items()}
        yield "frequency_hertz{when}", "Median frequency of the workload's CPUs.", hertz
    yield "unseen_time_ratio", "Share of the CPU time that no sample stands for.", caveats.unseen
    yield "samples", "Samples in the recording.", caveats.samples
    yield "lost_samples", "Samples that perf lost.", profile.lost
    yield "recording_duration_seconds", "Wall time of the recording.", profile.seconds or None
    yield "user_only", "1 if the kernel was not sampled.", profile.user_only
    yield "simulated", "1 if the license counters were simulated.", profile.simulated
