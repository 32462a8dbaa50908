"""The two ways to check a patch. Each gives the first fault that it finds, or None."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from annotate.rewrite import Patch
from annotate.rewrite.compile_commands import FOLDER_FLAGS, NAME, CompileCommand
from annotate.rewrite.includers import inclusions
from annotate.verify.tokens import difference
from annotate.verify.tree_copy import TreeCopy
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import tell
from avxkit.host.tether import run_tethered

_WARNING = re.compile(r"^(.*?):(\d+):(?:\d+:)? warning: (.*)", re.MULTILINE)
_FUSED = re.compile(r"^\s*vfn?m(?:add|sub)", re.MULTILINE)
_COLOR = re.compile(r"\x1b\[[\d;]*[mK]")
_PATH_ARGUMENT = re.compile(rf"({'|'.join(FOLDER_FLAGS)}|-include|(?!-))(.+)")
_OUTPUT_FLAGS = ("-o", "-MF", "-MT", "-MQ", "-MJ", "--serialize-diagnostics")
_WRITES_FILES = re.compile(r"-(?:c|MM?D|MP|save-temps.*|Wp,-MM?D,.*)")
# With its guard defined, avxsched.h leaves the marks in the text. Lines and times differ anyway.
_PREPROCESS = ("-E", "-P", "-w", "-DAVXSCHED_H", "-D__LINE__=0", '-D__TIME__=""', '-D__DATE__=""')
_SHOWN_LINES = 15


@dataclass(frozen=True)
class _Run:
    status: int
    stdout: str
    stderr: str

    @property
    def warnings(self) -> Counter[tuple[str, str]]:
        """By file and text, since lines move. A mark may repeat one on its line."""
        found = set(_WARNING.findall(self.stdout + self.stderr))
        return Counter((path, text) for path, _, text in found)

    def fault_since(self, before: "_Run", subject: str) -> str | None:
        if self.status:
            error = re.search(r"\berror: (.*)", self.stderr + self.stdout)
            return f"{subject} fails: {error[1] if error else f'exit status {self.status}'}"
        return next((f"a new warning: {text}" for _, text in self.warnings - before.warnings), None)


def _ending(output: str) -> str:
    return "\n".join(output.splitlines()[-_SHOWN_LINES:])


def _run(command: Sequence[str], folder: Path) -> _Run:
    environment = os.environ | {"LC_MESSAGES": "C", "LANGUAGE": "C"}
    with TemporaryFile() as stdout, TemporaryFile() as stderr:
        status, _ = run_tethered(command, environment, stdout, stderr, folder)
        return _Run(status, _text_of(stdout), _text_of(stderr))


def _text_of(output: IO[bytes]) -> str:
    output.seek(0)
    return _COLOR.sub("", os.fsdecode(output.read()))


class BuildCheck:
    """The command must still succeed, with no new warning, and print what it did."""

    def __init__(self, copy: TreeCopy, command: str) -> None:
        self.compiled: set[str] = set()
        self._copy = copy
        self._command = ("sh", "-c", copy.moved(command))
        tell(f"Running `{command}` in a copy of the tree, without the marks and with them.")
        self._before = self._build(None)
        if self._before.status:
            output = self._before.stdout + self._before.stderr
            raise AvxkitError(
                f"`{command}` fails without the marks, with status {self._before.status}, so it "
                f"cannot check them. Its output ends:\n{_ending(output)}"
            )

    def fault(self, patch: Patch) -> str | None:
        after = self._build(patch)
        self.compiled |= set(filter(self._copy.was_read, {call.path for call in patch.wrapped}))
        if fault := after.fault_since(self._before, "the command"):
            return fault
        printed = _printed(after)
        if printed == _printed(self._before) or self._steady_output in (None, printed):
            return None
        return "the command prints something else"

    @cached_property
    def _steady_output(self) -> list[str] | None:
        """None if it differs from run to run. The first run does not count: it may build more."""
        one, other = self._build(None), self._build(None)
        has_line_numbers = _WARNING.search(one.stdout)
        return _printed(one) if _printed(one) == _printed(other) and not has_line_numbers else None

    def _build(self, patch: Patch | None) -> _Run:
        self._copy.show(patch)
        return _run(self._command, self._copy.root)


def _printed(run: _Run) -> list[str]:
    """In any order, as a parallel build's lines come."""
    return sorted(run.stdout.splitlines())


