"""Fused CP-Cluster post-processing, score calibration and ensembles for ONNX detectors."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data.detections import Detections
    from .errors import PraeError
    from .fusion import append
    from .libraries import ort_library
    from .runtime.arrays.cluster import cp_cluster, postprocess, postprocess_padded
    from .runtime.arrays.merge import p_nms
    from .runtime.detector import Detector
    from .runtime.truncation import TruncationWarning

# Run from a checkout, this directory hides the installed one, which has the compiled module.
__path__ = extend_path(__path__, __name__)

# Imported on first use, so that `--help` does not wait for NumPy and ONNX.
_MODULE_BY_NAME = {
    "Detections": "data.detections",
    "Detector": "runtime.detector",
    "PraeError": "errors",
    "TruncationWarning": "runtime.truncation",
    "append": "fusion",
    "cp_cluster": "runtime.arrays.cluster",
    "ort_library": "libraries",
    "p_nms": "runtime.arrays.merge",
    "postprocess": "runtime.arrays.cluster",
    "postprocess_padded": "runtime.arrays.cluster",
}

__all__ = [
    "Detections",
    "Detector",
    "PraeError",
    "TruncationWarning",
    "append",
    "cp_cluster",
    "ort_library",
    "p_nms",
    "postprocess",
    "postprocess_padded",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
