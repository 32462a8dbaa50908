"""Ways to make a recording, and to look into the profile."""

import os
import subprocess
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import avxprof
from tests.commands import BIN, run

# Root with no capabilities is any user to perf_event_open, and can still read the checkout.
WITHOUT_PRIVILEGES = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") * (os.geteuid() == 0)


def record(*arguments, **options):
    """Run `avxprof record` in the current folder. Returns the profile and stderr."""
    result = run("avxprof", "record", *arguments, **options)
    return avxprof.load(), result.stderr


@contextmanager
def started(*command, **options):
    """A process with piped output, which is ended afterwards."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes | options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def recording(*arguments, prefix=(), **options):
    """`avxprof record` in the background, once it has said that it is sampling."""
    with started(*prefix, BIN / "avxprof", "record", *arguments, **options) as recorder:
        assert (notice := recorder.stderr.readline()).startswith("Sampling"), notice
        yield recorder


def perf(*arguments):
    return subprocess.run(
        ["perf", *map(str, arguments)], check=True, capture_output=True, text=True
    ).stdout


def perf_record(*arguments):
    """Run plain perf, as someone without avxprof would."""
    quickly = ("--no-buildid-cache", "--no-bpf-event")
    # Newer kernels refuse an ordinary user who asks for kernel frames.
    allowed = ["--user-callchains"] if os.geteuid() else []
    perf("record", *quickly, *allowed, "-o", "perf.data", "-e", "cpu-clock", *arguments)
    return Path("perf.data")


def sampled_stacks(profile, event="time"):
    return [profile.stacks[index] for index in profile.events[event].stacks]


def stacks_in(profile, leaf, event="time"):
    stacks = [stack for stack in sampled_stacks(profile, event) if names(stack)[0] == leaf]
    assert stacks, Counter(names(stack)[0] for stack in sampled_stacks(profile, event))
    return stacks


def names(stack):
    return [frame.function.name for frame in stack.frames]


def sample_counts(profile):
    return {name: len(samples.stacks) for name, samples in profile.events.items()}


def _status_fields(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid):
    return (_status_fields(pid) or "Z")[0] != "Z"


def cpu_ticks(pid):
    """User time so far, in hundredths of a second."""
    return int(_status_fields(pid)[11])


def function_addresses(program):
    symbols = subprocess.check_output(["nm", "--defined-only", program], text=True)
    return {name: int(address, 16) for address, _, name in map(str.split, symbols.splitlines())}
