"""Finds the globs that match a name, without trying them all."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

_WILDCARD = re.compile(r"\[!?\]?[^\]]*\]|[*?]")
_KEY_LENGTH = 8
_FEW = 8


class Globs:
    """Each glob is filed under a few of its plain characters, which a matching name must hold."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._all = dict.fromkeys(globs)
        self._by_key: defaultdict[str, list[str]] = defaultdict(list)
        self._patterns = [glob for glob in self._all if _WILDCARD.search(glob)]
        for glob in self._patterns:
            pieces = _WILDCARD.split(glob)
            length = min(_KEY_LENGTH, max(map(len, pieces)))
            keys = (key for piece in pieces for key in _substrings(piece, length))
            self._by_key[min(keys, key=lambda key: len(self._by_key.get(key, ())))].append(glob)
        self._lengths = set(map(len, self._by_key))

    def matching(self, names: Iterable[str | None]) -> set[str]:
        found = set()
        for name in set(filter(None, names)):
            # Equality too, since operator[] is not meant as a pattern.
            if name in self._all:
                found.add(name)
            found.update(glob for glob in self._candidates(name) if fnmatchcase(name, glob))
        return found

    def _candidates(self, name: str) -> Iterable[str]:
        if len(self._patterns) <= _FEW:
            return self._patterns
        keys = (key for length in self._lengths for key in _substrings(name, length))
        return (glob for key in self._by_key.keys() & keys for glob in self._by_key[key])


def _substrings(text: str, length: int) -> list[str]:
    return [text[start : start + length] for start in range(len(text) - length + 1)]
