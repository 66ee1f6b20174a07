"""A device for build.sh: real CMake, nvcc and TensorRT headers, with mocks of trtexec and the GPU.

Triton and DeepStream are each a library that links to the mock, and DeepStream a header of our own.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from prae_deploy import ort_library
from tests.native.builds import run_process
from tests.tensorrt.fixtures import get_cached_path, get_lean_library

SOURCES = Path(__file__).parent
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


@dataclass
class Device:
    root: Path

    def get_environment(self, major=10, **overrides):
        variables = {
            "TENSORRT_ROOT": self.root / f"tensorrt{major}",
            "TRITON_ROOT": self.root / "triton",
            "DEEPSTREAM_ROOT": self.root / "deepstream",
            "BUILD_DIRECTORY": self.root / f"build{major}",  # The bundles share one compilation.
            "MOCK_TENSORRT_VERSION": {8: 8502, 10: 101401}[major],
            "MOCK_ORT_LIBRARY": ort_library(),
            "MOCK_DIRECTORY": self.root,
            "PATH": f"{self.root}/tensorrt10/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": self.root / f"tensorrt{major}" / "lib",
        }
        return os.environ | {name: str(value) for name, value in (variables | overrides).items()}

    def run_command(self, *command, cwd=None, **overrides):
        environment = self.get_environment(**overrides)
        return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)

    def run_build_script(self, bundle, *arguments, **overrides):
        """Returns the process, and the flags of each trtexec call."""
        (log := self.root / "trtexec.log").write_text("")
        process = self.run_command(bundle / "build.sh", *arguments, LD_LIBRARY_PATH="", **overrides)
        return process, [*map(json.loads, log.read_text().splitlines())]


def generate_unimplemented_classes(header):
    classes = []
    for name in "VRuntime", "VCudaEngine", "VExecutionContext":
        body = re.search(rf"^class {name} : public VRoot\n(.*?)^}};", header, re.S | re.M)[1]
        body = body.replace("noexcept = 0;", "noexcept override { std::abort(); }")
        classes.append(f"struct Unimplemented{name} : apiv::{name} {body}}};\n")
    return "".join(classes)


def install_device(root):
    headers, tensorrt = get_cached_path("include"), root / "tensorrt10"
    for directory in "bin", "lib":
        (tensorrt / directory).mkdir(parents=True)
    (tensorrt / "include").symlink_to(headers)
    script = shlex.join([sys.executable, str(SOURCES / "mock_trtexec.py")])
    (tensorrt / "bin" / "trtexec").write_text(f'#!/bin/sh\nexec {script} "$@"\n')
    (tensorrt / "bin" / "trtexec").chmod(0o755)

    classes = generate_unimplemented_classes((headers / "NvInferImpl.h").read_text())
    (root / "unimplemented.h").write_text(classes)
    library = tensorrt / "lib" / "libnvinfer.so.10"
    run_process(
        *("c++", "-std=c++17", "-shared", "-fPIC", "-w", SOURCES / "tensorrt.cpp", "-o", library),
        *(f"-I{path}" for path in (root, headers, CUDA / "include")),
        f'-DLEAN_LIBRARY="{get_lean_library(10)}"',
        f"-Wl,-soname,{library.name}",
    )
    for name in "libnvinfer.so", "libnvinfer_plugin.so.10", "libnvinfer_plugin.so.8":
        library.with_name(name).symlink_to(library)

    shutil.copytree(SOURCES / "deepstream", root / "deepstream")
    for host in "deepstream/lib/libnvds_infer.so", "triton/backends/tensorrt/libtriton_tensorrt.so":
        (root / host).parent.mkdir(parents=True)
        link_options = f"-Wl,--no-as-needed,-rpath,{library.parent}"
        run_process("c++", "-shared", link_options, library, "-o", root / host)

    # TensorRT 8.5's headers are not available, so these differ from 10's only in the version.
    shutil.copytree(headers, root / "tensorrt8" / "include")
    (root / "tensorrt8" / "lib").symlink_to(tensorrt / "lib")
    version = root / "tensorrt8" / "include" / "NvInferVersion.h"
    text = version.read_text().replace("MAJOR_ENTERPRISE 10", "MAJOR_ENTERPRISE 8")
    version.write_text(text.replace("MINOR_ENTERPRISE 14", "MINOR_ENTERPRISE 5"))
    return Device(root)
