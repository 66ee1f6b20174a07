"""Saving a Matplotlib figure with a marker in its metadata."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import PraeError
from .files import PLOT, PLOT_MARKER, PathLike, check_output, open_atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each format, and the metadata key that names the program.
_FORMATS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}


def check_plot_path(path: Path, other_output: Path | None, inputs: Iterable[PathLike] = ()) -> None:
    """Like `check_output`, for a plot.

    Raises:
        PraeError: `path` has an unsupported suffix, equals `other_output`, or is not writable.
    """
    if path.suffix.lower() not in _FORMATS:
        raise PraeError(f"the plot {path} must end in one of {', '.join(_FORMATS)}")
    if other_output and other_output.resolve() == path.resolve():
        raise PraeError(f"{path} cannot hold both the plot and the JSON output")
    check_output(path, PLOT, inputs)


def save_figure(figure: "Figure", path: Path) -> None:
    """Write `figure` atomically to a `path` that passed `check_plot_path`."""
    suffix = path.suffix.lower()
    with open_atomic(path, PLOT) as stream:
        figure.savefig(stream, format=suffix[1:], dpi=110, metadata={_FORMATS[suffix]: PLOT_MARKER})
