"""Names for a function that hold across two builds, whose addresses and file versions differ."""

import re

from avxprof.profile.model import Function, Profile, file_name, is_nameless, is_program

# libfoo-1a2b3c4d.so.3.1, libfoo-2.31.so and foo.cpython-311-x86_64-linux-gnu.so
_VERSION = re.compile(r"(-[0-9a-f]{8}[-.\w]*?|[-.]\d[\d.]*?|\.cpython-[-\w]+|\.abi3)?\.so[.\d]*$")
# What gcc, LLVM and rustc add to a name, and the addresses in the name of a Java lambda.
_SUFFIX = re.compile(
    r"( ?\[clone [^]]*\]|\.(constprop|isra|part|llvm|lto_priv)\.\d+|\.cold)+$"
    r"|::h[0-9a-f]{16}$|(\$\d+)?/0x[0-9a-f]+"
)
NAMELESS = "[nameless]"


class CommonNames:
    def __init__(self, old: Profile, new: Profile) -> None:
        self.know_packed = bool(old.inspection and new.inspection)
        functions = old.functions, new.functions
        before, after = ({function.object for function in each} for each in functions)
        self._same_builds = {f.build_id for f in before if f.build_id} & {f.build_id for f in after}
        # A program that only one profile has is taken for the other's under a new name.
        programs = [{file_name(f) for f in each if is_program(f.object)} for each in functions]
        gone, added = programs[0] - programs[1], programs[1] - programs[0]
        self._renamed = {min(gone): min(added)} if len(gone) == len(added) == 1 else {}
        was, now = ({(self.file(f), self.name(f)) for f in each} for each in functions)
        # Where only one build is stripped, the other's static functions have no counterpart.
        self._unmatched = {
            (file, name)
            for these, others in ((was, now), (now, was))
            for file, name in these - others
            if (file, NAMELESS) in others and (file, NAMELESS) not in these
        }

    def can_match(self, function: Function) -> bool:
        """False of a caller that would only keep two equal paths apart."""
        name = self.name(function)
        return name != NAMELESS and (self.file(function), name) not in self._unmatched

    def file(self, function: Function) -> str:
        name = file_name(function)
        return self._renamed.get(name) or _VERSION.sub(".so", name)

    def name(self, function: Function) -> str:
        """NAMELESS if its address is all that is known of it, and the build has changed."""
        moved = function.object.scanned and function.object.build_id not in self._same_builds
        return NAMELESS if moved and is_nameless(function) else _SUFFIX.sub("", function.name)

    def label(self, function: Function) -> str:
        is_bare = is_nameless(function) and function.object.scanned
        return self.name(function) + f" in {self.file(function)}" * is_bare
