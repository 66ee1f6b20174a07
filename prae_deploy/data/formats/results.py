"""Result files: the detections of any detector in COCO's format, or as `detect` writes them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import PraeError
from ...spec.settings import MODEL_OPTION_GROUPS, Options, OutputOptions, ViewOptions
from ..classes import format_truncated_list
from ..dataset import Dataset, Sample
from ..detections import Detections
from ..documents import read_json, wrap_parse_errors
from ..files import RESULTS, PathLike, open_json_list
from ..oriented_boxes import compute_hulls
from .detect_json import convert_detect_entries, is_detect_json
from .fields import normalize_id, parse_finite

EMPTY_DETECTIONS = Detections(
    np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32)
)


def is_result_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".json"


def reject_model_options(path: PathLike, options: Options, *allowed: str) -> None:
    """Raise PraeError for a model option that is set for a result file, unless it is `allowed`."""
    groups = *MODEL_OPTION_GROUPS, OutputOptions, ViewOptions
    options.reject_options(
        f"needs a model, and {path} holds finished detections", *groups, allowed=allowed
    )
    if options.table.method == "context":
        raise PraeError(f"method context needs a model, and {path} holds finished detections")


@dataclass(frozen=True)
class DetectionResults:
    """Detections by image id, in the class indices of a data set."""

    detections_by_image: Mapping[int | str, Detections]
    notes: tuple[str, ...] = ()

    def get_detections(self, image_id: int | str) -> Detections:
        if image_id in self.detections_by_image:
            return self.detections_by_image[image_id]
        # An empty slice has the same fields as the other images' detections.
        return next(iter(self.detections_by_image.values()), EMPTY_DETECTIONS)[:0]


def read_results(path: PathLike, dataset: Dataset) -> DetectionResults:
    """Read COCO's results or the output of `detect --json`.

    Args:
        path: The result file.
        dataset: The labels whose ids and classes the results are mapped to.

    Returns:
        The detections. Images that `dataset` lacks keep their own ids.

    Raises:
        PraeError: The file is malformed, or its images or classes do not match `dataset`.
    """
    path = Path(path)
    rows = read_json(path)
    conversion_notes: tuple[str, ...] = ()
    if is_detect_json(rows):
        rows, conversion_notes = convert_detect_entries(path, rows, dataset)
    if not isinstance(rows, list) or not rows:
        raise PraeError(f"{path} is not a COCO result file: a list of one detection or more")
    if (oriented_boxes := _parse_oriented_boxes(path, rows)) is not None:
        hulls = compute_hulls(oriented_boxes)
        hulls[:, 2:] -= hulls[:, :2]
        rows = [{"bbox": hull} | row for hull, row in zip(hulls.tolist(), rows, strict=True)]
    image_ids, category_ids, boxes, scores = _parse_columns(path, rows)

    class_by_id = {normalize_id(id): index for index, id in enumerate(dataset.category_ids)}
    categories, category_indices = _encode_distinct_values(category_ids)
    if unknown := [id for id in categories if normalize_id(id) not in class_by_id]:
        raise PraeError(
            f"{path} has category_id {format_truncated_list(unknown)}, "
            f"which {dataset.source} lacks; "
            f"results must use its ids ({format_truncated_list(dataset.category_ids)})"
        )
    classes = np.array([class_by_id[normalize_id(id)] for id in categories], np.int32)[
        category_indices
    ]

    raw_ids, images = _encode_distinct_values(image_ids)
    ids, id_indices = _encode_distinct_values(_resolve_image_ids(path, raw_ids, dataset))
    images = id_indices[images]
    order = np.lexsort((-scores, images))
    parts = np.split(order, np.flatnonzero(np.diff(images[order])) + 1)
    all_detections = Detections(boxes, scores, classes, oriented_boxes=oriented_boxes)
    detections = {id: all_detections[part] for id, part in zip(ids, parts, strict=True)}
    notes = conversion_notes + _describe_coverage(path, detections, dataset)
    if dataset.names and dataset.source.suffix.lower() != ".json":
        id_descriptions = [f"{index} is {name}" for index, name in enumerate(dataset.names)]
        notes += (f"In {path}, category_id {format_truncated_list(id_descriptions)}.",)
    return DetectionResults(detections, notes)


def _parse_oriented_boxes(path: Path, rows: list[Any]) -> NDArray[np.float32] | None:
    """Ultralytics' key `rbox`. If one row has it, all must."""
    if not any(isinstance(row, dict) and "rbox" in row for row in rows):
        return None
    boxes = np.empty((len(rows), 5), np.float32)
    for index, row in enumerate(rows):
        with wrap_parse_errors(path, f"detection {index}"):
            box = parse_finite(row["rbox"] or ())
            if len(box) != 5 or max(map(abs, box)) > 1e9:
                raise ValueError(f"an oriented box must be cx, cy, w, h and an angle, not {box}")
            boxes[index] = box
    return boxes


