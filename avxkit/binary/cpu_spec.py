"""CPUs as users name them: a model, a level, `host` or `@FILE`, with features added or removed."""

import re
from pathlib import Path

from avxkit.binary.features import family, feature, in_level, squash, unknown_feature
from avxkit.binary.native import FEATURES, Cpu
from avxkit.console.errors import AvxkitError, reporting_os_errors

_LEVEL_PREFIX = "x86-64-v"
# The forms of a QEMU model differ in mitigations and TSX, which no compiler's output needs.
_QEMU_SUFFIX = re.compile(r"(-(notsx|ibrs|ibpb|v\d+))+$", re.IGNORECASE)
_OTHER_NAMES = {"ymm": "avx", "zmm": "avx512f", "osxsave": "xsave"}
# The first CPU's part of /proc/cpuinfo, and all of lscpu, are far shorter.
_MOST_CHARACTERS = 1 << 16
# Besides our features: Linux's flags that start with the name of one, and two that we look for.
_FLAGS = {*FEATURES, "3dnowprefetch", "xsaveerptr", "rtm_always_abort", "sse2", "lm"}


def parse(spec: str) -> Cpu:
    """The one CPU that SPEC names. A level is a CPU with just that level's features."""
    if spec.startswith("@"):
        file, *changes = re.split(r",(?=[-+])", spec)
        return _changed(_reported(Path(file[1:]).expanduser(), file), changes)
    name, *changes = _words(spec)
    return _changed(_model(name), changes)


def covered_by(spec: str) -> list[Cpu]:
    """As `parse`, but a level stands for every model of that level or above."""
    first = parse(spec)
    if not first.name.startswith(_LEVEL_PREFIX):
        return [first]
    name, *changes = _words(spec)
    level = set(_model(name).flags)
    return [_changed(cpu, changes) for _, cpu in Cpu.models() if level <= set(cpu.flags)]


def with_everything_but(features: list[str]) -> Cpu:
    """A CPU that lacks only these features, and those that need them."""
    newest = _model("diamondrapids").changed("", list(FEATURES), [])
    removed = [_OTHER_NAMES.get(name, name) for name in features]
    return newest.changed(f"a CPU without {', '.join(features)}", [], removed)


def _words(spec: str) -> list[str]:
    return [word.strip() for word in spec.split(",") if word.strip()] or [""]


def _model(name: str) -> Cpu:
    if squash(name) in ("host", "native"):
        if host := Cpu.host():
            return host
        raise AvxkitError("this machine is not x86-64, so `host` names no CPU. Name a model.")
    models = {squash(known): (known, cpu) for names, cpu in Cpu.models() for known in names}
    for spelling in (name, _QEMU_SUFFIX.sub("", name)):
        # x86-64-v5 is not a form of x86-64.
        if (found := models.get(squash(spelling.replace(" ", "")))) and (
            spelling == name or not found[1].name.startswith(_LEVEL_PREFIX)
        ):
            return found[1]

    import difflib

    close = difflib.get_close_matches(squash(name), models, n=4, cutoff=0.55)
    near = dict.fromkeys(models[key][0] for key in close)
    raise AvxkitError(
        f"unknown CPU {name!r}. "
        + (f"Did you mean {' or '.join(near)}? " if near else "")
        + "Give a model as gcc's -march or QEMU names it (such as nehalem or znver3), a level "
        "(such as x86-64-v2), host, or @FILE with the output of lscpu."
    )


def _changed(cpu: Cpu, changes: list[str]) -> Cpu:
    for change in changes:
        word, _, state = change.lower().partition("=")
        if state not in ("", "on", "off"):
            raise AvxkitError(f"{change!r}: write +FEATURE or -FEATURE.")
        is_removed = word.startswith("-") or state == "off"
        word = word.lstrip("+-")
        names = _features(word)
        name = f"{cpu.name},{'-' if is_removed else '+'}{word}"
        cpu = cpu.changed(name, [], names) if is_removed else cpu.changed(name, names, [])
    return cpu


def _features(word: str) -> list[str]:
    """A family stands for its basic members, since what needs those goes with them."""
    if other := _OTHER_NAMES.get(squash(word)):
        return [other]
    if squash(word) in ("avx10", "avx101"):
        return ["avx10_1"]
    if not (members := feature(word) or family(word) & in_level(4) or family(word)):
        raise unknown_feature(word)
    return sorted(members)


def _reported(path: Path, name: str) -> Cpu:
    """From /proc/cpuinfo or lscpu. Their labels are translated, so only values are read."""
    with reporting_os_errors(), path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MOST_CHARACTERS)
    # Other fields name features too, as in "Mitigation; AVX disabled".
    fields = re.split(r"(?m)^.*?[:\uff1a]", text.lower())
    words = next((found for found in map(_unwrapped, fields) if "sse2" in found), None)
    if words is None or (len(fields) > 1 and "lm" not in words):
        raise AvxkitError(
            f"{path} holds no whole list of an x86-64 CPU's flags. Save all the output of "
            "Linux's `lscpu` or /proc/cpuinfo, or just the flags, from sse2 on."
        )
    flags = {flag for word in words for flag in feature(word)} & FEATURES.keys()
    # Some programs choose code by the model's number, so take that of the nearest model.
    models = [cpu for _, cpu in Cpu.models()]
    of_vendor = [cpu for cpu in models if cpu.vendor.lower() in text.lower()]
    nearest = min(of_vendor or models, key=lambda cpu: len(flags ^ set(cpu.flags)))
    return Cpu(name, nearest.vendor, nearest.signature, sorted(flags))


def _unwrapped(field: str) -> list[str]:
    """The words of a field. Terminals and lscpu break lines in the middle of a word."""
    words: list[str] = []
    for line in field.splitlines():
        on_line = re.findall(r"[\w.]+", line)
        if words and on_line and words[-1] + on_line[0] in _FLAGS:
            words[-1] += on_line.pop(0)
        words += on_line
    return words
