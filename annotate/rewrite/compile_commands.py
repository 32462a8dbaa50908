"""The tree's compile_commands.json, as CMake, Meson and Bear write it."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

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
        return [
            CompileCommand(
                directory := path.parent / entry["directory"],
                (directory / entry["file"]).resolve(),
                tuple(entry.get("arguments") or shlex.split(entry["command"])),
            )
            for entry in json.loads(path.read_bytes())
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise AvxkitError(
            f"{path} is not a compilation database ({error!r}). Have the build write it again."
        ) from None
