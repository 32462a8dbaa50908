"""The profile file: a ZIP of JSON tables and binary columns. See docs/profile-format.md."""

import json
import os
import zipfile
import zlib
from array import array
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar

from avxkit.console.errors import AvxkitError
from avxkit.host.machine import Host
from avxkit.host.slowdown import slowdown_as_json, slowdown_from_json
from avxprof.profile.columns import COLUMN_TYPES, Numbering
from avxprof.profile.model import (
    CODE_CLASSES,
    SOURCES,
    Block,
    BurstFunction,
    Bursts,
    ClockTrace,
    Exposure,
    Frame,
    Function,
    HotFunction,
    Inspection,
    Loop,
    Object,
    Place,
    Process,
    Profile,
    Samples,
    Sibling,
    SourceLine,
    Stack,
    Trial,
    Trials,
)

T = TypeVar("T")

DEFAULT_PATH = Path("avxprof.profile")
VERSION = 1
_FORMAT = "avxprof"
_TABLES = "profile.json"
_CLOCK_COLUMNS = {"cpus": "h", "times": "Q", "ghz": "f", "since_wide": "i"}
_BASELINE_COLUMN = {"baselines": "b"}
ZIP_MAGIC, PERF_DATA_MAGIC = b"PK\x03\x04", b"PERFILE2"
# Where a ZIP file has the name of its first member.
_FIRST_NAME_AT = 30
# A profile unpacks to a few times its size. Its timestamps alone keep it far from this ratio.
_MOST_EXPANSION, _ANY_EXPANSION_BYTES = 100, 16 << 20

# The fields that go into a Profile as they are. The others are checked as they are converted.
_PLAIN_FIELDS: Mapping[str, Mapping[str, type | UnionType]] = {
    "events": {"name": str, "unit": str},
    "hosts": {"name": str, "cpu_name": str, "cpu_id": str},
    "processes": {"pid": int, "tid": int, "name": str},
    "objects": {"path": str, "build_id": str | None, "scanned": bool},
    "functions": {"name": str, "symbol": str | None},
    "frames": {"spin": str | None},
}
# All that zipfile, json and the constructors below raise on bytes that are not what we wrote.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_WRONG_CONTENT = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


def save_profile(profile: Profile, path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_TABLES, json.dumps(_tables(profile), separators=(",", ":")))
        for index, samples in enumerate(profile.events.values()):
            _write_columns(archive, f"events/{index}", samples, COLUMN_TYPES)
        if profile.bursts:
            _write_columns(archive, "bursts", profile.bursts.samples, COLUMN_TYPES)
        if profile.clock:
            extra = _BASELINE_COLUMN if profile.clock.baselines else {}
            _write_columns(archive, "clock", profile.clock, _CLOCK_COLUMNS | extra)


def _write_columns(
    archive: zipfile.ZipFile, folder: str, source: object, types: Mapping[str, str]
) -> None:
    for column, code in types.items():
        archive.writestr(f"{folder}/{column}", array(code, getattr(source, column)).tobytes())


def starts_like_profile(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_FIRST_NAME_AT + len(_TABLES))
    return start.startswith(ZIP_MAGIC) and start.endswith(_TABLES.encode())


def read_profile(path: Path) -> Profile:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            if _TABLES not in archive.namelist():
                raise ValueError(f"no {_TABLES} in it")
            _check_size(archive, os.fstat(file.fileno()).st_size)
            tables = json.loads(_member(archive, _TABLES))
            _check_version(path, tables)
            _check_types(tables)
            return _profile(tables, archive)
        except (*_DAMAGE, *_WRONG_CONTENT) as error:
            raise AvxkitError(
                f"{path} is damaged, or is not an avxprof profile ({error}). "
                "Copy it again, or make a new one with `avxprof record`."
            ) from None


def _check_size(archive: zipfile.ZipFile, packed: int) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > max(_ANY_EXPANSION_BYTES, _MOST_EXPANSION * packed):
        raise ValueError(
            f"it unpacks to {unpacked >> 20:,} MB, past the limit of "
            f"{_MOST_EXPANSION} times its size"
        )


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """zipfile stops unpacking at the declared size only if asked to, and only with deflate."""
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("an unknown compression method")
    with archive.open(member) as content:
        return content.read(member.file_size + 1)


def _check_version(path: Path, tables: Mapping[str, Any]) -> None:
    if tables["format"] != _FORMAT or tables["version"] < 1:
        raise ValueError("unknown format")
    if tables["version"] > VERSION:
        raise AvxkitError(
            f"{path} is a version {tables['version']} profile, newer than this avxprof, which "
            f"reads up to version {VERSION}. Upgrade avxkit."
        )


