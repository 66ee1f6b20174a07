"""In-process execution of the command line."""

import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import BytesIO, StringIO, TextIOWrapper
from typing import NamedTuple
from unittest.mock import patch

import pytest

from prae_deploy import cli


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


def run_cli(*arguments):
    """Run `prae-deploy` with `arguments`, and return its exit code, stdout and stderr."""
    out, err = TextIOWrapper(BytesIO(), "utf-8"), StringIO()
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        patch.object(signal, "signal"),
        patch.object(sys, "argv", ["prae-deploy", *map(str, arguments)]),
        pytest.raises(SystemExit) as exit_info,
    ):
        cli.main()
    out.seek(0)
    return CommandResult(exit_info.value.code, out.read(), err.getvalue())
