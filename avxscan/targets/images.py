"""Stacks the layers of container images, from `docker save` or in OCI layout."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from avxkit.binary.kinds import BLANK
from avxscan.targets.tree import Document, Folder, Link, Node, Tree, Unread

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_NAME_KEYS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_MOST_LAYERS = 10_000


class _Manifest(NamedTuple):
    name: str
    config: str
    layers: list[str]


def stack_images(folder: Folder) -> tuple[dict[str, Node], set[str]]:
    """The images that a folder describes, by name, and which of its entries they account for."""
    if not isinstance(folder.get("manifest.json", folder.get("index.json")), Document):
        return {}, set()
    layout = Tree()
    layout.top = folder
    try:
        manifests = list(_docker_manifests(layout) or _oci_manifests(layout))
        if sum(len(manifest.layers) for manifest in manifests) > _MOST_LAYERS:
            raise ValueError(f"it lists more than {_MOST_LAYERS:,} layers")
        images: dict[str, Node] = {}
        for manifest in manifests:
            name = manifest.name + f"~{len(images)}" * (manifest.name in images)
            images[name] = _stack(layout, manifest)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"a container image with a damaged manifest ({error}). Save it again."
        return {"": Unread(cause)}, {"blobs"}
    parts = {path.partition("/")[0] for each in manifests for path in (each.config, *each.layers)}
    return images, parts


def _docker_manifests(layout: Tree) -> list[_Manifest]:
    """Empty if this is the manifest.json of something else, such as a web application."""
    document = layout.find("manifest.json")
    if not (isinstance(document, Document) and b'"Layers"' in document.text):
        return []
    entries = json.loads(document.text)
    return [
        _Manifest(
            str((entry.get("RepoTags") or [entry["Config"].rpartition("/")[2][:12]])[0]),
            entry["Config"],
            entry["Layers"] or [],
        )
        for entry in (entries if isinstance(entries, list) else ())
    ]


def _oci_manifests(layout: Tree) -> Iterator[_Manifest]:
    pending = [("index.json", "")] if layout.find("oci-layout") is not None else []
    seen = set()
    for path, name in pending:
        document = _read(layout, path)
        if "layers" in document:
            layers = [_blob(layer) for layer in document["layers"]]
            yield _Manifest(name or path.rpartition("/")[2][:12], _blob(document["config"]), layers)
        for entry in document.get("manifests") or ():
            # An index may list other platforms, and leave their blobs out.
            is_ours = entry.get("platform", {}).get("architecture", "amd64") == "amd64"
            if is_ours and _blob(entry) not in seen:
                seen.add(_blob(entry))
                names = filter(None, map(entry.get("annotations", {}).get, _NAME_KEYS))
                pending.append((_blob(entry), str(next(names, name))))


def _blob(descriptor: Any) -> str:
    return "blobs/" + str(descriptor["digest"]).replace(":", "/")


def _read(layout: Tree, path: str) -> Any:
    if not isinstance(document := layout.find(path), Document):
        raise ValueError(f"{path} is missing")
    return json.loads(document.text)


def _stack(layout: Tree, manifest: _Manifest) -> Node:
    image = Tree()
    image.is_system = True
    settings = (_read(layout, manifest.config).get("config") or {}).get("Env") or ()
    image.environment = dict(setting.partition("=")[::2] for setting in settings)
    for path in manifest.layers:
        layer = layout.find(path)
        if isinstance(layer, Tree):
            _erase(image, layer.top, "")
            _add(image, layer.top, "")
        elif isinstance(layer, Unread):
            return Unread(f"its layer {path}: {layer.cause}")
        elif layer != BLANK and not isinstance(layer, Document):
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
