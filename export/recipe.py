"""The entry point of the export scripts."""

import sys
from collections.abc import Callable

import typer

from prae_deploy import PraeError


def run_main(main: Callable[..., None]) -> None:
    """Run `main` as a command, and print an expected error as one line."""
    try:
        typer.run(main)
    except (PraeError, OSError) as error:
        sys.exit(f"error: {error}")
