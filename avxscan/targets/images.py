"""Stacks the layers of container images, from `docker save` or in OCI layout."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from avxkit.binary.kinds import BLANK, for_other_cpu
from avxscan.targets.tree import Folder, Link, Node, Tree, Unread

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_NAME_KEYS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_MOST_LAYERS = 10_000
_LEVELS = {"v2": 2, "v3": 3, "v4": 4}


class _Platform(NamedTuple):
    os: str = "linux"
    architecture: str = "amd64"
    variant: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, self))


class _Manifest(NamedTuple):
    """One platform's build of an image."""

    name: str
    """The builds of one image share it. It may be empty."""
    config: str
    """Empty if the manifest itself was left out."""
    layers: list[str]
    platform: _Platform
    is_optional: bool = False
    """Only an index lists it. Tools save an index whole, but only the builds that they have."""


def stack_images(folder: Folder) -> tuple[dict[str, Node], set[str]]:
    """The images that a folder describes, by name, and which of its entries they account for."""
    if not any(isinstance(folder.get(name), bytes) for name in ("manifest.json", "index.json")):
        return {}, set()
    try:
        manifests = _manifests(layout := Tree(folder))
        if sum(len(manifest.layers) for manifest in manifests) > _MOST_LAYERS:
            raise ValueError(f"it lists more than {_MOST_LAYERS:,} layers")
        images: dict[str, Node] = {}
        for name, image in _images(layout, manifests):
            images[name + f"~{len(images)}" * (name in images)] = image
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"a container image with a damaged manifest ({error}). Save it again."
        return {"": Unread(cause)}, {"blobs"}
    parts = {path.partition("/")[0] for each in manifests for path in (each.config, *each.layers)}
    return images, parts


def _images(layout: Tree, manifests: list[_Manifest]) -> Iterator[tuple[str, Node]]:
    """Each x86-64 build that was saved. For an image that has none, why not."""
    whole = [m for m in manifests if all(map(layout.exists, m.layers))]
    accounted_for = {path for manifest in whole for path in manifest.layers}

    def is_left_out(manifest: _Manifest) -> bool:
        """A build that has only some of its own layers is damaged, and does not count."""
        is_present = {layout.exists(path) for path in manifest.layers if path not in accounted_for}
        return manifest.is_optional and (not manifest.config or is_present == {False})

    by_name = defaultdict(list)
    # A file that several builds share is reported under the first, so the oldest CPUs' goes first.
    for manifest in sorted(manifests, key=lambda each: _LEVELS.get(each.platform.variant, 1)):
        by_name[manifest.name].append(manifest)
    for name, builds in by_name.items():
        ours = [build for build in builds if build.platform.architecture in ("amd64", "x86_64")]
        saved = [build for build in ours if not is_left_out(build)]
        for build in saved:
            label = name or build.config.rpartition("/")[2][:12]
            if len(saved) > 1 and build.platform != _Platform():
                label += f"@{str(build.platform).replace('/', '-')}"
            yield label, _stack(layout, build)
        if not ours:
            yield name, for_other_cpu(f"an image for {builds[0].platform}")
        elif not saved:
            platform = ours[0].platform
            yield name, Unread(f"its {platform} image is missing. Pull that, and save it again.")


def _manifests(layout: Tree) -> list[_Manifest]:
    """`docker save` writes both lists. Its manifest.json has the tags, but only one platform."""
    indexed, tagged = list(_oci_manifests(layout)), list(_docker_manifests(layout))
    by_config = {manifest.config: manifest for manifest in indexed}
    tags = {by_config[m.config].name: m.name for m in tagged if m.config in by_config}
    configs = {manifest.config for manifest in tagged}
    manifests = [
        *(m._replace(platform=by_config.get(m.config, m).platform) for m in tagged),
        *(m._replace(name=tags.get(m.name, m.name)) for m in indexed if m.config not in configs),
    ]
    # That is how BuildKit marks an attestation.
    return [manifest for manifest in manifests if manifest.platform.architecture != "unknown"]


