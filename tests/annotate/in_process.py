"""Runs the annotate command in the test's process, which has paid for its imports already."""

import sys
from unittest.mock import patch

from click.testing import CliRunner

from annotate import cli


def annotate_here(*arguments, status=0):
    words = list(map(str, arguments))
    with patch.object(sys, "argv", ["annotate", *words]):
        result = CliRunner().invoke(
            cli.command, words, catch_exceptions=False, standalone_mode=False
        )
    assert result.return_value == status, result.stderr
    return result
