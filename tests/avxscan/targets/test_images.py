"""A container image is scanned as the file system that its layers add up to."""

import gzip
import hashlib
import json
import tarfile

import pytest

import avxscan
from tests.avxscan.samples import YMM, ZMM, library, names, program, run_avxscan, scan_json
from tests.avxscan.targets.packers import tar, write_tree, zstd


class Layout(dict):
    """The files of an OCI layout."""

    def __init__(self):
        super().__init__({"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'})

    def blob(self, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self[f"blobs/sha256/{(digest := hashlib.sha256(content).hexdigest())}"] = content
        return {"digest": f"sha256:{digest}", "size": len(content)}

    def image(self, layers, platform="linux/amd64", environment=(), *, tag=None):
        """Its entry for an index. With a tag, Docker's manifest.json names it too."""
        fields = dict(zip(("os", "architecture", "variant"), platform.split("/"), strict=False))
        layers = [self.blob(layer) for layer in layers]
        config = self.blob(fields | {"config": {"Env": environment}, "history": layers})
        if tag:
            config_path, *paths = (f"blobs/sha256/{b['digest'][7:]}" for b in (config, *layers))
            entry = {"Config": config_path, "RepoTags": [tag], "Layers": paths}
            self["manifest.json"] = json.dumps([entry]).encode()
        return self.blob({"config": config, "layers": layers}) | {"platform": fields}

    def index(self, *entries):
        top = {"manifests": [self.blob({"manifests": entries})]}
        return self | {"index.json": json.dumps(top).encode()}

    def drop(self, content):
        del self[f"blobs/sha256/{hashlib.sha256(content).hexdigest()}"]


def oci(layers, environment=()):
    layout = Layout()
    absent = {"digest": "sha256:" + "0" * 64, "platform": {"architecture": "arm64"}}
    return layout.index(absent, layout.image(map(zstd, layers), environment=environment))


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
    assert "Exempt" in run_avxscan(image, "--forbid=zmm").stderr


def test_several_images_are_told_apart_by_tag(tmp_path, code):
    image = save(tmp_path / "both", docker([tar({"x": code("one")})], [tar({"x": code("two")})]))
    assert [f.object for f in avxscan.scan(image).functions] == [f"{image}/a:{n}/x" for n in (0, 1)]


@pytest.mark.parametrize("layer", [None, b"ciphertext" * 99, tar({"a": b"a" * 999})[:700]])
def test_a_layer_that_cannot_be_read_fails_the_gate(tmp_path, layer):
    files = docker([tar({"x": library(tmp_path / "clean.so").read_bytes()}), b"?"])
    del files[path := next(path for path, content in files.items() if content == b"?")]
    image = save(tmp_path / "image", files | ({path: layer} if layer else {}))
    assert path in run_avxscan(image, "--forbid=zmm", status=2).stderr


def test_another_kind_of_manifest_makes_no_image(tmp_path, code):
    site = save(tmp_path / "site", {"manifest.json": b"{", "index.json": b"[]", "x": code("x")})
    assert not avxscan.scan(site).unscanned


def test_the_index_decides_which_platforms_are_read(tmp_path, code):
    layout = Layout()
    arm = layout.image([tar({"jni.so": code("stray")})], "linux/arm64", tag="app:1")
    attestation = layout.image([b'{"predicate": {}}'], "unknown/unknown")
    files = layout.index(arm, attestation, layout.image([tar({"app": code("ours")})]))
    image = save(tmp_path / "image", files)
    assert [(f.object, f.name) for f in avxscan.scan(image).functions] == [(f"{image}/app", "ours")]


@pytest.mark.parametrize(("in_base", "status"), [(False, 0), (True, 1)])
def test_a_variant_is_held_to_its_own_level(tmp_path, in_base, status):
    fast = library(tmp_path / "libfast.so", {"fast": YMM})
    plain, app = library(tmp_path / "plain.so"), library(tmp_path / "app.so", None, fast)
    wide = tar({"app": app.read_bytes(), "usr/lib/libfast.so": fast.read_bytes()})
    layout = Layout()
    base = layout.image([tar({"plain": plain.read_bytes()}), *[wide] * in_base], tag="a:1")
    image = save(tmp_path / "image", layout.index(layout.image([wide], "linux/amd64/v3"), base))
    found = scan_json(image, "--max-level=v2", status=status)
    build = "a:1" if in_base else "a:1@linux-amd64-v3"
    assert [f["object"] for f in found["functions"]] == [f"{image}/{build}/usr/lib/libfast.so"]
    run_avxscan(image, "--forbid=avx2", status=1)


def test_a_platform_that_was_left_out_is_no_damage(tmp_path, code):
    shared, own, other = tar({"x": code("x")}), tar({"y": code("y")}), tar({"z": b"z"})
    layout = Layout()
    windows = {"digest": "sha256:" + "0" * 64, "platform": {"os": "windows"}}
    entries = layout.image([shared]), layout.image([shared, own, other], "linux/amd64/v2"), windows
    layout.drop(own)
    with pytest.raises(avxscan.AvxkitError, match=r"amd64-v2: its layer .* is missing"):
        avxscan.scan(save(tmp_path / "image", layout.index(*entries)))
    layout.drop(other)
    result = avxscan.scan(save(tmp_path / "image", layout.index(*entries)))
    assert ([f.name for f in result.functions], result.unscanned) == (["x"], {})


def test_an_image_without_its_amd64_build_does_not_pass(tmp_path):
    layout, clean = Layout(), library(tmp_path / "clean.so")
    arm = layout.image([tar({"jni.so": clean.read_bytes()})], "linux/arm64", tag="app:1")
    amd64 = layout.image([layer := tar({"app": b"?"})])
    layout.drop(layer)
    image = save(tmp_path / "image", layout.index(arm, amd64))
    assert "linux/amd64 image is missing" in run_avxscan(image, "--forbid=zmm", status=2).stderr
    image = save(tmp_path / "image", layout.index(arm))
    assert "an image for linux/arm64" in run_avxscan(image, "--forbid=zmm", status=2).stderr


@pytest.mark.parametrize("store", [save, write_tree])
@pytest.mark.parametrize("pack", [gzip.compress, bytes])
def test_a_layer_that_lacks_only_its_padding_is_whole(tmp_path, code, pack, store):
    content = code("last").ljust(20_001, b"\0")
    layer, layout = tar({"last": content})[: 512 + len(content)], Layout()
    image = store(tmp_path / "image", layout.index(layout.image([pack(layer)])))
    assert [f.name for f in avxscan.scan(image).functions] == ["last"]
    image = store(tmp_path / "cut", layout.index(layout.image([pack(layer[:-1])])))
    with pytest.raises(avxscan.AvxkitError, match="its layer"):
        avxscan.scan(image)


def test_a_layer_that_is_cut_between_two_files_is_told_by_its_digest(tmp_path, code):
    layer, layout = tar({"first": bytes(512), "second": code("second")}), Layout()
    files = layout.index(layout.image([layer]))
    image = save(tmp_path / "image", {n: c[:1024] if c == layer else c for n, c in files.items()})
    with pytest.raises(avxscan.AvxkitError, match="cut short"):
        avxscan.scan(image)
