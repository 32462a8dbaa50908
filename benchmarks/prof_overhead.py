"""What `avxprof record` costs on the timer: the workload's speed, disk space, and time to save."""

import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import avxprof
from benchmarks.measure import Spread, interleaved, print_table
from fixtures import nginx

AVXPROF = Path(sys.executable).with_name("avxprof")
ROUNDS, SECONDS = 7, 3
CIPHER = f"openssl speed -mr -elapsed -seconds {SECONDS} -bytes 16384 -evp chacha20-poly1305"


@dataclass
class Recordings:
    folder: Path
    profile_bytes: list[float] = field(default_factory=list)
    saving_us: list[float] = field(default_factory=list)
    """Both for each sample."""

    @property
    def command(self) -> list[str | Path]:
        return [AVXPROF, "record", "--source", "timer", "-o", self.folder / "profile"]

    def during(self, pid: int, trial: Callable[[], float]) -> float:
        saved = self.folder / "profile"
        command = [*self.command, "-p", str(pid)]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as recorder:
            assert recorder.stderr
            recorder.stderr.readline()
            try:
                result = trial()
            finally:
                recorder.send_signal(signal.SIGINT)
            stopped = time.perf_counter()
            messages = recorder.stderr.read().decode()
        saving = time.perf_counter() - stopped
        if recorder.returncode:
            raise RuntimeError(messages)
        samples = len(avxprof.load(saved).events["time"].stacks)
        self.profile_bytes.append(saved.stat().st_size / samples)
        self.saving_us.append(saving * 1e6 / samples)
        return result


def cipher_megabytes(*prefix: str | Path) -> float:
    report = subprocess.run([*prefix, *CIPHER.split()], check=True, capture_output=True, text=True)
    return float(re.findall(r"^\+F:.*:([\d.]+)$", report.stdout, re.M)[0]) / 1e6


def compare(name: str, alone: Callable[[], float], recorded: Callable[[], float]) -> list[str]:
    before, after = interleaved({"alone": alone, "recorded": recorded}, ROUNDS).values()
    losses = Spread([100 * (1 - b / a) for a, b in zip(before.values, after.values, strict=True)])
    return [name, f"{before:,.0f}", f"{after:,.0f}", f"{losses:.1f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        recordings = Recordings(Path(scratch))
        cipher = compare(
            "openssl speed, MB/s", cipher_megabytes, lambda: cipher_megabytes(*recordings.command)
        )
        site = nginx.make_site(Path(scratch, "site"), workers=1)
        with nginx.serving(site, site.command()) as master:
            server = compare(
                "nginx, requests/s",
                lambda: site.load(SECONDS),
                lambda: recordings.during(master.pid, lambda: site.load(SECONDS)),
            )
    print(f"Median (least-most) of {ROUNDS} pairs of {SECONDS} s runs.\n")
    print_table(["Workload", "Alone", "Recorded", "Slowdown, %"], [cipher, server])
    costs = {
        "The profile, bytes": recordings.profile_bytes,
        "Scanning and saving, us": recordings.saving_us,
    }
    rows = ([name, f"{Spread(values):,.0f}"] for name, values in costs.items())
    print_table(["nginx, at 997 samples a CPU second", "For each sample"], rows)


if __name__ == "__main__":
    main()
