"""The `benchmark` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..spec.settings import HeadHints, InputOptions, Preset, RuntimeOptions
from .options import add_option_flags


@add_option_flags(HeadHints, InputOptions, RuntimeOptions)
def run_command(
    model: Annotated[Path, typer.Argument(help="An unfused or fused ONNX model, or an engine.")],
    images: Annotated[
        list[Path] | None,
        typer.Option(
            help="An image or a directory of images, which set the frame size. "
            "[default: generated scenes]",
            metavar="<path>",
        ),
    ] = None,
    preset: Annotated[
        Preset | None, typer.Option(help="The preset for an unfused model. [default: deploy]")
    ] = None,
    seconds: Annotated[float, typer.Option(help="The approximate duration of timing.")] = 5.0,
    json: Annotated[Path | None, typer.Option(help="Write the timings to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Save a chart as this PNG, SVG or PDF.")] = None,
    engines: Annotated[
        bool | None,
        typer.Option(
            help="Also build and time engines. [default: on if TensorRT and a GPU are found]"
        ),
    ] = None,
    fp16: Annotated[bool, typer.Option("--fp16", help="Build the engines in fp16.")] = False,
    **options: Any,
) -> None:
    """Print the timing tables of `model`, and save them to `json` and `plot`."""
    from ..benchmark.machine import describe_machine
    from ..benchmark.report import check_outputs, save_json, save_plot
    from ..benchmark.run import load_benchmark_images, run_benchmark
    from .console import escape_control_characters, reserve_stdout, stdout_console

    reserve_stdout(json)
    input_images = load_benchmark_images(images)
    check_outputs(json, plot, [model])
    tables = run_benchmark(model, input_images, seconds, engines, fp16, preset=preset, **options)
    for table in tables:
        stdout_console.print(
            escape_control_characters(table.title), table.to_rich_table(), sep="\n"
        )
    stdout_console.print("; ".join(f"{name} {value}" for name, value in describe_machine().items()))
    if json:
        save_json(tables, json)
    if plot:
        save_plot(tables, plot)
