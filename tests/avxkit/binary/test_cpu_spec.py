import os
import re
import subprocess
import textwrap
from functools import cache
from pathlib import Path

import pytest

from avxkit.binary.cpu_spec import covered_by, parse, with_everything_but
from avxkit.binary.features import feature, in_level
from avxkit.binary.native import FEATURES, Cpu
from avxkit.console.errors import AvxkitError

COMPILERS_NAMES = {
    "pclmul": "pclmulqdq",
    "cmpxchg16b": "cx16",
    "sahf": "lahf_lm",
    "lahfsahf": "lahf_lm",
    "3dnowa": "3dnowext",
    "kl": "keylocker",
}
# What the chips have, and a compiler does not say or cannot use.
BEYOND_COMPILERS = {"aes", "rdtscp", "monitor", "rdpru", "user_shstk", "rtm", "aeskle"}


def ours(names):
    return {f for name in names for f in feature(COMPILERS_NAMES.get(name, name))}


def output(*command):
    environment = os.environ | {"RUSTC_BOOTSTRAP": "1", "LC_ALL": "C"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    return "" if result.stderr else result.stdout


@cache
def by_gcc(model):
    if not (text := output("gcc", f"-march={model}", "-Q", "--help=target")):
        return None
    return ours(re.findall(r"-m(\S+)\s+\[enabled\]", text)), ours(re.findall(r"-m(\S+)", text))


def by_llvm(model):
    text = output("rustc", "--print", "cfg", f"-Ctarget-cpu={model}")
    return ours(re.findall(r'target_feature="(.*)"', text)) if text else None


def test_each_model_has_what_the_compilers_agree_on_and_nothing_that_neither_gives_it():
    models = {names[0]: set(cpu.flags) & FEATURES.keys() for names, cpu in Cpu.models()}
    llvm = {name: found for name in models if (found := by_llvm(name)) is not None}
    known_to_llvm = set().union(*llvm.values())
    compared = 0
    for name, flags in models.items():
        opinions = [(llvm[name], known_to_llvm)] if name in llvm else []
        opinions += filter(None, [by_gcc(name)])
        for flag in FEATURES.keys() - BEYOND_COMPILERS:
            votes = {flag in given for given, known in opinions if flag in known}
            assert not votes or (flag in flags) in votes, (name, flag)
        compared += bool(opinions)
    assert compared >= 50


def test_every_64_bit_model_of_gcc_is_known():
    listed = re.search(r"for -march= option:\s+(.*)", output("gcc", "--target-help"))[1].split()
    models = [name for name in listed if name != "native" and by_gcc(name)]
    assert len(models) > 50
    for name in models:
        assert parse(name).name


def test_the_host_is_as_linux_lists_it():
    listed = set(re.search(r"flags\s*:(.*)", Path("/proc/cpuinfo").read_text())[1].split())
    assert in_level(4) & listed == in_level(4) - set(parse("host").lacks)
    assert in_level(4) & listed == in_level(4) - set(parse("@/proc/cpuinfo").lacks)


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("Ivy Bridge", "ivybridge"),
        ("Skylake-Server-noTSX-IBRS", "skylake-avx512"),
        ("EPYC-Rome-v2", "znver2"),
        ("X86_64_V2", "x86-64-v2"),
        ("x86-64", "x86-64-v1"),
        ("Haswell, -BMI2,aes=off", "haswell,-bmi2,-aes"),
    ],
)
def test_spellings(spec, name):
    assert parse(spec).name == name


def test_what_needs_a_feature_goes_with_it():
    def lost(change):
        return set(parse("znver4").flags) - set(parse(f"znver4,{change}").flags)

    assert lost("-bmi2") == {"bmi2"}
    assert lost("-avx512") == {flag for flag in parse("znver4").flags if "512" in flag}
    assert lost("-avx") == lost("-avx2") | {"avx", "fma", "f16c", "vaes", "vpclmulqdq"}
    assert {"avx", "xsave", "ssse3"} <= set(parse("v1,+avx2").flags)
    assert set(with_everything_but(["adx"]).lacks) == {"adx"}


def test_without_xsave_avx_shows_but_does_not_run():
    cpu = parse("haswell,-xsave")
    assert {"avx", "avx2", "fma"} <= set(cpu.flags) & set(cpu.lacks)
    assert "bmi2" not in cpu.lacks


def test_a_level_covers_the_models_that_reach_it():
    names = {cpu.name for cpu in covered_by("v2")}
    assert {"x86-64-v2", "silvermont", "bdver1", "znver5"} <= names
    assert not {"core2", "amdfam10"} & names
    assert [cpu.name for cpu in covered_by("nehalem")] == ["nehalem"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ivybrige", "Did you mean ivybridge"),
        ("x86-64-v5", "unknown CPU"),
        ("", "unknown CPU"),
        ("haswell,-bmi3", "unknown feature 'bmi3'"),
        ("@/dev/null", "no whole list"),
        ("@/nonexistent", "No such file"),
    ],
)
def test_mistakes(spec, message):
    with pytest.raises(AvxkitError, match=message):
        parse(spec)


@pytest.mark.parametrize("width", range(30, 42))
def test_lscpu_in_another_language_with_flags_broken_anywhere(tmp_path, width):
    cpu = parse("goldmont-plus")
    flags = " ".join(["fpu", "sse", "sse2", "lm", "3dnowprefetch", *cpu.flags, "arat"])
    lines = "\n        ".join(flags[at : at + width] for at in range(0, len(flags), width))
    report = tmp_path / "lscpu, pasted.txt"
    text = textwrap.dedent("""\
        厂商 ID\uff1a GenuineIntel
          标记\uff1a {}
        Gather data sampling: Mitigation; AVX disabled, no microcode
        """)
    report.write_text(text.format(lines), encoding="utf-8-sig", newline="\r\n")
    assert parse(f"@{report}").flags == cpu.flags
    assert parse(f"@{report}").signature == cpu.signature
