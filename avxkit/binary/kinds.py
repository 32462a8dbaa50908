"""What a file is, told from its first bytes and its name."""

import os
import re
import stat
import struct
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from avxkit.binary.native import CodeFile, CodeFileError, identify

HEAD_BYTES = 2048
ISO_9660_BYTES = 0x8006


class Kind(NamedTuple):
    name: str
    """Reads after "is", as in "is a script"."""
    remedy: str = "avxscan reads x86-64 programs and libraries, and archives of them."
    hides_code: bool = False
    """It may hold x86-64 code, or become some, so to pass it over would leave a gap in a gate."""


UNPACK = "Unpack it and scan the directory."
_NOT_LINKED = "It has no machine code yet; scan what is linked."

NATIVE = Kind("x86-64 code")
DEBUG_FILE = Kind("a separate debug file", "It holds no code; scan the binary it belongs to.")
LTO_OBJECT = Kind("compiled for link-time optimization (LTO)", _NOT_LINKED, hides_code=True)
THIN_ARCHIVE = Kind("a thin archive", "Scan the files that it lists.", hides_code=True)
SCRIPT = Kind("a script", "Scan the program that it runs, or use --pid.")
ZIP = Kind("a zip archive", UNPACK)
TAR = Kind("a tar archive", UNPACK)
COMPRESSED = Kind("a compressed file", UNPACK)
DEB = Kind("a Debian package", UNPACK)
RPM = Kind("an RPM package", UNPACK)
SQUASHFS = Kind("a SquashFS image", UNPACK)
APPIMAGE = Kind("an AppImage", UNPACK)
IMAGE_FOLDER = Kind("the folder of a container image")
CONTAINERS = (SCRIPT, ZIP, TAR, COMPRESSED, DEB, RPM, SQUASHFS, APPIMAGE, IMAGE_FOLDER)
"""These have to be opened to tell whether they hold code."""
ISO_9660 = Kind("an ISO 9660 image", UNPACK, hides_code=True)
BLANK = Kind("a file that starts with zeros")
OTHER = Kind("not an ELF file")

_EMPTY = Kind("an empty file", "Build or copy it again.")
_LINKER_SCRIPT = Kind("a linker script", "Scan the libraries that it names.")
_ELF = b"\x7fELF"

