"""Address look-ups in one binary, for joining call sites to the scan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from avxkit.binary import native
from avxkit.binary.debug_files import find_debug_file
from avxkit.binary.native import CallInstruction, Function, Route
from avxkit.console.errors import AvxkitError
from avxkit.host.sysroot import HOST, Sysroot

__all__ = ["CallInstruction", "CodeMap", "Function", "OtherBuild", "open_recorded"]

# perf keeps 20 bytes of a build id, and older ones fill a shorter id with zeros.
_BUILD_ID_DIGITS = 40


class OtherBuild(AvxkitError):
    """The file at a recorded path is not the one that ran."""


class CodeMap:
    """One executable or shared library, kept open. Function bounds are found on first use.

    A file that cannot be read, or is damaged, raises AvxkitError.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            code_file = native.CodeFile(path)
            self.debug_file = find_debug_file(code_file, str(path))
            self._code_file = (
                code_file.with_debug_file(self.debug_file) if self.debug_file else code_file
            )

    @property
    def build_id(self) -> str | None:
        return self._code_file.build_id

    @cached_property
    def imports(self) -> frozenset[str]:
        with self._reading():
            return frozenset(self._code_file.imports())

    def defines(self, symbol: str) -> bool:
        with self._reading():
            return self._code_file.defines(symbol)

    def function_at(self, address: int) -> Function | None:
        with self._reading():
            return self._code_file.function_at(address)

    def code_between(self, start: int, end: int) -> bytes:
        with self._reading():
            return self._code_file.code_between(start, end)

    def call_ending_at(self, address: int) -> CallInstruction | None:
        """The call instruction whose return address is this ELF address."""
        with self._reading():
            return self._code_file.call_ending_at(address)

    def route(
        self,
        call: CallInstruction,
        files: Sequence["CodeMap"],
        goal: tuple[int | None, int | None, str | None],
    ) -> Route | None:
        """How a call in this file, which is one of `files`, reaches `goal`. See `native.route`."""
        with self._reading():
            return native.route([file._code_file for file in files], files.index(self), call, goal)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AvxkitError(f"cannot read {self.path}: {error.strerror}") from error
        except native.CodeFileError as error:
            raise AvxkitError(f"cannot scan {self.path}: {error}") from error


def open_recorded(path: str, build_id: str | None, root: Sysroot = HOST) -> CodeMap | None:
    """The file at a recorded path, or None if there is none. With no build id, any build passes."""
    if (file := root.locate(path.removesuffix(" (deleted)"))) is None:
        return None
    code = CodeMap(Path(file))
    found = (code.build_id or "")[:_BUILD_ID_DIGITS].rstrip("0")
    if build_id and build_id[:_BUILD_ID_DIGITS].rstrip("0") != found:
        raise OtherBuild(f"{file} has been rebuilt since the recording (record again)")
    return code
