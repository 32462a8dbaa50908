"""What wide code does to a host's frequency: as `avxprof clock` measured it, or as published."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import click

from avxkit.console.files import replacing
from avxkit.console.terminal import warn
from avxkit.host.cpu_models import cpu_model
from avxkit.host.frequencies import PAPER_FREQUENCIES, RECOVERY_SECONDS, Frequencies, parse_ghz
from avxkit.host.machine import Host

_LONGEST_RECOVERY_US = 1e6


@dataclass(frozen=True)
class Slowdown:
    origin: Literal["measured", "recorded", "published", "given"]
    """`avxprof clock`, `avxprof record --clock`, the table of CPU models, or --ghz."""
    ghz: Frequencies | None
    """None where the table says only that the model loses nothing."""
    recovery_seconds: float = RECOVERY_SECONDS
    noise: float = 0.0
    """The smallest drop that the measurement would have shown."""

    def drop(self, license: int) -> float:
        """The share of its frequency that a core loses at this license."""
        return 1 - self.ghz[license] / self.ghz.l0 if self.ghz else 0.0

    @property
    def drops(self) -> bool:
        return self.drop(2) > 0


SKYLAKE_SP = Slowdown("published", PAPER_FREQUENCIES)
_PUBLISHED = {"large": SKYLAKE_SP, "none": Slowdown("published", None)}


def slowdown_of(host: Host, measured: Slowdown | None) -> Slowdown | None:
    """The measurement, or else what the table of CPU models says. None if unknown."""
    return measured or _PUBLISHED.get(cpu_model(host.cpu_id).penalty)


def kept_slowdown(host: Host) -> Slowdown | None:
    """What `avxprof clock` last measured on this host with this CPU, if it is kept here."""
    for path in _kept_paths(host):
        try:
            if os.path.isfile(path):
                return slowdown_from_json(json.loads(path.read_bytes()))
        except (OSError, ValueError):
            warn(f"{path} cannot be read, and is ignored. `avxprof clock` writes it anew.")
    return None


def kept_path(host: Host) -> Path:
    return _kept_paths(host)[0]


def keep_slowdown(host: Host, measured: Slowdown) -> Path:
    """Returns the file that it wrote."""
    path = kept_path(host)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(json.dumps(slowdown_as_json(measured)) + "\n")
    return path


def slowdown_as_json(measured: Slowdown) -> dict[str, object]:
    return {
        "ghz": str(measured.ghz),
        "recovery_us": round(measured.recovery_seconds * 1e6),
        "noise": round(measured.noise, 4),
    }


def slowdown_from_json(document: Mapping[str, Any]) -> Slowdown:
    """Raises ValueError for all that `slowdown_as_json` could not have written."""
    try:
        ghz = parse_ghz(str(document["ghz"]))
        recovery_us, noise = float(document["recovery_us"]), float(document["noise"])
    except (KeyError, TypeError, click.BadParameter) as error:
        raise ValueError(f"not a clock result: {error}") from None
    if not (0 < recovery_us <= _LONGEST_RECOVERY_US and 0 <= noise <= 1):
        raise ValueError("a clock result's recovery time or noise is out of range")
    return Slowdown("measured", ghz, recovery_us / 1e6, noise)


def _kept_paths(host: Host) -> list[Path]:
    """The first is written to. `sudo avxsched start` also reads what its user measured."""
    # Hosts can share a home folder, and a virtual machine can come back on another CPU.
    name = quote(f"clock-{host.name}-{host.cpu_id}", safe="", errors="replace")[:200] + ".json"
    if os.path.isabs(state := os.environ.get("XDG_STATE_HOME", "")):
        return [Path(state, "avxkit", name)]
    users = dict.fromkeys(("", os.environ.get("SUDO_USER", "")))
    return [Path(os.path.expanduser(f"~{user}"), ".local/state/avxkit", name) for user in users]