def _fusion_fault(before: str, after: str) -> str | None:
    was, now = (len(_FUSED.findall(assembly)) for assembly in (before, after))
    return None if was == now else f"the compiler fuses {now} multiplications in place of {was}"


class CompilerCheck:
    """Each file must still compile with no new warning, to the same tokens but for the marks."""

    def __init__(self, copy: TreeCopy, entries: Sequence[CompileCommand]) -> None:
        self._copy = copy
        self._reads: dict[CompileCommand, set[str]] = {}
        """The marked files that each entry compiles."""
        for path in dict.fromkeys(call.path for call in copy.whole.wrapped):
            users = {path, *(user for user, _ in inclusions(copy.tree, [path]))}
            files = {copy.tree.root / user for user in users}
            for entry in (entry for entry in entries if entry.file in files):
                self._reads.setdefault(entry, set()).add(path)
        if not self._reads:
            raise AvxkitError(
                f"{NAME} compiles none of the files to be marked. Have the build write it again, "
                "or give the build's command, as in --verify 'make check'."
            )
        self.compiled = set[str]().union(*self._reads.values())
        tell("Compiling the files to be marked, without the marks and with them.")
        self._before = dict(self._compile_all(list(self._reads)))
        for entry, (compiled, _) in self._before.items():
            if compiled.status:
                raise AvxkitError(
                    f"{entry.file} does not compile without the marks, so they cannot be checked. "
                    f"The compiler's output ends:\n{_ending(compiled.stderr)}"
                )
        self._faults: dict[object, str | None] = {}

    def fault(self, patch: Patch) -> str | None:
        self._copy.show(patch)
        states = {
            entry: (entry, *(call for call in patch.wrapped if call.path in paths))
            for entry, paths in self._reads.items()
        }
        untried = [e for e, state in states.items() if state[1:] and state not in self._faults]
        for entry, (compiled, preprocessed) in self._compile_all(untried):
            compiled_before, preprocessed_before = self._before[entry]
            fault = compiled.fault_since(compiled_before, f"compiling {entry.file.name}")
            self._faults[states[entry]] = (
                fault
                or difference(preprocessed_before, preprocessed)
                or _fusion_fault(compiled_before.stdout, compiled.stdout)
            )
        return next(filter(None, map(self._faults.get, states.values())), None)

    def _compile_all(
        self, entries: Sequence[CompileCommand]
    ) -> Iterator[tuple[CompileCommand, tuple[_Run, str]]]:
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            yield from zip(entries, pool.map(self._compile, entries), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile(self, entry: CompileCommand) -> tuple[_Run, str]:
        """What the compiler said, with its assembly, and the preprocessed text."""
        compiler, *words = entry.arguments
        command, rest = [compiler], iter(words)
        for word in rest:
            if word in _OUTPUT_FLAGS:
                next(rest, None)
            elif not (word.startswith(_OUTPUT_FLAGS) or _WRITES_FILES.fullmatch(word)):
                command.append(self._in_copy(word, entry.directory))
        folder = Path(self._copy.moved(str(entry.directory.resolve())))
        compiled = _run([*command, "-S", "-g0", "-o", "-"], folder)
        return compiled, _run([*command, *_PREPROCESS], folder).stdout

    def _in_copy(self, word: str, directory: Path) -> str:
        """A build folder beside the tree names it by relative paths."""
        parts = _PATH_ARGUMENT.fullmatch(word)
        if parts and os.path.exists(path := directory / parts[2]):
            moved = self._copy.moved(real := os.path.realpath(path))
            return parts[1] + moved if moved != real else word
        return word
