"""The `calibrate` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..data.files import CALIBRATION_TABLE, is_stream
from ..data.plots import check_plot_path
from ..spec.settings import CALIBRATE_OPTION_GROUPS
from .labelled import AnnotationsFlag, ImagesFlag, check_labelled_output, print_notes_and_failures
from .options import add_option_flags


@add_option_flags(*CALIBRATE_OPTION_GROUPS)
def run_command(
    model: Annotated[Path, typer.Argument(help="An ONNX model, or a COCO result file.")],
    annotations: AnnotationsFlag,
    output: Annotated[Path, typer.Option("--output", "-o", help="The table to write.")],
    images: ImagesFlag = None,
    plot: Annotated[
        Path | None, typer.Option(help="The reliability plot. [default: OUTPUT's name, as .png]")
    ] = None,
    **options: Any,
) -> None:
    """Fit a calibration table, write it with its plot, and print the calibration error."""
    from ..data.table_file import save_table
    from ..fitting.calibrate import calibrate_model
    from ..fitting.plot import save_plot
    from .console import escape_control_characters, stdout_console, track_progress

    check_labelled_output(output, CALIBRATION_TABLE, [model], annotations)
    plot = plot or (None if is_stream(output) else output.with_suffix(".png"))
    if plot:
        check_plot_path(plot, output)
    fit, labelled = calibrate_model(model, annotations, images, track=track_progress, **options)
    table, statistics = fit.table, fit.table.fitted_on
    save_table(table, output)
    if plot:
        save_plot(fit, escape_control_characters(model.name), plot)
    stdout_console.print(
        escape_control_characters(f"Wrote {output} and {plot}." if plot else f"Wrote {output}.")
    )
    if fit.context_validation:
        stdout_console.print(str(fit.context_validation))
    stdout_console.print(
        f"On {statistics['detections']:,} detections in {statistics['images']:,} images, "
        f"calibration error goes from {statistics['ece_before']:.2%} to "
        f"{statistics['ece_after']:.2%}, "
        "measured on images held out from the fit.\n"
        f"The operating threshold is {table.operating_threshold:.3g}, "
        f"with F1 {statistics['f1']:.2%}."
    )
    print_notes_and_failures(labelled.notes, labelled.failures)
