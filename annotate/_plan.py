"""From what the user asked for to a patch, and the reasons for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from annotate._rewrite import Patch, SourceTree, Target, plan_marks
from avxscan._errors import AvxkitError
from avxscan._sysroot import HOST, Sysroot

if TYPE_CHECKING:
    from annotate._site import Site, Sites
    from avxprof import Profile


@dataclass(frozen=True)
class Wishes:
    calls: tuple[str, ...] = ()
    skips: tuple[str, ...] = ()
    profile: "Profile | None" = None
    sysroot: Sysroot = HOST

    @property
    def skipped(self) -> set[str]:
        return {Target(name).name for name in self.skips}

    @property
    def named(self) -> tuple[Target, ...]:
        targets = map(Target, dict.fromkeys(self.calls))
        return tuple(target for target in targets if target.name not in self.skipped)


@dataclass(frozen=True)
class Plan:
    named: tuple[Target, ...]
    """The functions whose every call is wrapped."""
    sites: "Sites | None"
    patch: Patch | None
    """None if there is no source."""
    macros: frozenset[str] = frozenset()
    """Those of `named` that have no symbol, being macros of the tree."""

    @property
    def chosen(self) -> "tuple[Site, ...]":
        return self.sites.chosen if self.sites else ()

    @property
    def symbols(self) -> list[str]:
        """The calls that can be marked with no source, if they go to a shared library."""
        settled = {site.callee for site in self.chosen} | self.macros
        unmatched = self.patch.unmatched if self.patch else ()
        named = (t.callee for t in self.named if t.name not in settled and t not in unmatched)
        return list(dict.fromkeys([*(site.symbol for site in self.chosen if site.symbol), *named]))


def plan_source(root: Path, wishes: Wishes) -> Plan:
    tree = SourceTree(root)
    if not tree.paths and wishes.profile is None:
        raise no_source(root)
    sites = _sites(tree, wishes)
    calls = (call for site in (sites.chosen if sites else ()) for call in site.calls)
    targets = [*wishes.named, *(Target(c.callee, c.path, c.line, c.column) for c in calls)]
    macros = frozenset(target.name for target in wishes.named if tree.is_macro(target.name))
    return Plan(wishes.named, sites, plan_marks(tree, targets) if tree.paths else None, macros)


def plan_binary(program: Path, wishes: Wishes) -> Plan:
    return Plan(wishes.named, _sites(program, wishes), None)


def no_source(root: Path) -> AvxkitError:
    return AvxkitError(
        f"no C or C++ source under {root.absolute()}, apart from what git ignores. "
        "Run in the source tree, or name it as SOURCE_DIR."
    )


def _sites(subject: SourceTree | Path, wishes: Wishes) -> "Sites | None":
    if wishes.profile is None:
        return None
    # Capstone takes longer to import than --call takes to finish.
    from annotate._choice.choose import choose_sites

    forced = {target.name for target in wishes.named}
    return choose_sites(
        wishes.profile, subject, forced=forced, skipped=wishes.skipped, sysroot=wishes.sysroot
    )