def _check_types(tables: Mapping[str, Any]) -> None:
    for amount in (tables["seconds"], tables["lost"], *tables["call_counts"].values()):
        _amount(amount)
    for table, types in _PLAIN_FIELDS.items():
        for row in tables[table]:
            if not all(isinstance(row[name], allowed) for name, allowed in types.items()):
                raise TypeError(f"a wrong value among the {table}")


def _tables(profile: Profile) -> dict[str, Any]:
    hosts, objects = Numbering[Host](), Numbering[Object]()
    functions, frames = Numbering[Function](), Numbering[Frame]()
    # Each table numbers the rows of the one it points into, so the order here matters.
    return {
        "format": _FORMAT,
        "version": VERSION,
        "source": profile.source,
        "simulated": profile.simulated,
        "user_only": profile.user_only,
        "lost": profile.lost,
        "seconds": profile.seconds,
        "call_counts": dict(profile.call_counts),
        **_recorded(
            rate=profile.rate,
            cpu_seconds=profile.cpu_seconds,
            short_threads=profile.short_threads,
            slowdowns={host: slowdown_as_json(s) for host, s in profile.slowdowns.items()},
            clock=profile.clock and {"method": profile.clock.method},
            bursts=profile.bursts and _bursts_table(profile.bursts, functions),
            bursts_obstacle=profile.bursts_obstacle,
            inspection=profile.inspection and _inspection_table(profile.inspection, functions),
        ),
        "events": [
            {
                "name": name,
                "unit": s.unit,
                **_recorded(
                    throttled=s.throttled or None, running=None if s.running == 1 else s.running
                ),
            }
            for name, s in profile.events.items()
        ],
        "processes": [
            {"host": hosts[p.host], "pid": p.pid, "tid": p.tid, "name": p.name}
            for p in profile.processes
        ],
        "hosts": [{"name": h.name, "cpu_name": h.cpu_name, "cpu_id": h.cpu_id} for h in hosts],
        "stacks": [
            {
                "frames": [frames[frame] for frame in s.frames],
                "class": s.code_class,
                "uncertain": s.uncertain,
                **_recorded(block=s.block, packed=s.is_packed or None),
            }
            for s in profile.stacks
        ],
        "frames": [
            {
                "function": functions[f.function],
                "address": hex(f.address),
                "spin": f.spin,
                **_recorded(lines=f.lines),
            }
            for f in frames
        ],
        "wide_functions": [functions[function] for function in profile.wide_functions],
        "functions": [
            {
                "object": objects[f.object],
                "name": f.name,
                "symbol": f.symbol,
                "address": None if f.address is None else hex(f.address),
                "class": f.code_class,
                "license": f.license,
                **_recorded(hint=f.hint),
            }
            for f in functions
        ],
        "objects": [
            {
                "path": o.path,
                "build_id": o.build_id,
                "scanned": o.scanned,
                **_recorded(reason=o.reason),
            }
            for o in objects
        ],
    }


def _recorded(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value not in (None, "", (), {})}


def _bursts_table(bursts: Bursts, functions: Numbering[Function]) -> dict[str, Any]:
    return {
        "functions": [
            {
                "function": functions[row.function],
                "license": row.license,
                "count": row.count,
                "per_second": row.per_second,
                **_recorded(per_cpu_second=row.per_cpu_second, at_least=row.at_least),
            }
            for row in bursts.functions
        ],
        "exposures": bursts.exposures,
        "watched": bursts.watched,
        "unwatched": bursts.unwatched,
        "lowest_per_second": bursts.lowest_per_second,
        "undercount": bursts.undercount,
        **_recorded(
            lows=bursts.lows,
            highs=bursts.highs,
            trials=bursts.trials and _trials_table(bursts.trials, functions),
        ),
    }


def _trials_table(trials: Trials, functions: Numbering[Function]) -> dict[str, Any]:
    places = [(function and functions[function], *rest) for function, *rest in trials.places]
    return {"rows": trials.rows, "places": places, "missed": trials.missed}


