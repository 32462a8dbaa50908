"""CPU features as users name them, and the x86-64 levels that bring them in."""

from avxkit.binary.native import FEATURES
from avxkit.console.errors import AvxkitError

WIDTHS = frozenset({"ymm", "zmm"})

# Besides avx*, these exist only in VEX or EVEX encodings on vector registers (Intel SDM, vol. 2).
_NEED_AVX = ("avx", "fma", "f16c", "vaes", "vpclmulqdq", "xop")
_FAMILY_PREFIXES = {
    "avx": _NEED_AVX,
    "avx512": ("avx512", "avx10"),
    "avx512f": ("avx512", "avx10"),
    "avx10": ("avx10",),
    "apx": ("apx",),
    "amx": ("amx",),
    "sse4": ("sse4_",),
}
# Where compilers and /proc/cpuinfo disagree.
_COMPILER_NAMES = {"sse3": "pni", "lzcnt": "abm", "bmi": "bmi1", "sha": "sha_ni", "rdrnd": "rdrand"}


def squash(word: str) -> str:
    """AVX-512_VNNI, avx512vnni and avx512_vnni are one name."""
    return word.lower().replace("-", "").replace("_", "").replace(".", "")


_BY_SPELLING = {squash(name): name for name in (*FEATURES, *WIDTHS)} | _COMPILER_NAMES


def above_level(level: int) -> frozenset[str]:
    """The features that x86-64-v<level> lacks. Some, such as aes, are in no level."""
    return frozenset(name for name, since in FEATURES.items() if since is None or since > level)


def in_level(level: int) -> frozenset[str]:
    return frozenset(FEATURES) - above_level(level)


def is_compiled_in(name: str | None, level: str | None) -> bool:
    """Whether a feature or width is part of a level, which is spelled as in `x86-64-v3`."""
    since = {"ymm": 3, "zmm": 4}.get(name or "") or FEATURES.get(name or "")
    return bool(since and level and since <= int(level[-1]))


def family(word: str) -> frozenset[str]:
    """The members of the family that `word` names, or none."""
    prefixes = _FAMILY_PREFIXES.get(squash(word), ())
    return frozenset(name for name in FEATURES if name.startswith(prefixes))


def feature(word: str) -> frozenset[str]:
    """The one feature or register width that `word` names, or none."""
    return frozenset([name] if (name := _BY_SPELLING.get(squash(word))) else [])


def unknown_feature(word: str) -> AvxkitError:
    import difflib

    known = sorted({*FEATURES, *WIDTHS, *_FAMILY_PREFIXES})
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return AvxkitError(f"unknown feature {word!r}. Did you mean {close[0]}?")
    return AvxkitError(f"unknown feature {word!r}. Choose from: {', '.join(known)}.")
