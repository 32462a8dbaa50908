"""avxprof doctor"""

import click

from avxkit.console.terminal import paragraph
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
    diagnosis = diagnose()
    print(*paragraph(diagnosis.conclusion), "", sep="\n")
    _print_row("CPU", f"{diagnosis.host.cpu_name}; perf knows it as {diagnosis.host.cpu_id}")
    for check in diagnosis.checks:
        _print_row(f"{check.name:18}{'yes' if check.available else 'no'}", check.detail)


def _print_row(label: str, detail: str) -> None:
    lines = "\n".join(paragraph(detail.replace("\n", " "), indent=_DETAIL_COLUMN))
    print(label + lines[len(label) :])
