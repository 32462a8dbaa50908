"""Has the compiler, or the user's build, check a patch in a copy of the tree."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from annotate.rewrite import Call, Patch, SourceTree, Target, plan_marks
from annotate.rewrite.compile_commands import NAME, read_compile_commands
from annotate.verify.checks import BuildCheck, CompilerCheck
from annotate.verify.tree_copy import copy_of
from avxkit.console.errors import AvxkitError

__all__ = ["Verification", "verify"]


@dataclass(frozen=True)
class Verification:
    dropped: Mapping[Call, str]
    unchecked: tuple[str, ...]
    """The marked files that the check never compiled."""


def verify(tree: SourceTree, targets: Sequence[Target], command: str) -> Verification:
    """With an empty `command`, go by compile_commands.json."""
    whole = plan_marks(tree, targets)
    entries = None if command else read_compile_commands(tree.root)
    if not command and entries is None:
        raise AvxkitError(
            f"--verify found no {NAME} in {tree.root} or a folder directly below it. Have the "
            "build write one, or give the build's command, as in --verify 'make check'."
        )
    if not whole.wrapped:
        return Verification({}, ())

    def only(calls: Sequence[Call]) -> Patch:
        return plan_marks(tree, targets, dict.fromkeys({*whole.wrapped} - {*calls}, "left out"))

    with copy_of(tree, whole) as copy:
        check = BuildCheck(copy, command) if command else CompilerCheck(copy, entries or [])
        dropped = _failing(whole.wrapped, lambda calls: check.fault(only(calls)))
        marked = dict.fromkeys(call.path for call in whole.wrapped if call not in dropped)
        if marked and check.compiled.isdisjoint(marked):
            raise AvxkitError(
                f"`{command}` compiled none of the marked files in the copy of the tree, so it "
                "checks nothing. Give a command that builds them inside the tree."
            )
        return Verification(dropped, tuple(path for path in marked if path not in check.compiled))


def _failing(calls: Sequence[Call], fault: Callable[[list[Call]], str | None]) -> dict[Call, str]:
    """Halve each group that fails. The calls that are left have passed together."""
    passed: list[Call] = []
    dropped, pending = {}, [calls]
    while pending:
        group = pending.pop()
        if not (reason := fault([*passed, *group])):
            passed += group
        elif len(group) == 1:
            dropped[group[0]] = f"--verify dropped it: {reason}"
        else:
            pending += [group[len(group) // 2 :], group[: len(group) // 2]]
    return dropped
