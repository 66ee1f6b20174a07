"""A mock of trtexec, whose plan is a description of an ONNX file that ONNX Runtime executes.

It accepts the flags of its version as TensorRT's samples/common/sampleOptions.cpp does, and checks
the shapes as sampleEngines.cpp does. `--execute` is how tensorrt.cpp runs a plan.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

# Each type's NumPy name and its value in nvinfer1::DataType.
TYPES = {"float": ("f4", 0), "float16": ("f2", 1), "int32": ("i4", 3), "uint8": ("u1", 5)}
SELECTORS = "minShapes", "optShapes", "maxShapes"


def parse_arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    values, switches = ["execute", "onnx", "saveEngine", "memPoolSize", *SELECTORS], []
    if int(os.environ["MOCK_TENSORRT_VERSION"]) < 10_000:
        values += "precisionConstraints", "layerPrecisions"
        switches += "buildOnly", "fp16"
    else:
        values += ["dynamicPlugins"]
        switches += "skipInference", "stronglyTyped"
    for name in values + switches:
        parser.add_argument(f"--{name}", action="store_true" if name in switches else "store")
    return parser.parse_args()


def open_session(path, has_plugin=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if has_plugin:
        options.register_custom_ops_library(os.environ["MOCK_ORT_LIBRARY"])
    return onnxruntime.InferenceSession(path, options)


def get_type(tensor):
    return TYPES[tensor.type.removeprefix("tensor(").removesuffix(")")]


def get_shape(tensor):
    return [size if isinstance(size, int) else -1 for size in tensor.shape]


def write_plan(arguments):
    directory = Path(os.environ["MOCK_DIRECTORY"])
    with (directory / "trtexec.log").open("a") as log:
        print(json.dumps(vars(arguments)), file=log)
    plugin = getattr(arguments, "dynamicPlugins", None)
    assert not plugin or Path(plugin).is_file()
    session = open_session(arguments.onnx, has_plugin=bool(plugin))
    dynamic = {x.name: get_shape(x) for x in session.get_inputs() if -1 in get_shape(x)}
    batches = []
    for selector in SELECTORS:
        entries = (getattr(arguments, selector) or "").split(",")
        shapes = dict(entry.rsplit(":", 1) for entry in entries if entry)
        shapes = {name: [*map(int, text.split("x"))] for name, text in shapes.items()}
        assert {name: [-1, *shape[1:]] for name, shape in shapes.items()} == dynamic
        batches += {shape[0] for shape in shapes.values()} or [
            get_shape(session.get_inputs()[0])[0]
        ]
    assert len(batches) == 3 and batches == sorted(batches)
    model = shutil.copy(arguments.onnx, tempfile.mkdtemp(dir=directory))
    fields = [model, int(bool(plugin)), batches[0], batches[2]]
    for is_input, tensors in enumerate([session.get_outputs(), session.get_inputs()]):
        for tensor in tensors:
            (dtype, code), shape = get_type(tensor), get_shape(tensor)
            shape[0] = shape[0] if dynamic or is_input else batches[0]
            fields += tensor.name, is_input, code, np.dtype(dtype).itemsize, len(shape), *shape
    Path(arguments.saveEngine).write_text(" ".join(map(str, fields)))


def execute_plan(model):
    session = open_session(model)
    feeds = {
        x.name: np.fromfile(f"{model}.{x.name}", get_type(x)[0]).reshape(get_shape(x))
        for x in session.get_inputs()
    }
    names = [tensor.name for tensor in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, feeds), strict=True))
    exec(os.environ.get("MOCK_FAULT", ""), outputs.copy())  # A statement that edits the outputs.
    for name, array in outputs.items():
        array.tofile(f"{model}.{name}")


if __name__ == "__main__":
    arguments = parse_arguments()
    sys.exit(execute_plan(arguments.execute) if arguments.execute else write_plan(arguments))
