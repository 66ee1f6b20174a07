"""The `demo` command."""

from pathlib import Path
from typing import Annotated

import typer


def run_command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The output directory.")] = Path(
        "demo"
    ),
) -> None:
    """Run the demo in `output`, and print each step."""
    from ..demo.run import run_demo
    from .console import escape_control_characters, stdout_console

    for message in run_demo(output):
        stdout_console.print(escape_control_characters(message))
