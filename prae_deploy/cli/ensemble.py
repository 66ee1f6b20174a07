"""The `ensemble` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..data.files import FUSED_MODEL, RESULTS, is_stream
from ..errors import PraeError
from ..spec.settings import ENSEMBLE_OPTION_GROUPS
from .labelled import AnnotationsFlag, ImagesFlag, check_labelled_output, print_notes_and_failures
from .options import add_option_flags


@add_option_flags(*ENSEMBLE_OPTION_GROUPS)
def run_command(
    models: Annotated[list[Path], typer.Argument(help="ONNX models, or COCO result files.")],
    annotations: AnnotationsFlag,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The fused model, or merged results, to write.")
    ],
    images: ImagesFlag = None,
    **options: Any,
) -> None:
    """Fit an ensemble of `models`, write it to `output`, and print the member weights."""
    from ..data.formats.results import is_result_file, write_results
    from ..fitting.ensemble.fit import fit_ensemble, merge_results
    from ..graph import io
    from .console import escape_control_characters, stdout_console, track_progress

    typed_paths = models if is_stream(output) else [*models, output]
    if len(set(map(is_result_file, typed_paths))) > 1:
        raise PraeError(
            "MODELS and --output must be all ONNX models or all .json result files; "
            f"do not mix them: {', '.join(map(str, typed_paths))}"
        )
    has_result_inputs = is_result_file(models[0])
    check_labelled_output(
        output, RESULTS if has_result_inputs else FUSED_MODEL, models, annotations
    )
    if has_result_inputs:
        merged, fitted = merge_results(models, annotations, images, track=track_progress, **options)
        write_results(output, merged.items(), fitted.labelled.dataset)
        stdout_console.print(f"Wrote {escape_control_characters(output)}: {len(merged):,} images.")
    else:
        fused, fitted = fit_ensemble(models, annotations, images, track=track_progress, **options)
        io.save_model(fused, output)
        metadata = io.read_metadata(fused, output)
        stdout_console.print(
            f"Wrote {escape_control_characters(output)}: "
            f"{metadata.format_summary()}.\nIt takes {metadata.input_format}."
        )
    for name, validation in zip(fitted.names, fitted.merger.context_validations, strict=True):
        if validation:
            stdout_console.print(f"{escape_control_characters(name)}: {validation}")
    if fitted.merger.spec.node.method == "weighted":
        for name, weight in zip(fitted.names, fitted.merger.compute_mean_weights(), strict=True):
            advice = "" if weight else "; it only adds latency"
            stdout_console.print(
                f"{escape_control_characters(name)} has weight {weight:.3f}{advice}."
            )
    stdout_console.print(
        f"F1 is best for merged scores above {fitted.merger.spec.operating_threshold:.3g}."
    )
    print_notes_and_failures(fitted.labelled.notes, fitted.labelled.failures)
