"""Which of the recorded files may have been built from the user's source."""

from collections import defaultdict
from pathlib import Path

from annotate.sites.calls import name_of
from annotate.sites.source_match import SourceMatcher
from annotate.sites.system_code import is_platform
from avxkit.binary.code_map import CodeMap
from avxkit.console.errors import AvxkitError
from avxprof.profile.model import Object, Profile, is_program


def own_objects(profile: Profile, matcher: SourceMatcher) -> frozenset[Object]:
    """The libraries that have a function of the tree, and likewise the programs, or else all."""
    names: dict[Object, set[str | None]] = defaultdict(set)
    for function in {frame.function for stack in profile.stacks for frame in stack.frames}:
        if not is_platform(function.object):
            names[function.object].add(name_of(function))

    def is_in_tree(recorded: Object) -> bool:
        return any(name and matcher.defines(name) for name in names[recorded] - {"main"})

    programs = set(filter(is_program, names))
    libraries = set(filter(is_in_tree, names.keys() - programs))
    if len(programs) > 1:
        programs = set(filter(is_in_tree, programs)) or programs
    return frozenset(programs | libraries)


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
