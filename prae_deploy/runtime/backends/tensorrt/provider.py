"""ONNX Runtime's TensorRT provider, which is linked to one major version of TensorRT."""

import ctypes
import hashlib
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from ....errors import PraeError, import_optional
from .library import BUILD_HINT, REGISTRAR, get_cache_directory, get_library_path


def get_provider_path() -> Path:
    """Return the path of the provider's library, which only onnxruntime-gpu has."""
    directory = Path(import_optional("onnxruntime", "running a model").__file__).with_name("capi")
    return directory / "libonnxruntime_providers_tensorrt.so"


def load_provider_dependencies() -> None:
    """Load the NVIDIA libraries that the provider needs, since it does not search pip's.

    Raises:
        PraeError: One is missing. The message has the install command.
    """
    with suppress(ImportError):
        import_module("tensorrt_libs")
    versions = _read_linked_versions()
    for name, version in versions.items():
        try:
            ctypes.CDLL(f"{name}.so.{version}")
        except OSError as error:
            cuda_suffix = f"-cu{versions['libcudart']}" if "libcudart" in versions else ""
            requirement = (
                f"tensorrt{cuda_suffix}=={versions['libnvinfer']}.*"
                if name.startswith("libnv")
                else "prae-deploy[gpu]"
            )
            raise PraeError(
                f'ONNX Runtime needs {name}.so.{version}; pip install "{requirement}"'
            ) from error


def get_registrar_path() -> Path:
    """Return the library that registers the plugin with the provider's TensorRT.

    Raises:
        PraeError: It has not been built, or was built for another major version.
    """
    path, major = get_library_path(REGISTRAR), _read_linked_versions()["libnvinfer"]
    if f"built for TensorRT {major}\0".encode() not in path.read_bytes():
        raise PraeError(
            f"ONNX Runtime uses TensorRT {major}, and the plugin was built for another; "
            f"{BUILD_HINT} with --tensorrt-root at the headers of TensorRT {major}"
        )
    return path


def get_provider_options(
    serialized_model: bytes, needs_plugin: bool, profile: dict[str, str]
) -> dict[str, str]:
    """Return the provider's options, and create the directory of its engine cache.

    Args:
        serialized_model: The model that the session will load.
        needs_plugin: Whether it has custom nodes.
        profile: The shapes for "min", "opt" and "max", or nothing.

    Raises:
        PraeError: The model needs the plugin, and `get_registrar_path` failed.
    """
    options = {f"trt_profile_{selector}_shapes": shapes for selector, shapes in profile.items()}
    try:
        # The provider loads plugins only for a process's first session, so every session lists it.
        options["trt_extra_plugin_lib_paths"] = str(get_registrar_path())
    except PraeError:
        if needs_plugin:
            raise
    # The provider's own cache key covers tensor names, but not weights, attributes, the profile
    # or the version of the loaded TensorRT.
    tensorrt = ctypes.CDLL(f"libnvinfer.so.{_read_linked_versions()['libnvinfer']}")
    digest = hashlib.sha256(serialized_model)
    digest.update(repr((options, tensorrt.getInferLibVersion())).encode())
    directory = get_cache_directory() / "engines" / digest.hexdigest()[:24]
    with suppress(OSError):  # Without a writable cache, each session builds its engine.
        directory.mkdir(parents=True, exist_ok=True)
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(directory)}
    return options


def _read_linked_versions() -> dict[str, str]:
    """The major version of each NVIDIA library that the provider is linked to, by name."""
    pattern = rb"(?<=\0)(lib(?:nv|cu)\w+)\.so\.(\d+)(?=\0)"
    matches = re.findall(pattern, get_provider_path().read_bytes())
    return {name.decode(): version.decode() for name, version in matches}
