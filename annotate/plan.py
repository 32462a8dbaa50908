"""From what the user asked for to a patch, and the reasons for it."""

import re
from collections.abc import Iterable, Sequence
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
    from annotate.sites.model import Decision, Site, Sites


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


@dataclass(frozen=True)
class Plan:
    selection: Selection
    sites: "Sites | None"
    patch: Patch | None
    """None if there is no source."""
    internal: frozenset[str] = frozenset()
    """The named functions that the tree defines, so that `avxsched run --wrap` may not see them."""
    unchecked: Sequence[str] | None = None
    """The marked files that --verify never compiled. None without --verify."""
    all_dropped: bool = False
    """--verify left no call to wrap."""
    language: Language | None = None
    """That of the program, if there is nothing to patch because it is not C or C++."""

    @property
    def chosen(self) -> "tuple[Site, ...]":
        return self.sites.chosen if self.sites else ()

    @cached_property
    def estimates(self) -> "list[Estimate]":
        if self.sites is None:
            return []
        from annotate.cost import estimates

        return list(estimates(self.sites, self.selection.pair_seconds))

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
    sites = _sites(tree, selection)
    tree.symbols.update(sites.symbols if sites else {})
    calls = (call for site in (sites.chosen if sites else ()) for call in site.calls)
    targets = [*selection.named, *(Target(call.callee, call.place) for call in calls)]
    names = (target.name for target in selection.named)
    internal = {name for name in names if name.encode() in tree.macros or tree.defines(name)}
    dropped = unchecked = language = None
    if build is not None:
        from annotate.verify.checks import verify

        dropped, unchecked = verify(tree, targets, build)
    patch = plan_marks(tree, targets, dropped) if tree.paths else None
    is_matched = patch and (selection.named or (sites and any(site.calls for site in sites.sites)))
    if sites and not is_matched:
        language = language_of_wide_code(sites.profile)
    language = language or (None if patch else language_of_folder(tree.root))
    all_dropped = bool(dropped and patch and not patch.wrapped)
    return Plan(selection, sites, patch, frozenset(internal), unchecked, all_dropped, language)


def plan_binary(program: Path, selection: Selection) -> Plan:
    return Plan(selection, _sites(program, selection), None)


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
    # Capstone takes longer to import than --call takes to finish.
    from annotate.cost import without_gainless
    from annotate.sites.choose import SiteChooser

    forced = {target.name for target in selection.named}
    ruled: dict[str | None, Decision] = dict.fromkeys(forced, "wrap")
    ruled |= dict.fromkeys(selection.skipped, "skipped")
    sites = SiteChooser(selection.profile, subject, selection.sysroot).sites(ruled, selection.ghz)
    return without_gainless(sites, selection.pair_seconds, forced)


def typed_names(values: Iterable[str]) -> tuple[str, ...]:
    """Each value may list several, with commas. A pasted `f<int>(int, int)` means `f`."""
    names = tuple(name.strip() for value in values for name in without_brackets(value).split(","))
    for name in names:
        if not re.fullmatch(r"(::)?([\w$]+::)*(?!\d)[\w$]+", name):
            raise AvxkitError(f"{name!r} is not a function's name, like SSL_write or ns::f.")
    return names
