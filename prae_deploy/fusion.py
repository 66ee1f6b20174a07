"""Appending post-processing to a detector."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike as OsPathLike

import onnx
import onnx_ir as ir

from .data.classes import parse_names, read_names
from .data.documents import wrap_parse_errors
from .data.files import PathLike
from .data.table_file import load_table
from .errors import PraeError
from .graph import io
from .graph.passes.targets import lower_custom_ops
from .graph.pipeline import add_postprocessing
from .head_analysis.head_file import apply_head_file
from .head_analysis.input_shape import resolve_rect, set_batch
from .head_analysis.loader import LoadedModel, open_model
from .head_analysis.tiling import resolve_tiles
from .spec.calibration import CalibrationTable
from .spec.metadata import METADATA_KEY
from .spec.options import to_list
from .spec.postprocess import PostprocessSpec
from .spec.settings import APPEND_OPTION_GROUPS, Options
from .spec.table_origin import (
    apply_calibrated_threshold,
    check_table_model,
    check_table_settings,
    get_inherited_settings,
    inherit_input_options,
)

Names = PathLike | Sequence[str] | Mapping[int, str]

log = logging.getLogger(__name__)

_LAST_OPSET_OF_TENSORRT_8 = 17


def append(
    model: PathLike | onnx.ModelProto,
    preset: str | None = None,
    *,
    calibration: PathLike | CalibrationTable | None = None,
    names: Names | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    **keywords: object,
) -> onnx.ModelProto:
    """Append post-processing to a detector, so that it outputs final detections.

    Args:
        model: The detector's ONNX export. It is not modified.
        preset: "deploy", "eval" or "paper". By default "deploy", or that of `calibration`.
        calibration: A table from `prae-deploy calibrate`. The clustering and input options that
            are not given take the values that it was fitted with.
        names: Class names, or a file of them. By default, those in the model's metadata.
        images: Sample images, or a directory of them, from which to infer the decoding and the
            preprocessing that the graph does not show.
        **keywords: The other flags of `prae-deploy append`, with underscores.

    Returns:
        The fused model.

    Raises:
        PraeError: An option is invalid, the head is not recognized, the model is already fused, or
            `calibration` was fitted on another model or with other options.
    """
    options = Options.from_keywords(keywords, *APPEND_OPTION_GROUPS, preset=preset)
    network = io.load_model(model)
    if METADATA_KEY in network.metadata_props:
        raise PraeError(
            "the model already has prae_deploy's post-processing; use it as it is, "
            "or start again from the detector's own export to change its settings"
        )
    if isinstance(calibration, CalibrationTable | None):
        table, table_name = calibration, "the table"
    else:
        table, table_name = load_table(calibration), str(calibration)
    if table:
        origin = check_table_model(table, io.compute_fingerprint(network), table_name)
        defaults = get_inherited_settings(origin, preset)
        options = Options.from_keywords(
            keywords, *APPEND_OPTION_GROUPS, default_settings=defaults, preset=preset
        )
        options = apply_head_file(options)
        with wrap_parse_errors(table_name):
            options = replace(options, image=inherit_input_options(origin, options.image))
    if images is not None:
        from .autoconfig.search import ConfigurationSearch

        options = ConfigurationSearch(model, to_list(images), options).infer_options()
    loaded = open_model(network, options)
    for note in loaded.notes:
        log.warning(note)
    if names is not None:
        loaded.metadata = replace(
            loaded.metadata, names=_resolve_names(names, loaded.metadata.num_classes)
        )
    return fuse_model(loaded, options, table, table_name)


def fuse_model(
    model: LoadedModel,
    options: Options,
    table: CalibrationTable | None = None,
    table_name: str = "the table",
) -> onnx.ModelProto:
    """Resolve the spec, and add its nodes. Mutates `model.network`; do not reuse `model`.

    Args:
        model: The analyzed detector or ensemble.
        options: The post-processing and target options.
        table: The calibration table of every member.
        table_name: Identifies `table` in error messages.

    Returns:
        The fused model, lowered for its target.

    Raises:
        PraeError: `table` was fitted with other settings, or the network or the target
            does not support `options`.
    """
    metadata, tiles, target = model.metadata, None, options.target_options.target
    if options.tiles.tile:
        tiles = resolve_tiles(model, options)
    else:
        set_batch(model, options.target_options.batch)
        metadata = resolve_rect(model, options)
    members = [replace(member, table=table) for member in metadata.spec.members]
    spec = PostprocessSpec.from_options(options, members, metadata.names)
    metadata = replace(metadata, spec=replace(spec, tiles=tiles))
    if table:
        check_table_settings(metadata, table, table_name)
        is_explicit = "score_threshold" in options.explicit_names
        metadata = replace(
            metadata, spec=apply_calibrated_threshold(metadata.spec, table, is_explicit)
        )
    add_postprocessing(model.network, model.heads, model.prototypes, metadata)
    lower_custom_ops(
        model.network, target, options.target_options.fp16, options.target_options.sparse_head
    )
    opset = model.network.opset_imports[""]
    if target == "portable" and opset > _LAST_OPSET_OF_TENSORRT_8:
        log.warning(f"TensorRT 8.5 cannot read opset {opset}; for it, export with opset 17.")
    return ir.to_proto(model.network)


def _resolve_names(names: Names, num_classes: int) -> tuple[str, ...]:
    if isinstance(names, str | OsPathLike):
        class_names = read_names(names)
    elif isinstance(names, Mapping):
        with wrap_parse_errors("names"):
            class_names = parse_names({str(index): name for index, name in names.items()})
    else:
        class_names = tuple(map(str, names))
    if len(class_names) != num_classes:
        raise PraeError(
            f"there are {len(class_names)} names, but the model has {num_classes} classes"
        )
    return class_names
