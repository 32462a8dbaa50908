"""Where avxprof and avxsched enter Python, from starter.c."""

import os
import signal
import sys
from contextlib import suppress
from importlib import import_module

from avxkit.console import signals

_OPTION = "--ignored="
# sys.path[0] is the working directory, whose files must not be imported.
_SCRIPT = "import sys; del sys.path[0]; from avxkit.start import main; main()"


def main() -> None:
    """The command line is: avxkit-start --ignored=SIGNAL,... COMMAND ARGUMENT..."""
    if len(sys.argv) < 3 or not sys.argv[1].startswith(_OPTION):
        sys.exit("avxkit-start is a part of avxprof and avxsched. Run one of those.")
    script, option, command, *arguments = sys.argv
    names = option.removeprefix(_OPTION).split(",")
    signals.given_ignored.update(signal.Signals[name] for name in names if name)
    sys.argv = [os.path.join(os.path.dirname(script), command), *arguments]
    # The name that top and killall go by.
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(command)
    import_module(f"{command}.cli").main()


def command_line(command: str) -> list[str]:
    """Runs avxprof or avxsched from this installation, with the signals that we were given."""
    names = ",".join(signal.Signals(number).name for number in signals.given_ignored)
    return [sys.executable, "-c", _SCRIPT, _OPTION + names, command]
