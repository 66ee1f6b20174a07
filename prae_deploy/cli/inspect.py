"""The `inspect` command."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..data.files import HEAD_FILE, check_output
from ..spec.settings import HeadHints, InputOptions, Options
from .options import SampleImagesFlag, add_option_flags

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..autoconfig.trials import Trial
    from ..head_analysis.analysis import HeadAnalysis
    from ..head_analysis.loader import LoadedModel
    from ..spec.metadata import ModelMetadata

Lines = Iterator[tuple[str, str]]
_MAX_PRINTED_NAMES = _MAX_PRINTED_TRIALS = 8


@add_option_flags(HeadHints, InputOptions)
def run_command(
    model: Annotated[Path, typer.Argument(help="A detector or a fused model, as an ONNX file.")],
    images: SampleImagesFlag = None,
    save_head: Annotated[
        Path | None,
        typer.Option(help="Write the inferred configuration as a head file, for --head."),
    ] = None,
    **options: Any,
) -> None:
    """Print the interface, head and settings of `model`, and save its head to `save_head`."""
    from ..autoconfig.search import ConfigurationSearch
    from ..graph import io
    from ..head_analysis.head_file import save_head_file
    from ..head_analysis.loader import open_model
    from .console import reserve_stdout

    parsed_options, ir_model = (
        Options.from_keywords(options, HeadHints, InputOptions),
        io.load_model(model),
    )
    if save_head:
        reserve_stdout(save_head)
        check_output(save_head, HEAD_FILE)
    _print_lines(_describe_interface(ir_model.graph))  # Printed even if the analysis fails.
    if images:
        search = ConfigurationSearch(model, images, parsed_options)
        try:
            parsed_options = search.infer_options()
        finally:
            _print_lines(_describe_trials(search.trials))
    loaded = open_model(ir_model, parsed_options, allow_unknown_scale=True)
    _print_lines(_describe_detector(loaded))
    _print_lines(
        _describe_analysis(loaded.analysis)
        if loaded.analysis
        else _describe_postprocess(loaded.metadata)
    )
    _print_lines(_describe_sparse_head(loaded))
    _print_lines(_describe_rect(loaded))
    if save_head:
        save_head_file(save_head, *loaded.to_options())


def _print_lines(lines: Lines) -> None:
    from .console import escape_control_characters, stdout_console

    for label, text in lines:
        stdout_console.print(f"{label:<10}{escape_control_characters(text)}")


def _describe_interface(graph: "ir.Graph") -> Lines:
    for label, values in {"Input": graph.inputs, "Output": graph.outputs}.items():
        for value in values:
            if not value.is_initializer():
                yield label, f"{value.name}: {str(value.dtype).lower()} {value.shape or '[?]'}"


def _describe_trials(trials: Sequence["Trial"]) -> Lines:
    for trial in trials[:_MAX_PRINTED_TRIALS]:
        consistency = trial.compute_consistency()
        yield (
            "Trial",
            f"{consistency.total:6.1f} on {len(trial.views):2}, "
            f"IoU {consistency.mean_iou:.2f}: {trial}",
        )


def _describe_detector(model: "LoadedModel") -> Lines:
    metadata = model.metadata
    ellipsis = ", ..." if len(metadata.names) > _MAX_PRINTED_NAMES else ""
    names = (
        f": {', '.join(metadata.names[:_MAX_PRINTED_NAMES])}{ellipsis}" if metadata.names else ""
    )
    yield "Head", metadata.architecture or metadata.family
    yield "Task", metadata.task
    yield "Classes", f"{metadata.num_classes:,}{names}"
    yield "Pixels", str(metadata.input_format) if model.has_scale else "not known; add --images"


def _describe_analysis(analysis: "HeadAnalysis") -> Lines:
    fused = "fused: the graph is cut at its last convolutions"
    yield "Decoding", fused if analysis.fused else "left to the graph"
    yield from (("Evidence", reason) for reason in analysis.reasons)
    yield from (("Note", note) for note in analysis.notes)


def _describe_sparse_head(model: "LoadedModel") -> Lines:
    from ..graph.passes.sparse import is_sparse
    from ..graph.passes.sparse.branches import describe_sparsity

    if model.fused and not is_sparse(model.fused):
        yield "Sparse", "nothing"
    else:
        lines = (line for attached in model.heads for line in describe_sparsity(attached))
        yield from (("Sparse", line) for line in dict.fromkeys(lines))


def _describe_rect(model: "LoadedModel") -> Lines:
    from ..head_analysis.input_shape import enable_rect
    from ..head_analysis.resizing import ResizeError

    metadata = model.metadata
    if metadata.spec.is_ensemble:
        yield "Rect", "not supported: the members of an ensemble share an input of one size"
    elif metadata.rect_stride:
        yield "Rect", f"on: images are padded to a multiple of {metadata.rect_stride}"
    elif model.fused:
        yield "Rect", "off: every image is padded to the full size"
    else:
        try:
            yield "Rect", f"supported, at stride {enable_rect(model, metadata.outputs)}"
        except ResizeError as error:
            yield "Rect", f"not supported: {error}"


def _describe_postprocess(metadata: "ModelMetadata") -> Lines:
    yield "Fused", metadata.format_summary()
    for member in metadata.spec.members:
        if member.table and metadata.spec.is_ensemble:
            details = f"weight {member.mean_weight:.3f}, {member.table.method} table"
            yield "Member", f"{member.name}: {details}"
        elif member.table:
            yield "Table", member.table.method
    for name, value in metadata.settings.get_preset_overrides().items():
        yield "Setting", f"{name} = {value}"
