"""The programs of fixtures/guest/programs, run in the guest with no privilege."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

from fixtures.toolchain import FIXTURES, build

SCHED_IDLE = 20


def mask(cpus):
    return sum(1 << cpu for cpu in cpus)


def busy(kind, cpus=range(4), count=1, nice=0):
    """A group of threads for crowd.c, which lists the kinds."""
    return f"{count}:{kind[0]}:{mask(cpus)}:{nice}"


def shares(threads):
    return [thread.share for thread in threads]


def cpus_used(*threads):
    return {cpu for thread in threads for cpu, steps in enumerate(thread.steps) if steps}


def part_on(cpus, *threads):
    """The part of their work that the threads did on those CPUs."""
    there = sum(thread.steps[cpu] for thread in threads for cpu in cpus)
    return there / sum(sum(thread.steps) for thread in threads)


def parse(output):
    return json.loads(output.stdout, object_hook=lambda fields: SimpleNamespace(**fields))


class Workloads:
    def __init__(self, guest, folder):
        self._guest, self._folder = guest, folder

    def path(self, name, *flags):
        program = self._folder / name
        if not program.exists():
            source = FIXTURES / f"guest/programs/{name}.c"
            self._guest.put(build(program, "-O2", "-pthread", source, *flags))
        return program

    def run(self, name, *arguments):
        return parse(self._guest.run(self.path(name), *arguments))

    def crowd(self, *groups, seconds=1):
        return self.run("crowd", int(seconds * 1000), *groups)

    @contextmanager
    def crowded_by(self, *groups, cgroup=None):
        with (cgroup or self._guest).running(self.path("crowd"), 1_000_000, *groups) as crowd:
            crowd.wait_for("measuring")
            yield crowd
