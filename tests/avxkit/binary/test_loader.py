"""Library resolution, against what the real loader says."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import avxscan
from avxkit.binary.glibc import Cpu, cache_entries, cached_path
from tests.avxscan.samples import ZMM, library, names, program, run_avxscan, scan_json

LOADER = os.path.realpath("/lib64/ld-linux-x86-64.so.2")


@pytest.fixture(autouse=True)
def no_library_path(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


def rpath(folder):
    return f"-Wl,--disable-new-dtags,-rpath,{folder}"


def runpath(folder):
    return f"-Wl,--enable-new-dtags,-rpath,{folder}"


def agrees_with_ldd(target, ldd=("ldd",)):
    """Check the files and the missing names, and return the paths of the libraries."""
    listing = subprocess.run([*ldd, target], capture_output=True, text=True).stdout
    scan = avxscan.scan(target)
    found = sorted(os.path.realpath(scanned.path) for scanned in scan.objects[1:])
    listed = {*map(os.path.realpath, re.findall(r"(/\S+) \(0x", listing))}
    # Newer ldds list ld.so, which they run in, even if nothing asks for it.
    assert found == ([] if listed == {LOADER} else sorted(listed))
    assert set(scan.missing) == set(re.findall(r"(\S+) => not found", listing))
    return [Path(path) for path in found]


@pytest.mark.parametrize("target", ["/bin/ls", "/lib/x86_64-linux-gnu/libstdc++.so.6"])
def test_system_files(target):
    assert agrees_with_ldd(target)


@pytest.mark.parametrize(("tag", "inherited"), [(rpath, True), (runpath, False)])
def test_only_rpath_is_inherited(tmp_path, tag, inherited):
    leaf = library(tmp_path / "lib/libleaf.so")
    middle = library(tmp_path / "lib/libmiddle.so", None, leaf)
    app = program(tmp_path / "app", middle, tag(tmp_path / "lib"))
    assert (leaf in agrees_with_ldd(app)) == inherited


def test_a_runpath_switches_inherited_rpaths_off(tmp_path):
    leaf = library(tmp_path / "lib/libleaf.so")
    middle = library(tmp_path / "lib/libmiddle.so", None, leaf, runpath(tmp_path / "elsewhere"))
    assert leaf not in agrees_with_ldd(program(tmp_path / "app", middle, rpath(tmp_path / "lib")))


@pytest.mark.parametrize(("tag", "winner"), [(rpath, "linked"), (runpath, "environment")])
def test_library_path_comes_between_rpath_and_runpath(tmp_path, monkeypatch, tag, winner):
    copies = [library(tmp_path / folder / "libx.so") for folder in ("linked", "environment")]
    app = program(tmp_path / "app", copies[0], tag(tmp_path / "linked"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/none;{tmp_path}/environment")
    assert tmp_path / winner / "libx.so" in agrees_with_ldd(app)


def test_an_empty_library_path_entry_is_the_current_directory(tmp_path, monkeypatch):
    lib = library(tmp_path / "lib/libx.so")
    monkeypatch.chdir(lib.parent)
    monkeypatch.setenv("LD_LIBRARY_PATH", ":")
    assert avxscan.scan(program(tmp_path / "app", lib)).missing == {}


@pytest.mark.parametrize("entry", ["$ORIGIN/../lib/x86_64-linux-gnu", "${ORIGIN}/../$LIB"])
def test_tokens_expand_for_the_object_that_holds_them(tmp_path, entry):
    leaf = library(tmp_path / "lib/x86_64-linux-gnu/private/libleaf.so")
    middle = library(leaf.parent.parent / "libmiddle.so", None, leaf, runpath("$ORIGIN/private"))
    assert leaf in agrees_with_ldd(program(tmp_path / "bin/app", middle, runpath(entry)))


def test_the_origin_of_a_program_is_its_real_folder(tmp_path):
    lib = library(tmp_path / "opt/libx.so")
    (tmp_path / "link").symlink_to(program(tmp_path / "opt/app", lib, runpath("$ORIGIN")))
    subprocess.run([tmp_path / "link"], check=True)
    assert str(lib) in [scanned.path for scanned in avxscan.scan(tmp_path / "link").objects]


def test_diamonds_and_cycles_load_each_file_once(tmp_path):
    here = runpath("$ORIGIN")
    base = library(tmp_path / "libbase.so")
    sides = [library(tmp_path / f"lib{side}.so", None, base, here) for side in ("left", "right")]
    library(base, None, sides[0], here)
    assert base in agrees_with_ldd(program(tmp_path / "app", *sides, here))


def test_a_loaded_library_serves_one_that_could_not_find_it(tmp_path):
    leaf = library(tmp_path / "a/libleaf.so")
    decoy = library(tmp_path / "b/libleaf.so")
    middle = library(tmp_path / "a/libmiddle.so", None, leaf, runpath(decoy.parent))
    assert decoy not in agrees_with_ldd(
        program(tmp_path / "app", middle, leaf, runpath(leaf.parent))
    )


def test_a_library_for_another_machine_is_searched_past(tmp_path):
    right = library(tmp_path / "right/libx.so")
    wrong = library(tmp_path / "wrong/libx.so", None, "-m32")
    app = program(tmp_path / "app", right, runpath(f"{wrong.parent}:{right.parent}"))
    assert right in agrees_with_ldd(app)


def test_nodeflib_hides_the_system_folders(tmp_path):
    assert agrees_with_ldd(library(tmp_path / "libx.so", None, "-lm", "-Wl,-z,nodefaultlib")) == []


@pytest.mark.parametrize(("option", "status"), [("--filter", 2), ("--auxiliary", 0)])
def test_a_filter_brings_in_the_library_that_stands_for_it(tmp_path, option, status):
    wide, here = library(tmp_path / "libwide.so", {"plain": ZMM}), runpath("$ORIGIN")
    front = library(tmp_path / "libfront.so", None, f"-Wl,{option}=libwide.so", here)
    app = program(tmp_path / "app", front, here)
    assert wide in agrees_with_ldd(app)
    run_avxscan(front, "--forbid=zmm", status=1)
    wide.unlink()
    assert bool(subprocess.run([app], capture_output=True).returncode) == bool(status)
    run_avxscan(app, "--forbid=zmm", status=status)


def test_auditors_and_preloads_are_loaded_too(tmp_path, monkeypatch):
    extra = library(tmp_path / "libextra.so", {"extra": ZMM})
    assert "extra" in names(scan_json(program(tmp_path / "audited", f"-Wl,--audit={extra}")))
    app = program(tmp_path / "app")
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/ld.so.preload").write_text("# A comment\n/libextra.so\n")
    assert names(scan_json("--sysroot", tmp_path, "/app")) == ["extra"]
    monkeypatch.setenv("LD_PRELOAD", str(extra))
    assert extra in agrees_with_ldd(app)


@pytest.mark.parametrize("libc", ["libc.so", "libc.musl-x86_64.so.1"])
def test_a_musl_library_is_judged_with_or_without_musl_at_hand(tmp_path, libc):
    stub = library(tmp_path / "stub" / libc)
    lib = library(tmp_path / "image/libx.so", {"wide": ZMM}, stub)
    for root in ([], ["--sysroot", lib.parent]):
        run_avxscan(lib, *root, "--forbid=amx")
        assert names(scan_json(lib, *root, "--forbid=zmm", status=1), "findings") == ["wide"]


@pytest.mark.parametrize(
    "needed", ["libc.so.7 libthr.so.3 libm.so.5", "libc.so liblog.so", "libc.so libstdc++.so.6"]
)
def test_another_system_s_own_libraries_are_not_missing(tmp_path, needed):
    stubs = [library(tmp_path / "stub" / name) for name in (*needed.split(), "libextra.so")]
    lib = library(tmp_path / "jar/libx.so", {"wide": ZMM}, *stubs)
    assert scan_json(lib)["missing"] == ["libextra.so"]


def test_musl_inherits_runpath(tmp_path):
    leaf = library(tmp_path / "lib/libleaf.so")
    middle = library(tmp_path / "lib/libmiddle.so", None, leaf)
    app = program(tmp_path / "app", middle, runpath("$ORIGIN/lib"), compiler="musl-gcc")
    assert leaf in agrees_with_ldd(app, ldd=("/lib/ld-musl-x86_64.so.1", "--list"))


def test_a_missing_library_is_reported_and_the_rest_scanned(tmp_path):
    gone, kept = library(tmp_path / "libgone.so"), library(tmp_path / "libkept.so", {"wide": ZMM})
    app = program(tmp_path / "app", gone, kept, runpath("$ORIGIN"))
    gone.unlink()
    document = scan_json(app)
    assert document["missing"] == ["libgone.so"] and "wide" in names(document)
    assert f"libgone.so, needed by {app}" in run_avxscan(app).stderr


@pytest.mark.parametrize("layout", ["new", "compat"])
def test_the_cache_reads_as_ldconfig_prints_it(tmp_path, layout):
    plain = library(tmp_path / "lib/libx.so.1")
    tuned = library(tmp_path / "lib/glibc-hwcaps/x86-64-v3/libx.so.1")
    cache = tmp_path / "cache"
    subprocess.run(["ldconfig", "-X", "-i", "-c", layout, "-C", cache, plain.parent], check=True)
    read, v3 = cache.read_bytes(), Cpu(3, "x86_64", ("x86-64-v3", "x86-64-v2"), ())
    assert cached_path(cache_entries(read, "libx.so.1"), v3) == str(tuned)
    printed = subprocess.check_output(["ldconfig", "-p", "-C", cache], text=True)
    entries = re.findall(r"\t(\S+) \(libc6,x86-64(?:, OS ABI[^)]*)?\) => (\S+)", printed)
    v1 = Cpu(1, "x86_64", (), ())
    paths = {name: cached_path(cache_entries(read, name), v1) for name, _ in entries}
    assert paths == dict(reversed(entries))
    assert cache_entries(read[:100], "libx.so.1") == cache_entries(read, "x.so.1") == []


class TestSysroot:
    @pytest.fixture
    def image(self, tmp_path):
        """Its program needs one library through an absolute link, and zlib, which it lacks."""
        real = library(tmp_path / "image/opt/store/libx.so", {"inside": ZMM})
        (tmp_path / "image/usr/lib").mkdir(parents=True)
        (tmp_path / "image/usr/lib/libx.so").symlink_to("/opt/store/libx.so")
        (tmp_path / "image/usr/lib/libz.so.1").symlink_to("/lib/x86_64-linux-gnu/libz.so.1")
        program(tmp_path / "image/usr/bin/app", real, "-l:libz.so.1")
        return tmp_path / "image"

    @pytest.mark.parametrize("target", ["/usr/bin/app", "usr/bin/app", "{}/usr/bin/app", "/usr"])
    def test_nothing_comes_from_this_machine(self, image, target):
        scan = avxscan.scan(target.format(image), sysroot=image)
        assert [function.name for function in scan.functions] == ["inside"]
        assert {"libz.so.1", "libc.so.6"} <= set(scan.missing)
        assert all(os.path.realpath(each.path).startswith(f"{image}/") for each in scan.objects)

    def test_no_target_means_the_whole_image(self, image):
        assert names(scan_json("--sysroot", image)) == ["inside"]

    def test_the_cache_is_the_image_s_own(self, image, tmp_path):
        (image / "usr/lib/libx.so").unlink()
        elsewhere = library(tmp_path / "cached/libx.so", {"cached": ZMM}).parent
        (image / "etc").mkdir()
        cache = image / "etc/ld.so.cache"
        subprocess.run(["ldconfig", "-X", "-i", "-C", cache, elsewhere], check=True)
        shutil.move(elsewhere, shutil.copytree(elsewhere, f"{image}{elsewhere}") + "/moved")
        assert names(scan_json("--sysroot", image, "/usr/bin/app")) == ["cached"]

    def test_a_file_of_this_machine_never_stands_in_silently(self, image):
        result = run_avxscan("--sysroot", image, "/bin/ls")
        assert "/bin/ls is not in" in result.stderr and "libc.so.6, needed by" in result.stderr
