"""Single-threaded ONNX Runtime sessions with default options, as a client program opens them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

type Array = NDArray[Any]


def open_plain_session(
    model: onnx.ModelProto, library: str | None = None
) -> Callable[[Mapping[str, Array]], list[Array]]:
    """Return a function from feeds to the outputs of `model`, with any custom-op `library`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if library:
        options.register_custom_ops_library(library)
    serialized = model.SerializeToString()
    session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
    return partial(session.run, None)
