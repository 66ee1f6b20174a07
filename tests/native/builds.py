"""Building the native test programs on first use, under build/. Warnings are errors."""

import fcntl
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from prae_deploy.runtime.gpu import find_gpus

ROOT = Path(__file__).parents[2]
NO_CUDA = ["-DPRAE_CUDA=OFF"]
VARIANTS = {
    "address": [
        *NO_CUDA,
        "-DPRAE_SANITIZE=address,undefined,float-cast-overflow",
        "-DCMAKE_BUILD_TYPE=None",
        "-DCMAKE_CXX_FLAGS=-O1",
    ],
    # Optimizing the vector loops would take longer than this variant's test.
    "thread": [*NO_CUDA, "-DPRAE_SANITIZE=thread", "-DCMAKE_BUILD_TYPE=None"],
    "aarch64": [
        *NO_CUDA,
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    ],
    "plain": ["-DCMAKE_CUDA_ARCHITECTURES=" + ("native" if find_gpus() else "87")],
}
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def run_process(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[:4000]
    return done.stdout


def build_targets(variant, *targets):
    """Returns the build directory."""
    directory = ROOT / "build" / f"tests-{variant}"
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test processes share the directory.
        options = ["-DPRAE_TESTS=ON", "-DPRAE_WERROR=ON", *VARIANTS[variant]]
        run_process("cmake", "-S", ROOT, "-B", directory, *options)
        run_process(
            "cmake", "--build", directory, "--parallel", str(os.cpu_count()), "--target", *targets
        )
    return directory


@cache
def build_target(variant, target):
    """The path of the built target."""
    directory = build_targets(variant, target)
    return next(
        path
        for name in (target, f"lib{target}.so")
        for path in directory.rglob(name)
        if path.is_file()
    )


if __name__ == "__main__":  # VARIANT TARGET...; it needs only the standard library.
    build_targets(*sys.argv[1:])
