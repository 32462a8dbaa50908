"""Downloads debug files from the servers in DEBUGINFOD_URLS."""

import os
import re
from base64 import b64encode
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote_to_bytes
from urllib.request import Request, urlopen

from avxkit.binary.debug_files import debuginfod_cache_path
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.console.errors import AvxkitError
from avxkit.console.files import replacing
from avxkit.console.terminal import warn


def with_symbols(code_file: CodeFile, path: str, failed_servers: set[str]) -> CodeFile:
    """For a file with a build id. It is returned as it is if no server has its debug file.

    A server that fails is added to `failed_servers` and skipped, since each try may time out.
    """
    for entry in os.environ["DEBUGINFOD_URLS"].split():
        # The login is taken out of the URL, so that no message shows a password.
        before, _, address = entry.rstrip("/").rpartition("@")
        scheme = match[0] if (match := re.match(r"\w+://", before)) else ""
        url, login = scheme + address, before.removeprefix(scheme)
        try:
            if url not in failed_servers and not entry.startswith("ima:"):
                return _download(url, login, code_file)
        except (CodeFileError, AvxkitError) as error:
            warn(f"{url} gave no usable debug file for {path}: {error}")
        except (OSError, ValueError, HTTPException) as error:
            if getattr(error, "code", None) != 404:
                warn(f"no names from {url}: {error}. Check DEBUGINFOD_URLS.")
                failed_servers.add(url)
    return code_file


def _download(url: str, login: str, code_file: CodeFile) -> CodeFile:
    request = Request(f"{url}/buildid/{code_file.build_id}/debuginfo")
    if credentials := b64encode(unquote_to_bytes(login)).decode():
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    cached = Path(debuginfod_cache_path(str(code_file.build_id)))
    most = _setting("DEBUGINFOD_MAXSIZE") or 4 << 30
    with urlopen(request, timeout=_setting("DEBUGINFOD_TIMEOUT") or 30) as response:
        cached.parent.mkdir(parents=True, exist_ok=True)
        with replacing(cached) as draft, draft.open("wb") as copy:
            announced = int(response.headers["Content-Length"] or 0)
            while chunk := response.read(1 << 20):
                if max(announced, copy.tell() + len(chunk)) > most:
                    raise AvxkitError(f"it is over {most:,} bytes. Raise DEBUGINFOD_MAXSIZE.")
                copy.write(chunk)
            copy.flush()
            # Other programs share the cache, so only a file that fits this build enters it.
            return code_file.with_debug_file(draft)


def _setting(name: str) -> int:
    return int(value) if (value := os.environ.get(name, "")).isdecimal() else 0
