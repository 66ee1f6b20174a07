"""Running TensorRT's builder, which can take minutes, with progress bars and a working Ctrl-C."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import TYPE_CHECKING

from rich.progress import Progress, TaskID

from ..runtime.backends.tensorrt.api import call_checked, import_tensorrt
from ..runtime.gpu import capture_gpu_context

if TYPE_CHECKING:
    import tensorrt


def run_builder(
    builder: "tensorrt.Builder",
    network: "tensorrt.INetworkDefinition",
    config: "tensorrt.IBuilderConfig",
    progress: Progress | None,
) -> "tensorrt.IHostMemory":
    """Build `network` on a worker thread and return the plan. Sets `config.progress_monitor`.

    Raises:
        PraeError: The build fails.
    """
    bars = progress or Progress(disable=True)
    tasks: dict[str, TaskID] = {}
    cancelled = Event()

    class Monitor(import_tensorrt().IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            tasks[phase] = bars.add_task(phase, total=steps)

        def step_complete(self, phase: str, step: int) -> bool:
            bars.update(tasks[phase], completed=step + 1)
            return not cancelled.is_set()

        def phase_finish(self, phase: str) -> None:
            bars.remove_task(tasks.pop(phase))

    config.progress_monitor = Monitor()
    build_plan = partial(builder.build_serialized_network, network, config)
    # On the main thread, Ctrl-C would surface inside a callback, where TensorRT discards it.
    with ThreadPoolExecutor(1, initializer=capture_gpu_context()) as pool:
        try:
            return pool.submit(
                call_checked, build_plan, "TensorRT cannot build the engine"
            ).result()
        finally:
            cancelled.set()
