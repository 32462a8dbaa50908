"""Reads JSON that an earlier command wrote: a scan, or the result of `avxprof run`."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from avxkit.console.errors import AvxkitError

MAX_JSON_BYTES = 256 << 20


@contextmanager
def reading_json(path: str, kind: str, schema: int, remedy: str) -> Iterator[Any]:
    """If the block meets a missing key or a wrong type, the file is not of that `kind`."""
    try:
        document = json.loads(_read(path, remedy))
        if document["schema"] != schema:
            raise AvxkitError(
                f"{path} has schema {document['schema']!r}, and this avxscan reads {schema}. "
                "Upgrade avxkit, or make the file again."
            )
        yield document
    except KeyError as error:
        raise AvxkitError(f"{path} is not {kind}: it lacks {error}. {remedy}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise AvxkitError(f"{path} is not {kind}: {error}. {remedy}") from None


def _read(path: str, remedy: str) -> bytes:
    """A pipe goes through a nameless file, so that its size is known before it takes memory."""
    too_large = AvxkitError(f"{path} is over the {MAX_JSON_BYTES >> 20} MiB limit. {remedy}")
    if os.path.getsize(path) > MAX_JSON_BYTES:
        raise too_large
    with open(path, "rb") as stream:
        if os.path.isfile(path):
            return stream.read()
        with tempfile.TemporaryFile() as copy:
            while copy.write(stream.read(1 << 20)):
                if copy.tell() > MAX_JSON_BYTES:
                    raise too_large
            copy.seek(0)
            return copy.read()
