"""The Typer application, and the entry point with its signal and error handling."""

import logging
import signal
import sys
from collections.abc import Callable, Container
from importlib import import_module
from typing import Annotated

import typer

from ..errors import PraeError
from .help import SectionedHelpCommand

# Each command's summary. It is here so that the top-level help imports no command module.
COMMANDS = {
    "demo": "Append to a small built-in detector and run it, offline.",
    "inspect": "Show a detector's head, or a fused model's settings.",
    "append": "Append CP-Cluster, so that a model outputs final detections.",
    "detect": "Detect objects in images and video.",
    "evaluate": "Measure accuracy on labelled images.",
    "calibrate": "Fit a table that maps scores to true-positive rates.",
    "ensemble": "Calibrate several detectors and merge them into one model.",
    "build": "Build a TensorRT engine for this machine's GPU.",
    "build-plugin": "Compile the TensorRT plugin for this machine.",
    "deploy": "Write a bundle for TensorRT, Triton or DeepStream.",
    "benchmark": "Time a model unfused, with NMS, and fused.",
    "doctor": "List installed components, and check each runtime.",
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"prae-deploy {version('prae-deploy')}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fused CP-Cluster post-processing, calibration and ensembles for ONNX detectors."""


def _load_command(name: str) -> Callable[..., None]:
    return import_module(f".{name.replace('-', '_')}", __package__).run_command


def make_app(arguments: Container[str] = COMMANDS) -> typer.Typer:
    """Build the application.

    Args:
        arguments: The command line that it will parse. Only the commands named in it are imported
            and have their options built; the others are only listed. Defaults to all commands.
    """
    app = typer.Typer(
        callback=_parse_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Plain help renders in half the time, and errors are one line.
    )
    for name, summary in COMMANDS.items():
        command = _load_command(name) if name in arguments else lambda: None
        app.command(name, cls=SectionedHelpCommand, help=summary)(command)
    return app


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    """Unwind the stack, as Ctrl-C does, so that outputs are committed or removed."""
    # A closing terminal sends SIGHUP more than once, which would interrupt the cleanup.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.exit(128 + signal_number)


def main() -> None:
    """Run the command in `sys.argv`. An expected error prints one line and exits with code 1."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logging.basicConfig(format="Note: %(message)s")
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, _exit_on_signal)
    try:
        make_app(sys.argv[1:])(prog_name="prae-deploy")
    except (PraeError, OSError, MemoryError) as error:
        from .console import print_error

        print_error(error)
        sys.exit(1)
