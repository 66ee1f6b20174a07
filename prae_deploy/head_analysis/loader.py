"""Loads an unfused or fused model as a network, its heads and its metadata."""

from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from ..errors import PraeError
from ..graph import io
from ..graph.attachment import AttachedHead
from ..graph.builder import MIN_OPSET
from ..graph.passes.frames import NETWORK_INPUT
from ..graph.passes.packed import STRIDE_KEY
from ..graph.passes.prune import OPTIONAL, prune_to_outputs
from ..graph.passes.targets import find_custom_nodes, restore_custom_ops
from ..graph.traversal import get_used_values
from ..spec.head import Head
from ..spec.letterbox import Size
from ..spec.metadata import METADATA_KEY, ModelMetadata, Preprocessing, parse_metadata
from ..spec.nodes import ADDED_INPUTS, CP_CLUSTER, P_NMS, PROTOTYPES
from ..spec.postprocess import MemberSpec, PostprocessSpec
from ..spec.settings import HeadHints, InputOptions, Options
from .advice import make_unknown_scale_error
from .analysis import HeadAnalysis
from .head_file import apply_head_file
from .probing.shape_inference import find_image_input, get_spatial_axes
from .recognition import analyze_head
from .resizing import ResizeError, accepts_size, check_resizable_head, resize_network


@dataclass
class LoadedModel:
    """A detector, separated from any post-processing."""

    network: ir.Model
    """Without post-processing: its outputs are the heads' tensors, then any prototypes."""
    heads: list[AttachedHead]
    """One, or one for each member of an ensemble."""
    metadata: ModelMetadata
    """For an unfused model, it has the default settings."""
    prototypes: ir.Value | None = None
    fused: onnx.ModelProto | None = None
    """The original model, if it was fused."""
    analysis: HeadAnalysis | None = None
    """The result of head recognition, if the model was unfused."""
    has_scale: bool = True
    """If false, the mean and std in `metadata` are placeholders."""

    def prune_network(self) -> None:
        """Make the tensors that post-processing reads or keeps the outputs, and remove the rest."""
        tensors = [tensor for attached in self.heads for tensor in attached.tensors]
        values = ir.convenience.create_value_mapping(self.network.graph)
        names = (
            self.metadata.input_transform_name,
            *(x.transform_name for x in self.metadata.spec.members),
            *self.metadata.side_outputs,
        )
        for name in set(names) - {"", *values}:
            raise PraeError(
                f"the model has no value {name}, so it was changed after it was written; "
                "append to the original detector again"
            )
        named = [values[name] for name in names if name]
        prune_to_outputs(self.network, [*tensors, *filter(None, [self.prototypes]), *named])

    @property
    def notes(self) -> list[str]:
        return self.analysis.notes if self.analysis else []

    @property
    def head(self) -> Head:
        return self.heads[0].head

    @property
    def image(self) -> Any:
        """The network's image input: an `ir.Value` whose shape and dtype are not None."""
        return next(
            value for value in self.network.graph.inputs if value.name == self.metadata.input
        )

    def to_options(self) -> tuple[HeadHints, InputOptions]:
        """Return the options that reproduce this analysis. Raises `PraeError` if it is fused."""
        if not self.analysis:
            raise PraeError(
                "a head file requires the detector's original export, and this model is fused"
            )
        preprocessing = self.metadata.preprocessing
        input_options = {
            name: getattr(preprocessing, name)
            for name in InputOptions.PREPROCESSING_FIELDS
            if self.has_scale
        }
        return self.analysis.to_hints(), InputOptions(preprocessing.size, **input_options)


def open_model(
    source: io.ModelSource | ir.Model,
    options: Options = Options(),
    allow_unknown_scale: bool = False,
    keep_outputs: bool = False,
) -> LoadedModel:
    """Load a model, and recognize its head or read it from its CpCluster nodes.

    Args:
        source: A path or a model. An `ir.Model` is mutated; do not reuse it.
        options: The user's options.
        allow_unknown_scale: Whether to accept a model whose mean and std are not determined.
        keep_outputs: Whether an unfused network keeps its outputs instead of the head's tensors.

    Raises:
        AmbiguousHeadError: The graph and `options` do not determine the head or the pixel scale.
        PraeError: The model is invalid or unsupported, or contradicts `options`.
    """
    model = source if isinstance(source, ir.Model) else io.load_model(source)
    if METADATA_KEY not in model.metadata_props:
        return _open_unfused_model(
            model, apply_head_file(options), allow_unknown_scale, keep_outputs
        )
    metadata = parse_metadata(model.metadata_props[METADATA_KEY], model.meta.get("source"))
    options.reject_model_options(metadata.settings)
    fused = ir.to_proto(model)
    restore_custom_ops(model)
    del model.metadata_props[METADATA_KEY]
    heads = [AttachedHead.from_node(x) for x in find_custom_nodes(model) if x.op_type == CP_CLUSTER]
    heads = heads[:1] if metadata.spec.tiles else heads  # The second reads all views' candidates.
    prototypes = next((value for value in model.graph.outputs if value.name == PROTOTYPES), None)
    metadata = replace(metadata, spec=_complete_spec(metadata.spec, model, heads))
    loaded = LoadedModel(model, heads, metadata, prototypes, fused)
    loaded.prune_network()
    for value in list(model.graph.inputs):
        if value.name in ADDED_INPUTS and not value.uses():
            model.graph.inputs.remove(value)
    return loaded


