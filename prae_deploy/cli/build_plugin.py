"""The `build-plugin` command."""

from pathlib import Path
from typing import Annotated

import typer


def run_command(
    tensorrt_root: Annotated[
        Path | None,
        typer.Option(help="The directory with include/NvInferRuntime.h. [default: the system's]"),
    ] = None,
    architectures: Annotated[
        str | None,
        typer.Option(
            metavar="87,90,...", help="Compute capabilities. [default: those of the installed GPUs]"
        ),
    ] = None,
) -> None:
    """Compile the plugin libraries, and print their paths."""
    from ..runtime.backends.tensorrt.library import compile_plugin
    from .console import escape_control_characters, stdout_console

    for library in compile_plugin(tensorrt_root, architectures):
        stdout_console.print(f"Wrote {escape_control_characters(library)}")
