"""The `append` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..data.files import FUSED_MODEL, check_output, is_engine
from ..errors import PraeError
from ..spec.settings import APPEND_OPTION_GROUPS
from .options import CalibrationFlag, NamesFlag, SampleImagesFlag, add_option_flags


@add_option_flags(*APPEND_OPTION_GROUPS)
def run_command(
    model: Annotated[Path, typer.Argument(help="The detector, as an ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The fused model to write.")],
    calibration: CalibrationFlag = None,
    names: NamesFlag = None,
    images: SampleImagesFlag = None,
    **options: Any,
) -> None:
    """Fuse `model`, write it to `output`, and print its summary."""
    from ..autoconfig.commands import TiedConfigurationsError
    from ..fusion import append
    from ..graph import io
    from .console import escape_control_characters, reserve_stdout, stdout_console

    if is_engine(output):
        raise PraeError(
            f"--output {output} is an engine path, but append writes ONNX; "
            "convert the ONNX file with `prae-deploy build`"
        )
    reserve_stdout(output)
    check_output(
        output, FUSED_MODEL, [*io.list_model_files(model), *filter(None, (calibration, names))]
    )
    try:
        fused = append(model, calibration=calibration, names=names, images=images, **options)
    except TiedConfigurationsError as error:
        raise error.add_flags(output=output, calibration=calibration, names=names) from None
    io.save_model(fused, output)
    metadata = io.read_metadata(fused, output)
    stdout_console.print(f"Wrote {escape_control_characters(output)}: {metadata.format_summary()}.")
    if metadata.input:
        stdout_console.print(f"It takes {metadata.input_format}.")
    if metadata.outputs.packed and metadata.settings.preset == "deploy":
        stdout_console.print(
            "Ultralytics' `val` needs --preset eval: this file omits the low scores that mAP needs."
        )
