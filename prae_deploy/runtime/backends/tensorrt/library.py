"""Finding, compiling and loading the plugin's two libraries."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import ModuleType

from ....data.files import ANY_FILE, write_atomic
from ....errors import PraeError
from ....libraries import get_native_directory, sources_dir
from ....spec.nodes import CP_CLUSTER
from ...gpu import find_gpus
from .api import check_plugin_support

# For `IPluginRegistry::loadLibrary`. It links to no TensorRT, and serves both 10 and 11.
PLUGIN = "libprae_tensorrt.so"
# For hosts that only `dlopen`. It registers the adjacent plugin with the host's TensorRT.
REGISTRAR = "libprae_tensorrt_register.so"

BUILD_HINT = "run `prae-deploy build-plugin`"


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prae-deploy"


def get_plugin_directory() -> Path:
    """Return the output directory of `compile_plugin`, which is named by the sources' digest."""
    if override := os.environ.get("PRAE_DEPLOY_PLUGIN_DIR"):
        return Path(override).absolute()
    digest = hashlib.sha256()
    for source in sorted((sources_dir() / "plugins").rglob("*.*")):
        digest.update(source.read_bytes())
    return get_cache_directory() / digest.hexdigest()[:12]


def find_library(name: str) -> Path | None:
    paths = (directory / name for directory in (get_plugin_directory(), get_native_directory()))
    return next(filter(Path.is_file, paths), None)


def get_library_path(name: str = PLUGIN) -> Path:
    """Return the path of a compiled library. Raises `PraeError` if it has not been built."""
    if not (path := find_library(name)):
        raise PraeError(f"{name} has not been built on this machine; {BUILD_HINT}")
    return path


def is_registered(trt: ModuleType) -> bool:
    return CP_CLUSTER in (creator.name for creator in trt.get_plugin_registry().all_creators or ())


def load_plugin(trt: ModuleType) -> Path:
    """Add the compiled plugin to TensorRT's global registry once, and return its path.

    Raises:
        PraeError: The library has not been built, or this TensorRT cannot load it.
    """
    check_plugin_support(trt)
    library = get_library_path()
    if not is_registered(trt) and not trt.get_plugin_registry().load_library(str(library)):
        raise PraeError(f"TensorRT {trt.__version__} cannot load {library}; {BUILD_HINT}")
    return library


def compile_plugin(
    tensorrt_root: Path | None = None, architectures: str | None = None
) -> list[Path]:
    """Compile both libraries into `get_plugin_directory()`. CMake writes to the terminal.

    Args:
        tensorrt_root: The TensorRT installation whose headers are used.
        architectures: Comma-separated CUDA architectures, by default those of this machine's GPUs.

    Returns:
        The paths of the libraries.

    Raises:
        PraeError: CMake, `tensorrt_root` or an architecture is missing, or the build fails.
    """
    if not (cmake := shutil.which("cmake")):
        raise PraeError("building the plugin needs CMake; install it with pip install cmake")
    if tensorrt_root and not tensorrt_root.is_dir():
        raise PraeError(f"the TensorRT directory {tensorrt_root} does not exist")
    architectures = architectures or ",".join(sorted({gpu.architecture for gpu in find_gpus()}))
    if not architectures:
        raise PraeError("there is no GPU to build for; specify one, as in --architectures 87")
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CUDA_ARCHITECTURES": architectures.replace(",", ";"),
        "TENSORRT_ROOT": tensorrt_root.resolve() if tensorrt_root else "",
    }
    (destination := get_plugin_directory()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        configure = [cmake, "-S", str(sources_dir()), "-B", directory, *defines]
        build = [cmake, "--build", directory, "--parallel", "--target", "prae_tensorrt_libraries"]
        if any(subprocess.run(command).returncode for command in (configure, build)):
            raise PraeError(
                "the plugin did not build (see above); it needs nvcc 12 or later, and the headers "
                "of TensorRT 10.3 or later, which --tensorrt-root can point to"
            )
        libraries = sorted(Path(directory).rglob("libprae_tensorrt*.so"))
        for library in libraries:
            write_atomic(destination / library.name, ANY_FILE, library.read_bytes())
    return [destination / library.name for library in libraries]
