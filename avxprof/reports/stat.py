"""The counts as a table or as JSON."""

from avxkit.console.tables import lay_out
from avxkit.console.terminal import paragraph
from avxkit.console.units import percent
from avxprof.analysis.caveats import SIMULATED_NOTE
from avxprof.analysis.event_meanings import LEVELS
from avxprof.measure.stat import Counts

_LABELS = {"lvl0": "license 0", "lvl1": "license 1", "lvl2": "license 2", "throttle": "throttled"}
_MISSING = "not available"


def as_text(counts: Counts) -> str:
    rows = [
        ("effective frequency", _MISSING if counts.ghz is None else f"{counts.ghz:.2f} GHz"),
        *((label, _share(counts, event)) for event, label in _LABELS.items()),
    ]
    header = ("CPU time", f"{counts.cpu_seconds:.3f} s in {counts.seconds:.3f} s")
    notes = [line for note in _notes(counts) for line in ("", *paragraph(note))]
    return "\n".join((*lay_out([header, *rows], "<<"), *notes))


def as_json(counts: Counts) -> dict[str, object]:
    return {
        "schema": 1,
        "simulated": counts.simulated,
        "user_only": counts.user_only,
        "seconds": counts.seconds,
        "cpu_seconds": counts.cpu_seconds,
        "cycles": counts.cycles,
        "ghz": counts.ghz,
        "share": {event: counts.share(event) for event in (*LEVELS, "throttle")},
    }


def _share(counts: Counts, event: str) -> str:
    share = counts.share(event)
    return _MISSING if share is None else f"{percent(share)} of the cycles"


def _notes(counts: Counts) -> list[str]:
    notes = [SIMULATED_NOTE] if counts.simulated else []
    if not counts.cpu_seconds:
        notes.append("Nothing ran while it was counted. Put the workload under load.")
    if counts.obstacle:
        notes.append(
            f"No license counts: {counts.obstacle}. `avxprof record` shows the time in wide code."
        )
    if counts.cpu_seconds and counts.cycles is None:
        notes.append("This machine counts no cycles. `avxprof clock` measures its frequency.")
    if counts.ghz and counts.user_only:
        notes.append("Only root may count the kernel's cycles, so the frequency is a lower bound.")
    return notes
