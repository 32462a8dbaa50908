"""avxprof stat"""

from typing import Any

import click

from avxprof.commands.options import format_option, print_json, target_options
from avxprof.measure.stat import count
from avxprof.reports.stat import as_json, as_text


@click.command("stat", context_settings={"allow_interspersed_args": False})
@target_options
@format_option("table", "json")
def command(output_format: str, **target: Any) -> int:
    """Count the cycles at each license and the effective frequency, with no sampling.

    \b
    Examples:
      avxprof stat -- openssl speed -seconds 1 -evp chacha20-poly1305
      avxprof stat --duration 10 -p "$(cat /run/nginx.pid)"
      sudo avxprof stat --duration 10 -a --format json

    COMMAND's own output goes to stderr. Exits with COMMAND's status: 125 if counting failed, 126
    if COMMAND cannot be run, 127 if it is not found.
    """
    counts, status = count(**target)
    if output_format == "json":
        print_json(as_json(counts))
    else:
        print(as_text(counts))
    return status
