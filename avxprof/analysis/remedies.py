"""What to try, cheapest first. tests/e2e/test_remedies.py runs every setting named here."""

import re
from dataclasses import dataclass

from avxprof.analysis.amounts import regroup, total
from avxprof.analysis.breakdown import FunctionPart
from avxprof.analysis.event_meanings import highest_license
from avxprof.analysis.findings import Findings
from avxprof.profile.model import CodeClass, file_name


@dataclass(frozen=True)
class Remedy:
    action: str
    """To type as it stands."""
    effect: str


@dataclass(frozen=True)
class _Rule:
    code_class: CodeClass
    pattern: str
    """Matches the start of the file's name or, for a statically linked copy, the function's."""
    remedy: Remedy


_OPENSSL = r"libcrypto[-.]|ChaCha20_|poly1305_blocks_|ossl_|rsaz_"
_RULES = (
    _Rule(
        "zmm",
        _OPENSSL,
        Remedy(
            "OPENSSL_ia32cap=':~0x80210000'",
            "In the environment, this makes OpenSSL use AVX2 in place of AVX-512.",
        ),
    ),
    _Rule(
        "ymm",
        _OPENSSL,
        Remedy(
            "OPENSSL_ia32cap='~0x1000000000000000:~0x80210020'",
            "In the environment, this makes OpenSSL use SSE in place of AVX2 and AVX-512.",
        ),
    ),
    _Rule(
        "zmm",
        r"libc[-.]|__w?mem\w+_avx512",
        Remedy(
            "GLIBC_TUNABLES=glibc.cpu.hwcaps=Prefer_No_AVX512",
            "In the environment, this makes glibc copy and fill memory with 256-bit code.",
        ),
    ),
    _Rule(
        "zmm",
        r"libopenblas|\w+_(SKYLAKEX|COOPERLAKE|SAPPHIRERAPIDS)$",
        Remedy(
            "OPENBLAS_CORETYPE=Haswell",
            "In the environment, this makes OpenBLAS use AVX2 in place of AVX-512.",
        ),
    ),
    _Rule(
        "zmm",
        "",
        Remedy(
            "-mprefer-vector-width=256",
            "Rebuilt with this flag, loops that gcc or clang vectorized use 256 bits. "
            "Intrinsics and assembly stay as they are.",
        ),
    ),
)
_CONTAIN = Remedy(
    "annotate",
    "To keep the wide code, this proposes calls to mark, so that avxsched runs them on a few "
    "cores, and estimates whether that pays.",
)

# A remedy for less of the culprits' weight than this is a distraction.
_LEAST_SHARE = 0.05


def remedies(findings: Findings) -> list[Remedy]:
    """For the code that can lower a license. Light 256-bit code needs none."""
    costly = {code: a for code, a in findings.culprits.items() if highest_license(*code)}
    if not costly:
        return []
    whole = total(costly.values())
    covered = regroup((remedy, a) for code, a in costly.items() if (remedy := _remedy_for(code)))
    return [*(r for r, a in covered.items() if a.share_of(whole) >= _LEAST_SHARE), _CONTAIN]


def _remedy_for(code: FunctionPart) -> Remedy | None:
    """By the function's class: the ymm part of a zmm function goes when the function does."""
    names = (file_name(code.function), code.function.name)
    for rule in _RULES:
        matches = any(re.match(rule.pattern, name) for name in names)
        if matches and rule.code_class == code.function.code_class:
            return rule.remedy
    return None
