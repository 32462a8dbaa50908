"""The time of one report on many hosts' profiles. Each host is a copy of one recording of nginx."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import avxprof
from avxprof.profile.file import save_profile
from benchmarks.measure import interleaved, print_table, wall_time
from fixtures import nginx

AVXPROF = Path(sys.executable).with_name("avxprof")
HOSTS = (25, 100, 400)


def record_nginx(folder: Path) -> avxprof.Profile:
    site, path = nginx.make_site(folder / "site", workers=1), folder / "nginx.profile"
    command = [str(AVXPROF), "record", "-o", str(path), "--duration", "4", "--", *site.command()]
    with nginx.serving(site, command) as recording:
        subprocess.run(site.load_command(3), check=True, stdout=subprocess.DEVNULL)
        recording.wait()
    return avxprof.load(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        profile = record_nginx(Path(scratch))
        inputs = []
        for number in range(max(HOSTS)):
            moved = [replace(p, host=replace(p.host, name=f"h{number}")) for p in profile.processes]
            save_profile(replace(profile, processes=moved), Path(scratch, str(number)))
            inputs.append(f"-i{scratch}/{number}")
        trials = {str(n): wall_time([AVXPROF, "report", *inputs[:n]]) for n in HOSTS}
        times = interleaved(trials, 3)
    print(f"{len(profile.events['time'].stacks):,} samples a host.\n")
    rows = [(n, f"{t:.2f}", f"{t.median / int(n) * 1e3:.0f}") for n, t in times.items()]
    print_table(("Hosts", "Seconds", "ms a host"), rows)


if __name__ == "__main__":
    main()
