"""The `build` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ..spec.options import define_option
from ..spec.settings import PORTABLE_DEPLOY_CANDIDATES, BuildOptions
from .options import add_option_flags


@dataclass(frozen=True)
class FrameOptions:
    """The flag that `build` and `deploy` pass to `prepare_engine_model`."""

    frame_size: tuple[int, ...] | None = define_option(
        None, "Height,width of the frames. The engine's input is fitted to them."
    )


@add_option_flags(BuildOptions, FrameOptions)
def run_command(
    model: Annotated[Path, typer.Argument(help="A fused ONNX model, of any target.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The engine to write.")],
    timing_cache: Annotated[
        Path | None,
        typer.Option(help="Cache layer timings in this file, to speed up later builds."),
    ] = None,
    images: Annotated[
        list[Path] | None,
        typer.Option(
            help="Sample images, so that the self-test covers the whole network.", metavar="<path>"
        ),
    ] = None,
    self_test: Annotated[
        bool, typer.Option(help="Compare the engine's detections with the CPU's.")
    ] = True,
    **options: Any,
) -> None:
    """Write the engine of `model` to `output`, and print how it implements the custom nodes."""
    from rich.progress import Progress

    from ..deploy.engine_build import build_engine
    from .console import escape_control_characters, reserve_stdout, stderr_console, stdout_console

    reserve_stdout(output)
    with Progress(
        console=stderr_console, transient=True, disable=not stderr_console.is_terminal
    ) as progress:
        result = build_engine(
            model, output, timing_cache, progress, self_test=self_test, images=images, **options
        )
    stdout_console.print(
        f"Wrote {escape_control_characters(output)}: {result.metadata.format_summary()}, "
        f"batch up to {result.max_batch}."
    )
    if result.sidecar:
        stdout_console.print(
            f"Keep {escape_control_characters(result.sidecar)} "
            "beside it: the metadata is too large to embed."
        )
    if options.get("plugin") == "embedded":
        stdout_console.print(
            "It embeds the plugin's code, so loading it requires --allow-host-code."
        )
    elif result.plugin and result.plugin.suffix == ".py":
        stdout_console.print(
            "It uses the plugin's Python form. Hosts without Python need `build-plugin`."
        )
    elif result.plugin:
        stdout_console.print(f"It uses the plugin {escape_control_characters(result.plugin)}.")
    else:
        stdout_console.print(
            f"It uses standard layers, since {escape_control_characters(result.plugin_error)}."
        )
        if (max_candidates := result.metadata.settings.max_candidates) > PORTABLE_DEPLOY_CANDIDATES:
            stdout_console.print(
                f"Their cost is quadratic in --max-candidates ({max_candidates:,})."
            )
    for line in result.self_test.format_lines():
        stdout_console.print(escape_control_characters(line))
