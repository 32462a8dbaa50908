"""Downloads debug files from the servers in DEBUGINFOD_URLS."""

import http.client
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from base64 import b64encode
from pathlib import Path

from avxkit.binary.debug_files import debuginfod_cache_path
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.console.errors import AvxkitError
from avxkit.console.files import replacing
from avxkit.console.terminal import warn


class Debuginfod:
    """A client. It stops asking a server that fails, and a scan goes on without the names."""

    def __init__(self) -> None:
        self._logins: dict[str, str] = {}
        """Each server's user:password, kept apart so that no message about a URL shows it."""
        for entry in os.environ["DEBUGINFOD_URLS"].split():
            before, _, address = entry.rstrip("/").rpartition("@")
            scheme = match[0] if (match := re.match(r"\w+://", before)) else ""
            if not entry.startswith("ima:"):
                self._logins[scheme + address] = before.removeprefix(scheme)
        self._seconds = _setting("DEBUGINFOD_TIMEOUT") or 30
        self._max_bytes = _setting("DEBUGINFOD_MAXSIZE") or 4 << 30

    def with_symbols(self, code_file: CodeFile, path: str) -> CodeFile:
        """For a file with a build id. It is returned as it is if no server has its debug file."""
        for url in tuple(self._logins):
            try:
                return self._download(url, code_file)
            except (CodeFileError, AvxkitError) as error:
                warn(f"{url} gave no usable debug file for {path}: {error}")
            except (OSError, ValueError, http.client.HTTPException) as error:
                if not (isinstance(error, urllib.error.HTTPError) and error.code == 404):
                    warn(f"no names from {url}: {error}. Check DEBUGINFOD_URLS.")
                    del self._logins[url]
        return code_file

    def _download(self, url: str, code_file: CodeFile) -> CodeFile:
        request = urllib.request.Request(f"{url}/buildid/{code_file.build_id}/debuginfo")
        if login := b64encode(urllib.parse.unquote_to_bytes(self._logins[url])).decode():
            request.add_unredirected_header("Authorization", f"Basic {login}")
        cached = Path(debuginfod_cache_path(str(code_file.build_id)))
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


def _setting(name: str) -> int:
    return int(value) if (value := os.environ.get(name, "")).isdecimal() else 0
