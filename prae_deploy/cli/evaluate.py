"""The `evaluate` command."""

from collections.abc import Mapping, Sequence
from json import dumps
from pathlib import Path
from shlex import quote
from typing import Annotated, Any

import typer

from ..data.files import REPORT, write_atomic
from ..data.plots import check_plot_path
from ..spec.settings import EVALUATE_OPTION_GROUPS
from .labelled import AnnotationsFlag, ImagesFlag, check_labelled_output, print_notes_and_failures
from .options import add_option_flags

_AP_TITLES = {
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "mask_ap": "Mask AP",
    "keypoint_ap": "Keypoint AP",
}
_OPERATING_POINT_TITLES = {
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "duplicates": "Duplicates",
}
_TITLES = _AP_TITLES | _OPERATING_POINT_TITLES


@add_option_flags(*EVALUATE_OPTION_GROUPS)
def run_command(
    model: Annotated[Path, typer.Argument(help="An ONNX model, an engine or a COCO result file.")],
    annotations: AnnotationsFlag,
    images: ImagesFlag = None,
    json: Annotated[Path | None, typer.Option(help="Write the metrics to this file.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Plot precision, recall and F1 to this .png, .svg or .pdf.")
    ] = None,
    **options: Any,
) -> None:
    """Print the metrics of `model`, and save them to `json` and `plot`."""
    from ..evaluation.evaluate import evaluate_model
    from .console import escape_control_characters, reserve_stdout, track_progress

    if json:
        check_labelled_output(json, REPORT, [model], annotations)
    if plot:
        reserve_stdout(plot)
        check_plot_path(plot, json)
    report = evaluate_model(model, annotations, images, track=track_progress, **options)
    if json:
        write_atomic(json, REPORT, f"{dumps(report, indent=2)}\n".encode())
    if plot:
        from ..evaluation.plot import save_plot

        save_plot(report, escape_control_characters(model.name), plot)
    _print_classes(report["per_class"])
    _print_metrics(report)
    if "compare" in report:
        _print_comparison(report)
    if "for_precision" in report:
        _print_thresholds(report["for_precision"])
    print_notes_and_failures(report["notes"], report["unreadable"])


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.2f}"


def _print_metrics(report: Mapping[str, Any]) -> None:
    from .console import escape_control_characters, stdout_console

    size = f"{report['images']:,} images, {report['objects']:,} objects"
    stdout_console.print(
        f"{escape_control_characters(report['model'])}: {size}. Metrics are percentages."
    )
    titles = _TITLES | ({"ap": "Truncated AP"} if report["ap_is_truncated"] else {})
    for threshold, keys in (
        ("ap_threshold", _AP_TITLES),
        ("score_threshold", _OPERATING_POINT_TITLES),
    ):
        metrics = (f"{titles[key]} {_format_percent(report[key])}" for key in keys if key in report)
        stdout_console.print(f"Scores above {report[threshold]:.3g}: {', '.join(metrics)}")
    best = ", ".join(
        f"{key} {_format_percent(report[f'best_{key}'])}" for key in ("precision", "recall")
    )
    stdout_console.print(
        f"Best F1: {_format_percent(report['best_f1'])}, "
        f"above {report['best_f1_threshold']:.3g}: {best}"
    )
    stdout_console.print(f"Expected calibration error: {_format_percent(report['ece'])}")


def _print_classes(rows: Sequence[Mapping[str, Any]]) -> None:
    keys = "ap", "ap50", "precision", "recall"
    if len(rows) > 1:
        cells = [
            [row["name"], f"{row['objects']:,}", *(_format_percent(row[key]) for key in keys)]
            for row in rows
        ]
        _print_table(["Class", "Objects", *map(_TITLES.__getitem__, keys)], cells)


def _print_comparison(report: Mapping[str, Any]) -> None:
    from .console import stdout_console

    def format_gain(row: Mapping[str, Any], key: str) -> list[str]:
        if f"{key}_gain" not in row:
            return []
        low, high = row[f"{key}_gain_interval"]
        return [f"{100 * row[f'{key}_gain']:+.2f}", f"{100 * low:+.2f} to {100 * high:+.2f}"]

    rows, gain_headers = report["compare"], ["CP-Cluster gain", "95% interval"]
    stdout_console.print()
    if not report["ap_is_truncated"]:
        keys = ["ap50", "ap75", "ap"]
        cells = [
            [row["method"], *(_format_percent(row[key]) for key in keys), *format_gain(row, "ap")]
            for row in rows
        ]
        _print_table(["Method", *map(_TITLES.__getitem__, keys), *gain_headers], cells)
    keys = ["best_precision", "best_recall", "best_f1"]
    cells = [
        [
            row["method"],
            f"{row['best_f1_threshold']:.3f}",
            *(_format_percent(row[key]) for key in keys),
            *format_gain(row, "f1"),
        ]
        for row in rows
    ]
    _print_table(["Method", "Threshold", "Precision", "Recall", "Best F1", *gain_headers], cells)
    stdout_console.print(
        "Each method is at its own best threshold. "
        "A gain whose interval includes 0 is not statistically significant."
    )


def _print_thresholds(search_result: Mapping[str, Any]) -> None:
    from .console import escape_control_characters, stdout_console

    pairs = ",".join(f"{key}={value:g}" for key, value in search_result["class_thresholds"].items())
    stdout_console.print(
        f"\nFor precision {100 * search_result['wanted']:g}%, these thresholds give precision "
        f"{_format_percent(search_result['precision'])} and "
        f"recall {_format_percent(search_result['recall'])} here; check them "
        f"on other images. A threshold of 1 means unreachable.\n--class-thresholds "
        f"{escape_control_characters(quote(pairs))}"
    )


def _print_table(headers: list[str], rows: list[list[str]]) -> None:
    from rich.table import Column, Table

    from .console import escape_control_characters, stdout_console

    columns = (Column(header, justify="right") for header in headers[1:])
    table = Table(headers[0], *columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    stdout_console.print(table, "")
