"""Libraries that ld.so picks by the CPU, against what the real loader says."""

import os
import re
import shutil
import subprocess

import pytest

import avxscan
from avxkit.binary.glibc import cpus_of
from avxkit.host.sysroot import HOST
from tests.avxscan.samples import YMM, ZMM, library, names, program, scan_json

LD_SO = "/lib64/ld-linux-x86-64.so.2"
HERE = "-Wl,-rpath,$ORIGIN"
# With these, ld.so takes this CPU for an older one.
MASKS = ("", "-AVX512CD", "-AVX512CD,-AVX2", "-AVX512CD,-AVX2,-SSE4_2")


def listed_by_ldd(app):
    """The copies of libx.so that ld.so loads, on this CPU and on older ones."""
    tunables = ({"GLIBC_TUNABLES": f"glibc.cpu.hwcaps={mask}"} for mask in MASKS)
    listings = (subprocess.check_output(["ldd", app], env=os.environ | t) for t in tunables)
    return {os.fsdecode(path) for text in listings for path in re.findall(rb"/\S+/libx.so", text)}


def copies(*targets, **options):
    return {o.path for o in avxscan.scan(*targets, **options).objects if o.soname == "libx.so"}


def image_with_glibc(folder, release):
    (folder / "lib64").mkdir()
    banner = f"glibc-hwcaps GLIBC_PRIVATE stable release version {release}."
    (folder / LD_SO[1:]).write_text(banner)


def test_the_order_of_subfolders_is_that_of_ld_so(tmp_path):
    app = program(tmp_path / "app", "-Wl,-rpath,/nowhere")
    log = subprocess.run([app], env={"LD_DEBUG": "libs"}, capture_output=True, text=True).stderr
    searched = re.search(r"search path=(\S+)", log)[1].split(":")
    cpus = cpus_of(HOST.read(LD_SO))
    orders = [[f"/nowhere/{sub}".rstrip("/") for sub in cpu.subfolders()] for cpu in cpus]
    assert searched in orders


@pytest.mark.parametrize("folder", ["x86_64", "tls", "tls/x86_64"])
def test_a_folder_that_every_cpu_searches(tmp_path, folder):
    app = program(tmp_path / "app", library(tmp_path / "libx.so"), HERE)
    library(tmp_path / folder / "libx.so")
    assert copies(app) == listed_by_ldd(app)


def test_every_copy_that_some_cpu_would_load_is_scanned(tmp_path):
    folders = ("", "haswell", "glibc-hwcaps/x86-64-v2", "glibc-hwcaps/x86-64-v4")
    built = [library(tmp_path / folder / "libx.so") for folder in folders]
    app = program(tmp_path / "app", built[0], HERE)
    # Any CPU that searches haswell finds the copy for v2 first.
    assert listed_by_ldd(app) <= copies(app) == set(map(str, built)) - {str(built[1])}


def test_platform_has_a_value_for_each_maker(tmp_path):
    built = [library(tmp_path / folder / "libx.so") for folder in ("x86_64", "haswell")]
    app = program(tmp_path / "app", built[0], "-Wl,-rpath,$ORIGIN/$PLATFORM")
    assert listed_by_ldd(app) <= copies(app) == set(map(str, built))


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("release", "expected"), [("2.36", {"x86_64", "haswell", "avx512_1"}), ("2.37", {"lib"})]
)
def test_legacy_folders_follow_the_image_s_glibc(tmp_path, release, expected, cached):
    lib = tmp_path / ("opt/lib" if cached else "usr/lib")
    program(tmp_path / "app", library(lib / "libx.so"))
    for folder in ("x86_64", "haswell", "haswell/avx512_1"):
        (lib / folder).mkdir()
        shutil.copy(lib / "libx.so", lib / folder)
    if cached:
        (tmp_path / "etc").mkdir()
        inside = [] if os.geteuid() == 0 else ["unshare", "-r"]
        subprocess.run([*inside, "ldconfig", "-X", "-i", "-r", tmp_path, "/opt/lib"], check=True)
        if b"haswell" not in (tmp_path / "etc/ld.so.cache").read_bytes():
            expected = {"lib"}  # From 2.37 on, ldconfig writes no such entries.
    image_with_glibc(tmp_path, release)
    assert {path.split("/")[-2] for path in copies("/app", sysroot=tmp_path)} == expected


def test_a_copy_is_judged_by_the_cpus_that_load_it(tmp_path):
    app = program(tmp_path / "app", library(tmp_path / "libx.so"), HERE)
    tuned = tmp_path / "glibc-hwcaps/x86-64-v3/libx.so"
    helper = library(tmp_path / "helpers/libhelper.so", {"helper": YMM})
    library(tuned, {"fits": YMM}, helper, f"-Wl,-rpath,{helper.parent},-z,x86-64-v3")
    assert names(scan_json(app, "--max-level=v2"), "findings") == []
    assert names(scan_json(app, "--forbid=ymm", status=1), "findings") == ["fits", "helper"]
    other = program(tmp_path / "other", helper, f"-Wl,-rpath,{helper.parent}")
    assert set(names(scan_json(app, other, "--max-level=v2", status=1), "findings")) == {"helper"}
    library(tuned, {"fits": YMM, "crashes": ZMM})
    assert names(scan_json(app, "--max-level=v2", status=1), "findings") == ["crashes"]


def test_a_library_is_missing_if_a_cpu_of_the_level_finds_none(tmp_path):
    app = program(tmp_path / "app", library(tmp_path / "glibc-hwcaps/x86-64-v3/libx.so"), HERE)
    assert scan_json(app)["missing"] == scan_json(app, "--max-level=v3")["missing"] == []
    assert scan_json(app, "--max-level=v2", status=2)["missing"] == ["libx.so"]
