"""The switches that make a library, a runtime or a compiler use narrower code.

tests/e2e/test_remedies.py and benchmarks/remedies.py run them. docs/avxprof.md says with what.
"""

import re
from typing import Literal, NamedTuple

from avxkit.host.sysroot import SYSTEM_FOLDERS
from avxprof.analysis.breakdown import FunctionPart
from avxprof.profile.model import CodeClass, Function, Profile, file_name, is_made_at_run_time

_NEVER = "(?!)"


class Switch(NamedTuple):
    action: str
    """To type as it stands. Empty if there is no switch."""
    effect: str
    code_class: CodeClass = "zmm"
    """The code that it removes."""
    files: str = _NEVER
    """Matches the culprit's path."""
    functions: str = _NEVER
    """Matches the start of the culprit's name, for a statically linked copy."""
    makers: str = _NEVER
    """For JIT code: matches the start of the name of the library that made it."""
    language: str = ""
    joined_by: str = ""
    """What separates settings, in a variable that may already hold some."""
    kind: Literal["environment", "option", "none"] = "environment"

    def fits(self, function: Function, language: str) -> bool:
        is_named = re.match(self.functions, function.name) is not None
        if self.language:
            return self.language == language and (is_named or self.functions == _NEVER)
        return is_named or re.search(self.files, function.object.path) is not None


_OPENSSL_FILES = r"/libcrypto[-.][^/]*$"
_OPENSSL_FUNCTIONS = "ChaCha20_|poly1305_blocks_|ossl_|rsaz_"
PACKAGED = r"/(site|dist)-packages/|/node_modules/"
PREBUILT = rf"{PACKAGED}|{SYSTEM_FOLDERS}|conda\d?/|/nix/store/"

