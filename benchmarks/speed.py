"""The CPU speed suite. It prints Markdown; docs/benchmarks.md has the method.

python -m benchmarks.speed [SECTION ...] [--data DIRECTORY]
"""

import argparse
import logging
import warnings
from pathlib import Path

import torch

from benchmarks import (
    host_share,
    speed_arrays,
    speed_commands,
    speed_models,
    speed_oriented,
    speed_ultralytics,
)
from benchmarks.workloads import BenchmarkData
from prae_deploy import TruncationWarning
from prae_deploy.benchmark.machine import describe_machine
from prae_deploy.benchmark.report import check_outputs, save_json, save_plot

SECTIONS = {
    section.__name__.removeprefix("time_"): section
    for section in (
        speed_arrays.time_headline,
        speed_arrays.time_heads,
        speed_arrays.time_sizes,
        speed_arrays.time_boxes,
        speed_arrays.time_threads,
        speed_arrays.time_nodes,
        speed_arrays.time_merging,
        host_share.time_host,
        speed_models.time_models,
        speed_models.time_sparse,
        speed_models.time_context,
        speed_models.time_detector,
        speed_models.time_camera,
        speed_models.time_frames,
        speed_ultralytics.time_ultralytics,
        speed_oriented.time_oriented,
        speed_commands.time_commands,
    )
}


def main() -> None:
    """Run the sections named on the command line. Each checks its methods, then times them."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--data", type=Path, help="contains models/ and coco/; default: the demo")
    parser.add_argument("--seconds", type=float, default=1.0, help="the duration of timing per row")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    check_outputs(arguments.json, arguments.plot, [])

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", TruncationWarning)
    torch.set_num_threads(1)
    print("; ".join(f"{name} {value}" for name, value in describe_machine().items()) + "\n")
    data, tables = BenchmarkData(arguments.data), []
    for section in arguments.sections or SECTIONS:
        tables.append(SECTIONS[section](data, arguments.seconds))
        print(tables[-1].to_markdown(), flush=True)
    if arguments.json:
        save_json(tables, arguments.json)
    if arguments.plot:
        save_plot(tables, arguments.plot)


if __name__ == "__main__":
    main()
