"""Files that a package ships once for each kind of CPU, and chooses among when it runs."""

import glob
import os
import re
from collections.abc import Sequence

from avxscan.model import grouped

_NAMES_BY_LEVEL = {
    2: r"x86[-_]64[-_]v2|sse|s?sse3|sse4[._]?[12]?|nehalem|p?clmul|sha_?ni",
    3: r"x86[-_]64[-_]v3|avx2?|fma3?|bmi2(?:_adx)?|sandybridge|haswell|alderlake",
    4: r"x86[-_]64[-_]v4|avx512[a-z]*(?:_spr)?|skylakex|icelake|sapphirerapids",
}
_BASELINE_NAMES = r"x86[-_]64(?:[-_]v1)?|x64|sse2|generic|baseline|basic|default|def|noavx"
_BASELINE_NAMES += r"|portable|scalar|fallback"
_GROUPS = "|".join(f"(?P<v{level}>{names})" for level, names in _NAMES_BY_LEVEL.items())
_CPU_NAME = re.compile(rf"[-_./](?:{_GROUPS}|{_BASELINE_NAMES})(?![a-z0-9])", re.IGNORECASE)


def variant_levels(paths: Sequence[str]) -> dict[str, int]:
    """The level in the path of each file that has a twin for older CPUs, as `fast_avx2.so` has in
    `fast.so`. The twin counts whether or not it was scanned."""
    folders = {glob.escape(os.path.dirname(path)) for path in paths if _level(path) > 1}
    beside = (path for folder in folders for path in glob.glob(os.path.join(folder, "*")))
    levels = {path: _level(path) for path in (*paths, *beside)}
    twins = grouped(sorted(levels, key=levels.__getitem__), _without_cpu_name).values()
    return {p: levels[p] for oldest, *others in twins for p in others if levels[p] > levels[oldest]}


def _without_cpu_name(path: str) -> str:
    return os.path.dirname(os.path.dirname(path)) + _CPU_NAME.sub("", _end(path))


def _end(path: str) -> str:
    """The file's name and its folder's."""
    folder, name = os.path.split(path)
    return f"/{os.path.basename(folder)}/{name}"


def _level(path: str) -> int:
    names = _CPU_NAME.finditer(_end(path))
    return max((int(name.lastgroup[1]) for name in names if name.lastgroup), default=1)
