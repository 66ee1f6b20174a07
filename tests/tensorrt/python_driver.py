"""`driver.cpp` for the Python plugin, which it calls through TensorRT's own registry and bindings.

The lean bindings have no `TensorFormat`, so these are TensorRT-RTX's.
"""

import ctypes
import sys

import tensorrt as trt

from prae_deploy.runtime import gpu
from prae_deploy.runtime.backends.tensorrt.python_plugin import load_compiled_or_python_plugin
from tests.mocks import cupy

if __name__ == "__main__":
    sys.modules["cupy"], gpu.find_gpus = cupy, lambda: [gpu.Gpu("mock", "87")]
    cupy.Stream.null.enqueue = lambda work, *arguments: work(*arguments)  # The driver cannot wait.
    assert load_compiled_or_python_plugin(trt).suffix == ".py"
    creators = [trt.get_plugin_registry().get_creator(name, "1") for name in ("CpCluster", "PNms")]
    # In pybind11's `instance`, the C++ pointer follows the object's header.
    pointers = [
        ctypes.c_void_p.from_address(id(creator) + object.__basicsize__) for creator in creators
    ]
    sys.exit(ctypes.CDLL(sys.argv[1]).serve_creators(*pointers))
