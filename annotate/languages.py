"""Languages whose source annotate cannot patch, and what works for each instead."""

import re
from pathlib import Path
from typing import NamedTuple

from avxprof.profile.model import WIDE_CLASSES, Profile, is_program

_NARROW = "`avxprof compare --remedies -- COMMAND` measures the switches for narrower code"


class Language(NamedTuple):
    name: str
    files: str
    """A pattern for the name of a file at the top of its trees."""
    frames: str
    """A pattern for the symbol, or the library, of a function that runs under all of its code."""
    instead: str

    @property
    def advice(self) -> str:
        return f"This is {self.name}, and annotate patches only C and C++. Instead, {self.instead}."


_LANGUAGES = (
    Language(
        "Rust",
        r"Cargo\.toml|.*\.rs",
        r"_ZN.*17h[0-9a-f]{16}E(\..*)?|_R[NI]\w+(\..*)?",
        'declare `extern "C" { fn avxsched_enter_v1(); fn avxsched_leave_v1(); }`, call them '
        "around the wide code, and build with "
        f'RUSTFLAGS="-C link-arg=$(avxsched --runtime-object)". Or {_NARROW}',
    ),
    Language(
        "Go",
        r"go\.mod|.*\.go",
        r"runtime\.(goexit|main|mstart).*",
        f"{_NARROW}. Marks cannot follow a goroutine from thread to thread, so use them only in "
        "the C of a cgo call",
    ),
    Language(
        "Java",
        r"pom\.xml|build\.gradle(\.kts)?|.*\.java",
        r".*/libjvm\.so",
        f"{_NARROW}, and `avxsched run --wrap NAME` marks the calls into a native library",
    ),
)


def language_of_folder(root: Path) -> Language | None:
    names = [path.name for path in root.iterdir()]
    found = (each for each in _LANGUAGES for name in names if re.fullmatch(each.files, name))
    return next(found, None)


def language_of_wide_code(profile: Profile) -> Language | None:
    """A library in Rust or Go does not count: its callers may be C."""
    wide = (stack for stack in profile.stacks if stack.code_class in WIDE_CLASSES)
    functions = {frame.function for stack in wide for frame in stack.frames}
    words = {(f.symbol or f.name) if is_program(f.object) else f.object.path for f in functions}
    found = (each for each in _LANGUAGES for word in words if re.fullmatch(each.frames, word))
    return next(found, None)
