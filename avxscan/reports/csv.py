"""Functions, or changes to them, as CSV with the columns that JSON has as keys."""

import csv
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from avxkit.console.terminal import printable
from avxscan.model import Function
from avxscan.reports.json import FUNCTION_KEYS, function_fields
from avxscan.reports.table import COUNTS

if TYPE_CHECKING:
    from avxscan.baseline import Comparison


def render_csv(ranked: Sequence[Function], comparison: "Comparison | None", top: int | None) -> str:
    columns = [key for key in FUNCTION_KEYS if key != "aliases"]
    rows = (function_fields(function) for function in ranked[:top])
    if comparison:
        # `hint` is the newest column. It goes last, so that the others keep their places.
        columns = ["change", *columns[:-1], *(f"old_{key}" for key in COUNTS), "hint"]
        rows = (
            {"change": change.kind, **function_fields(change.function)}
            | {key: getattr(change.new, key, 0) for key in COUNTS}
            | {f"old_{key}": getattr(change.old, key, 0) for key in COUNTS}
            for change in comparison.changes[:top]
        )
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue().removesuffix("\n")


def _cell(value: object) -> object:
    if isinstance(value, str):
        text = printable(value)
        # A spreadsheet would run such a name as a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return " ".join(value) if isinstance(value, tuple) else value
