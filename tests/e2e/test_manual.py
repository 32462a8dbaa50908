"""Every example in the manual runs, in a copy of examples/, and prints what the page shows."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from fixtures.cache import CHECKOUT
from tests.commands import needs_cpu, needs_two_cpus

PAGES = {path.name: path for path in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"))}

# What changes the machine, or takes minutes, and what runs it instead.
ELSEWHERE = {
    r"make wheel|pipx install": "tests/e2e/check_wheel.py",
    r"make demo": "tests/e2e/test_demo.py",
    r"make test": ".ci/run",
    r"make benchmark-tools|\. \.venv/bin/activate|python -m benchmarks": "benchmarks",
    r"make -C examples": "tests/e2e/test_manual.py",
    r"sudo make .* install": "tests/e2e/test_install.py",
    r"sudo avxsched start|avxsched status|/etc/default/avxsched|sudo systemctl": "tests/guest",
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)
    return [(language, text) for language, text in found if language in languages]


def examples_of(page):
    """Each command, with the output that the page shows for it."""
    for language, text in blocks(page, "sh", "console", "python"):
        if language == "python":
            yield shlex.join([sys.executable, "-c", text]), ""
        elif language == "sh":
            yield from ((line, "") for line in text.splitlines())
        else:
            parts = re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.M)[1:]
            yield from (part.split("\n", 1) for part in parts)


def phrases(shown):
    """What holds on any machine: no verdict, no row of figures, and nothing behind `...`."""
    shown = re.sub(r"^Wide code costs .*?^\.\.\.", "", shown, flags=re.M | re.S)
    lines = [line for line in shown.splitlines() if not re.match(r"\s*\d", line)]
    return [masked(phrase) for line in lines for phrase in line.split("...")]


def masked(text):
    return " ".join(re.sub(r"(0x|sub_)[0-9a-f]+|\d[\d,.]*", "N", text).split())


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    subprocess.run(["make", "-sB", "-C", tmp_path / "examples"], check=True)
    return tmp_path / "examples"


def shell(command, folder, status=(0,)):
    result = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        cwd=folder,
        env=os.environ | {"COLUMNS": "100"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode in status, (command, result.stderr)
    return result.stdout + result.stderr


@needs_cpu("fma")
@needs_two_cpus
@pytest.mark.parametrize("page", sorted(page for page in PAGES if any(examples_of(page))))
def test_examples(page, folder):
    for command, shown in examples_of(page):
        if not any(re.search(pattern, command) for pattern in ELSEWHERE):
            # Debian's Go has pprof built, where newer ones take a minute to compile it.
            command = command.replace("go tool", "/usr/bin/go tool")
            shows_findings = bool(shown) and command.startswith(("avxscan", "avxprof run"))
            printed = masked(shell(command, folder, (0, 1, 132) if shows_findings else (0,)))
            assert [phrase for phrase in phrases(shown) if phrase not in printed] == [], printed


def test_links_lead_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES.values():
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []
    assert all((CHECKOUT / path).exists() for path in ELSEWHERE.values())


def recipe(language):
    ((_, text),) = blocks("crashes.md", language)
    return text


def gate_in(language):
    return re.search(r'avxscan [^"\n]*', recipe(language))[0]


@pytest.fixture(params=["app", "app-fixed"])
def status(request, folder):
    """Makes `app` the crashing or the sound program, and gives the gate's status for it."""
    (folder / request.param).rename(folder / "app")
    return int(request.param == "app")


def test_the_github_recipe(folder, status):
    shell(gate_in("yaml"), folder, (status,))
    (run,) = json.loads((folder / "avxscan.sarif").read_text())["runs"]
    errors = [result for result in run["results"] if result["level"] == "error"]
    places = [result["locations"][0]["physicalLocation"] for result in errors]
    assert [place["artifactLocation"]["uri"] for place in places] == ["kernels.c"] * status


def test_the_cibuildwheel_recipe(folder, status):
    with zipfile.ZipFile(folder / "app.whl", "w") as wheel:
        wheel.write(folder / "app", "app/bin/app")
    shell(gate_in("toml").format(wheel="app.whl"), folder, (status,))


def test_the_dockerfile_recipe(folder, status):
    for library in re.findall(r"(/\S+) \(0x", shell("ldd app", folder)):
        shell(f"install -D {library} image{library}", folder)
    shutil.copy(folder / "app", folder / "image")
    shell(gate_in("dockerfile").replace("/image", "image"), folder, (status,))


def test_the_make_recipe(folder, status):
    (folder / "Makefile").write_text(recipe("make"))
    assert ("Failed" in shell("make check", folder, (2 * status,))) == status


def test_the_ctest_recipe(folder, status):
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app NONE)\nadd_executable(app IMPORTED)\n"
        f"set_property(TARGET app PROPERTY IMPORTED_LOCATION {folder}/app)\n{recipe('cmake')}"
    )
    said = shell("cmake -B build && cd build && ctest --output-on-failure", folder, (8 * status,))
    assert ("fill_offsets" in said) == status
