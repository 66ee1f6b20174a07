"""Everything that needs a GPU, with no network: build, test, time, sanitize, and write a report.

Steps run in order of value, and their output is printed line by line. The essential steps time out
within three minutes in total. A failed step does not stop the later ones. Without a GPU, only the
builds run.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import nanobind

from prae_deploy import demo
from prae_deploy.runtime.gpu import find_gpus

ROOT = Path(__file__).parents[1]
KIT = ROOT / ".cache" / "gpu-kit"
PASSED, NOT_INSTALLED = "passed", "not run: not installed"


class Step(NamedTuple):
    name: str
    timeout_seconds: float
    command: str
    """A shell command. It may write timing tables to NAME.json in the report's directory."""
    essential: bool = False
    needs_gpu: bool = True
    required_package: str = ""
    """A prefix of a distribution's name."""


def list_steps(report_directory: Path, data_directory: Path | None) -> list[Step]:
    python, build = shlex.quote(sys.executable), "build/gpu-check"

    def format_build_command(with_cuda: bool) -> str:
        return (
            f"cmake -S . -B {build} --log-level=WARNING -DPRAE_PYTHON=ON -DPRAE_CUDA={with_cuda} "
            f"-DCMAKE_CUDA_ARCHITECTURES=native -DPython_EXECUTABLE={python} "
            f"-Dnanobind_DIR={shlex.quote(nanobind.cmake_dir())} "
            f"&& cmake --build {build} --parallel {os.cpu_count()} "
            f"&& cmake --install {build} --prefix ."
        )

    # The test drivers compile concurrently with the Python module.
    build_drivers = f"{python} -m tests.native.builds plain cpu_driver gpu_driver"
    build_all = f"{build_drivers} & {format_build_command(False)} && wait $!"
    registers = "nvcc -std=c++17 --fmad=false -Iplugins -arch=sm_90 -Xptxas=-v -c "
    registers += f"plugins/cuda/launch.cu -o {build}/registers.o"
    # Test files are named, since others import packages that the GPU machine need not have.
    pytest = f"{python} -m pytest -v --tb=short -rs -m gpu"
    parallel_pytest = f"{pytest} --numprocesses {min(os.cpu_count() or 1, 8)}"
    model = data_directory / "models" / "yolov8n.onnx" if data_directory else None
    model_argument = shlex.quote(str(model or demo.MODEL))
    benchmark = f"{python} -m prae_deploy benchmark {model_argument} --seconds 2"

    def make_timing_step(section: str, timeout_seconds: int, essential: bool = False) -> Step:
        arguments = [section, "--json", str(report_directory / f"{section}.json")]
        arguments += ["--data", str(data_directory)] if data_directory else []
        command = f"{python} -m benchmarks.gpu {shlex.join(arguments)}"
        return Step(section, timeout_seconds, command, essential)

    kernel_tests = "tests/native/test_back_ends.py tests/runtime/test_cupy.py"
    plugin_tests = "tests/tensorrt/test_plugin.py tests/tensorrt/test_letterbox.py"
    return [
        Step("build", 50, build_all, essential=True, needs_gpu=False),
        Step("tests", 50, f"{parallel_pytest} {kernel_tests}", essential=True),
        make_timing_step("latency", 50, essential=True),
        Step(
            "sanitizer",
            30,
            f"{parallel_pytest} tests/native/test_compute_sanitizer.py",
            essential=True,
        ),
        Step("plugin", 120, f"{pytest} {plugin_tests}"),
        make_timing_step("batches", 60),
        make_timing_step("boxes", 30),
        *([make_timing_step("box_branches", 60)] if model else []),
        make_timing_step("sweep", 90),
        Step("registers", 60, registers, needs_gpu=False),
        Step(
            "onnxruntime",
            240,
            f"{format_build_command(True)} && {pytest} tests/runtime/test_onnxruntime.py "
            f"&& {benchmark} --device cuda --no-engines",
            required_package="onnxruntime-gpu",
        ),
        Step(
            "engines",
            1800,
            f"{pytest} tests/tensorrt/test_engine.py && {benchmark} --engines --fp16",
            required_package="tensorrt",
        ),
    ]


