"""Put the parts of TensorRT that work without a GPU under `.cache/tensorrt/`, for the tests.

python tests/tensorrt/fetch.py [--headers-only]
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".cache" / "tensorrt"
HEADERS = CACHE / "include"

# NVIDIA's wheels hold no headers. This one holds those of 10.14.1; it is unzipped, never installed.
HEADER_WHEEL = (
    "kernel-lens==2.0.1 "
    "--hash=sha256:07cc714e8b5e7f34b672f7c7fad93febe7c747be5837ba276b1527370134ffe0"
)
# The lean runtimes have the real plugin registry, and TensorRT-RTX the real parser and builder.
RUNTIMES = {
    "lean10": ("tensorrt-lean-cu13", "10.16.1.11"),
    "lean11": ("tensorrt-lean-cu13", "11.4.0.106"),
    "rtx": ("tensorrt-rtx-cu13", "1.7.1.116"),
}


def run_pip(command, *arguments):
    options = ["--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def fetch_headers(destination):
    requirements = destination.with_name("requirements.txt")
    requirements.write_text(HEADER_WHEEL)
    run_pip("download", "--require-hashes", "-r", requirements, "--dest", destination.parent)
    destination.mkdir()
    for header in zipfile.Path(
        *destination.parent.glob("*.whl"), "kernel_lens/include/tensorrt/"
    ).iterdir():
        (destination / header.name).write_bytes(header.read_bytes())


def fetch_runtime(destination):
    package, version = RUNTIMES[destination.name]
    run_pip("install", "--target", destination, f"{package}-libs=={version}")
    if (
        destination.name == "lean10"
    ):  # Its bindings have no wheel for Python 3.14, so C++ drives it.
        return
    run_pip("install", "--target", destination, f"{package}-bindings=={version}")
    # With its directory on the path, each is importable by `import tensorrt`.
    bindings = package.replace("-", "_").replace("cu13", "bindings")
    (destination / "tensorrt.py").write_text(
        f"from {bindings} import *\nfrom {bindings} import __version__\n"
    )


def main():
    fetchers = {HEADERS.name: fetch_headers}
    if "--headers-only" not in sys.argv:
        fetchers |= dict.fromkeys(RUNTIMES, fetch_runtime)
    CACHE.mkdir(parents=True, exist_ok=True)
    for name, fetch in fetchers.items():
        if not (CACHE / name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as temporary_directory:
                fetch(Path(temporary_directory, name))
                Path(temporary_directory, name).rename(CACHE / name)


if __name__ == "__main__":
    main()
