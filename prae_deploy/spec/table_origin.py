"""A table is valid only for the model and the settings that it was fitted with."""

import json
import logging
from dataclasses import replace

from ..errors import PraeError
from .calibration import CalibrationTable, TableOrigin, get_default_threshold
from .metadata import ModelMetadata
from .options import list_options
from .postprocess import PostprocessSpec
from .serialization import Document, convert_document
from .settings import InputOptions, Settings

log = logging.getLogger(__name__)


def get_table_origin(metadata: ModelMetadata) -> TableOrigin:
    """The origin of a table that is fitted on the model with `metadata`."""
    settings, preprocessing = metadata.settings, metadata.preprocessing
    values = {name: getattr(settings, name) for name in _get_dependent_options()}
    values["alphas"] = settings.alphas_by_iteration
    if not settings.vote:
        del values["vote_threshold"]
    values |= {"head": metadata.family, "num_classes": metadata.num_classes}
    values["image_size"] = preprocessing.size
    values |= {name: getattr(preprocessing, name) for name in InputOptions.PREPROCESSING_FIELDS}
    values["rect"] = bool(metadata.rect_stride)
    as_json = json.loads(json.dumps(values))
    return TableOrigin(
        metadata.fingerprint, settings.preset, metadata.spec.cluster_threshold, as_json
    )


def check_table_model(table: CalibrationTable, fingerprint: str, source: str) -> TableOrigin:
    """Return the origin of `table`, which `source` names in errors.

    Raises:
        PraeError: `table` was not fitted on the model with `fingerprint`.
    """
    if table.origin is None:
        raise PraeError(f"{source} was fitted on a result file; run `calibrate` on this model")
    if table.origin.fingerprint != fingerprint:
        raise PraeError(f"{source} was fitted for another model; run `calibrate` on this one")
    return table.origin


def get_inherited_settings(origin: TableOrigin, preset: str | None) -> Document:
    """The clustering options of the fit, as defaults. Another explicit `preset` keeps its own."""
    if preset not in (None, origin.preset):
        return {}
    names = origin.settings.keys() & _get_dependent_options()
    return {"preset": origin.preset} | {name: origin.settings[name] for name in names}


def inherit_input_options(origin: TableOrigin, explicit: InputOptions) -> InputOptions:
    """`explicit`, with the value of the fit for each option that is not set.

    Raises:
        PraeError: `explicit.rect` is not that of the fit.
    """
    inherited = convert_document(origin.settings, InputOptions)
    if explicit.rect not in (None, inherited.rect):
        raise PraeError(
            f"it was fitted with rect {inherited.rect}, not {explicit.rect}; "
            "omit that option, or run `calibrate` again with it"
        )
    values = {option.name: getattr(explicit, option.name) for option in list_options(InputOptions)}
    return replace(inherited, **{name: x for name, x in values.items() if x is not None})


def check_table_settings(metadata: ModelMetadata, table: CalibrationTable, source: str) -> None:
    """Check that `table`, which `source` names in errors, is valid for the model with `metadata`.

    Raises:
        PraeError: `table` was fitted on another model, or with other settings.
    """
    fitted = check_table_model(table, metadata.fingerprint, source)
    actual = get_table_origin(metadata)
    # A form of the model that cannot have `rect` keeps its padding, as an engine does.
    del actual.settings["rect"]
    for name, value in actual.settings.items():
        # An option that is newer than the table had its default value in the fit.
        if (expected := fitted.settings.get(name, getattr(Settings, name, None))) != value:
            flag = f"the fit's --{name.replace('_', '-')}"
            remedy = flag if fitted.preset == actual.preset else f"--preset {fitted.preset}"
            raise PraeError(
                f"{source} was fitted with {name} {expected}, not {value}; "
                f"use {remedy}, or run `calibrate` again with these settings"
            )


def apply_calibrated_threshold(
    spec: PostprocessSpec, table: CalibrationTable, is_explicit: bool
) -> PostprocessSpec:
    """`spec` with the score threshold of its `table`, unless the user's `is_explicit`."""
    settings = spec.settings
    if not is_explicit:
        return spec.replace_thresholds(
            get_default_threshold(table.operating_threshold, settings.preset)
        )
    lowest_score = float(table.interpolate_scores(spec.cluster_threshold))
    if table.method == "monotone" and 0 < settings.score_threshold < lowest_score:
        log.warning(
            f"Calibrated scores start at {lowest_score:.3g}, so a lower score_threshold adds no "
            "detections. For lower scores, fit the table with `calibrate --conf X`."
        )
    return spec


def _get_dependent_options() -> list[str]:
    return [option.name for option in list_options(Settings) if option.metadata["affects_table"]]
