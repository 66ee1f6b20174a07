"""Joining several detectors into one graph behind one image input."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from ...errors import PraeError
from ...graph.attachment import AttachedHead
from ...graph.builder import GraphBuilder
from ...graph.passes.inlining import inline_model, make_empty_model
from ...head_analysis.loader import LoadedModel
from ...spec.calibration import CalibrationTable
from ...spec.metadata import ENSEMBLE_FAMILY, ModelMetadata
from ...spec.postprocess import MemberSpec, PostprocessSpec
from ...spec.settings import Options, OutputOptions
from .members import select_input_format
from .views import SharedInput

_INPUT_NAME = "images"


def combine_members(
    members: Sequence[tuple[MemberSpec, LoadedModel]],
    names: Sequence[str],
    options: Options,
    excluded: Collection[int] = (),
) -> LoadedModel:
    """Build one network of all members, with one image input and identity tables.

    Args:
        members: From `load_members`.
        names: The ensemble's class names.
        options: The options from which the spec is resolved.
        excluded: The indices of members that do not influence the input format.

    Raises:
        PraeError: The members have different fixed batch sizes.
    """
    models = [model for _, model in members]
    input_format, dtype = select_input_format(models, excluded)
    network = make_empty_model([model.network for model in models])
    builder, heads, specs = GraphBuilder(network.graph), [], []
    image = SharedInput(
        builder,
        builder.add_input(
            _INPUT_NAME, dtype, [_get_batch_size(members), *input_format.shape]
        ).value,
        input_format,
    )
    for index, (member, model) in enumerate(members):
        assert member.transform
        pixels, transform = image.add_view(
            member.transform, model.metadata.preprocessing, model.image.dtype
        )
        transform_name = (transform.value.name or "") if transform else ""
        specs.append(
            replace(member, table=CalibrationTable.create_identity(), transform_name=transform_name)
        )
        outputs = inline_model(
            network.graph, model.network, pixels.value, f"member{index}/", member.name
        )
        heads.append(AttachedHead(model.head, tuple(outputs[: len(model.head.channels_last)])))
    spec = PostprocessSpec.from_options(options, specs, names)
    joined = LoadedModel(
        network,
        heads,
        ModelMetadata(
            _INPUT_NAME, ENSEMBLE_FAMILY, input_format, spec, OutputOptions(), tuple(names)
        ),
    )
    joined.prune_network()
    DeduplicateHashedInitializersPass()(network)
    return joined


def _get_batch_size(members: Sequence[tuple[MemberSpec, LoadedModel]]) -> int | str:
    sizes = {member.name: model.image.shape[0] for member, model in members}
    fixed = {size: name for name, size in sizes.items() if isinstance(size, int) and size > 0}
    if len(fixed) > 1:
        listed = " and ".join(f"{name} takes {size}" for size, name in fixed.items())
        raise PraeError(
            f"the members need one batch size, but {listed}; give them one with --batch"
        )
    return next(iter(fixed), "batch")
