"""Finds a recorded call in the source tree, and tells which recorded files were built from it."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath

from annotate.rewrite import Call, SourceTree
from annotate.sites.binaries import RecordedBinaries, RecordedCall, call_flag, name_of
from annotate.sites.system_code import is_platform, is_system_header
from avxkit.binary.source_lines import Position
from avxkit.console.errors import AvxkitError
from avxprof.profile.columns import grouped
from avxprof.profile.model import Function, Object, Profile, is_program

NAMELESS_CALLEE = "the callee has no name in the binary; build with -g, or use --call"

_MARK_SYMBOL = "avxsched_enter_v1"
# How many functions may have been inlined, or have no frame, between two that have names.
_MOST_HIDDEN_CALLERS = 3
_IN_EVERY_PROGRAM = {"main", "_start", None}
# A program's source names all that it imports, but for what headers and the compiler add.
_LEAST_IMPORTS_NAMED = 0.7

Match = tuple[Sequence[Call], str]
"""The calls in the tree, and how they were found unless by DWARF. With none, what is in the way."""


class SourceMatcher:
    def __init__(self, tree: SourceTree, binaries: RecordedBinaries) -> None:
        self._binaries = binaries
        self.tree = tree
        self.calls_to = cache(lambda callee: list(tree.calls_to([callee or ""], checked=False)))
        self.has_marks = any(tree.paths_with("with_avx", "AVXSCHED_CALL"))
        self._by_file_name = grouped((os.path.basename(path), path) for path in tree.paths)

    def own_objects(self, profile: Profile) -> set[Object]:
        """The recorded files that were built from the tree."""
        files: dict[Object, dict[Function, PurePosixPath | None]] = defaultdict(dict)
        for function in {frame.function for stack in profile.stacks for frame in stack.frames}:
            if not is_platform(function.object):
                files[function.object][function] = self._file_of(function)
        built_here = {o for o in files if any(map(self._is_here, filter(None, files[o].values())))}
        # Where DWARF places no program here, this tree may be a copy of the one that was built.
        if any(map(is_program, built_here)):
            elsewhere = [o for o in files.keys() - built_here if any(files[o].values())]
            for program in filter(is_program, elsewhere):
                del files[program]

        def is_defined(function: Function) -> bool:
            """Whether the tree has a function of its name, and by DWARF a file of its file's."""
            file = files[function.object][function]
            has_file = not file or file.name in self._by_file_name
            return has_file and self._defines(name_of(function) or "")

        def share_defined(recorded: Object) -> float | None:
            named = [f for f in files[recorded] if name_of(f) not in _IN_EVERY_PROGRAM]
            return sum(map(is_defined, named)) / len(named) if named else None

        def share_named(program: Object) -> float:
            """Of its imports, for a program that its functions do not identify."""
            if not all(is_defined(f) for f in files[program] if name_of(f) == "main"):
                return 0
            binary = self._binaries.open_quietly(program)
            names = [n for n in (binary.code.imports if binary else ()) if not n.startswith("_")]
            return sum(any(self.tree.paths_with(n)) for n in names) / len(names) if names else 1

        programs, shares = set(filter(is_program, files)), {o: share_defined(o) for o in files}
        best = max((shares[program] or 0 for program in programs), default=0)
        # A name or two in common, such as `usage`, do not make another program the tree's.
        own = {o for o, part in shares.items() if part and (o not in programs or part >= best / 2)}
        if not best:
            named = {p: share_named(p) for p in programs if shares[p] is None or len(programs) == 1}
            least = max(_LEAST_IMPORTS_NAMED, 0.9 * max(named.values(), default=0))
            own |= {program for program, share in named.items() if share >= least}
        return own | built_here

    def _is_here(self, built: PurePosixPath) -> bool:
        # A relative path, as -ffile-prefix-map leaves it, tells only if the file is here.
        file = Path(os.path.realpath(self.tree.root / built))
        return file.is_relative_to(self.tree.root) and (built.is_absolute() or file.exists())

    def _file_of(self, function: Function) -> PurePosixPath | None:
        binary, address = self._binaries.open_quietly(function.object), function.address
        positions = binary.debug.positions(address) if binary and address is not None else ()
        return PurePosixPath(positions[-1].path) if positions else None

    def _defines(self, function: str) -> bool:
        calls = (c for path in self.tree.paths_with(function) for c in self.tree.calls_in(path))
        return self.tree.defines(function) or any(call.caller == function for call in calls)

    def match(self, call: RecordedCall, outer: str | None) -> Match | None:
        """None if the caller is not in the tree. `outer` is the nearest named function above."""
        if call.position is not None:
            path = self._tree_path(call, call.position)
            return self._by_position(call, call.position, path) if path else None
        if call.caller is not None:
            return self._by_names(call, call.caller)
        return self._by_callee(call, outer)

    def _tree_path(self, call: RecordedCall, position: Position) -> str | None:
        built = PurePosixPath(position.path)
        real = Path(os.path.realpath(built))
        if built.is_absolute() and real.is_relative_to(self.tree.root) and real.exists():
            inside = real.relative_to(self.tree.root).as_posix()
            return inside if inside in self.tree.contents else None
        if is_system_header(position.path):
            return None
        # A file of another project may have the same name, but hardly the same functions too.
        by_common_suffix = grouped(
            (_common_suffix(built, PurePosixPath(path)), path)
            for path in self._by_file_name.get(built.name, ())
            if any(
                c.caller == call.caller or (c.callee, c.line) == (call.callee, position.line)
                for c in self.tree.calls_in(path)
            )
        )
        _, best = max(by_common_suffix.items(), default=(0, []))
        if len(best) > 1:
            raise AvxkitError(
                f"{call.object.path} was built from {built}, which could be {' or '.join(best)}. "
                "Give the folder that holds the right one as SOURCE_DIR, or use --call."
            )
        return best[0] if best else None

    def _by_position(self, call: RecordedCall, position: Position, path: str) -> Match:
        in_file, binary = self.tree.calls_in(path), self._binaries.open(call.object)
        named = [c for c in in_file if c.callee == call.callee]
        nearby = [c for c in named if c.caller == call.caller]
        # Marks that are newer than the build have moved the lines, so that the number misleads.
        if not (binary and _MARK_SYMBOL in binary.code.imports) and any(c.marked for c in in_file):
            possible = in_file if call.is_indirect else named
            if found := [c for c in possible if c.marked and c.caller == call.caller] or nearby:
                return found, "matched by names: the file has new marks"
            return [], f"{path} has new marks; rebuild and record again"
        exact = _nearest(named, position) or (call.is_indirect and _nearest(in_file, position))
        if exact:
            return [exact], ""
        if nearby:
            return nearby, f"matched by names: line {position.line} has no such call"
        problem = f"{path}:{position.line} has no call of that name"
        if other := _nearest(in_file, position):
            return [], f"{problem}; if {other.callee} is a macro for it, {call_flag(other.callee)}"
        return [], f"{problem}: a macro or an implicit call, or the file has changed"

    def _by_names(self, call: RecordedCall, caller: str) -> Match | None:
        if found := self._nearest_under(caller, self.calls_to(call.callee)):
            return found, "matched by the caller's and callee's names (no DWARF)"
        if not self._defines(caller):
            return None
        if call.callee is None:
            return [], f"{NAMELESS_CALLEE} {caller}"
        way = "a function pointer" if call.is_indirect else "a macro, or another version of it"
        return [], f"{caller} has no call of that name in the source: {way}"

    def _by_callee(self, call: RecordedCall, outer: str | None) -> Match | None:
        if not (candidates := self.calls_to(call.callee)):
            return None
        binary = self._binaries.open(call.object)
        named = {c.caller for c in candidates if binary and binary.code.defines(c.caller or "")}
        candidates = [c for c in candidates if c.caller not in named] or candidates
        found = (outer and self._nearest_under(outer, candidates)) or candidates
        return found, "matched by the callee's name (no DWARF, and the caller is nameless)"

    def _nearest_under(self, function: str, candidates: Sequence[Call]) -> tuple[Call, ...]:
        """The candidates that `function` reaches through the fewest other functions."""
        callers = {call: {call.caller} for call in candidates}
        for _ in range(_MOST_HIDDEN_CALLERS):
            if any(function in names for names in callers.values()):
                break
            callers = {
                call: {c.caller for name in names for c in self.calls_to(name)}
                for call, names in callers.items()
            }
        return tuple(call for call, names in callers.items() if function in names)


def _common_suffix(one: PurePosixPath, other: PurePosixPath) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(one.parts), reversed(other.parts))))


def _nearest(calls: Sequence[Call], position: Position) -> Call | None:
    """Compilers point at the start of the callee, at its name, or at the opening parenthesis."""

    def distance(call: Call) -> tuple[int, int]:
        before, after = call.column - position.column, position.column - call.column
        return abs(call.line - position.line), max(before, after - len(call.callee), 0)

    spanning = (call for call in calls if call.line <= position.line <= call.end_line)
    return min(spanning, key=distance, default=None)
