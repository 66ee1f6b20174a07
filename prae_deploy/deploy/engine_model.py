"""The model that an engine is built from, for both `build` and `deploy`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import onnx_ir as ir

from ..errors import PraeError
from ..graph import io
from ..graph.passes.engine_shapes import BatchProfile, fix_input_shape
from ..graph.passes.targets import find_custom_nodes, lower_custom_ops, restore_custom_ops
from ..spec.letterbox import Size
from ..spec.metadata import METADATA_KEY, ModelMetadata, serialize_metadata
from ..spec.nodes import CP_CLUSTER
from ..spec.settings import MAX_PORTABLE_TOP_K, BuildOptions, Options, OutputOptions, Target
from .frame_input import prepare_for_frames

# ONNX Runtime's quantizer writes these by default. No version of TensorRT implements them.
_INTEGER_OPERATORS = {
    "ConvInteger",
    "DynamicQuantizeLinear",
    "MatMulInteger",
    "QLinearConv",
    "QLinearMatMul",
}


@dataclass(frozen=True)
class EngineModel:
    """A dense fused model whose only dynamic dimension is the batch."""

    network: ir.Model
    """Its custom nodes are not lowered."""
    metadata: ModelMetadata
    batch: BatchProfile

    def lower_network(self, target: Target, fp16: bool = False) -> ir.Model:
        """A copy of `network` in the form for `target`, with `metadata` stored in it.

        Raises:
            PraeError: `target` cannot express the custom nodes.
        """
        network = self.network.clone()
        network.metadata_props[METADATA_KEY] = serialize_metadata(self.metadata)
        lower_custom_ops(network, target, fp16)
        return network

    def limit_to_standard_layers(self) -> Self:
        """A copy whose default `max_candidates` is within the limit of the target portable.

        Only the default for oriented boxes is above it. Tiles keep their limits.
        """
        spec = self.metadata.spec
        is_fixed = spec.tiles or "max_candidates" in spec.explicit_options
        if is_fixed or spec.settings.max_candidates <= MAX_PORTABLE_TOP_K:
            return self
        network, spec = (
            self.network.clone(),
            spec.replace_settings(max_candidates=MAX_PORTABLE_TOP_K),
        )
        for node in find_custom_nodes(network):
            if node.op_type == CP_CLUSTER:
                node.attributes.add(ir.AttrInt64("max_candidates", MAX_PORTABLE_TOP_K))
        return replace(self, network=network, metadata=replace(self.metadata, spec=spec))


def prepare_engine_model(
    source: io.ModelSource, options: BuildOptions, frame_size: Sequence[int] | None = None
) -> EngineModel:
    """Fix the shapes of a fused model of any target, and make its truncation counts outputs.

    Args:
        source: The fused model. It is not modified.
        options: Only the batch sizes are read.
        frame_size: The height and width of the frames that the engine will get, if known.

    Raises:
        PraeError: The model is not fused, has integer operators, or cannot take `frame_size` or
            the batch sizes.
    """
    proto = io.read_proto(source)
    io.read_metadata(proto, source)  # The error for an unfused model names `source`.
    if operators := _INTEGER_OPERATORS & {node.op_type for node in proto.graph.node}:
        raise PraeError(
            f"TensorRT does not support the model's {', '.join(sorted(operators))}; use its float "
            "export, or quantize it with QuantizeLinear and DequantizeLinear pairs"
        )
    proto = prepare_for_frames(proto, _parse_frame_size(frame_size), options.max_batch)
    metadata = io.read_metadata(proto, source)
    io.expose_counts(proto)
    network = io.load_model(proto)
    restore_custom_ops(network)
    batch = fix_input_shape(network, metadata, options.max_batch, options.usual_batch)
    return EngineModel(network, metadata, batch)


def _parse_frame_size(frame_size: Sequence[int] | None) -> Size | None:
    """Applies the checks of the option of `append`, which accepts it only with `pixels`."""
    keywords = {"pixels": "bgr", "frame_size": frame_size}
    size = Options.from_keywords(keywords, OutputOptions).outputs.frame_size
    return (size[0], size[1]) if size else None
