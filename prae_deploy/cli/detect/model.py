"""Opening the model of `detect`, which is fused in memory if it is not fused yet."""

from pathlib import Path
from typing import Any, NamedTuple

from ...data.files import FUSED_MODEL, has_file_type, is_engine
from ...errors import PraeError
from ...runtime.detector import Detector
from ...spec.options import list_options
from ...spec.postprocess import find_class_index
from ...spec.settings import RuntimeOptions


class DetectionModel(NamedTuple):
    """A detector, and the options that apply to each of its calls."""

    detector: Detector
    score_threshold: float | None = None
    iou_threshold: float | None = None
    classes: tuple[int, ...] | None = None
    """The class indices to keep in each result, or None for all."""


def open_detection_model(path: Path, card: Path | None, options: dict[str, Any]) -> DetectionModel:
    """Open a fused model or an engine, or append post-processing to a detector's export.

    Args:
        path: The model.
        card: As for `Detector`. A model with `card` is a fused one.
        options: The flags on the command line: `RuntimeOptions`, and arguments of `append`.

    Raises:
        PraeError: The model cannot be opened, or an option is invalid or fixed in a fused model.
    """
    runtime_names = {option.name for option in list_options(RuntimeOptions)}
    runtime_options = {name: x for name, x in options.items() if name in runtime_names}
    model_options = {name: x for name, x in options.items() if name not in runtime_names}
    if path.is_file() and not (card or is_engine(path) or has_file_type(path, FUSED_MODEL)):
        from ...fusion import append

        return DetectionModel(Detector(append(path, **model_options), **runtime_options))

    score_threshold, iou_threshold, class_keys = (
        model_options.pop(name, None) for name in ("score_threshold", "iou_threshold", "classes")
    )
    detector = Detector(path, card=card, **runtime_options)
    for name in model_options:
        hint = ", or raise the threshold with --score-threshold" * (name == "conf")
        raise PraeError(
            f"--{name.replace('_', '-')} cannot be changed on a fused model; "
            f"use the detector's original export{hint}"
        )
    detector.check_thresholds(score_threshold, iou_threshold)
    classes = None if class_keys is None else _find_classes(detector, class_keys)
    return DetectionModel(detector, score_threshold, iou_threshold, classes)


def _find_classes(detector: Detector, keys: list[str]) -> tuple[int, ...]:
    metadata = detector.card
    classes = tuple(find_class_index(key, metadata.names, metadata.num_classes) for key in keys)
    if not classes:
        raise PraeError("--classes needs at least one class")
    for key, index in zip(keys, classes, strict=True):
        if index not in (metadata.spec.selected_classes or classes):
            raise PraeError(f"the model was appended with --classes, and omits the class {key}")
    return classes
