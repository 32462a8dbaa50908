"""The profile file: a ZIP of JSON tables and binary columns. See docs/profile-format.md."""

import json
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxprof.profile.columns import COLUMN_TYPES
from avxprof.profile.model import Profile
from avxprof.profile.tables import CLOCK_COLUMNS, Row, from_tables, to_tables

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
