"""avxprof doctor"""

import click

from avxkit.console.terminal import paragraph
from avxkit.host.machine import local_host
from avxprof.measure.doctor import diagnose

_DETAIL_COLUMN = 23


@click.command("doctor")
def command() -> None:
    """Say what this machine can measure, and how to get what it lacks.

    \b
    Examples:
      avxprof doctor
      sudo avxprof doctor
    """
    conclusion, checks = diagnose(host := local_host())
    print(*paragraph(conclusion), "", sep="\n")
    rows = {"CPU": f"{host.cpu_name}; perf knows it as {host.cpu_id}"}
    rows |= {f"{name:18}{'yes' if is_there else 'no'}": detail for name, is_there, detail in checks}
    for label, detail in rows.items():
        lines = "\n".join(paragraph(detail.replace("\n", " "), indent=_DETAIL_COLUMN))
        print(label + lines[len(label) :])