# Archives and images that avxscan cannot look into.
_SEALED = (
    (rb"MZ.{62,1000}\.(ndata\0\0|wixburn)", "a Windows installer"),
    (rb"07070[127][0-9A-Fa-f]{64}|\xc7\x71.{24}[ -~]+\0", "a cpio archive"),
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive"),
    (rb"Rar!\x1a\x07", "a RAR archive"),
    (rb"xar!\0", "a xar archive"),
    (rb"MSCF\0\0\0\0", "a cabinet archive"),
    (rb'\x04\0\0\0.{12}\{"files"', "an Electron archive"),
    (rb"JM\x01\0PK", "a Java module archive"),
    (rb"ADB[.dc]", "an Alpine package"),
    (rb"0\.939000\n", "a Debian package of the old format"),
    (rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", "a file compressed with LZ4"),
    (rb"LZIP\x01|\x89LZO\0|\x1f\x9d", "a file compressed with lzip, lzop or compress"),
    (rb"sqsh|\x45\x3d\xcd\x28|.{1024}\xe2\xe1\xf5\xe0", "a file system image"),
    (rb".{1080}\x53\xef[\0-\x07]\0[\0-\x03]\0", "an ext file system image"),
    (rb"QFI\xfb|KDMV|vhdxfile|.{512}EFI PART", "a disk image"),
)

# Tried in order on the start of a file. The core tells apart the files that run or are linked.
_SIGNATURES = (
    *((pattern, Kind(name, UNPACK, hides_code=True)) for pattern, name in _SEALED),
    (rb"!<arch>\ndebian-binary", DEB),
    (rb"\xed\xab\xee\xdb", RPM),
    (rb"hsqs", SQUASHFS),
    (rb"!<thin>\n", THIN_ARCHIVE),
    (rb"\s*(/\*.*\*/\s*)?(GROUP|INPUT|OUTPUT_FORMAT)\s*\(|/\* GNU ld script", _LINKER_SCRIPT),
    (rb"(PK\x07\x08)?PK\x03\x04|PK\x05\x06|Cr24[\x02\x03]\0\0\0", ZIP),
    (rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18|BZh[1-9][1\x17]", COMPRESSED),
    (rb"\x5d\0\0..(\xff{8}|.{5}\0\0\0)\0", COMPRESSED),
    # The oldest tar format has no magic, only a mode and an owner in octal. A label has a checksum.
    (rb".{100}([0-7 ]{7}\0){3}|.{148}[0-7]{6}\0 [VM]", TAR),
    (rb"\0{1024}", BLANK),
)
# A tar archive starts with a member's name, which may look like any of the others.
_TAR_HEADER = rb".{257}ustar(\x0000|  \0)"
_PYINSTALLER_COOKIE = rb"MEI\x0c\x0b\x0a\x0b\x0e.{16}(lib)?[Pp]ython"
# NSIS and Inno Setup.
_INSTALLER_DATA = rb".{8}NullsoftInst|zlb\x1a|Inno Setup"
_TAIL_BYTES = 16 << 10
_BINARY_SUFFIX = r"\.(so(\.\d+)*|k?o|a|dll|exe|pyd|dylib)$"
_ZIP_SUFFIXES = (".zip", ".jar", ".war", ".nupkg", ".conda")


def kind_of_file(file: str, name: str) -> Kind:
    """The kind of the file at `file`, which goes by `name`. May raise OSError."""
    if stat.S_ISDIR(mode := os.stat(file).st_mode):
        return IMAGE_FOLDER  # Other folders are walked.
    if not stat.S_ISREG(mode):
        return Kind("not a regular file", "Save its contents to a file and scan that.")
    with open(file, "rb", buffering=0) as stream:
        kind = kind_of(head := stream.read(HEAD_BYTES), name)
        if not head and name.endswith(".whl"):  # In an archive it is harmless: NumPy has one.
            return kind._replace(hides_code=True)
        if kind in (OTHER, BLANK) and is_iso_9660(head + stream.read(ISO_9660_BYTES)):
            return ISO_9660
    return APPIMAGE if kind == NATIVE and appimage_offset(file) else kind


def for_other_cpu(what: str) -> Kind:
    return Kind(what, "Scan the build for x86-64.")


def is_iso_9660(head: bytes) -> bool:
    return head[:ISO_9660_BYTES].endswith(b"CD001")


def appimage_offset(file: str) -> int | None:
    """Where the SquashFS image starts that follows a program. Some tools wipe AppImage's mark."""
    offset, appended = _appended(file)
    return offset if appended.startswith(b"hsqs") else None


def bundle_kind(file: str) -> Kind | None:
    """What a program is, if it carries an archive that avxscan does not open."""
    with open(file, "rb", buffering=0) as stream:
        head, size = stream.read(16), os.path.getsize(file)
        tail = os.pread(stream.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0))
    if head.startswith(b"!<"):
        return None
    if b"MEI\x0c" in tail and re.search(_PYINSTALLER_COOKIE, tail, re.DOTALL):
        return Kind("a PyInstaller bundle", "Build it with --onedir instead.", hides_code=True)
    if not (appended := _appended(file)[1]):
        return None
    if re.match(_INSTALLER_DATA, appended, re.DOTALL):
        return Kind("a Windows installer", UNPACK, hides_code=True)
    if head[8:10] == b"AI":
        remedy = "Unpack it with --appimage-extract and scan that."
        return Kind("an AppImage that holds no SquashFS", remedy, hides_code=True)
    kind = kind_of(appended, "")
    if kind == NATIVE or (kind in CONTAINERS and kind != SCRIPT) or kind.hides_code:
        return Kind(f"a program with {kind.name} appended", UNPACK, hides_code=True)
    return None


def _appended(file: str) -> tuple[int, bytes]:
    """The offset and first bytes of what follows a program."""
    with open(file, "rb", buffering=0) as stream:
        head = stream.read(64)
        if head.startswith(b"MZ"):
            with suppress(CodeFileError):
                end = CodeFile(file).appended_at or 0
                return end, os.pread(stream.fileno(), HEAD_BYTES, end)
        if len(head) < 64 or not head.startswith(_ELF):
            return 0, b""
        # Linkers put the section headers last.
        start, entry_size, count = struct.unpack_from("<40xQ10xHH", head)
        end = start + entry_size * count
        return end, os.pread(stream.fileno(), HEAD_BYTES, end) if 0 < end < 1 << 62 else b""


def is_foreign_elf(file: str) -> bool:
    """ld.so searches on past an ELF file for another machine, but past nothing else."""
    with open(file, "rb", buffering=0) as stream:
        head = stream.read(HEAD_BYTES)
    return head.startswith(_ELF) and identify(head) is not None


def kind_of(head: bytes, name: str) -> Kind:
    """A damaged binary is NATIVE, so that it fails to scan and is not passed over."""
    name = os.path.basename(name).lower()
    if head.startswith(_ELF):
        return _kind_by_core(head, name)
    if _ELF.startswith(head) and (head or re.search(_BINARY_SUFFIX, name)):
        return NATIVE
    if re.match(_TAR_HEADER, head, re.DOTALL):
        return TAR
    if found := _signatures().match(head):
        kind = _SIGNATURES[int(str(found.lastgroup)[1:])][1]
    else:
        kind = _kind_by_core(head, name) if head else _EMPTY
    # A file that is named as a zip, but starts otherwise, is damaged or has a prefix. If it is
    # text, it only stands in for the real file, as with Git LFS.
    is_binary = b"\0" in head and not name.startswith("._")  # macOS keeps attributes in those.
    if name.endswith(".whl") or (name.endswith(_ZIP_SUFFIXES) and is_binary):
        return ZIP if kind in (OTHER, BLANK) else kind
    return DEB if name.endswith(".deb") and head.startswith(b"!<") else kind


@cache
def _signatures() -> re.Pattern[bytes]:
    groups = (b"(?P<k%d>%b)" % (at, pattern) for at, (pattern, _) in enumerate(_SIGNATURES))
    return re.compile(b"|".join(groups), re.DOTALL)


def _kind_by_core(head: bytes, name: str) -> Kind:
    match identify(head):
        case None:
            return NATIVE
        case "OtherCpu" | "OtherPlatform", what:
            return for_other_cpu(what)
        case "Lto", what:
            return LTO_OBJECT if name.endswith((".o", ".obj")) else Kind(what, _NOT_LINKED)
        case "CoreDump", what:
            return Kind(what, "Scan the program that dumped it.")
        case "Script", _:
            return SCRIPT
    return OTHER
