"""The profile file: a ZIP of JSON tables and binary columns. See docs/profile-format.md.

The model's fields and annotations are the schema, so a new field with a default needs nothing here.
"""

import json
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cache, partial
from inspect import Parameter, signature
from itertools import pairwise
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from avxkit.console.errors import AvxkitError
from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown, slowdown_as_json, slowdown_from_json
from avxprof.profile import model
from avxprof.profile.columns import COLUMN_TYPES
from avxprof.profile.model import Profile

DEFAULT_PATH = Path("avxprof.profile")
VERSION = 1
_FORMAT, _TABLES = "avxprof", "profile.json"
ZIP_MAGIC, PERF_DATA_MAGIC = b"PK\x03\x04", b"PERFILE2"
# Where a ZIP file has the name of its first member.
_FIRST_NAME_AT = 30
# A profile unpacks to a few times its size. Its timestamps alone keep it far from this ratio.
_MOST_EXPANSION, _ANY_EXPANSION_BYTES = 100, 16 << 20
# All that zipfile, json and `from_tables` raise on bytes that are not what we wrote.
_DAMAGE = (zlib.error, EOFError, OSError, RuntimeError)
_WRONG_CONTENT = (ValueError, LookupError, TypeError, AttributeError, OverflowError)
Row = dict[str, Any]
Reader = Callable[[Any], Any]

CLOCK_COLUMNS = {"cpus": "h", "times": "Q", "ghz": "f", "since_wide": "i", "baselines": "b"}
_COLUMNS = {model.Samples: COLUMN_TYPES, model.ClockTrace: CLOCK_COLUMNS}
# Each of these is stored once, and referred to by its index.
_SHARED: Mapping[Any, str] = {
    Host: "hosts",
    model.Object: "objects",
    model.Function: "functions",
    model.Frame: "frames",
}
# Other named tuples are stored as lists.
_WITH_KEYS = (model.ClockTrace, model.HotFunction, model.Loop, model.Trials)
_KEYS = {
    (model.Function, "code_class"): "class",
    (model.Stack, "code_class"): "class",
    (model.Stack, "is_packed"): "packed",
    (model.HotFunction, "has_legacy_sse"): "legacy_sse",
}
# A field that has its default value is left out, unless readers of version 1 need it.
_NEEDED = {
    *("call_counts", "user_only", "license", "spin", "uncertain", "watched", "unwatched"),
    *("lowest_per_second", "undercount", "features", "siblings", "switches", "loops"),
    *("legacy_sse", "after_dirty", "producer", "variables"),
}


def save_profile(profile: Profile, path: Path) -> None:
    import zipfile  # Reading perf.data starts sooner without it.

    tables: Row = {"format": _FORMAT, "version": VERSION, **to_tables(profile)}
    tables["events"] = [{"name": name, **row} for name, row in tables["events"].items()]
    columns = {
        f"{folder}/{column}": row.pop(column).tobytes()
        for folder, row, types in _rows_with_columns(tables)
        for column in types
        if column in row
    }
    tables.get("bursts", {}).pop("samples", None)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_TABLES, json.dumps(tables, separators=(",", ":")))
        for name, content in columns.items():
            archive.writestr(name, content)


def starts_like_profile(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_FIRST_NAME_AT + len(_TABLES))
    return start.startswith(ZIP_MAGIC) and start.endswith(_TABLES.encode())


def read_profile(path: Path) -> Profile:
    import zipfile

    def member(name: str) -> bytes:
        """zipfile stops unpacking at the declared size only if asked to, and only with deflate."""
        about = archive.getinfo(name)
        if about.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("an unknown compression method")
        with archive.open(about) as content:
            return content.read(about.file_size + 1)

    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            return _read(path, {m.filename: m.file_size for m in archive.infolist()}, member)
        except (zipfile.BadZipFile, *_DAMAGE, *_WRONG_CONTENT) as error:
            raise AvxkitError(
                f"{path} is damaged, or is not an avxprof profile ({error}). "
                "Copy it again, or make a new one with `avxprof record`."
            ) from None


