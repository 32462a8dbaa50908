"""Finds the scheduler's loader, and tells it the policy and the machine's topology."""

import itertools
import json
import os
import platform
import shlex
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from avxkit import VERSION
from avxkit.console.errors import AvxkitError
from avxkit.host.cpus import SYSFS_CPUS, core_of, online_cpus, parse_cpus
from avxkit.host.frequencies import Frequencies
from avxsched.scheduler import state

MOVE_DELAY_US = 50
# In the order of `enum placement` in bpf/interface.h.
PLACEMENTS = ("default", "local", "move")
_NAME = "avxsched-loader"
_SOURCE = Path(__file__).parent
BUILT_IN_CHECKOUT = _SOURCE / "target/release" / _NAME
_SHIPPED_IN_WHEEL = _SOURCE.parent / "_built"
_LICENSE_LOSS_UNIT = 65536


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
        named = os.environ.get("AVXSCHED_LOADER")
        cause = (
            f"AVXSCHED_LOADER names no program ({named})" if named else "Its loader is not built"
        )
        # An installed package's folder may be read-only, and pip would leave what is built there.
        make = f'make -C {shlex.quote(str(_SOURCE))} BUILD="$HOME/.cache/avxsched"'
        obstacles.append(
            f"{cause}. To build and install the loader, with Rust, clang, pkg-config and the "
            "development files of libelf and zlib:\n"
            f"  {make}\n"
            f"  sudo {make} install AVXSCHED={shlex.quote(program)}"
        )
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


def become_loader(
    loader: Path, avx_cpus: frozenset[int], ghz: Frequencies | None, placement: str, lapse: bool
) -> NoReturn:
    """Replace this process, so that whatever ends it also unloads the scheduler.

    `ghz` turns on --fair, and `lapse` is --ignore-cpu-max. src/main.rs reads the arguments.
    """
    settings = {"avx_cpus": sorted(avx_cpus), "fair_ghz": ghz and str(ghz), "placement": placement}
    # A mark does not say which license its code takes, so assume the slowest.
    loss = round((1 - ghz.l2 / ghz.l0) * _LICENSE_LOSS_UNIT) if ghz else 0
    numbers, start = [int(lapse), loss, PLACEMENTS.index(placement), MOVE_DELAY_US * 1000], 0
    for _, group in itertools.groupby(sorted(map(_place_of, online_cpus())), lambda p: p[1]):
        cache = list(group)
        for *_, core, cpu in cache:
            numbers += [cpu, start, len(cache), core, int(cpu in avx_cpus)]
        start += len(cache)
    os.execv(loader, [_NAME, VERSION, json.dumps(settings), *map(str, numbers)])


def _place_of(cpu: int) -> tuple[int, int, int, int]:
    """Its package, the first CPUs of its last-level cache and of its core, and the CPU itself."""
    package = int((SYSFS_CPUS / f"cpu{cpu}/topology/physical_package_id").read_text())
    caches = sorted(SYSFS_CPUS.glob(f"cpu{cpu}/cache/index*/shared_cpu_list"))
    # Some virtual machines describe no cache.
    cache = min(parse_cpus(caches[-1].read_text())) if caches else 0
    return package, cache, min(core_of(cpu)), cpu
