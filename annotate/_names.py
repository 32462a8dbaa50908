"""Function names as a call in the source spells them."""

import re
from collections.abc import Iterable

from avxscan._errors import AvxkitError
from avxscan._native import source_name, without_brackets

__all__ = ["source_name", "typed_names"]


def typed_names(values: Iterable[str]) -> tuple[str, ...]:
    """Each value may list several, with commas. A pasted `f<int>(int, int)` means `f`."""
    names = tuple(name.strip() for value in values for name in without_brackets(value).split(","))
    for name in names:
        if not re.fullmatch(r"(::)?([\w$]+::)*(?!\d)[\w$]+", name):
            raise AvxkitError(f"{name!r} is not a function's name, like SSL_write or ns::f.")
    return names
