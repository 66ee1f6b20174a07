"""The `detect` command, with its sources, its job and its writers."""

from .command import run_command

__all__ = ["run_command"]
