"""--verify: has the compiler, or the user's build, check a patch in a copy of the tree."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from annotate.rewrite import Call, Patch, SourceTree, Target, plan_marks
from annotate.rewrite.compiler import DATABASE, FOLDER_FLAGS, CompileCommand, read_compile_commands
from annotate.rewrite.header import inclusions
from annotate.rewrite.marks import blanked, expression_marks
from annotate.rewrite.source import Source, is_one_call, outline
from annotate.tree_copy import TreeCopy
from avxkit.console.errors import AvxkitError
from avxkit.console.scratch import temporary_folder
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
_LINE_MARK = r"\bwith(?:out)?_avx\(\);"
_LITERAL = r"""R"([^\s(]*)\(.*?\)\1"|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_TOKEN = re.compile(rf"{_LITERAL}|(?P<mark>{_LINE_MARK})|\w+|\S", re.DOTALL)
_INSIDE_STATEMENT = re.compile(rb"[^;{}:\s]\s*" + _LINE_MARK.encode())
_SHOWN_LINES, _SHOWN_LETTERS = 15, 60


def verify(
    tree: SourceTree, targets: Sequence[Target], command: str
) -> tuple[dict[Call, str], list[str]]:
    """The calls that fail, each with the reason, and the marked files that were never compiled.

    With an empty `command`, go by compile_commands.json.
    """
    whole = plan_marks(tree, targets)
    entries = [] if command else read_compile_commands(tree.root)
    if entries is None:
        raise AvxkitError(
            f"--verify found no {DATABASE} in {tree.root} or a folder directly below it. Have the "
            "build write one, or give the build's command, as in --verify 'make check'."
        )
    if not whole.wrapped:
        return {}, []
    with temporary_folder() as scratch:
        copy = TreeCopy(tree, whole, scratch.resolve())
        check = BuildCheck(copy, command) if command else CompilerCheck(copy, entries)
        passed: list[Call] = []
        dropped, pending = {}, [whole.wrapped]
        # Halve each group that fails. The calls that are left have passed together.
        while pending:
            group = pending.pop()
            others = dict.fromkeys({*whole.wrapped} - {*passed, *group}, "left out")
            if not (fault := check.fault(plan_marks(tree, targets, others))):
                passed += group
            elif len(group) == 1:
                dropped[group[0]] = f"--verify dropped it: {fault}"
            else:
                pending += [group[len(group) // 2 :], group[: len(group) // 2]]
    marked = dict.fromkeys(call.path for call in passed)
    if marked and check.compiled.isdisjoint(marked):
        raise AvxkitError(
            f"`{command}` compiled none of the marked files in the copy of the tree, so it "
            "checks nothing. Give a command that builds them inside the tree."
        )
    return dropped, [path for path in marked if path not in check.compiled]


class _Run(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def warnings(self) -> Counter[tuple[str, str]]:
        """By file and text, since lines move. A mark may repeat one on its line."""
        found = set(_WARNING.findall(self.stdout + self.stderr))
        return Counter((path, text) for path, _, text in found)

    @property
    def printed(self) -> list[str]:
        """In any order, as a parallel build's lines come."""
        return sorted(self.stdout.splitlines())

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
        stdout.seek(0)
        stderr.seek(0)
        return _Run(status, *(_COLOR.sub("", os.fsdecode(f.read())) for f in (stdout, stderr)))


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
        if after.printed == self._before.printed or self._steady_output in (None, after.printed):
            return None
        return "the command prints something else"

    @cached_property
    def _steady_output(self) -> list[str] | None:
        """None if it differs from run to run. The first run does not count: it may build more."""
        one, other = self._build(None), self._build(None)
        has_line_numbers = _WARNING.search(one.stdout)
        return one.printed if one.printed == other.printed and not has_line_numbers else None

    def _build(self, patch: Patch | None) -> _Run:
        self._copy.show(patch)
        return _run(self._command, self._copy.root)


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
                f"{DATABASE} compiles none of the files to be marked. Have the build write it "
                "again, or give the build's command, as in --verify 'make check'."
            )
        self.compiled = set[str]().union(*self._reads.values())
        tell("Compiling the files to be marked, without the marks and with them.")
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            self._before = dict(zip(self._reads, pool.map(self._compile, self._reads), strict=True))
        for entry, (compiled, _) in self._before.items():
            if compiled.status:
                raise AvxkitError(
                    f"{entry.file} does not compile without the marks, so they cannot be checked. "
                    f"The compiler's output ends:\n{_ending(compiled.stderr)}"
                )
        self._fault_in = cache(self._compare)

    def fault(self, patch: Patch) -> str | None:
        self._copy.show(patch)
        calls = (tuple(c for c in patch.wrapped if c.path in read) for read in self._reads.values())
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            faults = list(pool.map(self._fault_in, self._reads, calls))
        return next(filter(None, faults), None)

    def _compare(self, entry: CompileCommand, wrapped: tuple[Call, ...]) -> str | None:
        """The answer holds for any patch that wraps the same calls in the entry's files."""
        if not wrapped:
            return None
        (before, old_text), (after, new_text) = self._before[entry], self._compile(entry)
        fault = after.fault_since(before, f"compiling {entry.file.name}")
        if fault := fault or _token_fault(old_text, new_text):
            return fault
        was, now = (len(_FUSED.findall(run.stdout)) for run in (before, after))
        return None if was == now else f"the compiler fuses {now} multiplications in place of {was}"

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


def _token_fault(before: str, after: str) -> str | None:
    """How two preprocessed programs differ, apart from marks that leave the grouping as it was."""
    (old, old_faults), (new, new_faults) = _without_marks(before), _without_marks(after)
    for was, now in zip_longest(old, new, fillvalue=""):
        if was != now:
            was, now = was[:_SHOWN_LETTERS], now[:_SHOWN_LETTERS]
            return f"the preprocessed program has {now} in place of {was}"
    return new_faults[-1] if len(new_faults) > len(old_faults) else None


def _without_marks(preprocessed: str) -> tuple[list[str], list[str]]:
    """The other tokens, and a line for each mark that changes how they are grouped."""
    source = Source("", os.fsencode(preprocessed))
    marks = list(expression_marks(source))
    code, text = blanked(source.code, marks), os.fsdecode(blanked(source.data, marks))
    splits = _INSIDE_STATEMENT.findall(code)
    faults = ["the marks would split the statement that it is part of"] * len(splits)
    for start, end in ((opening.end, closing.start) for opening, closing in marks):
        if not is_one_call(code[start:end]) and outline(code[start:end]).strip() != b"$":
            shown = os.fsdecode(b" ".join(source.data[start:end].split()))[:_SHOWN_LETTERS]
            faults.append(f"it expands to more than a call: {shown}")
    return [token[0] for token in _TOKEN.finditer(text) if not token["mark"]], faults
