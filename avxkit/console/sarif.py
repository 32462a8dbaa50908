"""SARIF 2.1.0, which code review tools show beside the source, within what GitHub accepts."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from avxkit import VERSION
from avxkit.console.units import counted

_SITE = "https://docs.oasis-open.org/sarif/sarif"
_SCHEMA = f"{_SITE}/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
# GitHub shows no more than this, and refuses a file with 25,000, or of over 10 MB when gzipped.
_MOST_RESULTS = 5000
_MOST_MESSAGE_CHARACTERS = 1500
_Json = dict[str, object]


class Result(NamedTuple):
    rule: str
    is_error: bool
    """If not, it is a warning."""
    text: str
    identity: tuple[str, ...]
    """What tells it from others. To last from build to build, it holds no address or version."""
    path: str
    """The source file if that is known, or else the binary."""
    line: int | None = None
    address: int | None = None
    """In the binary."""
    function: str | None = None
    properties: _Json | None = None


def render_run(
    tool: str, remedies: Mapping[str, str], results: Sequence[Result], **properties: object
) -> str:
    """`remedies` has one for each rule. Give the worst results first, as the last may be cut."""
    rules = [
        {"id": rule, "shortDescription": {"text": f"To fix it: {remedy}."}}
        for rule, remedy in remedies.items()
    ]
    notifications = []
    if (left_out := len(results) - _MOST_RESULTS) > 0:
        text = f"Left out the {counted(left_out, 'mildest result')}. --format json has them all."
        notifications.append({"level": "warning", "message": {"text": text}})
    seen: Counter[tuple[str, ...]] = Counter()
    entries = []
    for result in results[:_MOST_RESULTS]:
        seen[result.identity] += 1
        digest = hashlib.sha256(json.dumps([result.identity, seen[result.identity]]).encode())
        fingerprints = {f"{tool}/v1": digest.hexdigest()[:32]}
        entries.append(_entry(result) | {"partialFingerprints": fingerprints})
    run = {
        "tool": {"driver": {"name": tool, "version": VERSION, "rules": rules}},
        # GitHub drops every result of a run that did not succeed. So report a gap as a result.
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": entries,
        "properties": properties,
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]})


def _entry(result: Result) -> _Json:
    place: _Json = {"artifactLocation": {"uri": _uri(result.path)}}
    if result.line:
        place["region"] = {"startLine": result.line}
    if result.address is not None:
        place["address"] = {"absoluteAddress": result.address}
    location: _Json = {"physicalLocation": place}
    if result.function:
        location["logicalLocations"] = [{"name": result.function, "kind": "function"}]
    return {
        "ruleId": result.rule,
        "level": "error" if result.is_error else "warning",
        "message": {"text": result.text[:_MOST_MESSAGE_CHARACTERS]},
        "locations": [location],
        "properties": result.properties or {},
    }


def _uri(path: str) -> str:
    """Relative to the current folder if inside it, as tools match such paths to a repository's."""
    relative = os.path.relpath(path)
    if relative.startswith("../"):
        return "file://" + quote(os.fsencode(os.path.abspath(path)))
    return quote(os.fsencode(relative))
