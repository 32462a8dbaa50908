"""The files that a running process has mapped as code."""

import os

from avxkit.binary.loader import Binary, read_links
from avxkit.console.errors import AvxkitError
from avxkit.host.processes import Mapping, code_mappings
from avxkit.host.sysroot import Sysroot
from avxscan.targets.listing import Omissions

_DELETED = " (deleted)"
_KERNEL_PAGES = ("[vdso]", "[vsyscall]", "[uprobes]")


def mapped_binaries(pid: int, omissions: Omissions, *, libraries: bool) -> list[Binary]:
    """The program, then its libraries and plugins: the very files mapped, not their successors."""
    program, mappings = _read_mappings(pid)
    root = Sysroot(f"/proc/{pid}/root")
    files = {(m.inode, m.path): m for m in mappings if m.inode and (libraries or m.path == program)}
    paths = {path for _, path in files}
    binaries = []
    for mapping in sorted(files.values(), key=lambda mapping: mapping.path != program):
        inner_path = mapping.path.removesuffix(_DELETED)
        # An old copy keeps the kernel's suffix only if its successor is mapped too.
        path = mapping.path if inner_path in paths else inner_path
        if file := f"/proc/{pid}/exe" if mapping.path == program else mapping.reach():
            binaries.append(Binary(path, file, root, inner_path))
        else:
            omissions.unscanned[path] = (
                "deleted or replaced since it was loaded. Run as root to read the loaded copy."
            )
    generated = sum(m.end - m.start for m in mappings if not m.inode)
    if generated and libraries:
        omissions.unscanned[f"process {pid}"] = (
            f"{generated // 1024:,} KiB of executable memory is in no file, as with a JIT compiler."
        )
    return _with_needers(binaries)


def _read_mappings(pid: int) -> tuple[str, list[Mapping]]:
    try:
        if not (mappings := code_mappings(pid)):
            raise AvxkitError(
                f"process {pid} has no code of its own: it has exited, or is a kernel thread. "
                "Choose another with ps."
            )
        program = os.readlink(f"/proc/{pid}/exe")
    except (FileNotFoundError, ProcessLookupError):
        raise AvxkitError(f"no process has the id {pid}. Look it up with ps or pgrep.") from None
    except PermissionError:
        raise AvxkitError(
            f"not permitted to inspect process {pid}. Run as its owner or as root "
            "(in a container, with --cap-add SYS_PTRACE)."
        ) from None
    return program, [mapping for mapping in mappings if mapping.path not in _KERNEL_PAGES]


def _with_needers(binaries: list[Binary]) -> list[Binary]:
    """Fill in `needed_by`, breadth first from the program and then from each plugin."""
    links = {binary: read_links(binary.file) for binary in binaries}
    by_name = {links[binary].soname or os.path.basename(binary.path): binary for binary in binaries}
    needed = {by_name.get(name) for binary in binaries for name in links[binary].needed}
    placed: dict[Binary, str | None] = {}
    for top in sorted(binaries, key=lambda binary: binary in needed):
        placed.setdefault(top, None)
        queue = [top]
        for parent in queue:
            for name in links[parent].needed:
                if (child := by_name.get(name)) and child not in placed:
                    placed[child] = parent.path
                    queue.append(child)
    return [binary._replace(needed_by=needer) for binary, needer in placed.items()]
