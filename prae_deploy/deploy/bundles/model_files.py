"""A bundle's ONNX files: one for the plugin, and one of standard layers for older TensorRT."""

import re
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ...graph.builder import HALF
from ...graph.passes.targets import find_custom_nodes
from ...spec.nodes import CP_CLUSTER
from ...spec.settings import PORTABLE_DEPLOY_CANDIDATES, PORTABLE_DEPLOY_POOL_SIZE, Settings
from ..engine_model import EngineModel


def sanitize_input_name(model: EngineModel) -> EngineModel:
    """Rename the image input so that it is valid in a trtexec flag and as a file name.

    Mutates `model.network`; do not reuse `model`.
    """
    values = ir.convenience.create_value_mapping(model.network.graph)
    name = re.sub(r"[^\w.-]", "_", model.metadata.input, flags=re.ASCII)[:100]
    while name != model.metadata.input and name in values:
        name += "_"
    values[model.metadata.input].name = name
    return replace(model, metadata=replace(model.metadata, input=name))


def lower_to_standard_layers(model: EngineModel, fp16: bool) -> ir.Model:
    """A copy of the network without custom nodes.

    The cost of standard layers is quadratic in `max_candidates`. Unless the user set that, the
    `deploy` preset gets the limits of `append --target portable`.

    Raises:
        PraeError: Standard layers cannot express the custom nodes.
    """
    spec, network = model.metadata.spec, model.network.clone()
    is_default = (
        spec.settings.max_candidates == Settings.max_candidates
        and "max_candidates" not in spec.explicit_options
    )
    if spec.settings.preset == "deploy" and is_default and not spec.tiles:
        for node in find_custom_nodes(network):
            if node.op_type == CP_CLUSTER:
                node.attributes.add(ir.AttrInt64("max_candidates", PORTABLE_DEPLOY_CANDIDATES))
                node.attributes.add(ir.AttrInt64("candidate_pool_size", PORTABLE_DEPLOY_POOL_SIZE))
    return (
        replace(model, network=network).limit_to_standard_layers().lower_network("portable", fp16)
    )


def name_half_layers(network: ir.Model) -> list[str]:
    """Rename the nodes that compute in float16, and return the names. Mutates `network`.

    TensorRT 8 needs these names in a trtexec flag, where a model's own names may be invalid.
    """
    names: list[str] = []
    ShapeInferencePass(strict_mode=False)(network)
    for node in network.graph:
        if node.outputs[0].dtype == HALF and node.op_type not in ("Cast", "Constant"):
            node.name = f"fp16_{len(names)}"
            names.append(node.name)
    return names
