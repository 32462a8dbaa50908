"""Files that include a marked file inside a function, class or namespace.

avxsched.h cannot be opened there, so such a host includes it first.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from annotate.rewrite.source import Source
from annotate.rewrite.tree import SourceTree

_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*["<](?:\.\.?/)*([^">\n]+)')
_BRACE = re.compile(rb'extern\s*" *"\s*\{|[{}]')


def hosts_of(tree: SourceTree, paths: Iterable[str]) -> dict[str, int]:
    """Each host, with the offset of its first such #include, direct or not."""
    hosts: dict[str, int] = {}
    for path, offset in inclusions(tree, paths):
        if _is_inside_braces(tree.source(path), offset):
            hosts[path] = min(offset, hosts.get(path, offset))
    return hosts


def inclusions(tree: SourceTree, paths: Iterable[str]) -> Iterator[tuple[str, int]]:
    """The file and offset of each #include that leads to one of `paths`, directly or not."""
    pending = list(paths)
    includes = defaultdict(list)
    for path, data in tree.contents.items() if pending else ():
        for include in _INCLUDE.finditer(data):
            name = include[1].decode(errors="surrogateescape")
            includes[posixpath.basename(name)].append((name, path, include.start()))
    seen = set(pending)
    while pending:
        included = pending.pop()
        for name, path, offset in includes[posixpath.basename(included)]:
            if not f"/{included}".endswith(f"/{name}") or tree.obstacle(path):
                continue
            yield path, offset
            if path not in seen:
                seen.add(path)
                pending.append(path)


def _is_inside_braces(source: Source, offset: int) -> bool:
    """Those of `extern "C"` do not count."""
    opened: list[bytes] = []
    for brace in _BRACE.finditer(source.code, 0, offset):
        if brace[0] != b"}":
            opened.append(brace[0])
        elif opened:
            opened.pop()
    return b"{" in opened and source.directive_at(offset) is not None
