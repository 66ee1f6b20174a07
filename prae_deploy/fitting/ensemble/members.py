"""Loading an ensemble's members: each model at each scale and flip, with shared class names."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from pathlib import Path

import onnx_ir as ir

from ...data.classes import UNMATCHED, format_truncated_list, infer_class_names, match_names
from ...data.dataset import Dataset
from ...data.documents import wrap_parse_errors
from ...data.files import PathLike
from ...errors import PraeError
from ...evaluation.runner import ModelRunner
from ...graph import io
from ...head_analysis.errors import AmbiguousHeadError
from ...head_analysis.input_shape import set_batch
from ...head_analysis.loader import LoadedModel, open_model, remove_input_conversion
from ...head_analysis.probing.shape_inference import get_spatial_axes
from ...spec.letterbox import LetterboxTransform
from ...spec.metadata import Preprocessing
from ...spec.postprocess import MemberSpec
from ...spec.settings import Options

MAX_MEMBERS = 16
_MIN_STRIDE = 32


def make_unique_names(paths: Sequence[PathLike]) -> list[str]:
    """Each path's stem, followed by its 1-based position if the stem repeats."""
    stems = [Path(path).stem for path in paths]
    return [f"{stem} ({n})" if stems.count(stem) > 1 else stem for n, stem in enumerate(stems, 1)]


def load_members(
    paths: Sequence[PathLike], dataset: Dataset, options: Options, excluded: Collection[int] = ()
) -> tuple[list[tuple[MemberSpec, LoadedModel]], list[str], list[str]]:
    """Open the models, and create a member for each of their views.

    Args:
        paths: Unfused or fused single detectors.
        dataset: The labels, from which a model without class names may take them.
        options: The views, the batch and the runtime options.
        excluded: The indices of members that do not influence the input format.

    Returns:
        Each member with its model, the union of their class names, and notes for the user.

    Raises:
        PraeError: The member count is outside 2 to `MAX_MEMBERS`, or a model cannot be a member.
    """
    scales, flips = options.views.scales, (False, True) if options.views.flip else (False,)
    if not 2 <= (count := len(paths) * len(scales) * len(flips)) <= MAX_MEMBERS:
        raise PraeError(
            f"an ensemble has 2 to {MAX_MEMBERS} members, not {count}; "
            "each model counts once for each of --scales, and twice with --flip"
        )
    models = [_open_member(path) for path in paths]
    for path, model in zip(paths, models, strict=True):
        if model.metadata.is_oriented:
            raise PraeError(
                f"{path} has oriented boxes, and an ensemble merges only upright ones; "
                "use `append` on that model alone"
            )
        with wrap_parse_errors(path):
            set_batch(model, options.target_options.batch)
    name_lists = [*(model.metadata.names for model in models), dataset.names]
    views, names, notes = [], list[str](), []
    for path, name, model in zip(paths, make_unique_names(paths), models, strict=True):
        metadata = model.metadata
        notes += [f"{name}: {note}" for note in model.notes]
        if metadata.num_extras:
            notes.append(f"{name} contributes only its boxes to the ensemble.")
        if not (member_classes := metadata.names) and not any(name_lists):
            member_classes = tuple(map(str, range(metadata.num_classes)))
        elif not member_classes:
            member_classes = infer_class_names(metadata.num_classes, name_lists, str(path))
            runner = ModelRunner(path, Options(runtime=options.runtime))
            member_classes = runner.align_dataset(
                dataset.map_to_model_classes(member_classes, len(member_classes))
            ).names
            notes.append(
                f"{name} has no class names; they are assumed to be {member_classes[0]} to "
                f"{member_classes[-1]}."
            )
        class_map = _extend_class_names(member_classes, names)
        views += [(name, class_map, scale, *_apply_scale(path, model, scale)) for scale in scales]

    member_models = [view[3] for view, _ in product(views, flips)]
    shared, _ = select_input_format(member_models, excluded)
    members = []
    for (name, class_map, scale, model, zoom), flip in product(views, flips):
        transform = LetterboxTransform.from_preprocessing(
            shared.size, model.metadata.preprocessing, zoom, flip
        )
        member_name = name + f" ×{scale:g}" * (scale != 1) + " flipped" * flip
        members.append(
            (
                MemberSpec(model.head, name=member_name, transform=transform, class_map=class_map),
                model,
            )
        )
    return members, names, notes


def select_input_format(
    models: Sequence[LoadedModel], excluded: Collection[int] = ()
) -> tuple[Preprocessing, ir.DataType]:
    """Return the format and the element type of the ensemble's input: the largest member's.

    Stretching discards the aspect ratio and grayscale discards the color, so the input has either
    only if all members do. The members with an index in `excluded` are ignored.
    """
    included = [model for index, model in enumerate(models) if index not in excluded]
    largest = max(included, key=lambda model: prod(model.metadata.preprocessing.shape))
    formats, shared = (
        [model.metadata.preprocessing for model in included],
        largest.metadata.preprocessing,
    )
    if shared.resize == "stretch" and any(other.resize != "stretch" for other in formats):
        shared = replace(shared, resize="letterbox")
    return replace(shared, channels=max(other.channels for other in formats)), largest.image.dtype


def _open_member(path: PathLike) -> LoadedModel:
    graph = io.load_model(path)
    try:
        model = open_model(graph)
    except AmbiguousHeadError as error:
        raise PraeError(
            f"{path}: {error} (`append` takes such options, and its output can be a member)"
        ) from error
    except PraeError as error:
        raise PraeError(f"{path}: {error}") from error
    if model.metadata.spec.is_ensemble:
        raise PraeError(f"{path}: the model is an ensemble, and this needs a single detector")
    if model.metadata.spec.tiles:
        raise PraeError(f"{path} has tiles, which an ensemble does not support; use its export")
    if model.metadata.outputs.pixels:
        raise PraeError(f"{path} takes frames; give --pixels to `ensemble`, not to its members")
    inputs = [value.name for value in model.network.graph.inputs if not value.is_initializer()]
    if len(inputs) > 1:
        raise PraeError(
            f"{path} has the inputs {format_truncated_list(inputs)}; a member takes only an image"
        )
    return remove_input_conversion(replace(model, prototypes=None))


def _extend_class_names(member_classes: Sequence[str], names: list[str]) -> tuple[int, ...]:
    """The index of each of `member_classes` in `names`. Appends the missing ones to `names`."""
    class_map = match_names(member_classes, names)
    for index, name in enumerate(member_classes):
        if class_map[index] == UNMATCHED:
            class_map[index] = len(names)
            names.append(name)
    return tuple(class_map)


def _apply_scale(path: PathLike, model: LoadedModel, scale: float) -> tuple[LoadedModel, float]:
    """The model and its zoom. A dynamic input is resized; a static one gets a padded image."""
    image = model.image
    sides = [image.shape[axis] for axis in get_spatial_axes(image)]
    if scale == 1 or any(isinstance(side, int) and side > 0 for side in sides):
        if scale > 1:
            raise PraeError(f"{path} takes one image size, so its scales must be 1 or less")
        return model, scale
    stride = max(_MIN_STRIDE, *(round(level.stride) for level in model.head.levels))
    preprocessing = model.metadata.preprocessing
    height, width = (max(1, round(side * scale / stride)) * stride for side in preprocessing.size)
    metadata = replace(model.metadata, preprocessing=replace(preprocessing, size=(height, width)))
    return replace(model, metadata=metadata), 1.0
