"""Running a rewritten network beside the original, in ONNX Runtime."""

from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ...errors import import_optional
from ..probing.shape_inference import ShapeInference
from .factors import ResizeError
from .plan import ResizePlan, get_image_input

# As a fraction of an output's largest magnitude. Kernels round differently at different shapes.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2


def verify_outputs(
    original: ir.Model, rewritten: ir.Model, plan: ResizePlan, batch_count: int
) -> None:
    """Compare the networks on random images of the original size.

    A plain install has no ONNX Runtime, and then relies on the checks by shape inference.

    Args:
        original: Runs each batch on its own.
        rewritten: Runs all the batches as one.
        plan: Gives the original dimensions.
        batch_count: 1 if `rewritten` has the original batch.

    Raises:
        ResizeError: An output differs, or one of the networks does not run.
    """
    if find_spec("onnxruntime") is None:
        return
    image = get_image_input(original)
    shape = ShapeInference(original, 1, plan.dimensions[1:]).get_shape(image)
    dtype, random = (image.dtype or ir.DataType.FLOAT).numpy(), np.random.default_rng(0)
    # Batches of different brightness show a statistic that is shared between images.
    brightness = (0.5 if dtype.kind == "f" else 60) * np.arange(1, batch_count + 1)
    batches = [(random.random(shape, np.float32) * x).astype(dtype) for x in brightness]
    expected = zip(*map(_load_network(original), batches), strict=True)
    actual = _load_network(rewritten)(np.concatenate(batches))
    is_half = any(x.dtype == ir.DataType.FLOAT16 for x in original.graph.initializers.values())
    for value, parts, result in zip(original.graph.outputs, expected, actual, strict=True):
        reference = np.concatenate(parts)
        magnitude = np.abs(reference[np.isfinite(reference)]).max(initial=0)
        tolerance = magnitude * (_HALF_TOLERANCE if is_half else _TOLERANCE)
        if reference.shape != result.shape or not np.allclose(
            result, reference, rtol=0, atol=tolerance, equal_nan=True
        ):
            raise ResizeError("has another output after the rewrite", value.producer())


def _load_network(model: ir.Model) -> Callable[[NDArray[np.generic]], list[NDArray[np.float32]]]:
    ort = import_optional("onnxruntime", "verifying a resized model")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    try:
        session = ort.InferenceSession(
            ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except Exception as error:  # Its errors have no other common base.
        raise ResizeError(f"ONNX Runtime cannot load the network to verify it: {error}") from error

    def run_network(images: NDArray[np.generic]) -> list[NDArray[np.float32]]:
        try:
            return list(session.run(None, {get_image_input(model).name: images}))
        except Exception as error:
            raise ResizeError(f"ONNX Runtime cannot run the network: {error}") from error

    return run_network
