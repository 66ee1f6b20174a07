"""The `deploy` command."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..spec.settings import MODEL_OPTION_GROUPS, BuildOptions, OutputOptions
from .build import FrameOptions
from .options import CalibrationFlag, NamesFlag, add_option_flags


@add_option_flags(BuildOptions, OutputOptions, FrameOptions, *MODEL_OPTION_GROUPS)
def run_command(
    host: Annotated[
        Literal["tensorrt", "triton", "deepstream"],
        typer.Argument(help="The program that will run the engine."),
    ],
    model: Annotated[Path, typer.Argument(help="A fused ONNX model, or a detector to fuse.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The directory to create.")],
    images: Annotated[
        list[Path] | None,
        typer.Option(
            help="Sample images, so that the self-test covers the whole network.", metavar="<path>"
        ),
    ] = None,
    self_test: Annotated[bool, typer.Option(help="Store a test of the engine.")] = True,
    name: Annotated[
        str | None, typer.Option(help="The model's name in Triton. [default: detector]")
    ] = None,
    calibration: CalibrationFlag = None,
    names: NamesFlag = None,
    **options: Any,
) -> None:
    """Write a bundle whose build.sh builds and tests an engine on the device, without Python."""
    from ..deploy.bundles.writer import write_bundle
    from .console import escape_control_characters, stdout_console

    bundled = write_bundle(
        host,
        model,
        output,
        images=images,
        calibration=calibration,
        names=names,
        name=name,
        self_test=self_test,
        **options,
    )
    stdout_console.print(
        f"Wrote {escape_control_characters(output)}: {bundled.metadata.format_summary()}, "
        f"batch up to {bundled.batch.maximum}."
    )
    stdout_console.print(f"It takes {bundled.metadata.input_format}.")
    stdout_console.print("Copy the directory to the device, and run its build.sh there.")
