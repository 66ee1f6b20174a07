"""A mock of the TensorRT calls that run an engine, on the streams of `mocks.cupy`.

An "engine" is an ONNX model in ONNX Runtime. This checks our logic, and says nothing of NVIDIA's.
Its errors follow TensorRT's include/NvInferRuntime.h and python/src/infer/pyCore.cpp.
"""

import ctypes
import json
from types import SimpleNamespace

import numpy as np
import onnx

from prae_deploy.graph import io
from prae_deploy.runtime.backends.onnxruntime import open_session
from prae_deploy.runtime.backends.tensorrt.engine_metadata import encode_engine_name
from tests.mocks.cupy import Stream


def write_plan(model, path, max_batch=8, plugin="auto", capturable=True, trtexec=None):
    """`trtexec` is the smallest batch and the format of an engine that has no name of ours."""
    header = {"max_batch": max_batch, "host_code": plugin == "embedded", "capturable": capturable}
    header["trtexec"] = trtexec
    path.write_bytes(json.dumps(header).encode() + b"\n" + model.SerializeToString())


class Runtime:
    engine_host_code_allowed, tempfile_control_flags = False, 3

    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        header, _, model = plan.partition(b"\n")
        if not model:
            return self.logger.log(ILogger.ERROR, "Serialization assertion failed")
        header = SimpleNamespace(**json.loads(header))
        if header.host_code and not self.tempfile_control_flags:
            return self.logger.log(ILogger.ERROR, "Failed to deserialize plugin library")
        return ICudaEngine(header, onnx.load_from_string(model))


class ICudaEngine:
    def __init__(self, header, model):
        self._header, self._session = header, open_session(model, threads=1)
        self._tensors = {
            value.name: value.type.tensor_type
            for value in (*model.graph.input, *model.graph.output)
        }
        self._inputs = [value.name for value in model.graph.input]
        self._metadata = io.read_metadata(model, model)
        self.name = "Unnamed Network 0" if header.trtexec else encode_engine_name(self._metadata)[0]
        self._min_batch, self._format = header.trtexec or (1, "LINEAR")
        self.num_io_tensors = len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return name in self._inputs

    def get_tensor_dtype(self, name):
        return self._tensors[name].elem_type

    def get_tensor_format(self, name):
        return self._format

    def get_tensor_shape(self, name):
        batch, *rest = (dim.dim_value or -1 for dim in self._tensors[name].shape.dim)
        is_fixed = name == self._metadata.input and not self._header.trtexec
        return (batch, *(self._metadata.input_format.shape if is_fixed else rest))

    def get_tensor_profile_shape(self, name, profile):
        is_image = name == self._metadata.input
        rest = self._metadata.input_format.shape if is_image else self.get_tensor_shape(name)[1:]
        return [(batch, *rest) for batch in (*[self._min_batch] * 2, self._header.max_batch)]

    def create_runtime_config(self):
        return SimpleNamespace()

    def create_execution_context(self, runtime_config=None):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self.engine, self._shapes, self._addresses, self._calls = engine, {}, {}, 0

    def set_input_shape(self, name, shape):
        """`setInputShape`: false outside the profile."""
        smallest, _, largest = np.array(self.engine.get_tensor_profile_shape(name, 0))
        self._shapes[name], self._is_initialized = tuple(shape), False
        return bool(((smallest <= shape) & (shape <= largest)).all())

    def get_tensor_shape(self, name):
        batch, *rest = self._shapes.get(name) or self.engine.get_tensor_shape(name)
        if batch == -1:
            (batch,) = {shape[0] for shape in self._shapes.values()}
        return (batch, *rest)

    def set_tensor_address(self, name, address):
        self._addresses[name], self._is_initialized = address, False
        return True

    def is_stream_capturable(self, stream):
        return self.engine._header.capturable

    def execute_async_v3(self, stream):
        """`enqueueV3`: every address must be set, and a new shape is set up outside a capture."""
        if self._addresses.keys() != self.engine._tensors.keys():
            return False
        stream = Stream.by_ptr[stream]
        self._calls += 1
        if stream.is_capturing() and not (self._is_initialized and self.engine._header.capturable):
            stream.recording.append(None)
            return False
        self._is_initialized = True
        stream.enqueue(self._run, {name: self._get_array(name) for name in self.engine._tensors})
        return True

    def _get_array(self, name):
        dtype = np.dtype(nptype(self.engine.get_tensor_dtype(name)))
        shape = self.get_tensor_shape(name)
        memory = (ctypes.c_char * (dtype.itemsize * np.prod(shape))).from_address(
            self._addresses[name]
        )
        return np.frombuffer(memory, dtype).reshape(shape)

    def _run(self, arrays):
        names = [name for name in arrays if name not in self.engine._inputs]
        feeds = {name: arrays[name] for name in self.engine._inputs}
        for name, values in zip(names, self.engine._session.run(names, feeds), strict=True):
            arrays[name][:] = values


class ILogger:
    INTERNAL_ERROR, ERROR, WARNING = range(3)


def get_plugin_registry():
    return SimpleNamespace(all_creators=[SimpleNamespace(name="CpCluster")])


IPluginV3OneBuildV2 = object
TensorFormat = SimpleNamespace(LINEAR="LINEAR")
TensorIOMode = SimpleNamespace(INPUT=True)
nptype = onnx.helper.tensor_dtype_to_np_dtype