def _inspection_table(inspection: Inspection, functions: Numbering[Function]) -> dict[str, Any]:
    return {
        "cpu_features": None
        if inspection.cpu_features is None
        else sorted(inspection.cpu_features),
        "variables": sorted(inspection.variables),
        "dirty": [functions[function] for function in inspection.dirty],
        "hot": [
            {
                "function": functions[hot.function],
                "features": hot.features,
                "siblings": [
                    [
                        functions[s.function],
                        functions[s.replaces],
                        s.bits,
                        s.features,
                        s.evidence,
                    ]
                    for s in hot.siblings
                ],
                "switches": hot.switches,
                "loops": [loop._asdict() for loop in hot.loops],
                "legacy_sse": hot.has_legacy_sse,
                "after_dirty": hot.after_dirty and functions[hot.after_dirty],
            }
            for hot in inspection.hot
        ],
    }


def _profile(tables: Mapping[str, Any], archive: zipfile.ZipFile) -> Profile:
    # Numbered in dicts, in which a negative index finds nothing.
    hosts = dict(enumerate(Host(h["name"], h["cpu_name"], h["cpu_id"]) for h in tables["hosts"]))
    processes = [
        Process(hosts[p["host"]], p["pid"], p["tid"], p["name"]) for p in tables["processes"]
    ]
    objects = {
        i: Object(o["path"], o["build_id"], o["scanned"], _text(o.get("reason", "")))
        for i, o in enumerate(tables["objects"])
    }
    functions = {i: _function(row, objects) for i, row in enumerate(tables["functions"])}
    frames = {
        i: Frame(functions[f["function"]], int(f["address"], 16), f["spin"], _lines(f))
        for i, f in enumerate(tables["frames"])
    }
    stacks = [_stack(row, frames) for row in tables["stacks"]]
    limits = {"stacks": len(stacks), "processes": len(processes)}
    events = {
        event["name"]: _samples(archive, f"events/{index}", event, limits)
        for index, event in enumerate(tables["events"])
    }
    bursts = clock = None
    if row := tables.get("bursts"):
        bursts = _bursts(row, functions, _samples(archive, "bursts", {"unit": "events"}, limits))
    if row := tables.get("clock"):
        extra = _BASELINE_COLUMN if "clock/baselines" in archive.namelist() else {}
        columns = _columns(archive, "clock", _CLOCK_COLUMNS | extra)
        clock = ClockTrace(_text(row["method"]), **columns)
    return Profile(
        source=_one_of(SOURCES, tables["source"]),
        simulated=bool(tables["simulated"]),
        lost=int(tables["lost"]),
        seconds=float(tables["seconds"]),
        events=events,
        stacks=stacks,
        processes=processes,
        wide_functions=[functions[index] for index in tables["wide_functions"]],
        call_counts={name: int(calls) for name, calls in tables["call_counts"].items()},
        user_only=bool(tables["user_only"]),
        rate=_optional(_amount, tables.get("rate")),
        cpu_seconds=_optional(_amount, tables.get("cpu_seconds")),
        short_threads=_optional(_count, tables.get("short_threads")),
        slowdowns={host: slowdown_from_json(s) for host, s in tables.get("slowdowns", {}).items()},
        bursts=bursts,
        bursts_obstacle=_text(tables.get("bursts_obstacle", "")),
        clock=clock,
        inspection=_optional(lambda row: _inspection(row, functions), tables.get("inspection")),
    )


def _bursts(row: Mapping[str, Any], functions: Mapping[int, Function], samples: Samples) -> Bursts:
    return Bursts(
        [
            BurstFunction(
                functions[f["function"]],
                _one_of(range(3), f["license"]),
                _count(f["count"]),
                _amount(f["per_second"]),
                _optional(_amount, f.get("per_cpu_second")),
                _optional(_amount, f.get("at_least")),
            )
            for f in row["functions"]
        ],
        samples,
        _exposures(row["exposures"]),
        _count(row["watched"]),
        _count(row["unwatched"]),
        _optional(_amount, row["lowest_per_second"]),
        _text(row["undercount"]),
        _exposures(row["lows"]) if "lows" in row else (),
        _exposures(row["highs"]) if "lows" in row else (),
        _trials(row["trials"], functions) if "trials" in row else None,
    )


def _exposures(rows: Iterable[Iterable[float]]) -> list[Exposure]:
    exposures = [Exposure(*map(_amount, row)) for row in rows]
    if not all(a < b for a, b in pairwise([0, *(e.recovery_us for e in exposures)])):
        raise ValueError("recovery times out of order")
    return exposures


def _trials(table: Mapping[str, Any], functions: Mapping[int, Function]) -> Trials:
    places = [
        Place(_optional(functions.__getitem__, f), _count(since), _count(known), _amount(slowing))
        for f, since, known, slowing in table["places"]
    ]
    rows = [_trial(row, len(places)) for row in table["rows"]]
    if not any(trial.weight for trial in rows):
        raise ValueError("no trial has a weight")
    return Trials(rows, places, min(_amount(table["missed"]), 1))


