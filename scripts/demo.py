"""The four commands, end to end, against nginx serving TLS on loopback.

Usage: python -m scripts.demo FOLDER
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import avxprof
from avxprof.profile.model import WIDE_CLASSES
from fixtures import nginx

LOAD_SECONDS = 4
MARKED_PROFILE = "marked.profile"


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def show(command: str) -> None:
    print(f"\n$ {command}", flush=True)


def shell(command: str) -> None:
    show(command)
    subprocess.run(command, shell=True, check=True)


def record_under_load(site: nginx.Site, recorder: str, program: Path) -> None:
    """Record nginx while wrk loads it, and check the bytes that it serves."""
    command = [*recorder.split(), *site.command(program)]
    show(f"{shlex.join(command).replace(f'{Path.cwd()}/', '')} &")
    with nginx.serving(site, command) as recording:
        show(shlex.join(site.load_command(LOAD_SECONDS)))
        print(f"{site.load(LOAD_SECONDS):,.0f} requests a second")
        if site.fetch() != site.page.read_bytes():
            sys.exit(f"{program} served the wrong bytes")
        print("The page came back byte for byte.")
        show("kill $(cat site/nginx.pid); wait")
        os.kill(int((site.folder / "nginx.pid").read_text()), signal.SIGTERM)
        if recording.wait():
            sys.exit("The recording failed.")


def wide_samples_by_cpu(profile_path: Path) -> Counter[int]:
    """Count the wide samples under the four marked calls."""
    profile = avxprof.load([profile_path])
    marked = {
        index
        for index, stack in enumerate(profile.stacks)
        if stack.code_class in WIDE_CLASSES
        and any(frame.function.name in nginx.PAPER_CALLS for frame in stack.frames)
    }
    return Counter(
        cpu
        for samples in profile.events.values()
        for stack, cpu in zip(samples.stacks, samples.cpus, strict=True)
        if stack in marked
    )


def print_cpus(label: str, profile_path: str) -> None:
    counts = sorted(wide_samples_by_cpu(Path(profile_path)).items())
    print(f"  {label}:", ", ".join(f"{count} on CPU {cpu}" for cpu, count in counts) or "none")


def demo() -> None:
    site = nginx.make_site(Path("site"))

    heading("1. Where is wide code?")
    shell(f"avxscan {nginx.SYSTEM_NGINX}")

    heading("2. Which of it runs?")
    record_under_load(site, "avxprof record --", nginx.SYSTEM_NGINX)

    heading("3. How is it reached?")
    shell("avxprof flame > out.svg")

    heading("4. Which calls should be marked?")
    source = nginx.copy_source(Path("nginx"))
    calls = " ".join(f"--call {name}" for name in nginx.PAPER_CALLS)
    shell("(cd nginx && annotate -i ../avxprof.profile > ../profile.patch)")
    shell(f"(cd nginx && annotate {calls} > ../nginx.patch)")
    shell(f"(cd nginx && annotate {calls} --apply)")
    shell("grep -m1 -B1 -A1 'n = SSL_write(' nginx/src/event/ngx_event_openssl.c")
    show(f"(cd nginx && {shlex.join(nginx.CONFIGURE)} && make)")
    patched = nginx.build(source)

    heading("5. Where does marked code run?")
    usable = sorted(os.sched_getaffinity(0))
    if len(usable) < 2:
        print("Skipped: this machine has one usable CPU.")
        return
    recorder = f"avxprof record -o {MARKED_PROFILE} -- avxsched run --avx-cpus {usable[1]} --"
    record_under_load(site, recorder, patched)
    shell(f"avxprof timeline -i {MARKED_PROFILE} > timeline.svg")
    print("\nWide samples under the four calls")
    print_cpus("before", "avxprof.profile")
    print_cpus("after", MARKED_PROFILE)


def main(folder: Path) -> None:
    # An exception unwinds through nginx.serving, which ends the server.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    for earlier in ("site", "nginx"):
        with suppress(FileNotFoundError):
            shutil.rmtree(earlier)
    show(f"cd {folder}")
    try:
        demo()
    except (subprocess.CalledProcessError, RuntimeError) as error:
        sys.exit(f"The demo stopped: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    print(f"\nOpen {folder}/out.svg in a browser. The patch is {folder}/nginx.patch.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
