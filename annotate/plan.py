"""From what the user asked for to a patch, and the reasons for it."""

import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from annotate.languages import Language, language_of_folder, language_of_wide_code
from annotate.rewrite import Patch, SourceTree, Target, plan_marks
from avxkit.binary.native import without_brackets
from avxkit.console.errors import AvxkitError
from avxkit.host.frequencies import Frequencies
from avxkit.host.sysroot import HOST, Sysroot
from avxprof.profile.model import Profile

if TYPE_CHECKING:
    from annotate.cost import Estimate
    from annotate.sites.choose import Sites
    from annotate.sites.stacks import Decision


@dataclass(frozen=True)
class Selection:
    calls: tuple[str, ...] = ()
    skips: tuple[str, ...] = ()
    profile: Profile | None = None
    sysroot: Sysroot = HOST
    ghz: Frequencies | None = None
    pair_seconds: float | None = None

    @property
    def skipped(self) -> set[str]:
        return {Target(name).name for name in self.skips}

    @property
    def named(self) -> tuple[Target, ...]:
        """The functions whose every call is wrapped."""
        targets = map(Target, dict.fromkeys(self.calls))
        return tuple(target for target in targets if target.name not in self.skipped)


class Plan:
    """The calls to mark in a source tree, or else in one program."""

    patch: Patch | None = None
    """None if there is no source."""
    internal: Set[str] = frozenset()
    """The named functions that the tree defines, so that `avxsched run --wrap` may not see them."""
    unchecked: Sequence[str] | None = None
    """The marked files that --verify never compiled. None without --verify."""
    all_dropped = False
    """--verify left no call to wrap."""
    language: Language | None = None
    """That of the program, if there is nothing to patch because it is not C or C++."""

    def __init__(self, subject: SourceTree | Path, selection: Selection) -> None:
        self.selection = selection
        self.sites = _sites(subject, selection)
        self.chosen = self.sites.chosen if self.sites else ()

    @cached_property
    def estimates(self) -> "list[Estimate]":
        if self.sites is None:
            return []
        from annotate.cost import estimates

        return estimates(self.sites, self.selection.pair_seconds)

    @property
    def symbols(self) -> list[str]:
        """The calls that can be marked with no source, if they go to a shared library."""
        settled = {site.callee for site in self.chosen} | self.internal
        unmatched = self.patch.unmatched if self.patch else ()
        targets = (target for target in self.selection.named if target not in unmatched)
        named = (target.callee for target in targets if target.name not in settled)
        return list(dict.fromkeys([*(site.symbol for site in self.chosen if site.symbol), *named]))


def plan_source(root: Path, selection: Selection, build: str | None = None) -> Plan:
    """`build` is the command of --verify, which is empty for compile_commands.json."""
    tree = SourceTree(root)
    if not tree.paths and (selection.profile is None or build is not None):
        raise no_source(root)
    plan = Plan(tree, selection)
    sites, dropped = plan.sites, None
    tree.symbols.update(sites.symbols if sites else {})
    calls = (call for site in plan.chosen for call in site.calls)
    targets = [*selection.named, *(Target(call.callee, call.place) for call in calls)]
    names = (target.name for target in selection.named)
    plan.internal = {name for name in names if name.encode() in tree.macros or tree.defines(name)}
    if build is not None:
        from annotate.verify import verify

        dropped, plan.unchecked = verify(tree, targets, build)
    plan.patch = patch = plan_marks(tree, targets, dropped) if tree.paths else None
    plan.all_dropped = bool(dropped and patch and not patch.wrapped)
    if sites and not (patch and (selection.named or any(site.calls for site in sites.sites))):
        plan.language = language_of_wide_code(sites.profile)
    if not (patch or plan.language):
        plan.language = language_of_folder(tree.root)
    return plan


def no_source(root: Path, language: Language | None = None) -> AvxkitError:
    if language := language or language_of_folder(root):
        return AvxkitError(language.advice)
    return AvxkitError(
        f"no C or C++ source under {root.absolute()}, apart from what git ignores. "
        "Run in the source tree, or name it as SOURCE_DIR."
    )


def _sites(subject: SourceTree | Path, selection: Selection) -> "Sites | None":
    if selection.profile is None:
        return None
    # These take longer to import than --call takes to finish.
    from annotate.cost import leave_out_gainless
    from annotate.sites.choose import Sites

    forced = {target.name for target in selection.named}
    ruled: dict[str | None, Decision] = dict.fromkeys(forced, "wrap")
    ruled |= dict.fromkeys(selection.skipped, "skipped")
    sites = Sites(selection.profile, subject, selection.sysroot, selection.ghz, ruled)
    leave_out_gainless(sites, selection.pair_seconds, forced)
    return sites


def typed_names(values: Iterable[str]) -> tuple[str, ...]:
    """Each value may list several, with commas. A pasted `f<int>(int, int)` means `f`."""
    names = tuple(name.strip() for value in values for name in without_brackets(value).split(","))
    for name in names:
        if not re.fullmatch(r"(::)?([\w$]+::)*(?!\d)[\w$]+", name):
            raise AvxkitError(f"{name!r} is not a function's name, like SSL_write or ns::f.")
    return names
