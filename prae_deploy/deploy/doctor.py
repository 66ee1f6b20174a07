"""Diagnosis of the installed components and of each runtime."""

import platform
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

from .. import demo
from ..errors import PraeError, import_optional
from ..fusion import append
from ..runtime.arrays.cluster import cp_cluster
from ..runtime.backends.onnxruntime import load_provider
from ..runtime.backends.tensorrt.api import import_tensorrt
from ..runtime.backends.tensorrt.library import PLUGIN, REGISTRAR, find_library, load_plugin
from ..runtime.backends.tensorrt.provider import get_registrar_path
from ..runtime.backends.tensorrt.python_plugin import load_compiled_or_python_plugin
from ..runtime.detector import Detector
from ..runtime.gpu import find_gpus, import_cupy

_PACKAGES = ("prae_deploy", "onnx", "onnxruntime", "cupy", "tensorrt", "tensorrt_rtx", "torch")

Check = Callable[[], object]


class RuntimeStatus(NamedTuple):
    name: str
    state: str
    """`works` if it was just run, `ready` if its components are installed, else `missing`."""
    next_step: str = ""


def list_installed_components() -> Iterator[tuple[str, str]]:
    """Yield each component's name with its version or path, which is empty if it is absent."""
    yield "Python", f"{platform.python_version()} on {platform.machine()}"
    providers = metadata.packages_distributions()
    for package in _PACKAGES:
        names = sorted(set(providers.get(package, ())))
        yield package, ", ".join(f"{name} {metadata.version(name)}" for name in names)
    yield "GPU", ", ".join(f"{gpu.name} (sm_{gpu.architecture})" for gpu in find_gpus())
    for program in "nvcc", "cmake":
        yield program, shutil.which(program) or ""
    for library in PLUGIN, REGISTRAR:
        yield library, str(find_library(library) or "")


def check_runtimes() -> Iterator[RuntimeStatus]:
    """Yield the status of each runtime. A failed check becomes its `next_step`."""
    yield _check_runtime("NumPy arrays", "works", partial(_check_cluster, "numpy"))
    yield _check_runtime("ONNX Runtime, CPU", "works", partial(_check_detector, "cpu"))
    yield _check_runtime(
        "CuPy and torch GPU arrays", "works", _check_gpu, partial(_check_cluster, "cupy")
    )
    yield _check_runtime(
        "ONNX Runtime, CUDA", "works", _check_gpu, partial(_check_detector, "cuda")
    )
    # These take a minute to build an engine, so only their components are checked.
    yield _check_runtime("ONNX Runtime, TensorRT", "ready", _check_gpu, _check_tensorrt_provider)
    yield _check_runtime(
        "Engines of standard layers", "ready", _check_gpu, import_tensorrt, import_cupy
    )
    yield _check_runtime(
        "Engines with the plugin",
        "ready",
        _check_gpu,
        lambda: load_compiled_or_python_plugin(import_tensorrt()),
        import_cupy,
    )
    yield _check_runtime(
        "Engines that embed the plugin", "ready", _check_gpu, lambda: load_plugin(import_tensorrt())
    )


def _check_runtime(name: str, state: str, *checks: Check) -> RuntimeStatus:
    try:
        for check in checks:
            check()
    except Exception as error:  # A broken installation can raise any exception type.
        return RuntimeStatus(name, "missing", str(error))
    return RuntimeStatus(name, state)


def _check_cluster(package: str) -> None:
    xp = import_optional(package, "this runtime")
    boxes = xp.asarray([[0, 0, 10, 10], [0, 0, 10, 10]], "float32")
    detections = cp_cluster(boxes, xp.asarray([0.9, 0.8], "float32"), xp.zeros(2, "int32"))
    if len(detections) != 1:
        raise PraeError(f"two equal boxes gave {len(detections)} detections; reinstall prae-deploy")


def _check_detector(device: str) -> None:
    image, _, _ = demo.scene(0)
    if not len(Detector(append(demo.MODEL), device=device)([image])[0]):
        raise PraeError("the demo detector returned no detections; reinstall prae-deploy")


def _check_gpu() -> None:
    if not find_gpus():
        raise PraeError("needs an NVIDIA GPU and its driver (in Docker, --gpus all)")


def _check_tensorrt_provider() -> None:
    load_provider("tensorrt")
    get_registrar_path()
