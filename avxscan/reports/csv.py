"""Functions, or changes to them, as CSV with the columns that JSON has as keys."""

import csv
import io
from collections.abc import Iterable, Sequence

from avxkit.console.terminal import printable
from avxscan.baseline.changes import Change
from avxscan.model import Function
from avxscan.reports.json import FUNCTION_KEYS, function_fields

_COLUMNS = [key for key in FUNCTION_KEYS if key != "aliases"]
_COMPARED = ("ymm", "zmm", "heavy", "license")


def render_functions_csv(functions: Sequence[Function]) -> str:
    return _render(_COLUMNS, map(function_fields, functions))


def render_changes_csv(changes: Sequence[Change]) -> str:
    rows = (
        {"change": change.kind}
        | function_fields(change.function)
        | {key: getattr(change.new, key, 0) for key in _COMPARED}
        | {f"old_{key}": getattr(change.old, key, 0) for key in _COMPARED}
        for change in changes
    )
    # New columns go last, so that a script may count on the places of the others.
    *first, hint = _COLUMNS
    return _render(("change", *first, *(f"old_{key}" for key in _COMPARED), hint), rows)


def _render(columns: Sequence[str], rows: Iterable[dict[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue().removesuffix("\n")


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        return " ".join(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet would run such a name as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