# The first that fits is the culprit's.
SWITCHES = (
    Switch(
        "OPENSSL_ia32cap=':~0x80210000'",
        "OpenSSL stops using AVX-512. ChaCha20-Poly1305 falls to AVX2, but the AES-GCM of OpenSSL "
        "3.5 falls to 128-bit code, at under half the speed.",
        files=_OPENSSL_FILES,
        functions=_OPENSSL_FUNCTIONS,
    ),
    Switch(
        "OPENSSL_ia32cap='~0x1000000000000000:~0x80210020'",
        "OpenSSL uses SSE in place of AVX2 and AVX-512, which can halve its own speed.",
        "ymm",
        files=_OPENSSL_FILES,
        functions=_OPENSSL_FUNCTIONS,
    ),
    Switch(
        "GLIBC_TUNABLES=glibc.cpu.hwcaps=Prefer_No_AVX512",
        "glibc copies and fills memory with 256-bit code.",
        functions=r"__w?mem\w+_avx512",
        files=r"/libc[-.][^/]*$",
        joined_by=":",
    ),
    Switch(
        "OPENBLAS_CORETYPE=Haswell",
        "OpenBLAS uses AVX2 in place of AVX-512.",
        files=r"/lib(scipy_)?openblas[^/]*$",
        functions=r"\w+_(SKYLAKEX|COOPERLAKE|SAPPHIRERAPIDS)$",
    ),
    Switch(
        "NPY_DISABLE_CPU_FEATURES='X86_V4 AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL "
        "AVX512_ICL AVX512_SPR'",
        "numpy uses AVX2 in place of AVX-512. Each release takes the names that it knows.",
        files=r"/numpy/",
    ),
    Switch(
        "ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2",
        "PyTorch's own kernels, its oneDNN and its MKL use AVX2 in place of AVX-512.",
        files=r"/libtorch_cpu[^/]*$",
        makers="libtorch_cpu",
    ),
    Switch(
        "ONEDNN_MAX_CPU_ISA=AVX2",
        "oneDNN uses AVX2 in place of AVX-512.",
        files=r"/lib(dnnl|mkldnn)[^/]*$",
        functions="dnnl::",
        makers="lib(dnnl|mkldnn|tensorflow)",
    ),
    Switch(
        "MKL_ENABLE_INSTRUCTIONS=AVX2",
        "MKL uses AVX2 in place of AVX-512.",
        files=r"/libmkl_[^/]*$",
        functions="mkl_",
        makers="libmkl_",
    ),
    Switch(
        "JAVA_TOOL_OPTIONS=-XX:UseAVX=2",
        "The JVM compiles for AVX2, unless its command line has another -XX:UseAVX.",
        makers=r"libjvm\.",
        joined_by=" ",
    ),
    Switch(
        "JAVA_TOOL_OPTIONS=-XX:MaxVectorSize=16",
        "The JVM vectorizes loops with 128 bits.",
        "ymm",
        makers=r"libjvm\.",
        joined_by=" ",
    ),
    Switch(
        "DOTNET_EnableAVX512=0 DOTNET_EnableAVX512F=0",
        ".NET compiles for AVX2. The first variable is for .NET 10, the second for 8 and 9.",
        makers=r"lib(coreclr|clrjit)\.",
    ),
    Switch(
        "--asm avx2",
        "x265 uses AVX-512 only when --asm avx512 asks for it, so give this in its place.",
        files=r"/(lib)?x265[^/]*$",
        kind="option",
    ),
    Switch(
        "",
        "ONNX Runtime picks its AVX-512 kernels by itself, and has no switch for them.",
        files=r"onnxruntime[^/]*$",
        kind="none",
    ),
    Switch(
        "GODEBUG=cpu.avx512f=off,cpu.avx512bw=off,cpu.avx512vl=off,cpu.vpclmulqdq=off",
        "Go's own packages stop using AVX-512, hash/crc32 included, unless built with GOAMD64=v4.",
        functions=r"hash/crc32\.",
        language="Go",
        joined_by=",",
    ),
    Switch(
        "GODEBUG=cpu.avx512f=off,cpu.avx512bw=off,cpu.avx512vl=off",
        "Go's own packages stop using AVX-512, unless built with GOAMD64=v4. A package that asks "
        "the CPU by itself does not heed this.",
        language="Go",
        joined_by=",",
    ),
    Switch(
        "",
        "{file} came prebuilt, and no switch is known for its AVX-512 code.",
        files=PREBUILT,
        kind="none",
    ),
    Switch(
        "RUSTFLAGS='-C target-cpu=x86-64-v3'",
        "Rebuilt with this in place of any other target-cpu or target-feature, loops that rustc "
        "vectorized use 256 bits. Functions with #[target_feature] stay as they are.",
        language="Rust",
        kind="option",
    ),
    Switch(
        "-mprefer-vector-width=256",
        "If gcc or clang vectorized these loops, they use 256 bits once rebuilt with this flag. "
        "Intrinsics and assembly stay as they are.",
        files=r"^/(?!.*\.ko)",
        kind="option",
    ),
)
_NONE_KNOWN = Switch("", "No switch is known for the AVX-512 code in {file}.", kind="none")

_LANGUAGES = {
    "Go": re.compile(r"runtime\.(goexit|main|memmove|memclr)"),
    "Rust": re.compile(r"_ZN.*17h[0-9a-f]{16}E|_R[NI]|(std|core)::(rt|ops)::"),
}


def switches_for(profile: Profile, code: list[FunctionPart]) -> dict[FunctionPart, Switch | None]:
    """None for 256-bit code with no switch, since narrowing that further seldom pays."""
    functions = profile.functions.union(profile.wide_functions)
    found = {}
    for part in code:
        function, code_class = part
        if is_made_at_run_time(function.object.path):
            # The files of its callers, the nearest first, and then all the others.
            stacks = (stack for stack in profile.stacks if stack.function == function)
            callers = (file_name(frame.function) for stack in stacks for frame in stack.frames)
            names = dict.fromkeys((*callers, *sorted(set(map(file_name, functions)))))
            fitting = (s for name in names for s in SWITCHES if re.match(s.makers, name))
        else:
            # The ymm part of a zmm function goes when the function does.
            code_class = "zmm" if function.code_class == "zmm" else code_class
            symbols = {f.symbol or f.name for f in functions if f.object == function.object}
            languages = (name for name, sign in _LANGUAGES.items() if any(map(sign.match, symbols)))
            language = next(languages, "")
            fitting = (switch for switch in SWITCHES if switch.fits(function, language))
        switch = next((s for s in (*fitting, _NONE_KNOWN) if s.code_class == code_class), None)
        file = file_name(function)
        found[part] = switch and switch._replace(effect=switch.effect.replace("{file}", file))
    return found
