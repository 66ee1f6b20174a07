"""The plugin in Python, over CuPy's kernels, for a TensorRT that came without headers or nvcc.

It has the name, the fields and the plan of `plugins/tensorrt/plugin.h`, so either opens an engine.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .... import _native
from ....errors import PraeError
from ...arrays.cupy import LaunchPlan, Node, wrap_stream
from ...gpu import import_cupy
from .api import check_plugin_support
from .library import is_registered, load_plugin

if TYPE_CHECKING:
    import tensorrt

type Attributes = Mapping[str, NDArray[np.float32 | np.int32]]
type TensorDescs = Sequence[tensorrt.PluginTensorDesc]
type DynamicTensorDescs = Sequence[tensorrt.DynamicPluginTensorDesc]
type NativeTensorSpec = tuple[_native.DataType, tuple[int, ...], None, _native.Layout]


def load_compiled_or_python_plugin(trt: ModuleType) -> Path:
    """Register the compiled plugin, or else this one, and return its file."""
    check_plugin_support(trt)
    try:
        return load_plugin(trt)
    except PraeError as load_error:
        try:
            import_cupy("the plugin's Python form")
        except PraeError as error:
            raise PraeError(f"{load_error}, and {error}") from error
    if not is_registered(trt):
        for creator in get_plugin_creators(trt):
            trt.get_plugin_registry().register_creator(creator, "")
    return Path(__file__)


def _get_format(tensor: tensorrt.PluginTensorDesc) -> tuple[_native.DataType, _native.Layout]:
    types, layouts = _native.DataType, _native.Layout
    return (
        getattr(types, tensor.type.name, types.OTHER),
        getattr(layouts, tensor.format.name, layouts.OTHER),
    )


def _make_tensor_spec(tensor: tensorrt.PluginTensorDesc, shape: Sequence[int]) -> NativeTensorSpec:
    dtype, layout = _get_format(tensor)
    return dtype, tuple(shape), None, layout


def _compute_checksum(attributes: Attributes) -> int:
    return _native.checksum({name: values.tolist() for name, values in attributes.items()})


@cache  # The registry does not keep a creator alive.
def get_plugin_creators(trt: ModuleType) -> list[tensorrt.IPluginCreatorV3One]:
    """Return the creators of CpCluster and PNms. Their base classes come from `trt`."""
    field_types = {True: trt.PluginFieldType.FLOAT32, False: trt.PluginFieldType.INT32}
    bases = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, node_type: type[Node], attributes: Attributes) -> None:
            for base in bases:
                base.__init__(self)
            self._attributes = attributes
            self._node = node_type({name: values.tolist() for name, values in attributes.items()})
            self._plans: dict[tuple[NativeTensorSpec, ...], LaunchPlan] = {}
            self.plugin_name, self.plugin_version, self.plugin_namespace = (
                node_type.__name__,
                "1",
                "",
            )
            self.num_outputs = len(self._node.outputs())
            # TensorRT keeps only pointers into these.
            stored = {**attributes, "checksum": np.array([_compute_checksum(attributes)], np.int32)}
            self._fields = [
                trt.PluginField(name, values, field_types[values.dtype == np.float32])
                for name, values in stored.items()
            ]
            # The list itself would convert only on a thread that is inside a call from Python.
            self._collection = trt.PluginFieldCollection_(trt.PluginFieldCollection(self._fields))

        def clone(self) -> Plugin:
            return Plugin(type(self._node), self._attributes)

        def get_capability_interface(self, capability: tensorrt.PluginCapabilityType) -> Plugin:
            return self

        def get_output_data_types(
            self, input_types: Sequence[tensorrt.DataType]
        ) -> list[tensorrt.DataType]:
            return [getattr(trt.DataType, dtype.name) for dtype, _ in self._node.outputs()]

        def get_output_shapes(
            self,
            inputs: Sequence[tensorrt.DimsExprs],
            shape_inputs: Sequence[tensorrt.DimsExprs],
            builder: tensorrt.IExprBuilder,
        ) -> list[tensorrt.DimsExprs]:
            return [
                trt.DimsExprs([inputs[0][0], *map(builder.constant, dims)])
                for _, dims in self._node.outputs()
            ]

        def supports_format_combination(
            self, position: int, tensors: DynamicTensorDescs, input_count: int
        ) -> bool:
            current, first = tensors[position].desc, tensors[0].desc
            return self._node.accepts(position, *_get_format(current), *_get_format(first))

        def configure_plugin(self, inputs: DynamicTensorDescs, outputs: DynamicTensorDescs) -> None:
            self.get_workspace_size(inputs, outputs)  # Only a failure here ends the build.

        def get_workspace_size(
            self, inputs: DynamicTensorDescs, outputs: DynamicTensorDescs
        ) -> int:
            return self._get_launch_plan(
                [_make_tensor_spec(tensor.desc, tensor.max) for tensor in inputs]
            ).workspace_bytes

        # The bindings report a failure if either of these two is absent.
        def on_shape_change(self, inputs: TensorDescs, outputs: TensorDescs) -> None:
            pass

        def set_tactic(self, tactic: int) -> None:
            pass

        def attach_to_context(self, context: tensorrt.IPluginResourceContext) -> Plugin:
            return self.clone()

        def get_fields_to_serialize(self) -> tensorrt.PluginFieldCollection_:
            return self._collection

        def enqueue(
            self,
            tensors: TensorDescs,
            _: TensorDescs,
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            plan = self._get_launch_plan(
                [_make_tensor_spec(tensor, tensor.dims) for tensor in tensors]
            )
            with wrap_stream(stream):
                plan.launch_kernels(inputs, outputs, workspace)

        def _get_launch_plan(self, specs: Sequence[NativeTensorSpec]) -> LaunchPlan:
            if (key := tuple(specs)) not in self._plans:
                self._plans[key] = LaunchPlan(self._node, specs)
            return self._plans[key]

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined]
        def __init__(self, node_type: type[Node]) -> None:
            super().__init__()
            self._node_type, self._is_float = node_type, node_type.attributes()
            self.name, self.plugin_version, self.plugin_namespace = node_type.__name__, "1", ""
            self._names = [
                trt.PluginField(
                    name, np.zeros(0, "f4" if is_float else "i4"), field_types[is_float]
                )
                for name, is_float in self._is_float.items()
            ]
            self.field_names = trt.PluginFieldCollection(self._names)

        def create_plugin(
            self, name: str, fields: tensorrt.PluginFieldCollection, phase: tensorrt.TensorRTPhase
        ) -> Plugin:
            field_data = {field.name: field.data for field in fields}
            attributes = {
                name: np.array(field_data[name], "f4" if is_float else "i4")
                for name, is_float in self._is_float.items()
                if name in field_data
            }
            is_stored = phase == trt.TensorRTPhase.RUNTIME
            if is_stored and list(field_data.get("checksum", ())) != [
                _compute_checksum(attributes)
            ]:
                raise PraeError("the attributes stored in the engine are damaged")
            return Plugin(self._node_type, attributes)

    return [Creator(_native.CpCluster), Creator(_native.PNms)]