def _read(path: Path, sizes: Mapping[str, int], member: Callable[[str], bytes]) -> Profile:
    unpacked = sum(sizes.values())
    if unpacked > max(_ANY_EXPANSION_BYTES, _MOST_EXPANSION * path.stat().st_size):
        limit = f"{_MOST_EXPANSION} times its size"
        raise ValueError(f"it unpacks to {unpacked >> 20:,} MB, past the limit of {limit}")
    tables = json.loads(member(_TABLES))
    if tables["format"] != _FORMAT or tables["version"] < 1:
        raise ValueError("unknown format")
    if tables["version"] > VERSION:
        raise AvxkitError(
            f"{path} is a version {tables['version']} profile, newer than this avxprof, which "
            f"reads up to version {VERSION}. Upgrade avxkit."
        )
    for folder, row, types in _rows_with_columns(tables):
        stored = [c for c in types if c != "baselines" or f"{folder}/{c}" in sizes]
        row |= {c: array(types[c], member(f"{folder}/{c}")) for c in stored}
        if len({len(row[column]) for column in types if column in row}) != 1:
            raise ValueError("columns of different lengths")
    return from_tables(tables | {"events": {row["name"]: row for row in tables["events"]}})


def _rows_with_columns(tables: Row) -> Iterator[tuple[str, Row, Mapping[str, str]]]:
    """Each with its folder in the archive, and the array type of each column."""
    for index, row in enumerate(tables["events"]):
        yield f"events/{index}", row, COLUMN_TYPES
    if bursts := tables.get("bursts"):
        yield "bursts", bursts.setdefault("samples", {"unit": "events"}), COLUMN_TYPES
    if clock := tables.get("clock"):
        yield "clock", clock, CLOCK_COLUMNS


def _are_possible(trials: model.Trials) -> bool:
    count = len(trials.places)
    return any(trial.weight for trial in trials.rows) and all(
        len(trial.places) == len(trial.hits) == len(trial.licenses)
        and max(trial.places, default=-1) < count
        and 0 <= len(trial.places) - trial.anchors <= trial.drawn_from <= count
        and (len(trial.places) > trial.anchors or not trial.drawn_from)
        and trial.planned
        and not (trial.is_sweep and trial.weight)
        for trial in trials.rows
    )


def _has_no_stray_sample(profile: model.Profile) -> bool:
    return all(
        max(samples.stacks, default=-1) < len(profile.stacks)
        and max(samples.processes, default=-1) < len(profile.processes)
        for samples in (*profile.events.values(), profile.bursts and profile.bursts.samples)
        if samples
    )


# What a value must meet, beyond having its type.
_CHECKS: Mapping[Any, Callable[[Any], object]] = {
    tuple[int, int]: lambda pair: len(pair) == 2,
    Sequence[model.Exposure]: lambda rows: all(a[0] < b[0] for a, b in pairwise([[0], *rows])),
    model.Block: lambda block: block.license <= 2 and 0 < block.wide <= block.instructions,
    model.BurstFunction: lambda row: row.license <= 2,
    model.Bursts: lambda bursts: len(bursts.lows) == len(bursts.highs),
    model.Frame: lambda frame: frame.address is not None,
    model.Function: lambda function: function.license <= 2,
    model.Profile: _has_no_stray_sample,
    model.Stack: lambda stack: stack.frames,
    model.Trials: lambda trials: trials.missed <= 1 and _are_possible(trials),
}


