"""/proc/cpuinfo as another CPU would have it."""

import re

from avxkit.binary.native import Cpu

# Linux lists these beside the feature that they belong to.
_COMPANIONS = {"xsave": ("xgetbv1", "xsaveerptr"), "pku": ("ospke",), "avx512f": ("avx10",)}


def rewritten(text: str, cpu: Cpu, host: Cpu) -> str:
    # Linux leaves out a feature that it has not turned on, though `cpuid` still shows it.
    hidden = {*cpu.lacks, *(set(host.flags) - set(cpu.flags))}
    hidden.update(name for feature in cpu.lacks for name in _COMPANIONS.get(feature, ()))
    fields = {}
    if (cpu.vendor, cpu.signature) != (host.vendor, host.signature):
        family, model = cpu.signature >> 8 & 0xF, cpu.signature >> 4 & 0xF
        fields = {
            "vendor_id": cpu.vendor,
            "cpu family": str(family + (cpu.signature >> 20 & 0xFF)),
            "model": str(model + (cpu.signature >> 12 & 0xF0)),
            "model name": cpu.name,
            "stepping": str(cpu.signature & 0xF),
        }

    def line(found: re.Match[str]) -> str:
        label, separator, value = found.groups()
        if label == "flags":
            value = " ".join(flag for flag in value.split() if flag not in hidden)
        return f"{label}{separator}{fields.get(label, value)}"

    return re.sub(r"(?m)^(.*?)(\t+: )(.*)$", line, text)
