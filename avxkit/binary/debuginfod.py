"""Downloads debug files from the servers in DEBUGINFOD_URLS."""

import os
import re
from typing import NamedTuple

from avxkit.binary.debug_files import debuginfod_cache_path
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn

_DEFAULT_SECONDS = 30
_DEFAULT_MAX_BYTES = 4 << 30


class _Server(NamedTuple):
    url: str
    login: str  # user:password, kept apart so that no message about the URL can show it.

    @classmethod
    def parse(cls, entry: str) -> "_Server":
        before, _, address = entry.rstrip("/").rpartition("@")
        scheme = match[0] if (match := re.match(r"\w+://", before)) else ""
        return cls(scheme + address, before.removeprefix(scheme))


class Debuginfod:
    """A client. It stops asking a server that fails, and a scan goes on without the names."""

    def __init__(self) -> None:
        urls = os.environ.get("DEBUGINFOD_URLS", "")
        self._servers = [_Server.parse(url) for url in urls.split() if not url.startswith("ima:")]
        self._seconds = _setting("DEBUGINFOD_TIMEOUT", _DEFAULT_SECONDS)
        self._max_bytes = _setting("DEBUGINFOD_MAXSIZE", _DEFAULT_MAX_BYTES)

    def with_symbols(self, code_file: CodeFile, path: str) -> CodeFile:
        """The file with the symbols of its debug file, or as it is if no server has that."""
        if not (self._servers and code_file.build_id):
            return code_file
        # Importing these takes as long as a small scan.
        import http.client
        import urllib.error

        for server in tuple(self._servers):
            try:
                return self._download(server, code_file)
            except (CodeFileError, AvxkitError) as error:
                warn(f"{server.url} gave no usable debug file for {path}: {error}")
            except (OSError, ValueError, http.client.HTTPException) as error:
                if not (isinstance(error, urllib.error.HTTPError) and error.code == 404):
                    warn(f"no names from {server.url}: {error}. Check DEBUGINFOD_URLS.")
                    self._servers.remove(server)
        return code_file

    def _download(self, server: _Server, code_file: CodeFile) -> CodeFile:
        import urllib.parse
        import urllib.request
        from base64 import b64encode
        from pathlib import Path

        from avxkit.console.files import replacing

        assert code_file.build_id
        request = urllib.request.Request(f"{server.url}/buildid/{code_file.build_id}/debuginfo")
        if server.login:
            login = b64encode(urllib.parse.unquote_to_bytes(server.login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {login}")
        cached = Path(debuginfod_cache_path(code_file.build_id))
        with urllib.request.urlopen(request, timeout=self._seconds) as response:
            self._check_size(int(response.headers.get("Content-Length", 0)))
            cached.parent.mkdir(parents=True, exist_ok=True)
            with replacing(cached) as draft:
                with draft.open("wb") as copy:
                    while chunk := response.read(1 << 20):
                        self._check_size(copy.tell() + len(chunk))
                        copy.write(chunk)
                # Other programs share the cache, so only a file that fits this build enters it.
                return code_file.with_debug_file(draft)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise AvxkitError(f"it is over {self._max_bytes:,} bytes. Raise DEBUGINFOD_MAXSIZE.")


def _setting(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return (int(value) if value.isdecimal() else 0) or default
