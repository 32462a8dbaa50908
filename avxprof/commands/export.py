"""avxprof export"""

import sys
from pathlib import Path

import click

from avxkit.console.errors import AvxkitError
from avxkit.console.files import is_stream, refuse_other_kind, replacing
from avxprof.analysis.caveats import caveats_of
from avxprof.commands.options import file_option, print_document, profile_inputs
from avxprof.importing.load import load
from avxprof.reports.pprof import starts_like_pprof, to_pprof


@click.command("export")
@profile_inputs
@file_option("-o", "--output", dir_okay=False, help="Where to write.  [default: stdout]")
def command(inputs: tuple[Path, ...], sysroot: Path | None, output: Path | None) -> None:
    """Write a profile as pprof, for `go tool pprof`, Parca or Pyroscope.

    \b
    Examples:
      avxprof export -o avx.pb.gz
      go tool pprof -top -tagfocus class=zmm avx.pb.gz

    Every sample is kept, with the labels class, host, cpu and process.
    """
    if output is None and sys.stdout.isatty():
        raise AvxkitError("pprof is a binary format. Give -o FILE, or redirect the output.")
    if output and output.is_file() and not is_stream(output) and not starts_like_pprof(output):
        refuse_other_kind(output, "a pprof file from avxprof", magic=())
    profile = load(inputs, sysroot, wanted="stacks")
    encoded = to_pprof(profile)
    if output:
        with replacing(output) as draft:
            draft.write_bytes(encoded)
    print_document(b"" if output else encoded, caveats_of(profile).sentences)
