"""Running a self-test case on an engine in this process, as a bundle's runner does in C++."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import PraeError
from ..graph.passes.engine_shapes import get_dynamic_input_shapes
from ..runtime.backends.tensorrt.api import call_checked, create_with_logger, import_tensorrt
from ..runtime.backends.tensorrt.engine import create_context, deserialize_engine
from ..runtime.gpu import HostDeviceBuffer, import_cupy
from .engine_model import EngineModel
from .expectation import read_detection_rows
from .self_test import SelfTestCase

_TIMED_RUN_COUNT = 10
_REPORTED_MISMATCH_COUNT = 4


def check_engine(path: Path, model: EngineModel, case: SelfTestCase) -> dict[int, float]:
    """Run `case` at the smallest and the largest batch.

    Args:
        path: An engine that this process built. Any embedded plugin is trusted.
        model: The model that it was built from.
        case: Its inputs, and the expected detections.

    Returns:
        The median latency in seconds without copies, by batch size.

    Raises:
        PraeError: The engine does not load or run, or its detections differ from the CPU's.
    """
    trt, cp = import_tensorrt(), import_cupy()
    runtime = create_with_logger(trt.Runtime)
    engine = deserialize_engine(runtime, path, allow_host_code=True)
    context, stream = create_context(engine), cp.cuda.Stream(non_blocking=True)
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]

    def measure_runs() -> Iterator[float]:
        for _ in range(_TIMED_RUN_COUNT):
            start = time.perf_counter()
            call_checked(partial(context.execute_async_v3, stream.ptr), "the engine failed")
            stream.synchronize()
            yield time.perf_counter() - start

    latencies = {}
    for batch in sorted({model.batch.minimum, model.batch.maximum}):
        for name, shape in get_dynamic_input_shapes(model.network, batch).items():
            call_checked(partial(context.set_input_shape, name, shape), f"cannot resize {name}")
        with stream:
            buffers = {}
            for name in names:
                shape = tuple(context.get_tensor_shape(name))
                buffer = HostDeviceBuffer(shape, trt.nptype(engine.get_tensor_dtype(name)))
                bind_tensor = partial(context.set_tensor_address, name, buffer.device.data.ptr)
                call_checked(bind_tensor, f"cannot bind {name}")
                buffers[name] = buffer
                if name in case.inputs:
                    buffer.host[...] = np.resize(case.inputs[name], shape)
                    buffer.copy_to_device()
            latencies[batch] = statistics.median(measure_runs())
            for buffer in buffers.values():
                buffer.copy_to_host()
            stream.synchronize()
        _compare_outputs({name: buffer.host for name, buffer in buffers.items()}, case)
    return latencies


def _compare_outputs(outputs: dict[str, np.ndarray], case: SelfTestCase) -> None:
    for index, actual in enumerate(batch := read_detection_rows(outputs)):
        if case.expectation and (mismatches := case.expectation.find_mismatches(actual)):
            raise PraeError(
                "the self-test failed: the detections (x1 y1 x2 y2 score class) differ from the "
                f"CPU's at index {index} of a batch of {len(batch)}: "
                + "; ".join(mismatches[:_REPORTED_MISMATCH_COUNT])
            )
