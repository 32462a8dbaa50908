"""Archives of given members. A member is its bytes, the target of a link, or None for a folder."""

import io
import os
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path


def tar(members, layout=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=layout) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
            else:
                header.type = tarfile.SYMTYPE if content else tarfile.DIRTYPE
                header.linkname = content or ""
                archive.addfile(header)
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def zstd(content, *options):
    return subprocess.check_output(["zstd", "-1", *options], input=content)


def write_tree(folder, members):
    for name, content in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            os.symlink(content, folder / name)
    return folder


def _built(members, command, files):
    """What a shell command makes as `out`, from the members in `root` and the other files."""
    with tempfile.TemporaryDirectory() as folder:
        write_tree(Path(folder), {f"root/{n}": content for n, content in members.items()} | files)
        subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True)
        return Path(folder, "out").read_bytes()


def deb(members, compressor="xz"):
    control = b"Package: p\nVersion: 1\nArchitecture: amd64\nMaintainer: m\nDescription: d\n"
    command = f"dpkg-deb -Z{compressor} -z1 -b root out"
    return _built(members, command, {"root/DEBIAN/control": control})


def rpm(members, payload="w1.zstdio"):
    spec = (
        f"%define _binary_payload {payload}\n%define __os_install_post true\n"
        "%define _build_id_links none\n"
        "Name: p\nVersion: 1\nRelease: 1\nSummary: s\nLicense: MIT\nAutoReqProv: no\n"
        "%description\nd\n%files\n" + "".join(f"/{name}\n" for name in members)
    )
    command = 'rpmbuild -bb -D "_topdir $PWD" --buildroot $PWD/root spec && mv RPMS/*/*.rpm out'
    return _built(members, command, {"spec": spec.encode()})


def squashfs(members, compressor="gzip"):
    return _built(members, f"mksquashfs root out -comp {compressor} -processors 1", {})
