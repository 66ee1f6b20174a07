"""The speed suite's section on the wall-clock time of commands."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.checks import check_against_torchvision
from benchmarks.goals import format_maximum_goal
from benchmarks.workloads import BenchmarkData
from prae_deploy.benchmark.report import TimingRow, TimingTable
from prae_deploy.benchmark.timing import Timing, time_interleaved
from prae_deploy.graph import io


def time_commands(data: BenchmarkData, seconds: float) -> TimingTable:
    """Time `--help` and `append` repeatedly, and `calibrate` and `evaluate` once."""
    model = data.models[data.primary_models[0]]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        fused, table = directory / "fused.onnx", directory / "table.json"
        if data.directory:
            annotations, images = data.directory / "coco/fit.json", data.directory / "coco/images"
        else:
            _run_command(["demo", "--output", directory / "demo"])
            annotations, images = directory / "demo/annotations.json", directory / "demo/images"
        append_arguments: list[str | Path] = ["append", model, "-o", fused]
        _run_command(append_arguments)
        check_against_torchvision(model, {"`append`": io.read_proto(fused)}, data.images)

        rows = []
        for arguments, goal_seconds in (["--help"], 0.3), (append_arguments, 2):
            timings = time_interleaved({"Time": _run_command}, [arguments], seconds)
            goal = format_maximum_goal(timings["Time"].median, goal_seconds)
            rows.append(TimingRow(f"`{arguments[0]}`", timings, {"Goal": goal}))
        flags = "--annotations", annotations, "--images", images, "--threads", "1"
        for name, inputs in ("calibrate", (model, "-o", table)), ("evaluate", (fused,)):
            timing = Timing.from_samples([_run_command([name, *inputs, *flags])])
            rows.append(TimingRow(f"`{name}` on {annotations.name}, run once", {"Time": timing}))
    return TimingTable(f"Commands, with {data.primary_models[0]}", "s", rows)


def _run_command(arguments: Sequence[object]) -> float:
    """Run `prae-deploy` in a subprocess, and return the elapsed seconds."""
    command, start = (
        [sys.executable, "-m", "prae_deploy", *map(str, arguments)],
        time.perf_counter(),
    )
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start