def _complete_spec(
    spec: PostprocessSpec, model: ir.Model, heads: list[AttachedHead]
) -> PostprocessSpec:
    """Read from the graph what metadata of format 1 lacks: the heads and the merge weights."""
    if len(heads) != len(spec.members):
        raise PraeError(
            f"the model has {len(heads)} CpCluster nodes, and its metadata {len(spec.members)}, so "
            "it was changed after it was written; append to the original detector again"
        )
    pairs = zip(spec.members, heads, strict=True)
    spec = replace(
        spec, members=tuple(replace(x, head=x.head or attached.head) for x, attached in pairs)
    )
    if spec.merge is None or spec.merge.weights:
        return spec
    (merge_node,) = (node for node in find_custom_nodes(model) if node.op_type == P_NMS)
    weights = ir.convenience.get_const_tensor(get_used_values(merge_node)[3])
    assert weights is not None
    rows = tuple(map(tuple, weights.numpy().tolist()))
    return replace(spec, merge=replace(spec.merge, weights=rows))


def _open_unfused_model(
    model: ir.Model, options: Options, allow_unknown_scale: bool, keep_outputs: bool
) -> LoadedModel:
    fingerprint = io.compute_fingerprint(model)
    model = upgrade_model(model)
    analysis = analyze_head(model, options.hints, options.image.has_scale)
    model.meta[STRIDE_KEY] = analysis.stride
    # A graph may have no image input, and take a network's output instead.
    image = find_image_input(model.graph)
    has_scale = analysis.has_scale or options.image.has_scale
    if not (has_scale or allow_unknown_scale):
        raise make_unknown_scale_error(analysis.can_run_images)
    metadata = ModelMetadata(
        input=(image.name or "") if image else "",
        family=analysis.family,
        preprocessing=_resolve_preprocessing(image, analysis, options.image)
        if image
        else Preprocessing(),
        spec=PostprocessSpec.from_options(Options(), [MemberSpec(analysis.head)]),
        outputs=options.outputs,
        names=analysis.names,
        task=analysis.task,
        num_extras=analysis.head.decoded_extras_width,
        keypoint_shape=analysis.keypoint_shape,
        fingerprint=fingerprint,
        architecture=analysis.architecture,
        side_outputs=tuple(value.name or "" for value in analysis.side_outputs),
    )
    for value, default in analysis.auxiliary_inputs.items():
        value.const_value = ir.tensor(default[:1] if default.ndim > 1 else default, name=value.name)
        value.meta[OPTIONAL] = True
        model.graph.register_initializer(value)
    loaded = LoadedModel(
        model, [analysis], metadata, analysis.prototypes, None, analysis, has_scale
    )
    if keep_outputs:
        prune_to_outputs(model, list(model.graph.outputs))
    else:
        loaded.prune_network()
    if image and options.image.size:
        _set_image_size(loaded, options.image.size)
    return loaded


def _set_image_size(model: LoadedModel, size: Size) -> None:
    """Resize `model.network` in place, if its input declares another size."""
    if accepts_size(model.network, size):
        return
    try:
        resize_network(model.network, size, new_size=size, verify=True)
        check_resizable_head(model.head)
    except ResizeError as error:
        raise PraeError(
            f"image_size cannot be {size[0]}×{size[1]}: {error}; export the model at that size"
        ) from error


def remove_input_conversion(model: LoadedModel) -> LoadedModel:
    """Restore the network's own input in a fused model with `packed` or `pixels`.

    Mutates `model.network`; do not reuse `model`. A model without a conversion is returned as is.

    Raises:
        PraeError: The graph does not mark that input, or its prototypes depend on the conversion.
    """
    metadata = model.metadata
    if not (name := NETWORK_INPUT if metadata.outputs.pixels else metadata.network_input):
        return model
    graph, image = model.network.graph, model.image
    converted = ir.convenience.create_value_mapping(graph).get(name)
    if converted is None or (model.prototypes and metadata.input_transform_name):
        raise PraeError(
            "the input of this fused model cannot be changed; append to the original detector again"
        )
    restored = ir.Value(name=image.name, type=converted.type, shape=converted.shape)
    converted.replace_all_uses_with(restored)
    graph.inputs[graph.inputs.index(image)] = restored
    metadata = replace(metadata, network_input="", input_transform_name="")
    unconverted = LoadedModel(model.network, model.heads, metadata, model.prototypes)
    unconverted.prune_network()
    return unconverted


def upgrade_model(model: ir.Model) -> ir.Model:
    """Return `model` converted to `MIN_OPSET`, or `model` itself if its opset is not older."""
    if model.opset_imports.get("", MIN_OPSET) >= MIN_OPSET:
        return model
    model = io.upgrade_opset(model, MIN_OPSET)
    # Old files list their weights as inputs, which prevents constant folding.
    model.ir_version = max(model.ir_version, 6)
    return RemoveInitializersFromInputsPass()(model).model


def _resolve_preprocessing(
    image: ir.Value, analysis: HeadAnalysis, options: InputOptions
) -> Preprocessing:
    default = analysis.preprocessing or analysis.default_preprocessing
    dims = [dim if isinstance(dim, int) and dim > 0 else None for dim in image.shape or ()]
    height, width = get_spatial_axes(image)
    size = options.size or analysis.image_size
    is_dynamic, stride = None in (dims[height], dims[width]), analysis.stride
    if options.size and is_dynamic and any(side % stride for side in size):
        raise PraeError(f"image_size must be a multiple of the stride {stride}, not {list(size)}")
    channels_last = height == 1
    return Preprocessing(
        size=size,
        resize=options.resize or default.resize,
        channel_order=options.channel_order or default.channel_order,
        mean=(3 * (options.mean or default.mean))[:3],
        std=(3 * (options.std or default.std))[:3],
        channels=1 if dims[3 if channels_last else 1] == 1 else 3,
        channels_last=channels_last,
    )