def _parse_columns(
    path: Path, rows: list[Any]
) -> tuple[list[Any], list[Any], NDArray[np.float32], NDArray[np.float32]]:
    """Vectorized. Rows are checked one by one only after a failure, to name the invalid one."""
    try:
        image_ids, category_ids, boxes, scores = (
            list(map(itemgetter(key), rows)) for key in ("image_id", "category_id", "bbox", "score")
        )
        xywh, values = np.array(boxes, np.float32), np.array(scores, np.float32)
        if (
            (xywh.shape, values.shape) == ((len(rows), 4), (len(rows),))
            and np.isfinite(xywh).all()
            and (xywh[:, 2:] >= 0).all()
            and ((values >= 0) & (values <= 1)).all()
            and {*map(type, image_ids), *map(type, category_ids)} <= {int, float, str}
        ):
            xywh[:, 2:] += xywh[:, :2]
            return image_ids, category_ids, xywh, values
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    for index, row in enumerate(rows):
        with wrap_parse_errors(path, f"detection {index}"):
            _check_row(row)
    raise PraeError(f"{path} has a bbox that is not four numbers of an image's size")


def _check_row(row: Any) -> None:
    for key in ("image_id", "category_id"):
        if type(row[key]) not in (int, float, str):
            raise ValueError(f"{key} must be a number or a string, not {row[key]!r}")
    if len(box := parse_finite(row["bbox"] or ())) != 4 or min(box[2:]) < 0:
        raise ValueError(f"bbox must be x, y, width and height, not {row['bbox']}")
    if row["score"] is None or not 0 <= float(row["score"]) <= 1:
        raise ValueError(f"score must be from 0 to 1, not {row['score']}")


def _encode_distinct_values[T](values: Sequence[T]) -> tuple[list[T], NDArray[np.int64]]:
    """The distinct values, and each value's index among them."""
    indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
    return list(indices), np.fromiter(map(indices.__getitem__, values), np.int64, len(values))


def _resolve_image_ids(
    path: Path, image_ids: Sequence[int | str], dataset: Dataset
) -> list[int | str]:
    """The data set's id for each of a result file's ids. Unknown ids are returned unchanged.

    Results may call the image with the id "0042" 42, as Ultralytics does.
    """
    exact = {normalize_id(sample.id): sample.id for sample in dataset.samples}
    aliases: dict[str, list[Sample]] = defaultdict(list)
    for sample in dataset.samples:
        # An image whose stem repeats has its path as its id.
        key = (
            normalize_id(sample.id)
            if dataset.source.suffix.lower() == ".json"
            else sample.path.stem
        )
        for alias in {key, key.lstrip("0") or "0"} if key.isdecimal() else {key}:
            aliases[alias].append(sample)
    resolved = []
    for image_id in image_ids:
        key = normalize_id(image_id)
        samples = [] if key in exact else aliases.get(key, [])
        if len(samples) > 1:
            raise PraeError(
                f"{samples[0].path} and {samples[1].path} share a name, so image_id {key} of "
                f"{path} is ambiguous; use the ids {samples[0].id} and {samples[1].id}"
            )
        resolved.append(samples[0].id if samples else exact.get(key, image_id))
    return resolved


def _describe_coverage(
    path: Path, detections: Mapping[int | str, Detections], dataset: Dataset
) -> tuple[str, ...]:
    ids = [sample.id for sample in dataset.samples]
    undetected_count = sum(id not in detections for id in ids)
    if undetected_count == len(ids):
        raise PraeError(
            f"no image_id of {path} ({format_truncated_list(list(detections), 2)}) "
            f"is one of {dataset.source} ({format_truncated_list(ids, 2)})"
        )
    counts = {
        "labelled images have no detection in": undetected_count,
        "images without labels have detections in": len(detections) - (len(ids) - undetected_count),
    }
    return tuple(
        f"{count:,} {description} {path}." for description, count in counts.items() if count
    )


def write_results(
    path: PathLike, detections: Iterable[tuple[int | str, Detections]], dataset: Dataset
) -> None:
    """Write `detections`, by image id, in COCO's format with the category ids of `dataset`.

    Raises:
        PraeError: `path` cannot be written, or holds a file of another type.
    """
    with open_json_list(path, RESULTS) as append_entry:
        for image_id, image_detections in detections:
            for row in to_coco_rows(image_id, image_detections, dataset.category_ids):
                append_entry(row)


def to_coco_rows(
    image_id: int | str, detections: Detections, category_ids: Sequence[int | str | None]
) -> list[dict[str, object]]:
    """COCO's result rows for one image. `category_ids` has each class's id."""
    columns = detections.boxes.tolist(), detections.scores.tolist(), detections.classes.tolist()
    rows: list[dict[str, object]] = [
        {
            "image_id": image_id,
            "category_id": category_ids[category],
            "bbox": [round(number, 3) for number in (x1, y1, x2 - x1, y2 - y1)],
            "score": float(f"{score:.8g}"),
        }
        for (x1, y1, x2, y2), score, category in zip(*columns, strict=True)
    ]
    if detections.oriented_boxes is not None:
        for row, box in zip(rows, detections.oriented_boxes.tolist(), strict=True):
            row["rbox"] = [round(number, 5) for number in box]
    return rows
