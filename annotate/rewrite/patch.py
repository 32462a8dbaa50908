"""Edits to a tree's files, which can be shown as a diff or applied, all or none."""

from dataclasses import dataclass
from pathlib import Path

from annotate.rewrite.call import Call, Target
from annotate.rewrite.diff import Edit, edited, unified_diff
from annotate.rewrite.files import HEADER
from annotate.rewrite.transaction import Replacement, replace_all


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    old: bytes | None
    """None for a new file."""
    edits: tuple[Edit, ...]
    """In order. If they leave nothing, the file is removed."""

    @property
    def new(self) -> bytes | None:
        return edited(self.old or b"", self.edits) or None


@dataclass(frozen=True, slots=True)
class Patch:
    root: Path
    changes: tuple[Change, ...]
    """In an order that lets another run finish the job, wherever SIGKILL ends this one."""
    leftovers: tuple[str, ...] = ()
    """The spare files of a run that was killed."""
    wrapped: tuple[Call, ...] = ()
    already_marked: tuple[Call, ...] = ()
    refused: tuple[Call, ...] = ()
    unmatched: tuple[Target, ...] = ()
    kept: tuple[tuple[str, int], ...] = ()
    """File and line of each hand-written mark that a revert leaves."""
    kept_headers: tuple[tuple[str, str], ...] = ()
    """Each header that a revert leaves, and why."""

    def diff(self) -> bytes:
        """The user's lines come first, and the long header last."""
        shown = sorted(self.changes, key=lambda change: Path(change.path).name == HEADER)
        return b"".join(unified_diff(c.path, c.old, c.edits) for c in shown)

    def apply(self) -> None:
        replace_all([Replacement(self.root / c.path, c.old, c.new) for c in self.changes])
        for path in self.leftovers:
            (self.root / path).unlink(missing_ok=True)
