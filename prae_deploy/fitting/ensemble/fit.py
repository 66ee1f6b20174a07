"""Fitting an ensemble on labelled images: as one ONNX graph, or offline from result files."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from ...data.dataset import Dataset
from ...data.detections import Detections
from ...data.files import PathLike
from ...data.formats import read_dataset
from ...data.formats.results import reject_model_options
from ...data.labelled_images import LabelledImages, ProgressTracker, skip_progress
from ...errors import PraeError
from ...evaluation.class_order import read_aligned_results
from ...evaluation.runner import ModelRunner
from ...graph.passes.targets import lower_custom_ops
from ...graph.pipeline import add_postprocessing
from ...head_analysis.loader import LoadedModel
from ...runtime.truncation import format_truncation_notes
from ...spec.calibration import MAX_CONTEXT_ROWS, CalibrationTable, get_default_threshold
from ...spec.settings import (
    ENSEMBLE_OPTION_GROUPS,
    NMS_LIKE_SETTINGS,
    Options,
    Settings,
    TableOptions,
)
from .graph import combine_members
from .members import load_members, make_unique_names, select_input_format
from .merging import EnsembleSample, Merger, fit_merger


@dataclass(frozen=True)
class EnsembleFit:
    """The members' names, their fitted merger, and the labelled images of the fit."""

    names: Sequence[str]
    merger: Merger
    labelled: LabelledImages


def fit_ensemble(
    models: Sequence[PathLike],
    annotations: PathLike,
    images: PathLike | None = None,
    preset: str | None = None,
    *,
    track: ProgressTracker = skip_progress,
    **keywords: object,
) -> tuple[onnx.ModelProto, EnsembleFit]:
    """Fit each member's table and weights, and build one model of all members.

    Args:
        models: Unfused or fused single detectors.
        annotations: The label file or directory.
        images: The image directory; by default, it is derived from `annotations`.
        preset: The members' clustering preset.
        track: Reports progress.
        **keywords: The other flags of `prae-deploy ensemble`.

    Returns:
        The fused model, and the fit.

    Raises:
        PraeError: A file or an option is invalid, the members are incompatible, or there are too
            few images or true positives.
    """
    options = Options.from_keywords(keywords, *ENSEMBLE_OPTION_GROUPS, preset=preset)
    dataset = read_dataset(annotations, images, split=options.labels.split)
    model, fitted = _fit_members(models, dataset, options, track)
    spec, merger = model.metadata.spec, fitted.merger
    parts = zip(spec.members, merger.tables, merger.compute_mean_weights(), strict=True)
    spec = replace(
        spec,
        members=tuple(replace(x, table=table, mean_weight=weight) for x, table, weight in parts),
        merge=replace(merger.spec, fitted_on={"digests": " ".join(dataset.compute_digests())}),
    )
    if "score_threshold" not in options.explicit_names:
        operating_threshold = merger.spec.operating_threshold
        spec = spec.replace_thresholds(
            get_default_threshold(operating_threshold, spec.settings.preset)
        )
    metadata = replace(model.metadata, spec=spec, outputs=options.outputs)
    add_postprocessing(model.network, model.heads, None, metadata)
    lower_custom_ops(
        model.network,
        options.target_options.target,
        options.target_options.fp16,
        options.target_options.sparse_head,
    )
    return ir.to_proto(model.network), fitted


def _apply_merge_defaults(options: Options) -> Options:
    """The paper's merge averages a group's scores, so its members must not output duplicates."""
    if options.merge.merge != "paper" or options.settings.preset == "deploy":
        return options
    defaults = {k: v for k, v in NMS_LIKE_SETTINGS.items() if k not in options.explicit_names}
    return replace(options, settings=replace(options.settings, **defaults))


def _select_table_options(options: Options, settings: Settings) -> TableOptions:
    """Outside `deploy`, the default method for a weighted merge is `context`."""
    uses_context = (
        "method" not in options.explicit_names
        and settings.max_detections <= MAX_CONTEXT_ROWS
        and settings.preset != "deploy"
        and options.merge.merge != "paper"
    )
    return replace(options.table, method="context") if uses_context else options.table


