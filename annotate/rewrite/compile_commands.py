"""The tree's compile_commands.json, as CMake, Meson and Bear write it."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from avxkit.console.errors import AvxkitError

NAME = "compile_commands.json"
FOLDER_FLAGS = ("-I", "-iquote", "-isystem", "-idirafter")


@dataclass(frozen=True)
class CompileCommand:
    directory: Path
    file: Path
    arguments: tuple[str, ...]

    @property
    def include_folders(self) -> Iterator[Path]:
        for word, following in pairwise((*self.arguments, "")):
            for flag in filter(word.startswith, FOLDER_FLAGS):
                yield self.directory / (word.removeprefix(flag) or following)


def read_compile_commands(root: Path) -> list[CompileCommand] | None:
    """From the top of the tree, or else from the newest in a folder such as `build`."""
    below = sorted(filter(Path.is_file, root.glob(f"*/{NAME}")), key=lambda p: -p.stat().st_mtime)
    path = next(filter(Path.is_file, [root / NAME, *below]), None)
    if path is None:
        return None
    try:
        entries = json.loads(path.read_text("utf-8-sig", errors="surrogateescape"))
        return [_command(path.parent, entry) for entry in entries]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise AvxkitError(
            f"{path} is not a compilation database ({error!r}). Have the build write it again."
        ) from None


def _command(folder: Path, entry: dict[str, Any]) -> CompileCommand:
    words = entry.get("arguments") or shlex.split(entry["command"] or "")
    if not words or not isinstance(words, list):
        raise ValueError(f"{entry['file']} has no command")
    directory, file, *arguments = map(_as_named, (entry["directory"], entry["file"], *words))
    return CompileCommand(folder / directory, (folder / directory / file).resolve(), (*arguments,))


def _as_named(word: str) -> str:
    """The system gets the word's UTF-8, also where the locale has no such letters."""
    return os.fsdecode(word.encode(errors="surrogateescape"))
