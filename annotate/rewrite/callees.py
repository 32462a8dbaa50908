"""Hazards that show only in a callee's declaration, which may be in any file."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

from annotate.rewrite import hazards
from annotate.rewrite.call import Call
from annotate.rewrite.finder import FileCalls
from annotate.rewrite.macros import WORD, Macros

_STANDARD_RVALUE = {"move", "forward", "get", "move_if_noexcept"}
_STANDARD_NORETURN = {"abort", "exit", "_exit", "longjmp", "siglongjmp", "pthread_exit"}
_RVALUE_REFERENCE = re.compile(rb"&&[\s\w:<>]*$|decltype\s*\(\s*auto\s*\)|add_rvalue_reference")
_RVALUE_ALIAS = re.compile(rb"using\s+(\w+)\s*=[^;]*&&\s*;|typedef[^;{]*&&\s*(\w+)\s*;")


class Callees:
    def __init__(
        self, files: Sequence[FileCalls], contents: Collection[bytes], macros: Macros
    ) -> None:
        self._contents = contents
        self._macros = macros
        self._constexpr = {name for file in files for name in file.declared_constexpr}
        self._noreturn = {name for file in files for name in file.declared_noreturn}
        self._rvalue = {
            name
            for file in files
            for name, written in file.return_types
            if _RVALUE_REFERENCE.search(written) or self._rvalue_aliases & {*WORD.findall(written)}
        }

    def refusal(self, call: Call, file: FileCalls) -> str | None:
        """A reason that the call does not have yet."""
        name, is_standard = call.callee, call.scope == "std"
        if call.refusal:
            return None
        if name in self._rvalue or (is_standard and name in _STANDARD_RVALUE):
            return hazards.RETURNS_RVALUE_REFERENCE
        if name in self._noreturn or name in _STANDARD_NORETURN:
            return hazards.NEVER_RETURNS
        can_be_constant = is_standard or name in self._constexpr or name.encode() in self._macros
        return hazards.IN_CONSTANT if can_be_constant and call in file.maybe_constant else None

    @cached_property
    def _rvalue_aliases(self) -> set[bytes]:
        found = (match for data in self._contents for match in _RVALUE_ALIAS.finditer(data))
        return {match[1] or match[2] for match in found}
