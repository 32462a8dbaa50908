"""Starts the command. Starting and ending Python take longer than scanning most programs."""

import gc
import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    # Until the error boundary is in place, Ctrl-C would print a traceback.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Imports make no garbage, and what they make need not be searched for any, now or at exit.
    gc.disable()
    from avxscan import cli

    gc.freeze()
    # A scan makes few cycles and may keep a great many rows, which each collection would search.
    gc.set_threshold(100_000)
    gc.enable()
    signal.signal(signal.SIGINT, handler)
    try:
        cli.main()
    except SystemExit as end:
        # Taking every object and module apart would only delay the exit.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # Reported already.
                stream.flush()
        os._exit(int(end.code or 0))


if __name__ == "__main__":
    main()