def _trial(row: list[Any], place_count: int) -> Trial:
    *numbers, places, hits, licenses = row
    lists = [*map(_count, places)], [_optional(_count, h) for h in hits], [*map(_count, licenses)]
    trial = Trial._make((*map(_count, numbers), *lists))
    if not (
        len(places) == len(hits) == len(licenses)
        and max(trial.places, default=-1) < place_count
        and 0 <= len(places) - trial.anchors <= trial.drawn_from <= place_count
        and (len(places) > trial.anchors or not trial.drawn_from)
        and trial.planned
        and not (trial.is_sweep and trial.weight)
    ):
        raise ValueError("an impossible trial")
    return trial


def _inspection(row: Mapping[str, Any], functions: Mapping[int, Function]) -> Inspection:
    hot = [
        HotFunction(
            functions[h["function"]],
            _texts(h["features"]),
            tuple(
                Sibling(functions[f], functions[of], _count(bits), _texts(needs), _text(how))
                for f, of, bits, needs, how, *_ in h["siblings"]
            ),
            _texts(h["switches"]),
            tuple(map(_loop, h["loops"])),
            bool(h["legacy_sse"]),
            _optional(functions.__getitem__, h["after_dirty"]),
        )
        for h in row["hot"]
    ]
    cpu_features = _optional(lambda names: frozenset(_texts(names)), row["cpu_features"])
    dirty = [functions[index] for index in row["dirty"]]
    return Inspection(hot, dirty, cpu_features, frozenset(_texts(row["variables"])))


def _loop(row: Mapping[str, Any]) -> Loop:
    blocks = tuple((int(start), int(end)) for start, end in row["blocks"])
    producer = _optional(_text, row["producer"])
    return Loop(blocks, bool(row["is_packed"]), bool(row["is_float"]), _lines(row), producer)


def _lines(row: Mapping[str, Any]) -> tuple[SourceLine, ...]:
    return tuple(
        SourceLine(_optional(_text, function), _text(file), _count(line))
        for function, file, line in row.get("lines", ())
    )


def _block(row: list[Any]) -> Block:
    block = Block(*map(_count, row))
    if block.license > 2 or not 0 < block.wide <= block.instructions:
        raise ValueError("an impossible block")
    return block


def _function(row: Mapping[str, Any], objects: Mapping[int, Object]) -> Function:
    return Function(
        objects[row["object"]],
        row["name"],
        row["symbol"],
        None if row["address"] is None else int(row["address"], 16),
        _one_of(CODE_CLASSES, row["class"]),
        _one_of(range(3), row["license"]),
        _optional(_text, row.get("hint")),
    )


def _stack(row: Mapping[str, Any], frames: Mapping[int, Frame]) -> Stack:
    if not row["frames"]:
        raise ValueError("an empty stack")
    chain = tuple(map(frames.__getitem__, row["frames"]))
    return Stack(
        chain,
        _one_of(CODE_CLASSES, row["class"]),
        bool(row["uncertain"]),
        _optional(_block, row.get("block")),
        bool(row.get("packed")),
    )


def _samples(
    archive: zipfile.ZipFile, folder: str, row: Mapping[str, Any], limits: Mapping[str, int]
) -> Samples:
    columns = _columns(archive, folder, COLUMN_TYPES)
    for column, count in limits.items():
        if max(columns[column], default=-1) >= count:
            raise ValueError(f"a sample points outside the {column}")
    throttled, running = _amount(row.get("throttled", 0)), _amount(row.get("running", 1))
    return Samples(row["unit"], throttled=throttled, running=running, **columns)


def _columns(archive: zipfile.ZipFile, folder: str, types: Mapping[str, str]) -> dict[str, Any]:
    columns = {
        column: array(code, _member(archive, f"{folder}/{column}"))
        for column, code in types.items()
    }
    if len(set(map(len, columns.values()))) != 1:
        raise ValueError("columns of different lengths")
    return columns


def _optional(convert: Callable[[Any], T], value: object) -> T | None:
    return None if value is None else convert(value)


def _amount(value: float) -> float:
    if not 0 <= value < 1 << 64:
        raise ValueError("an amount out of range")
    return float(value)


def _count(value: float) -> int:
    _amount(value)
    return int(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name that is not text")
    return value


def _texts(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(_text, values))


def _one_of(choices: Iterable[T], value: object) -> T:
    for choice in choices:
        if choice == value:
            return choice
    raise ValueError(f"unknown value {value!r}")
