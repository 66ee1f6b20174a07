"""The arguments, messages and exit code of `detect`."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from ...data.files import is_engine
from ...errors import PraeError
from ...spec.settings import MODEL_OPTION_GROUPS, RuntimeOptions, TileOptions
from ..options import CalibrationFlag, NamesFlag, SampleImagesFlag, add_option_flags


@add_option_flags(RuntimeOptions, *MODEL_OPTION_GROUPS, TileOptions)
def run_command(
    model: Annotated[
        Path,
        typer.Argument(
            help="A detector's ONNX export, a fused model or an engine. A fused model or an engine "
            "takes only --classes and the score and IoU thresholds among the options of `append`."
        ),
    ],
    sources: Annotated[
        list[str],
        typer.Argument(
            help="Images, video files, directories of both, a camera's index or a stream's URL."
        ),
    ],
    json: Annotated[Path | None, typer.Option(help="Write the detections to this file.")] = None,
    draw: Annotated[
        Path | None, typer.Option(help="Save annotated images and videos in this directory.")
    ] = None,
    coco: Annotated[Path | None, typer.Option(help="Write COCO results to this file.")] = None,
    annotations: Annotated[
        Path | None, typer.Option(help="The labels whose image and category ids --coco uses.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="Write YOLO text labels into this directory.")
    ] = None,
    frame_stride: Annotated[
        int, typer.Option(min=1, help="Process every Nth frame of a video.", metavar="N")
    ] = 1,
    calibration: CalibrationFlag = None,
    names: NamesFlag = None,
    images: SampleImagesFlag = None,
    card: Annotated[
        Path | None, typer.Option(help="For an engine from trtexec: the model it was built from.")
    ] = None,
    **options: Any,
) -> None:
    """Run `model` on `sources`, print a summary of each, and write the requested outputs."""
    from ...runtime.truncation import format_truncation_notes
    from ..console import (
        escape_control_characters,
        print_error,
        reserve_stdout,
        stderr_console,
        stdout_console,
        track_progress,
    )
    from . import writers
    from .job import DetectionJob
    from .model import open_detection_model
    from .sources import find_sources

    reserve_stdout(json, coco)
    has_only_image_outputs = (coco or labels) and not (json or draw)
    inputs = find_sources(sources, not has_only_image_outputs, draw)
    if inputs.has_explicit_video and (coco or labels):
        raise PraeError("--coco and --labels support only images; use --json for video")
    if annotations and not coco:
        raise PraeError("--annotations requires --coco")
    input_paths = [model, *filter(None, (calibration, names)), *inputs.images, *inputs.roots]
    outputs: list[writers.Writer] = []
    if json:
        outputs.append(writers.JsonWriter(json, input_paths, (draw, labels)))
    if coco:
        outputs.append(coco_writer := writers.CocoWriter(coco, input_paths, (draw, labels)))
    if labels:
        outputs.append(writers.YoloLabelWriter(labels, inputs.images, inputs.roots))
    if draw:
        outputs.append(writers.DrawingWriter(draw, inputs.images, inputs.roots, inputs.videos))
    writers.check_distinct_outputs(outputs)

    def print_outcome(outcome: str | Exception) -> None:
        if isinstance(outcome, Exception):
            print_error(outcome)
        else:
            stdout_console.print(escape_control_characters(outcome))
        if stdout_console.is_detached and not outputs:  # Nothing would receive further results.
            raise typer.Exit(128 + signal.SIGPIPE)

    file_options = {"calibration": calibration, "names": names, "images": images}
    options |= {name: value for name, value in file_options.items() if value}
    detection_model = open_detection_model(model, card, options)
    detector = detection_model.detector
    if coco:
        dataset = None
        if annotations:
            from .coco_labels import read_source_labels

            dataset = read_source_labels(annotations, inputs, detector)
            if unlabelled_count := len(inputs.images) - len(dataset.samples):
                stderr_console.print(
                    f"Note: The annotations lack {unlabelled_count:,} of the images, "
                    "which --coco omits."
                )
        coco_writer.assign_ids(detector.card, inputs.images, dataset)
    job = DetectionJob(
        detection_model, inputs, outputs, print_outcome, track_progress, frame_stride
    )
    job.process_sources()
    settings = detector.card.settings
    is_truncation_requested = not is_engine(model) and all(
        name in detector.card.spec.explicit_options for name in job.truncation_counts
    )
    for note in format_truncation_notes(job.truncation_counts, settings):
        stderr_console.print(f"{'Note' if is_truncation_requested else 'Error'}: {note}")
    if job.source_error_count:
        source_count = len(inputs.images) + len(inputs.videos)
        source_noun = "sources" if inputs.videos else "images"
        stderr_console.print(
            f"Error: {job.source_error_count:,} of {source_count:,} {source_noun} "
            "could not be fully read"
        )
    if job.write_error_count:
        stderr_console.print(
            f"Error: {job.write_error_count:,} of the output files could not be written"
        )
    has_unrequested_truncation = bool(job.truncation_counts) and not is_truncation_requested
    if job.source_error_count or job.write_error_count or has_unrequested_truncation:
        raise typer.Exit(1)
