"""Finds the libraries that a Windows or macOS binary ships with. The system's own are left out."""

import os
import re
from collections.abc import Iterator

from avxkit.binary.loader import Binary, Chain, Loader, Missing, identity

# What comes with Windows, with Microsoft's compiler, or with the program that loads a plugin.
_WINDOWS_OWN = re.compile(
    r"""(
    (api|ext)-ms-.* | ucrtbase | msvc[prm]\w* | (vcruntime|vcomp|concrt|vccorlib|vcamp|mfc)\d\w*
    | mscoree | python\d*t?(_d)? | libpypy.* | jvm | jawt | node | kernel(32|base) | ntdll
    | (advapi|avicap|avifil|cfgmgr|comctl|comdlg|crypt|gdi|glu|imm|msacm|msimg|msvfw|mswsock|netapi
      |odbc|odbccp|ole|oleaut|opengl|rasapi|secur|shell|tapi|user|wldap|ws2_|wsock|wtsapi)(32)?
    | activeds | authz | avrt | bcrypt(primitives)? | bluetoothapis | bthprops | cabinet | combase
    | credui | cryptui | d2d1 | d3d(9|1[0-2](_1)?|compiler_47) | dbg(core|eng|help) | dcomp | ddraw
    | dhcpcsvc6? | dinput8 | directml | dnsapi | dsound | dwmapi | dwrite | dxcore | dxgi | dxva2
    | esent | evr | fltlib | fontsub | fwpuclnt | gdiplus | hal | hid | httpapi | icu(in|uc)?
    | imagehlp | iphlpapi | ksuser | ktmw32 | mf(plat|readwrite)? | mmdevapi | mpr | msdmo | msi
    | mscms | ncrypt | netutils | newdev | normaliz | ntdsapi | oleacc | oledlg | pdh | powrprof
    | propsys | psapi | rpcrt4 | rstrtmgr | sechost | sensapi | setupapi | shcore | shfolder
    | shlwapi | sspicli | synchronization | tbs | tdh | uiautomationcore | urlmon | userenv | usp10
    | ntoskrnl | uxtheme | webauthn | webservices
    | version | virtdisk | wer | wevtapi | windowscodecs | winhttp | wininet | winmm
    | winscard | winspool | wintrust | winusb | wlanapi | xinput\w+ | xmllite
    )\.(dll|drv|exe|sys|cpl)""",
    re.VERBOSE | re.IGNORECASE,
)
_MACOS_OWN = re.compile(r"/usr/lib/|/System/|@rpath/libswift")


def shipped_libraries(target: Binary, loader: Loader) -> Iterator[Binary | Missing]:
    """What loading `target` brings in from beside it, in the order of loading."""
    root, seen = target.root, {identity(target.file)}
    chains: list[Chain] = [(target,)]
    for chain in chains:
        user, links = chain[0], loader.links(chain[0])
        for name in (*links.needed, *links.auxiliaries):
            if links.format == "pe":
                places, is_own = _beside(name, chain), _WINDOWS_OWN.fullmatch(name)
            else:
                places, is_own = _dyld_places(name, chain, loader), _MACOS_OWN.match(name)
            place, file = next(((p, f) for p in places if (f := root.locate(p))), ("", None))
            if not file and name in links.needed and not is_own:
                yield Missing(name, user.path)
            elif file and identity(file) not in seen:
                seen.add(identity(file))
                yield (library := Binary(root.label(place), file, root, place, needed_by=user.path))
                chains.append((library, *chain))


def _beside(name: str, chain: Chain) -> Iterator[str]:
    """Windows looks in the program's folder, and ignores case."""
    for binary in (chain[-1], chain[0]):
        folder = os.path.dirname(binary.real_path)
        names = binary.root.names_in(folder)
        yield from (f"{folder}/{each}" for each in names if each.lower() == name.lower())


def _dyld_places(name: str, chain: Chain, loader: Loader) -> Iterator[str]:
    def expand(path: str, owner: Binary) -> Iterator[str]:
        start, _, rest = path.partition("/")
        if start in ("@loader_path", "@executable_path"):
            origin = owner if start == "@loader_path" else chain[-1]
            yield f"{os.path.dirname(origin.real_path)}/{rest}"
        elif not start and not owner.root.is_host:  # This machine is no Mac.
            yield path

    if name.startswith("@rpath/"):
        for owner in chain:
            for folder in filter(None, (loader.links(owner).rpath or "").split(":")):
                yield from expand(folder + name.removeprefix("@rpath"), owner)
    yield from expand(name, chain[0])
    # A program that loads a plugin may have search paths of its own.
    if not _MACOS_OWN.match(name):
        yield f"{os.path.dirname(chain[0].real_path)}/{os.path.basename(name)}"
