"""Takes out of the code what would derail the parser. No byte moves."""

import re

from annotate.rewrite.macros import WORD, Macros
from annotate.rewrite.source import any_word

_PARENTHESES = rb"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_ANNOTATION = re.compile(any_word([b"__attribute__", b"_Pragma"]) + rb"\s*" + _PARENTHESES)
_BETWEEN_STRINGS = re.compile(rb'" *[A-Za-z]\w* *(?=")')
_VA_ARG_TYPE = re.compile(rb"(va_arg\s*\([^(),]*,)([^()]+)")
# As in `container_of(p, struct item, link)`.
_TAG_IN_ARGUMENT = re.compile(rb"(?:struct|union)(?=\s+\w+\s*,)")
# `class EXPORT Widget {` would be read as a function. But `struct STAT s{};` is a variable.
_CLASS_MACRO = re.compile(
    rb"(class\s+|struct\s+(?=\w*(?:API|EXPORT)))([A-Z][A-Z0-9_]+(?:\([^()]*\))?)"
    rb"(?=\s+(?!final\b)\w+\s*(?:final\s*)?[:{])"
)
_POINTER_TO_MEMBER = re.compile(rb"->\*|\.(?<!\d\.)\*")


def simplified(code: bytes, macros: Macros) -> bytes:
    """Attributes and pragmas are blanked, as are macros for them or for part of a string.

    A macro that opens a statement becomes `while`, or `if` where that does not fit.
    """
    for pattern in (_ANNOTATION, _TAG_IN_ARGUMENT):
        code = pattern.sub(lambda match: b" " * len(match[0]), code)
    code = _CLASS_MACRO.sub(lambda match: match[1].ljust(len(match[0])), code)
    code = _BETWEEN_STRINGS.sub(lambda match: b'"'.ljust(len(match[0])), code)
    code = _VA_ARG_TYPE.sub(lambda match: match[1] + b"0".ljust(len(match[2])), code)
    code = _POINTER_TO_MEMBER.sub(lambda match: b"%".ljust(len(match[0])), code)
    words = {word for word in set(WORD.findall(code)) if word in macros}
    code = _replace(code, words & macros.decorations, rb"(?!\s*\()", [b""])
    heads = {word for word in words & macros.statement_heads if len(word) >= len(b"if")}
    return _replace(code, heads, rb"(?=\s*\()", [b"while", b"if"])


def _replace(code: bytes, names: set[bytes], lookahead: bytes, options: list[bytes]) -> bytes:
    """Replace each name with the first option that fits, padded to its length."""

    def padded(match: re.Match[bytes]) -> bytes:
        return next(text for text in options if len(text) <= len(match[0])).ljust(len(match[0]))

    return re.sub(any_word(names) + lookahead, padded, code) if names else code
