"""Starts the command. Starting and ending Python take longer than scanning most programs."""

import gc
import gettext
import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    # Until the error boundary is in place, Ctrl-C would print a traceback.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Click would search the disk for a translation of each of its phrases. avxscan has none.
    gettext.gettext = str  # type: ignore[assignment]
    # Imports make no garbage, so the collector need not search what they make, now or later.
    gc.disable()
    from avxkit.console.boundary import run
    from avxscan.cli import command

    gc.freeze()
    # A scan makes few cycles and may keep a great many rows, which each collection would search.
    gc.set_threshold(100_000)
    gc.enable()
    signal.signal(signal.SIGINT, handler)
    try:
        run(command)
    except SystemExit as end:
        # Taking every object and module apart would only delay the exit.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # Reported already.
                stream.flush()
        os._exit(int(end.code or 0))


if __name__ == "__main__":
    main()
