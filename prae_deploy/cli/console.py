"""Terminal output. Markup is disabled, so that file and class names are printed literally."""

import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path

from rich import progress
from rich.console import Console
from rich.markup import escape

from ..data.files import is_standard_output


class _DetachableConsole(Console):
    """Discards its output once the pipe or the terminal is closed, so the command can finish."""

    is_detached = False

    def on_broken_pipe(self) -> None:
        self.is_detached = True
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), self.file.fileno())

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError as error:
            if error.errno != errno.EIO:  # The error of a terminal after a hangup.
                raise
            self.on_broken_pipe()


stdout_console = _DetachableConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr_console = _DetachableConsole(
    markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True
)


def reserve_stdout(*outputs: Path | None) -> None:
    """Redirect `stdout_console` to stderr if any of `outputs` is the standard output."""
    stdout_console.stderr = any(path and is_standard_output(path) for path in outputs)


def escape_control_characters(text: object) -> str:
    """Return `text` on one line, with non-printable characters as escape sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def print_error(error: BaseException) -> None:
    """Print `error` to stderr on one line, with URL credentials redacted."""
    message = " ".join(str(error).split()) or "out of memory"
    if isinstance(error, OSError) and error.strerror:
        message = error.strerror + (f": {error.filename}" if error.filename else "")
    # A URL that was parsed as a path has a single slash, and may contain a password.
    message = re.sub(r"\b(rtsps?|rtmps?|https?|srt):/(?!/)\S*[@?]\S*", r"\1://...", message)
    stderr_console.print(f"Error: {escape_control_characters(message)}")


def track_progress[T](items: Iterable[T], description: str) -> Iterable[T]:
    """Iterate with a progress bar, which is shown only on a terminal."""
    if not stderr_console.is_terminal:
        return items
    return progress.track(items, escape(description), console=stderr_console, transient=True)
