"""A container image is scanned as the file system that its layers add up to."""

import gzip
import hashlib
import json
import tarfile

import pytest

import avxscan
from tests.avxscan.samples import ZMM, library, names, program, scan_json
from tests.avxscan.targets.packers import tar, write_tree, zstd
from tests.commands import run


def oci(layers, environment=()):
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        files[f"blobs/sha256/{(digest := hashlib.sha256(content).hexdigest())}"] = content
        return {"digest": f"sha256:{digest}", "size": len(content)}

    config = blob({"config": {"Env": environment}})
    manifest = blob({"config": config, "layers": [blob(zstd(layer)) for layer in layers]})
    absent = {"digest": "sha256:" + "0" * 64, "platform": {"architecture": "arm64"}}
    index = blob({"manifests": [absent, manifest | {"platform": {"architecture": "amd64"}}]})
    return files | {"index.json": json.dumps({"manifests": [index]}).encode()}


def docker(*images):
    files, manifest = {f"{'c' * 64}.json": b"{}"}, []
    for number, layers in enumerate(images):
        paths = [f"{hashlib.sha256(layer).hexdigest()}/layer.tar" for layer in layers]
        files |= dict(zip(paths, layers, strict=True))
        manifest += [{"Config": f"{'c' * 64}.json", "RepoTags": [f"a:{number}"], "Layers": paths}]
    return files | {"manifest.json": json.dumps(manifest).encode(), "repositories": b"{}"}


def save(path, files):
    path.write_bytes(gzip.compress(tar(files), 1))
    return path


@pytest.fixture
def code(tmp_path):
    return lambda name: library(tmp_path / f"built/{name}.so", {name: ZMM}).read_bytes()


@pytest.mark.parametrize("store", [save, write_tree])
@pytest.mark.parametrize("layout", [oci, lambda layers: docker(layers)])
def test_layers_and_whiteouts_apply(tmp_path, code, layout, store):
    gone = code("gone")
    below = {"a/removed": gone, "a/replaced": gone, "a/kept": code("kept"), "b/c/hidden": gone}
    below |= {"d/e": gone, "link": "a", "relinked": "a"}
    above = {"a/.wh.removed": b"", "a/replaced": code("new"), "b/fresh": code("fresh")}
    above |= {"b/.wh..wh..opq": b"", ".wh.d": b"", "link/through": code("through")}
    above |= {"relinked": None, "relinked/.wh..wh..opq": b""}
    image = store(tmp_path / "image", layout([tar(below), tar({}), tar(above)]))
    result = avxscan.scan(image)
    assert {f.object.removeprefix(f"{image}/"): f.name for f in result.functions} == {
        "a/kept": "kept",
        "a/replaced": "new",
        "a/through": "through",
        "b/fresh": "fresh",
    }
    assert not result.unscanned
    assert [f.name for f in avxscan.scan(f"{image}/link/kept").functions] == ["kept"]


def test_a_hard_link_outlives_its_original_in_a_lower_layer(tmp_path, code):
    link = tarfile.TarInfo("kept")
    link.type, link.linkname = tarfile.LNKTYPE, "first"
    layers = [tar({"first": code("wide")}), link.tobuf() + bytes(1024), tar({".wh.first": b""})]
    image = save(tmp_path / "image", oci(layers))
    assert [f.object for f in avxscan.scan(image).functions] == [f"{image}/kept"]


def test_libraries_come_from_the_image_and_never_from_the_host(tmp_path):
    needed = library(tmp_path / "libneeded.so", {"wide": ZMM})
    files = {"bin/app": program(tmp_path / "app", needed).read_bytes(), "lib": "/opt"}
    layers = [tar(files), tar({"private/libneeded.so": needed.read_bytes()})]
    app = f"{save(tmp_path / 'image', oci(layers))}/bin/app"
    document = scan_json(app, env={"LD_LIBRARY_PATH": f"{tmp_path}:/private"})
    assert {"libc.so.6", "libneeded.so"} < set(document["missing"])
    assert len(document["objects"]) == 1
    save(tmp_path / "image", oci(layers, ["LD_LIBRARY_PATH=/private"]))
    assert names(scan_json(app)) == ["wide"]


def test_the_image_s_own_c_library_is_exempt(tmp_path):
    libc = library(tmp_path / "libc.so.6", {"copy": ZMM}).read_bytes()
    image = save(tmp_path / "image", oci([tar({"usr/lib64/libc.so.6": libc})]))
    assert "Exempt" in run("avxscan", image, "--forbid=zmm").stderr


def test_several_images_are_told_apart_by_tag(tmp_path, code):
    image = save(tmp_path / "both", docker([tar({"x": code("one")})], [tar({"x": code("two")})]))
    assert [f.object for f in avxscan.scan(image).functions] == [f"{image}/a:{n}/x" for n in (0, 1)]


@pytest.mark.parametrize("layer", [None, b"ciphertext" * 99, tar({"a": b"a" * 999})[:700]])
def test_a_layer_that_cannot_be_read_fails_the_gate(tmp_path, layer):
    files = docker([tar({"x": library(tmp_path / "clean.so").read_bytes()}), b"?"])
    del files[path := next(path for path, content in files.items() if content == b"?")]
    image = save(tmp_path / "image", files | ({path: layer} if layer else {}))
    assert path in run("avxscan", image, "--forbid=zmm", status=2).stderr


def test_another_kind_of_manifest_makes_no_image(tmp_path, code):
    site = save(tmp_path / "site", {"manifest.json": b"{", "index.json": b"[]", "x": code("x")})
    assert not avxscan.scan(site).unscanned
