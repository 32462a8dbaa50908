"""Finds the scheduler's loader, and tells it the policy and the machine's topology."""

import json
import os
import platform
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from avxkit import VERSION
from avxkit.console.errors import AvxkitError
from avxkit.host.cpus import SYSFS_CPUS, core_of, parse_cpus
from avxkit.host.frequencies import Frequencies
from avxsched.scheduler import state

MOVE_DELAY_US = 50
_NAME = "avxsched-loader"
_SOURCE = Path(__file__).parent
BUILT_IN_CHECKOUT = _SOURCE / "target/release" / _NAME
_SHIPPED_IN_WHEEL = _SOURCE.parent / "_built"
_LICENSE_LOSS_UNIT = 65536


@dataclass(frozen=True)
class Policy:
    cpus: frozenset[int]
    avx_cpus: frozenset[int]
    fair_ghz: Frequencies | None
    placement: str
    ignore_cpu_max: bool

    @property
    def license_loss(self) -> float:
        """A mark does not say which license its code takes, so assume the slowest."""
        return 1 - self.fair_ghz.l2 / self.fair_ghz.l0 if self.fair_ghz else 0


def find_loader() -> Path | None:
    folders = [_SHIPPED_IN_WHEEL, BUILT_IN_CHECKOUT.parent, *os.get_exec_path(), "/usr/local/bin"]
    name = os.environ.get("AVXSCHED_LOADER") or _NAME
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found) if found else None


def usable_loader() -> Path:
    """The loader, if nothing stands in the way of running it. Otherwise names all that does."""
    loader, obstacles = find_loader(), []
    # sudo's PATH has no virtual environment in it.
    program = os.path.abspath(sys.argv[0])
    if not state.SCHED_EXT.is_dir():
        obstacles.append(
            f"This kernel ({platform.release()}) has no sched_ext. Boot Linux 6.12 or later with "
            "CONFIG_SCHED_CLASS_EXT, such as the kernel in Debian's trixie-backports. Until then "
            "`avxsched run` works without the scheduler, through CPU affinity."
        )
    if not loader:
        obstacles.append(_how_to_build(program))
    if name := state.loaded_scheduler():
        obstacles.append(
            f"The scheduler {name} is already loaded, and the kernel takes one at a time. "
            "End its process or stop its service first."
        )
    if os.geteuid() != 0:
        obstacles.append(f"Loading it needs root: sudo {shlex.join([program, *sys.argv[1:]])}")
    if obstacles or not loader:
        raise AvxkitError("\n".join(["the scheduler cannot start.", *obstacles]))
    return loader


def _how_to_build(program: str) -> str:
    named = os.environ.get("AVXSCHED_LOADER")
    cause = f"AVXSCHED_LOADER names no program ({named})" if named else "Its loader is not built"
    # An installed package's folder may be read-only, and pip would not remove what is built there.
    make = f'make -C {shlex.quote(str(_SOURCE))} BUILD="$HOME/.cache/avxsched"'
    return (
        f"{cause}. To build and install the loader, with Rust, clang, pkg-config and the "
        "development files of libelf and zlib:\n"
        f"  {make}\n"
        f"  sudo {make} install AVXSCHED={shlex.quote(program)}"
    )


def become_loader(loader: Path, policy: Policy) -> NoReturn:
    """Replace this process, so that whatever ends it also unloads the scheduler.

    scheduler/src/config.rs reads the arguments.
    """
    description = {
        "avx_cpus": sorted(policy.avx_cpus),
        "scalar_cpus": sorted(policy.cpus - policy.avx_cpus),
        "fair_ghz": policy.fair_ghz and str(policy.fair_ghz),
        "placement": policy.placement,
    }
    places = sorted(
        (_package_of(cpu), _cache_of(cpu), min(core_of(cpu)), cpu) for cpu in policy.cpus
    )
    arguments = [
        *(["--ignore-cpu-max"] if policy.ignore_cpu_max else []),
        VERSION,
        json.dumps(description),
        str(round(policy.license_loss * _LICENSE_LOSS_UNIT)),
        policy.placement,
        str(MOVE_DELAY_US * 1000),
        *(f"{cpu}:{cache}:{core}:{cpu in policy.avx_cpus:d}" for _, cache, core, cpu in places),
    ]
    os.execv(loader, [_NAME, *arguments])


def _package_of(cpu: int) -> int:
    return int((SYSFS_CPUS / f"cpu{cpu}/topology/physical_package_id").read_text())


def _cache_of(cpu: int) -> int:
    """The first CPU that shares its last-level cache. Some virtual machines describe no cache."""
    caches = sorted(SYSFS_CPUS.glob(f"cpu{cpu}/cache/index*/shared_cpu_list"))
    return min(parse_cpus(caches[-1].read_text())) if caches else 0
