"""Which of the recorded files were built from the user's source."""

from collections import defaultdict
from pathlib import Path

from annotate.sites.calls import name_of
from annotate.sites.recorded import RecordedBinaries
from annotate.sites.source_match import SourceMatcher
from annotate.sites.system_code import is_platform, is_python
from avxkit.binary.code_map import CodeMap
from avxkit.console.errors import AvxkitError
from avxprof.profile.model import Function, Object, Profile, is_program

_IN_EVERY_PROGRAM = {"main", "_start", None}
# A program's source names all that it imports, but for what headers and the compiler add.
_LEAST_IMPORTS_NAMED = 0.7


def own_objects(
    profile: Profile, matcher: SourceMatcher | None, binaries: RecordedBinaries
) -> frozenset[Object]:
    """With no source, every program but Python is the user's."""
    functions: dict[Object, set[Function]] = defaultdict(set)
    for function in {frame.function for stack in profile.stacks for frame in stack.frames}:
        if not is_platform(function.object):
            functions[function.object].add(function)
    programs = {recorded for recorded in functions if is_program(recorded)}
    if not matcher:
        return frozenset(program for program in programs if not is_python(program))

    places = {o: set(map(matcher.was_built_here, functions[o])) for o in functions}
    built_here = {recorded for recorded, found in places.items() if True in found}
    # Where DWARF places no program here, this tree may be a copy of the one that was built.
    if programs & built_here:
        for program in [p for p in programs - built_here if False in places[p]]:
            programs.remove(program)
            del functions[program]

    def share_defined(recorded: Object) -> float | None:
        named = [f for f in functions[recorded] if name_of(f) not in _IN_EVERY_PROGRAM]
        return sum(map(matcher.holds, named)) / len(named) if named else None

    def share_named(program: Object) -> float:
        """For a program that its functions do not identify."""
        if not all(matcher.holds(f) for f in functions[program] if name_of(f) == "main"):
            return 0
        binary = binaries.open_quietly(program)
        imports = [n for n in (binary.code.imports if binary else ()) if not n.startswith("_")]
        return (
            sum(any(matcher.tree.paths_with(n)) for n in imports) / len(imports) if imports else 1
        )

    shares = {recorded: share_defined(recorded) for recorded in functions}
    best = max((shares[program] or 0 for program in programs), default=0)
    # A name or two in common, such as `usage`, do not make another program the tree's.
    own = {o for o, share in shares.items() if share and (o not in programs or share >= best / 2)}
    if not best:
        nameless = {p: share_named(p) for p in programs if shares[p] is None or len(programs) == 1}
        least = max(_LEAST_IMPORTS_NAMED, 0.9 * max(nameless.values(), default=0))
        own |= {program for program, share in nameless.items() if share >= least}
    return frozenset(own | built_here)


def recorded_copies(recorded: list[Object], program: Path) -> frozenset[Object]:
    """The recorded files that are this program, in this build or another."""
    build_id = CodeMap(program).build_id
    names = (program.name, program.resolve().name)
    same = {
        o for o in recorded if Path(o.path).name in names or (build_id and o.build_id == build_id)
    }
    if not same:
        raise AvxkitError(f"the profile has no sample of {program}. Record it, or use --call NAME.")
    return frozenset(same)
