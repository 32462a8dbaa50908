"""--baseline, from a binary and from a saved scan."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from tests.avxscan.samples import YMM, ZMM, library, program, run_avxscan, scan_json

STORED = Path(__file__).parent / "stored/schema-1.json"
OLD = {"same": f"nop; {ZMM}", "grows": YMM, "goes": f"{YMM}; {YMM}", "unrolled": f"cld; {YMM}"}
NEW = {
    "comes": f"{ZMM}; {ZMM}",
    "same": OLD["same"],
    "grows": ZMM,
    "unrolled": f"cld; {YMM}; {YMM}",
}
EXPECTED = [("added", "comes"), ("widened", "grows"), ("changed", "unrolled"), ("removed", "goes")]


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    return library(folder / "libx.so.1", OLD), library(folder / "renamed.so", NEW)


def changes(new, old, **options):
    document = scan_json(new, "--baseline", old, **options)
    return [(entry["change"], entry["name"]) for entry in document["changes"]]


def test_against_a_binary(builds):
    old, new = builds
    assert changes(new, old) == EXPECTED
    assert ("narrowed", "grows") in changes(old, new)


def test_against_a_saved_scan_however_it_was_saved(builds, tmp_path):
    old, new = builds
    text = json.dumps(scan_json(old), indent=1)
    (tmp_path / "saved").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert changes(new, tmp_path / "saved") == EXPECTED
    assert changes(new, "/dev/stdin", input=text) == EXPECTED


def test_the_stored_scan_of_schema_1(builds, tmp_path):
    assert changes(builds[1], STORED) == EXPECTED
    # Stripped, they match only if fingerprints are still computed as they were.
    assert changes(library(tmp_path / "libx.so.1", OLD, "-s", hidden=True), STORED) == []


def test_every_stored_key_is_still_written(builds):
    written = scan_json(builds[0].name, cwd=builds[0].parent)
    stored = json.loads(STORED.read_text())
    assert stored.keys() <= written.keys()
    for key in ("objects", "functions"):
        for then, now in zip(stored[key], written[key], strict=True):
            # The linker decides these.
            placed = {name: now[name] for name in then.keys() & {"address", "build_id"}}
            assert (then | placed).items() <= now.items()


def test_nameless_functions_match_by_fingerprint_wherever_they_move(tmp_path):
    old = library(tmp_path / "old.so", OLD, "-s", hidden=True)
    new = library(tmp_path / "new.so", {"twin": OLD["same"]} | OLD, "-s", hidden=True)
    assert [kind for kind, _ in changes(new, old)] == ["added"]


def test_table_and_csv(builds):
    old, new = builds
    table = run_avxscan(new, "--baseline", old).stdout.splitlines()
    assert table[2].split() == [
        "widened",
        "1->0",
        "0->1",
        "0->1",
        "0->2",
        "grows",
        "renamed.so",
        "+avx512f",
    ]
    assert table[-1] == "1 added, 1 widened, 1 changed, 1 removed"
    text = run_avxscan(new, "--baseline", old, "--format=csv").stdout
    assert [(row["change"], row["name"]) for row in csv.DictReader(text.splitlines())] == EXPECTED
    itself = run_avxscan(old, "--baseline", old)
    assert "the same" in itself.stdout and "very same libx.so.1" in itself.stderr


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:200], "not a saved scan"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "has schema 2"),
        (lambda text: text.replace('"zmm": 0', '"zmm": "0"'), "'zmm' is '0'"),
        (lambda text: text.replace('"missing": []', '"missing": [1]'), "not text"),
        (lambda text: text.replace('"functions"', '"events"'), "lacks 'functions'"),
    ],
)
def test_a_bad_saved_scan(builds, tmp_path, edit, message):
    (tmp_path / "old.json").write_text(edit(STORED.read_text()))
    result = run_avxscan(builds[1], "--baseline", tmp_path / "old.json", status=2)
    assert message in result.stderr


def image(root, functions):
    """/usr/bin/app needs libouter.so, which needs libx.so.1."""
    inner = library(root / "usr/lib/libx.so.1", functions)
    outer = library(root / "usr/lib/libouter.so", None, inner)
    library(root / "usr/bin/app", None, outer)
    (root / "etc").mkdir()
    (root / "etc/os-release").touch()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    image(folder / "old", OLD)
    image(folder / "new", NEW)
    return folder


@pytest.mark.parametrize(
    ("target", "old"),
    [
        ("/", "old"),
        ("new", "old/"),
        ("/usr/bin/app", "old"),
        ("new/usr/bin/app", "old"),
        ("/usr/bin/app", "old/usr/bin/app"),
        ("/usr/lib", "old/usr/lib"),
    ],
)
def test_an_old_image_loads_its_own_libraries(images, target, old):
    for spelling in (old, images / old):
        document = scan_json("--sysroot=new", target, "--baseline", spelling, cwd=images)
        assert [(entry["change"], entry["name"]) for entry in document["changes"]] == EXPECTED


@pytest.mark.parametrize("lost", ["libx.so.1", "libouter.so"])
@pytest.mark.parametrize("sides", [("whole", "broken"), ("broken", "whole")])
@pytest.mark.parametrize("saved", [False, True])
def test_a_library_that_one_side_lacks_is_not_a_change(images, tmp_path, lost, sides, saved):
    for name in sides:
        shutil.copytree(images / "old", tmp_path / name)
    (tmp_path / "broken/usr/lib" / lost).unlink()
    old, new = (tmp_path / name for name in sides)
    if saved:
        document = scan_json("--sysroot", old, "/usr/bin/app")
        (old := tmp_path / "old.json").write_text(json.dumps(document))
    result = run_avxscan("--sysroot", new, "/usr/bin/app", "--baseline", old)
    assert "that could be compared is the same" in result.stdout
    assert "only one side scanned them: libx.so.1" in result.stderr


def test_no_deps_on_one_side_only(tmp_path):
    app, saved = program(tmp_path / "app"), tmp_path / "old.json"
    saved.write_text(json.dumps(scan_json(app)))
    result = run_avxscan(app, "--no-deps", "--baseline", saved)
    assert "the same" in result.stdout and "libc.so.6" in result.stderr
    saved.write_text(json.dumps(scan_json(app, "--no-deps")))
    assert "saved with --no-deps" in run_avxscan(app, "--baseline", saved).stderr


def test_a_csv_is_no_baseline(builds, tmp_path):
    (tmp_path / "old.CSV").write_text(run_avxscan(builds[0], "--format=csv").stdout)
    result = run_avxscan(builds[1], "--baseline", tmp_path / "old.CSV", status=2)
    assert "--format json" in result.stderr


def test_a_saved_scan_of_a_whole_image_holds_its_libraries(images, tmp_path):
    document = scan_json("--sysroot", images / "old", "--no-deps")
    (tmp_path / "old.json").write_text(json.dumps(document))
    new = ("--sysroot", images / "new", "/usr/bin/app")
    result = run_avxscan(*new, "--baseline", tmp_path / "old.json")
    assert "1 widened" in result.stdout and result.stderr == ""
