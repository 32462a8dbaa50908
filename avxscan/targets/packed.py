"""Wheels and compressed kernel modules, unpacked into a scratch folder for the time of a scan."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from avxkit.binary.kinds import CONTAINERS, HEAD_BYTES, NATIVE, WHEEL, Kind, kind_of
from avxkit.binary.loader import Binary
from avxkit.console.errors import AvxkitError
from avxkit.host.sysroot import HOST
from avxscan.targets.decompress import DAMAGE, MIB, decompressed, open_zip
from avxscan.targets.hidden_code import look_inside
from avxscan.targets.listing import Omissions

MAX_WHEEL_BYTES = 4096 * MIB
MAX_MODULE_BYTES = 512 * MIB
# Machine code packs about 4 to 1. A small file may pack better than this by chance.
MAX_RATIO = 100
_RATIO_FREE_BYTES = 64 * MIB


@contextmanager
def unpacked(packed: Binary, kind: Kind, omissions: Omissions) -> Iterator[list[Binary]]:
    """Yield the binaries that `packed` holds."""
    with _scratch_folder() as folder:
        binaries = []
        try:
            if kind == WHEEL:
                binaries = _unpack_wheel(packed, folder, omissions)
            else:
                binaries = _unpack_module(packed, folder)
        except DAMAGE as error:
            problem = f"cannot be unpacked ({error}). Build or download it again."
            omissions.fail(packed, AvxkitError(problem))
        except (AvxkitError, OSError) as error:
            omissions.fail(packed, error)
        yield binaries


@contextmanager
def _scratch_folder() -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix="avxscan-")
    try:
        yield folder
    finally:
        try:
            shutil.rmtree(folder)
        finally:  # A signal may have cut the first attempt short.
            shutil.rmtree(folder, ignore_errors=True)


def _unpack_wheel(wheel: Binary, folder: str, omissions: Omissions) -> list[Binary]:
    binaries = []
    with open(wheel.file, "rb") as packed, open_zip(packed) as archive:
        members = [member for member in archive.infolist() if not member.filename.endswith("/")]
        declared = sum(member.file_size for member in members)
        _check_size(declared, _size_limit(wheel, MAX_WHEEL_BYTES))
        for member in members:
            with archive.open(member) as stream:
                kind = kind_of(stream.read(HEAD_BYTES), member.filename)
            if kind in CONTAINERS:
                with archive.open(member) as stream:
                    kind = look_inside(kind, stream)
            path = f"{wheel.path}/{member.filename}"
            if kind == NATIVE:
                file = archive.extract(member, folder)
                binaries.append(Binary(path, file, HOST, file, member=member.filename))
            else:
                omissions.pass_over(Binary(path, "", HOST, ""), kind)
    if len({binary.file for binary in binaries}) < len(binaries):
        raise ValueError("two members have the same name")
    return binaries


def _unpack_module(module: Binary, folder: str) -> list[Binary]:
    file, limit = f"{folder}/module.ko", _size_limit(module, MAX_MODULE_BYTES)
    with (
        open(module.file, "rb") as packed,
        decompressed(packed.peek(), packed) as source,
        open(file, "wb") as copy,
    ):
        while chunk := source.read(MIB):
            _check_size(copy.tell() + len(chunk), limit)
            copy.write(chunk)
    return [module._replace(file=file)]


def _size_limit(packed: Binary, most: int) -> int:
    return min(most, max(_RATIO_FREE_BYTES, MAX_RATIO * os.path.getsize(packed.file)))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise AvxkitError(
            f"unpacks to more than {limit // MIB:,} MiB, the limit for a file of its size. "
            "If you trust it, unpack it yourself and scan the result."
        )
