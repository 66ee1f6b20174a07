"""Where the compiled libraries and the native sources are."""

from pathlib import Path

from . import _native


def get_native_directory() -> Path:
    """The directory of the compiled module and libraries."""
    return Path(_native.__file__).parent


def sources_dir() -> Path:
    """The directory of CMakeLists.txt and plugins/: the checkout, if the package runs from one."""
    package = Path(__file__).parent
    return package / "sources" if (package / "sources").is_dir() else package.parent


def ort_library() -> str:
    """The path to give to `onnxruntime.SessionOptions.register_custom_ops_library`."""
    return str(get_native_directory() / "libprae_onnxruntime.so")


def has_cuda_kernels() -> bool:
    """Whether nvcc was found when the package was built."""
    import ctypes

    return hasattr(ctypes.CDLL(ort_library()), "prae_has_cuda")
