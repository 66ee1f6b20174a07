"""Command-line flags generated from the option classes of `spec.settings`."""

import inspect
from collections.abc import Callable
from dataclasses import Field
from functools import wraps
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import typer

from ..errors import PraeError
from ..spec import settings
from ..spec.options import list_options

Command = Callable[..., None]
CalibrationFlag = Annotated[Path | None, typer.Option(help="A table from `calibrate`.")]
NamesFlag = Annotated[Path | None, typer.Option(help="Class names: a list or a data.yaml.")]
SampleImagesFlag = Annotated[
    list[Path] | None,
    typer.Option(
        help="Sample images, to infer the settings that the graph does not specify.",
        metavar="<path>",
    ),
]

# The sections of `--help`, in order. An option in none of them is a common one.
_FILTER_OPTIONS = (
    "score_threshold",
    "candidate_threshold",
    "class_thresholds",
    "multi_label",
    *settings.LIMIT_OPTIONS,
)
_COMMON_OPTIONS = "preset", "conf", "classes", "method"
_GROUPS_BY_SECTION: dict[str, tuple[type, ...]] = {
    "Fitting": (settings.TableOptions, settings.MergeSettings),
    "Runtime": (settings.RuntimeOptions, settings.TargetOptions),
    "Input size and preprocessing": (settings.InputOptions, settings.TileOptions),
    "Extra inputs and outputs": (settings.OutputOptions,),
    "Thresholds and limits": (),
    "Clustering": (settings.Settings,),
    "Head, where the graph does not specify it": (settings.HeadHints,),
}
_METAVARS = {
    "batch": "N|dynamic",
    "image_size": "H,W",
    "frame_size": "H,W",
    "class_thresholds": "CLASS=X,...",
}


def add_option_flags(*groups: type) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag to a command for each option of `groups`.

    The command's `**options` receives the parsed values of only the flags on the command line.
    """
    options = {option.name: option for group in groups for option in list_options(group)}
    sections = {x.name: _find_section(x, group) for group in groups for x in list_options(group)}
    section_order = [None, *_GROUPS_BY_SECTION]
    names = sorted(options, key=lambda name: section_order.index(sections[name]))

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run_with_options(**arguments: object) -> None:
            flags = {name: arguments.pop(name) for name in options}
            parsed = {name: _parse_flag(options[name], flag) for name, flag in flags.items()}
            command(
                **arguments, **{name: value for name, value in parsed.items() if value is not None}
            )

        declared = inspect.signature(command).parameters.values()
        parameters = [
            parameter for parameter in declared if parameter.kind != parameter.VAR_KEYWORD
        ]
        parameters += (_make_parameter(options[name], sections[name]) for name in names)
        run_with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_with_options.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_with_options

    return decorate


def _find_section(option: Field[object], group: type) -> str | None:
    if option.name in _COMMON_OPTIONS:
        return None
    if option.name in _FILTER_OPTIONS:
        return "Thresholds and limits"
    return next((title for title, groups in _GROUPS_BY_SECTION.items() if group in groups), None)


def _make_parameter(option: Field[object], section: str | None) -> inspect.Parameter:
    """Every flag defaults to None, so that an omitted flag takes the preset's value."""
    metavar = _METAVARS.get(option.name, "A,B,..." if _get_item_type(option) else None)
    value_type: Any = str if metavar else _unwrap_type(option.type)
    default: object = option.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, tuple):
        default = ",".join(map(str, default))
    flag = typer.Option(
        help=option.metadata["help"] + ("" if default in (None, "") else f" [default: {default}]"),
        show_default=False,
        metavar=metavar,
        rich_help_panel=section,
    )
    annotation = Annotated[value_type | None, flag]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parse_flag(option: Field[object], flag: object) -> object:
    if option.name == "batch" and isinstance(flag, str) and flag.isdecimal():
        return int(flag)
    if not isinstance(flag, str) or not _get_item_type(option):
        return flag
    items = [item.strip() for item in flag.split(",") if item.strip()]
    if option.name == "classes":  # Class names or indices.
        return items
    try:
        if option.name == "class_thresholds":
            pairs = (item.rsplit("=", 1) for item in items)
            return {key.strip(): float(value) for key, value in pairs}
        return [*map(_get_item_type(option), items)]
    except ValueError as error:
        expected = "CLASS=NUMBER pairs" if option.name == "class_thresholds" else "numbers"
        name = option.name.replace("_", "-")
        raise PraeError(f"--{name} takes {expected} separated by commas, not {flag!r}") from error


def _unwrap_type(annotation: Any) -> Any:
    """X, for any nesting of `Annotated[X, ...]` and `X | None`."""
    arguments = get_args(annotation)
    is_wrapped = get_origin(annotation) is Annotated or NoneType in arguments
    return _unwrap_type(arguments[0]) if is_wrapped else annotation


def _get_item_type(option: Field[object]) -> Any:
    """X for an option that is a `tuple[X, ...]`, else None."""
    annotation = _unwrap_type(option.type)
    return _unwrap_type(get_args(annotation)[0]) if get_origin(annotation) is tuple else None