def to_tables(profile: model.Profile) -> Row:
    """Columns stay in their rows, as arrays."""
    shared: dict[Any, dict[object, tuple[int, Row]]] = {kind: {} for kind in _SHARED}

    def row_of(record: Any) -> Row:
        row: Row = {}
        for field, key, is_needed in _fields(kind := record.__class__):
            value = getattr(record, field.name)
            if not is_needed and value in (field.default, [], {}):
                continue
            if code := _COLUMNS.get(kind, {}).get(key):
                row[key] = array(code, value)
            else:
                row[key] = hex(value) if key == "address" and value is not None else stored(value)
        return row

    def stored(value: Any) -> object:
        if (known := shared.get(type(value))) is not None:
            return (known.get(value) or known.setdefault(value, (len(known), row_of(value))))[0]
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, Slowdown):
            return slowdown_as_json(value)
        if is_dataclass(value) or isinstance(value, _WITH_KEYS):
            return row_of(value)
        if isinstance(value, Mapping):
            return {key: stored(item) for key, item in value.items()}
        return sorted(value) if isinstance(value, frozenset) else list(map(stored, value))

    tables = row_of(profile)
    return tables | {_SHARED[kind]: [row for _, row in shared[kind].values()] for kind in shared}


def from_tables(tables: Row) -> model.Profile:
    """Wrong content raises ValueError, LookupError, TypeError or AttributeError."""

    @cache
    def reader(kind: Any) -> Reader:
        read = partial(_checked, kind, unchecked(kind)) if kind in _CHECKS else unchecked(kind)
        if kind not in _SHARED:
            return read
        # In a dict, a negative index finds nothing.
        return dict(enumerate(map(read, tables[_SHARED[kind]]))).__getitem__

    def unchecked(kind: Any) -> Reader:
        origin, parts = get_origin(kind), get_args(kind)
        if kind in _PLAIN:
            return _PLAIN[kind]
        if origin is None:
            return record_reader(kind)
        if origin is Literal:
            return {choice: choice for choice in parts}.__getitem__
        read = reader(parts[origin is Mapping])
        if NoneType in parts:
            return lambda stored: None if stored is None else read(stored)
        if origin is Mapping:
            return lambda stored: {_text(key): read(item) for key, item in stored.items()}
        make = list if origin is Sequence else origin
        return lambda stored: stored if isinstance(stored, array) else make(map(read, stored))

    def record_reader(kind: Any) -> Reader:
        fields = [
            (field.name, key, is_needed, _BY_KEY.get(key) or reader(field.annotation))
            for field, key, is_needed in _fields(kind)
        ]
        if not (is_dataclass(kind) or kind in _WITH_KEYS):
            return lambda row: kind(*(f[-1](item) for f, item in zip(fields, row, strict=False)))
        return lambda row: kind(
            **{name: read(row[key]) for name, key, needed, read in fields if needed or key in row}
        )

    profile: model.Profile = reader(model.Profile)(tables)
    return profile


@cache
def _fields(kind: Any) -> list[tuple[Parameter, str, bool]]:
    """Each with its key, and whether every row has that key."""
    keys = ((f, _KEYS.get((kind, name), name)) for name, f in signature(kind).parameters.items())
    return [(field, key, field.default is field.empty or key in _NEEDED) for field, key in keys]


def _checked(kind: Any, read: Reader, stored: object) -> object:
    if not _CHECKS[kind](value := read(stored)):
        raise ValueError(f"an impossible {kind.__name__}")
    return value


def _amount(value: float, least: int = 0) -> float:
    if not least <= value < 1 << 64:
        raise ValueError("an amount out of range")
    return value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name that is not text")
    return value


_PLAIN: Mapping[Any, Reader] = {
    str: _text,
    bool: {False: False, True: True}.__getitem__,
    int: lambda stored: int(_amount(stored)),
    float: lambda stored: float(_amount(stored)),
    Slowdown: slowdown_from_json,
}
_BY_KEY: Mapping[str, Reader] = {
    "address": lambda stored: None if stored is None else _amount(int(stored, 16)),
    **dict.fromkeys(("pid", "tid"), lambda stored: int(_amount(stored, -1 << 31))),
}
