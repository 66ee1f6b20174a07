"""The command line: one module per command, which defers its heavy imports until it runs."""

from .app import main, make_app

__all__ = ["main", "make_app"]