def _fit_members(
    models: Sequence[PathLike],
    dataset: Dataset,
    options: Options,
    track: ProgressTracker,
    excluded: Collection[int] = (),
) -> tuple[LoadedModel, EnsembleFit]:
    """Join the members and fit them. Those with an index in `excluded` get weight 0."""
    members, names, notes = load_members(models, dataset, options, excluded)
    model = combine_members(members, names, _apply_merge_defaults(options), excluded)
    settings = model.metadata.settings

    # The tables are fitted through the path that each member has in the finished graph.
    aligned = dataset.map_to_model_classes(names, len(names))
    labelled = LabelledImages(aligned.filter_classes(model.metadata.spec.selected_classes), track)
    table = _select_table_options(options, settings)
    neighbor_count = settings.max_detections if table.method == "context" else None
    spec = model.metadata.spec.replace_tables(
        [CalibrationTable.create_identity(neighbor_count)] * len(members)
    )
    spec.check_limits()
    runner, samples, limit_counts = ModelRunner(model, options), [], Counter[str]()
    for image, objects in labelled.iter_images():
        outputs = runner.run_network(image)
        detections, limits = outputs.cluster_untruncated(spec)
        limit_counts.update(limits)
        samples.append(EnsembleSample(detections, objects, outputs.transform.map_boxes_to_image))
    member_names = [member.name for member, _ in members]
    can_detect = np.stack(
        [np.isin(range(len(names)), m.class_map or ()) for m, _ in members], axis=1
    )
    can_detect[:, list(excluded)] = False
    merger = fit_merger(
        samples,
        member_names,
        can_detect,
        labelled.dataset.labelled_classes,
        table,
        options.merge,
        neighbor_count,
    )

    # A member with weight 0 must not determine the input from which the others are resampled.
    unweighted = np.flatnonzero(~merger.spec.weight_matrix.any(axis=0)).tolist()
    input_format = select_input_format([member_model for _, member_model in members], unweighted)
    if input_format != (model.metadata.preprocessing, model.image.dtype):
        return _fit_members(models, dataset, options, track, unweighted)
    labelled.notes += [*notes, *format_truncation_notes(limit_counts, settings)]
    return model, EnsembleFit(member_names, merger, labelled)


def merge_results(
    files: Sequence[PathLike],
    annotations: PathLike,
    images: PathLike | None = None,
    *,
    track: ProgressTracker = skip_progress,
    **keywords: object,
) -> tuple[dict[int | str, Detections], EnsembleFit]:
    """Fit on the labelled images, and merge the detections of every image in the result files.

    Args:
        files: One result file per member. A member supports the classes that occur in its file.
        annotations: The label file or directory.
        images: The image directory; by default, it is derived from `annotations`.
        track: Reports progress.
        **keywords: The other flags of `prae-deploy ensemble`.

    Returns:
        The merged detections by image id, and the fit.

    Raises:
        PraeError: A file or an option is invalid, or there are too few images or true positives.
    """
    options = Options.from_keywords(keywords, *ENSEMBLE_OPTION_GROUPS)
    limit_names = "score_threshold", "max_detections"
    reject_model_options(files[0], options, *limit_names)
    limits = {
        name: getattr(options.settings, name)
        for name in limit_names
        if name in options.explicit_names
    }
    labels = read_dataset(annotations, images, split=options.labels.split)
    members, datasets = zip(*(read_aligned_results(path, labels) for path in files), strict=True)
    labelled = LabelledImages(dataset := datasets[0], track)
    for path, other in zip(files, datasets, strict=True):
        if other.names != dataset.names:
            raise PraeError(f"{path} and {files[0]} have different class orders")
    can_detect = np.zeros((len(dataset.category_ids), len(members)), bool)
    for column, member in zip(can_detect.T, members, strict=True):
        for detections in member.detections_by_image.values():
            column[detections.classes] = True

    member_names = make_unique_names(files)
    samples = [
        EnsembleSample([m.get_detections(sample.id) for m in members], objects)
        for sample, objects in labelled.iter_labels()
    ]
    merger = fit_merger(
        samples, member_names, can_detect, dataset.labelled_classes, options.table, options.merge
    )
    ids = dict.fromkeys(image_id for member in members for image_id in member.detections_by_image)
    merged = {
        image_id: merger([member.get_detections(image_id) for member in members], **limits)
        for image_id in ids
    }
    labelled.notes = list(dict.fromkeys(note for other in datasets for note in other.notes))
    return merged, EnsembleFit(member_names, merger, labelled)
