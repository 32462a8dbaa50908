"""What to change: call sites and the patch that marks them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from avxprof import Profile

__all__ = ["diff"]


def diff(
    source_dir: str | os.PathLike[str],
    *,
    calls: str | Iterable[str] = (),
    profile: "Profile | str | os.PathLike[str] | None" = None,
) -> bytes:
    """The patch that `annotate` prints for these function names and this profile, or its path.

    It changes no file, and is empty if there is nothing to wrap. Bad input raises AvxkitError.
    """
    from annotate.plan import Selection, plan_source, typed_names
    from avxkit.console.errors import AvxkitError, reporting_os_errors

    if not isinstance(source_dir, str | os.PathLike):
        raise AvxkitError(f"source_dir is {source_dir!r}. Give a folder's path.")
    names = list(calls) if isinstance(calls, Iterable) and not isinstance(calls, str) else [calls]
    if not all(isinstance(name, str) for name in names):
        raise AvxkitError(f"calls is {calls!r}. Give a function's name, or a list of them.")
    with reporting_os_errors():
        if profile is not None:
            from avxprof import Profile
            from avxprof.importing.load import load, with_kept_clocks

            loaded = load(profile) if isinstance(profile, str | os.PathLike) else profile
            if not isinstance(loaded, Profile):
                raise AvxkitError(f"profile is {profile!r}. Give a Profile, or the path of one.")
            profile = with_kept_clocks(loaded)
        selection = Selection(typed_names(names), profile=profile)
        patch = plan_source(Path(os.fsdecode(source_dir)), selection).patch
    return patch.diff() if patch else b""
