"""Address look-ups in one binary, for joining call sites to the scan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from avxkit.binary import native
from avxkit.binary.debug_files import find_debug_file
from avxkit.binary.native import CallInstruction, Route
from avxkit.console.errors import AvxkitError
from avxkit.host.sysroot import HOST, Sysroot

# perf keeps 20 bytes of a build id, and older ones fill a shorter id with zeros.
_BUILD_ID_DIGITS = 40


class OtherBuild(AvxkitError):
    """The file at a recorded path is not the one that ran."""


class CodeMap:
    """One executable or shared library, kept open. Function bounds are found on first use.

    A file that cannot be read, or is damaged, raises AvxkitError.
    """

    def __init__(self, path: Path) -> None:
        self.path, reading = path, _reading(path)
        with _reading(path):
            code = native.CodeFile(path)
            self.debug_file = find_debug_file(code, str(path))
            self._code = code = code.with_debug_file(self.debug_file) if self.debug_file else code
        self.build_id = code.build_id
        self.defines = reading(code.defines)
        self.function_at = reading(code.function_at)
        self.code_between = reading(code.code_between)
        self.call_ending_at = reading(code.call_ending_at)

    @cached_property
    def imports(self) -> frozenset[str]:
        with _reading(self.path):
            return frozenset(self._code.imports())

    def route(
        self,
        call: CallInstruction,
        files: Sequence["CodeMap"],
        goal: tuple[int | None, int | None, str | None],
    ) -> Route | None:
        """How a call in this file, which is one of `files`, reaches `goal`. See `native.route`."""
        with _reading(self.path):
            return native.route([file._code for file in files], files.index(self), call, goal)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AvxkitError(f"cannot read {path}: {error.strerror}") from error
    except native.CodeFileError as error:
        raise AvxkitError(f"cannot scan {path}: {error}") from error


def open_recorded(path: str, build_id: str | None, root: Sysroot = HOST) -> CodeMap | None:
    """The file at a recorded path, or None if there is none. With no build id, any build passes."""
    if (file := root.locate(path.removesuffix(" (deleted)"))) is None:
        return None
    code = CodeMap(Path(file))
    found = (code.build_id or "")[:_BUILD_ID_DIGITS].rstrip("0")
    if build_id and build_id[:_BUILD_ID_DIGITS].rstrip("0") != found:
        raise OtherBuild(f"{file} has been rebuilt since the recording (record again)")
    return code