def get_skip_reason(step: Step) -> str | None:
    if step.needs_gpu and not find_gpus():
        return "not run: no GPU"
    names = (distribution.name.replace("_", "-") for distribution in metadata.distributions())
    return None if any(name.startswith(step.required_package) for name in names) else NOT_INSTALLED


def run_step(step: Step) -> tuple[str, str]:
    """Prints each line of the command's output as it arrives. Returns the status and the output."""
    lines, timed_out = [], threading.Event()
    with subprocess.Popen(
        step.command,
        shell=True,
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:

        def kill_process_group() -> None:
            timed_out.set()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(step.timeout_seconds, kill_process_group)
        timer.start()
        try:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                lines.append(line)
            process.wait()
        except KeyboardInterrupt:  # The process group does not receive the terminal's signal.
            kill_process_group()
            raise
        finally:
            timer.cancel()
    status = "timed out" if timed_out.is_set() else "failed" if process.returncode else PASSED
    return status, "".join(lines)


def run_steps(steps: Sequence[Step], report_directory: Path) -> bool:
    """Rewrites report.json and report.md after each step. Returns whether no step failed."""
    report: dict[str, Any] = {"steps": [], "tables": []}
    markdown = "# GPU check\n"
    for step in steps:
        start, timings_path = time.monotonic(), report_directory / f"{step.name}.json"
        timings_path.unlink(missing_ok=True)
        status, output = (reason, "") if (reason := get_skip_reason(step)) else run_step(step)
        seconds = round(time.monotonic() - start)
        report["steps"].append({"name": step.name, "status": status, "seconds": seconds})
        if timings_path.exists():
            timings = json.loads(timings_path.read_text(encoding="utf-8"))
            report["machine"] = timings["machine"]
            report["tables"] += timings["tables"]
            timings_path.unlink()
        elif output:
            output = f"```\n{output}```\n"
        heading = f"## {step.name}: {status} ({seconds} s)"
        markdown += f"\n{heading}\n\n{output}"
        (report_directory / "report.md").write_text(markdown, encoding="utf-8")
        (report_directory / "report.json").write_text(json.dumps(report, indent=1) + "\n")
        print(heading, flush=True)
    return all(step["status"] in (PASSED, NOT_INSTALLED) for step in report["steps"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", help="step names, or 'essential'; default: all")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report", help="a directory")
    parser.add_argument("--data", type=Path, default=KIT if KIT.is_dir() else None)
    parser.add_argument("--timeout-scale", type=float, default=1, help="for a slow machine")
    arguments = parser.parse_args()
    report_directory = arguments.report.absolute()
    data_directory = arguments.data and arguments.data.absolute()
    steps = list_steps(report_directory, data_directory)
    names = ["essential", *(step.name for step in steps)]
    if unknown := [name for name in arguments.steps if name not in names]:
        parser.error(f"unknown step {unknown[0]!r}; choose from {', '.join(names)}")
    selected = set(arguments.steps or names)
    steps = [
        step._replace(timeout_seconds=step.timeout_seconds * arguments.timeout_scale)
        for step in steps
        if step.name in selected or (step.essential and "essential" in selected)
    ]
    report_directory.mkdir(parents=True, exist_ok=True)
    os.environ.pop("CI", None)  # Tests that need TensorRT itself may skip here.
    if data_directory:
        os.environ["PRAE_DEPLOY_DATA"] = str(data_directory)
    succeeded = run_steps(steps, report_directory)
    print(f"The report is {report_directory / 'report.md'}")
    sys.exit(not succeeded)


if __name__ == "__main__":
    main()