def _docker_manifests(layout: Tree) -> Iterator[_Manifest]:
    """There are none if this is the manifest.json of something else, such as a web application."""
    text = layout.find("manifest.json")
    entries = json.loads(text) if isinstance(text, bytes) and b'"Layers"' in text else None
    for entry in entries if isinstance(entries, list) else ():
        tag, config = str((entry.get("RepoTags") or [""])[0]), entry["Config"]
        yield _Manifest(tag, config, entry["Layers"] or [], _platform(_read(layout, config)))


def _oci_manifests(layout: Tree) -> Iterator[_Manifest]:
    pending = [("index.json", "", None)] if layout.exists("oci-layout") else []
    seen = set()
    for path, name, stated in pending:
        if stated and layout.find(path) is None:
            yield _Manifest(name, "", [], _platform(stated), is_optional=True)
            continue
        document = _read(layout, path)
        if "layers" in document:
            config = _blob(document["config"])
            platform = _platform(stated or _read(layout, config))
            # Windows's own base layers are fetched from their URLs, and never saved.
            is_windows = platform.os == "windows"
            saved = (each for each in document["layers"] if not (is_windows and "urls" in each))
            yield _Manifest(name, config, list(map(_blob, saved)), platform, bool(stated))
        for entry in document.get("manifests") or ():
            if _blob(entry) not in seen:
                seen.add(_blob(entry))
                names = filter(None, map(entry.get("annotations", {}).get, _NAME_KEYS))
                pending.append((_blob(entry), str(next(names, name)), entry.get("platform")))


def _platform(fields: Any) -> _Platform:
    """From an index's entry, or from an image's configuration."""
    return _Platform(**{k: str(fields[k]).lower() for k in _Platform._fields if fields.get(k)})


def _blob(descriptor: Any) -> str:
    return "blobs/" + str(descriptor["digest"]).replace(":", "/")


def _read(layout: Tree, path: str) -> Any:
    if not isinstance(text := layout.find(path), bytes):
        raise ValueError(f"{path} is missing")
    return json.loads(text)


def _stack(layout: Tree, manifest: _Manifest) -> Node:
    image, config = Tree(), _read(layout, manifest.config)
    image.is_system, image.level = True, _LEVELS.get(manifest.platform.variant, 1)
    settings = (config.get("config") or {}).get("Env") or ()
    image.environment = dict(setting.partition("=")[::2] for setting in settings)
    digests = " ".join([*manifest.layers, *((config.get("rootfs") or {}).get("diff_ids") or ())])
    for path in manifest.layers:
        layer = layout.find(path)
        if isinstance(layer, Tree):
            if layer.unconfirmed_digest and layer.unconfirmed_digest not in digests:
                return Unread(f"its layer {path} is cut short. Save the image again, whole.")
            _erase(image, layer.top, "")
            _add(image, layer.top, "")
        elif isinstance(layer, Unread):
            return Unread(f"its layer {path}: {layer}")
        elif layer != BLANK and not isinstance(layer, bytes):
            state = "missing" if layer is None else "encrypted, or no tar archive"
            return Unread(f"its layer {path} is {state}. Save the image again, whole.")
    return image


def _erase(image: Tree, folder: Folder, path: str) -> None:
    """Whiteouts hide only what the layers below hold."""
    if not isinstance(below := image.find(path), Folder):
        return
    if _OPAQUE in folder:
        below.clear()
    for name, node in folder.items():
        if name.startswith(_WHITEOUT):
            below.pop(name.removeprefix(_WHITEOUT), None)
        elif isinstance(node, Folder):
            # A folder takes the place of a link, and what the link leads to is not touched.
            if node.is_listed and isinstance(below.get(name), Link):
                del below[name]
            _erase(image, node, f"{path}/{name}")


def _add(image: Tree, folder: Folder, path: str) -> None:
    for name, node in folder.items():
        if name.startswith(_WHITEOUT):
            continue
        if isinstance(node, Link) and node.is_hard:
            original = image.find(node.target)
            linked = node if original is None or isinstance(original, Folder) else original
            image.put(f"{path}/{name}", linked, keep_replaced=False)
        elif not isinstance(node, Folder) or node.is_listed:
            image.put(f"{path}/{name}", node, keep_replaced=False)
        if isinstance(node, Folder):
            _add(image, node, f"{path}/{name}")
