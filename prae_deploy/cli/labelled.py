"""Flags and output shared by the commands that read labelled images."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from ..data.files import FileType, check_output

AnnotationsFlag = Annotated[
    Path,
    typer.Option(
        help="A COCO .json, a YOLO data.yaml, or a directory of YOLO .txt or VOC .xml files."
    ),
]
ImagesFlag = Annotated[
    Path | None, typer.Option(help="The image directory, unless --annotations specifies it.")
]


def check_labelled_output(
    output: Path, file_type: FileType, sources: Sequence[Path], annotations: Path
) -> None:
    """Validate `output`, and redirect messages to stderr if it is the standard output.

    Raises:
        PraeError: `output` is unwritable, is one of `sources` or `annotations`, or exists and is
            not of `file_type`.
    """
    from .console import reserve_stdout

    reserve_stdout(output)
    check_output(output, file_type, [*sources, annotations])


def print_notes_and_failures(notes: Iterable[str], failures: Sequence[str]) -> None:
    """Print `notes`, and the error message of each excluded image, to stderr.

    Raises:
        typer.Exit: With code 1, if there are `failures`.
    """
    from .console import escape_control_characters, stderr_console

    for note in notes:
        stderr_console.print(f"Note: {escape_control_characters(note)}")
    for failure in failures:
        stderr_console.print(f"Error: {escape_control_characters(failure)}")
    if failures:
        stderr_console.print(
            f"Error: {len(failures):,} of the images could not be used, and were excluded"
        )
        raise typer.Exit(1)
