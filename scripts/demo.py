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
from avxkit.console.terminal import paragraph
from avxprof.analysis.report import report_on
from avxprof.profile.model import WIDE_CLASSES
from fixtures import nginx

LOAD_SECONDS = 3
MARKED_PROFILE = "marked.profile"
COMPARE_ROUNDS, COMPARE_SECONDS = 5, 1

# `avxprof compare` puts a prefix before the whole script, and `env -i` keeps it away from wrk.
SERVE_AND_LOAD = """\
{serve} &
trap 'kill $!; wait' EXIT
until [ -s site/nginx.pid ]; do kill -0 $! || exit; sleep 0.05; done
env -i PATH="$PATH" {load}
"""


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def show(command: str) -> None:
    print(f"$ {command}", flush=True)


def shell(command: str) -> None:
    show(command)
    subprocess.run(command, shell=True, check=True)


def captured(command: str) -> str:
    """Shows the command's stderr only if it fails."""
    show(command)
    result = subprocess.run(command, shell=True, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"The demo stopped: {result.stderr}")
    return result.stdout


def excerpt(command: str, paragraphs: int) -> None:
    """Shows how the command's output starts."""
    print(*captured(command).split("\n\n")[:paragraphs], "...", sep="\n", flush=True)


def record_under_load(site: nginx.Site, recorder: str, program: Path) -> None:
    """Record nginx while wrk loads it, and check the bytes that it serves."""
    command = [*recorder.split(), *site.command(program)]
    show(f"{shlex.join(command).replace(f'{Path.cwd()}/', '')} &")
    with nginx.serving(site, command) as recording:
        show(shlex.join(site.load_command(LOAD_SECONDS)))
        site.load(LOAD_SECONDS)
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


def measure_remedies(site: nginx.Site, patched: Path, confine: list[str]) -> None:
    """Times the marked nginx plain, confined and narrowed, and ends with the one to use."""
    serve = shlex.join(site.command(patched.resolve()))
    load = shlex.join(site.load_command(COMPARE_SECONDS))
    Path("serve-and-load.sh").write_text(SERVE_AND_LOAD.format(serve=serve, load=load))
    report = report_on(avxprof.load())
    narrow = [f"env {switch.action}" for switch in report.switches if switch.kind == "environment"]
    tries = "".join(f' --try "{prefix}"' for prefix in (*confine, *narrow))
    metric = "--metric 'Requests/sec: +([0-9.]+)' --higher-is-better"
    table = captured(
        f"avxprof compare --rounds {COMPARE_ROUNDS}{tries} {metric} -- sh serve-and-load.sh"
    )
    *rows, conclusion = table.splitlines()
    print(*filter(None, rows), sep="\n")
    if any("avxsched" in row and " better " not in row for row in rows):
        why = (
            "Why marking did not win: unless its scheduler is loaded, avxsched moves a thread with "
            "sched_setaffinity. That takes tens of microseconds for each marked call, or "
            "milliseconds if the other CPU is busy. All TLS work must then fit on one of "
            f"{len(os.sched_getaffinity(0))} CPUs. The paper's gain took twelve cores, mostly "
            "scalar work, and a scheduler with cheap moves."
        )
        print(*paragraph(why), sep="\n")
    print(conclusion if tries else "Change nothing: there is no remedy to try on this machine.")


def demo() -> None:
    site = nginx.make_site(Path("site"))

    heading("1. Where is wide code, and does it slow this CPU?")
    excerpt(f"avxscan --top 3 {nginx.SYSTEM_NGINX}", 1)
    excerpt("avxprof clock 2>&1 || true", 1)

    heading("2. Which of it runs, and what does it cost?")
    record_under_load(site, "avxprof record --", nginx.SYSTEM_NGINX)
    excerpt("avxprof report --top 3", 3)

    heading("3. How is it reached?")
    captured("avxprof flame > out.svg")

    heading("4. Which calls should be marked?")
    source = nginx.copy_source(Path("nginx"))
    calls = f"--call {','.join(nginx.PAPER_CALLS)}"
    shell("(cd nginx && annotate -i ../avxprof.profile > ../profile.patch)")
    captured(f"(cd nginx && annotate {calls} > ../nginx.patch)")
    captured(f"(cd nginx && annotate {calls} --apply)")
    shell("grep -m1 -B1 -A1 'n = SSL_write(' nginx/src/event/ngx_event_openssl.c")
    show(f"(cd nginx && {shlex.join(nginx.CONFIGURE[:3])} ... && make)")
    patched = nginx.build(source)

    heading("5. Where does marked code run?")
    usable = sorted(os.sched_getaffinity(0))
    confine = [f"avxsched run --avx-cpus {cpu} --" for cpu in usable[1:2]]
    if confine:
        # Left to adapt, avxsched would stop moving a thread that marks this often.
        forced = confine[0].replace(" run ", " run --no-adaptive ")
        record_under_load(site, f"avxprof record -o {MARKED_PROFILE} -- {forced}", patched)
        shell(f"avxprof timeline -i {MARKED_PROFILE} > timeline.svg")
        print("Wide samples under the four calls")
        print_cpus("before", "avxprof.profile")
        print_cpus("after", MARKED_PROFILE)
    else:
        print("Skipped: this machine has one usable CPU.")
    print(f"Open {Path.cwd()}/out.svg in a browser. The patch is {Path.cwd()}/nginx.patch.")

    heading("6. Does a remedy pay?")
    measure_remedies(site, patched, confine)


def main(folder: Path) -> None:
    # An exception unwinds through nginx.serving, which ends the server.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    for earlier in ("site", "nginx"):
        with suppress(FileNotFoundError):
            shutil.rmtree(earlier)
    show(f"cd {folder}")
    # `avxprof clock` would otherwise replace the result that the user has kept.
    os.environ["XDG_STATE_HOME"] = str(Path("state").resolve())
    try:
        demo()
    except (subprocess.CalledProcessError, RuntimeError) as error:
        sys.exit(f"The demo stopped: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
