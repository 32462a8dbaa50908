"""Separate debug files on this machine, looked for where GDB looks."""

import os
from collections.abc import Iterator

from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.host.sysroot import HOST, Sysroot

_DEBUG_FOLDER = "/usr/lib/debug"


def with_debug_symbols(code_file: CodeFile, path: str, root: Sysroot = HOST) -> CodeFile:
    """The file with the symbols of its debug file, or as it is if none is at hand.

    `path` is where the file lies inside `root`. Nothing is downloaded.
    """
    return next((named for _, named in _matches(code_file, path, root)), code_file)


def find_debug_file(code_file: CodeFile, path: str, root: Sysroot = HOST) -> str | None:
    """The host path of the file that `with_debug_symbols` would use."""
    return next((file for file, _ in _matches(code_file, path, root)), None)


def debuginfod_cache_path(build_id: str) -> str:
    """Where debuginfod clients, such as GDB and perf, share a downloaded debug file."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = os.environ.get("DEBUGINFOD_CACHE_PATH") or f"{caches}/debuginfod_client"
    return f"{cache}/{build_id}/debuginfo"


def _matches(code_file: CodeFile, path: str, root: Sysroot) -> Iterator[tuple[str, CodeFile]]:
    for candidate in _candidates(code_file, path, root):
        try:
            if candidate and (code_file.build_id or _has_linked_crc(code_file, candidate)):
                yield candidate, code_file.with_debug_file(candidate)
        except (CodeFileError, OSError):
            continue  # Left over from another build, damaged, or not ours to read.


def _candidates(code_file: CodeFile, path: str, root: Sysroot) -> Iterator[str | None]:
    if build_id := code_file.build_id:
        by_id = f"{_DEBUG_FOLDER}/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
        yield root.locate(by_id)
        if not root.is_host:
            yield HOST.locate(by_id)
    if code_file.debuglink:
        name = os.path.basename(code_file.debuglink[0])
        path = os.path.abspath(path)
        for spelling in dict.fromkeys((root.real_path(path) or path, path)):
            folder = os.path.dirname(spelling)
            for place in (folder, f"{folder}/.debug", _DEBUG_FOLDER + folder):
                if f"{place}/{name}" != spelling:  # A debug file may have its binary's own name.
                    yield root.locate(f"{place}/{name}")
    if build_id and os.environ.get("DEBUGINFOD_URLS"):
        yield HOST.locate(debuginfod_cache_path(build_id))


def _has_linked_crc(code_file: CodeFile, candidate: str) -> bool:
    import zlib

    crc = 0
    with open(candidate, "rb") as stream:
        while chunk := stream.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return code_file.debuglink is not None and crc == code_file.debuglink[1]
