"""Converting the output of `detect --json` to COCO's result rows."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ...errors import PraeError
from ..classes import UNMATCHED, format_truncated_list, match_names
from ..dataset import Dataset
from ..documents import wrap_parse_errors
from .fields import normalize_id, parse_finite

type DetectedClass = tuple[int, str]
"""A detection's class index and name."""


def is_detect_json(document: object) -> bool:
    """Whether a parsed JSON document is a list of `detect`'s entries."""
    first = document[0] if isinstance(document, list) and document else None
    return isinstance(first, dict) and "image" in first


def convert_detect_entries(
    path: Path, entries: Sequence[Any], dataset: Dataset
) -> tuple[list[dict[str, object]], tuple[str, ...]]:
    """Match images by path and classes by name. Video frames are skipped.

    Args:
        path: The result file, for messages.
        entries: Its parsed content.
        dataset: The labels whose image and category ids the rows use.

    Returns:
        COCO's result rows, and notes on what was skipped or truncated.

    Raises:
        PraeError: An entry is malformed, repeated or ambiguous, or no detection is usable.
    """
    entry_indices = _index_image_entries(path, entries)
    image_ids = _match_image_ids(list(entry_indices), dataset)
    detections: list[tuple[DetectedClass, dict[str, object]]] = []
    for image_id, entry_index in zip(image_ids, entry_indices.values(), strict=True):
        entry = entries[entry_index]
        with wrap_parse_errors(path, f"entry {entry_index}"):
            for detection in () if "error" in entry else entry["detections"]:
                row = {"image_id": image_id, "bbox": _parse_box(detection["box"])}
                row |= {"rbox": detection["oriented_box"]} if "oriented_box" in detection else {}
                detections.append((_parse_class(detection), row | {"score": detection["score"]}))
    with wrap_parse_errors(path):
        category_ids = _match_category_ids({key for key, _ in detections}, dataset)
    rows = [
        row | {"category_id": category_ids[key]} for key, row in detections if key in category_ids
    ]
    if not rows:
        raise PraeError(f"{path} has no detection of a class that {dataset.source} labels")

    notes = []
    if unknown := sorted({key[1] for key, _ in detections if key not in category_ids}):
        notes.append(
            f"Classes left out because they have no labels: {format_truncated_list(unknown, 10)}."
        )
    if frame_count := sum("frame" in entry for entry in entries):
        notes.append(
            f"{frame_count:,} video frames of {path} are skipped: only images have labels."
        )
    if truncated := [
        name for name, index in entry_indices.items() if entries[index].get("truncated")
    ]:
        notes.append(
            f"In {path}, a limit truncated the detections of {format_truncated_list(truncated)}."
        )
    return rows, tuple(notes)


def _index_image_entries(path: Path, entries: Sequence[Any]) -> dict[str, int]:
    """The position of each image's entry. A video's frames and errors are excluded."""
    videos = set()
    entry_indices: dict[str, int] = {}
    for entry_index, entry in enumerate(entries):
        with wrap_parse_errors(path, f"entry {entry_index}"):
            if not isinstance(source := entry["image"], str):
                raise ValueError(f"image must be a string, not {source!r}")
            if "frame" in entry:
                videos.add(source)
            elif source not in videos:
                first = entry_indices.setdefault(source, entry_index)
                # Streams are recorded by host alone, so several may fail under one name.
                if first != entry_index and not ("error" in entry and "error" in entries[first]):
                    raise ValueError(f"{source} repeats entry {first}; keep one of them")
    if not entry_indices:
        raise PraeError(f"{path} has only video frames, and only images have labels")
    return entry_indices


def _match_image_ids(images: Sequence[str], dataset: Dataset) -> list[int | str]:
    """An unlabelled image has its path as its id, spelled unlike any labelled image's id."""
    samples = dataset.match_samples(images)
    reserved = {normalize_id(sample.id) for sample in dataset.samples}
    return [
        samples[index].id if index in samples else "./" * (image in reserved) + image
        for index, image in enumerate(images)
    ]


def _parse_box(corners: Any) -> list[float]:
    if len(box := parse_finite(corners or ())) != 4 or box[2] < box[0] or box[3] < box[1]:
        raise ValueError(f"box must be x1, y1, x2 and y2, not {corners}")
    x1, y1, x2, y2 = box
    return [x1, y1, x2 - x1, y2 - y1]


def _parse_class(detection: Any) -> DetectedClass:
    if not isinstance(name := detection["name"], str):
        raise ValueError(f"name must be text, not {name!r}")
    if not (index := normalize_id(detection["class"])).isdecimal():
        raise ValueError(f"class must be an index from 0, not {detection['class']!r}")
    return int(index), name


def _match_category_ids(
    classes: Collection[DetectedClass], dataset: Dataset
) -> dict[DetectedClass, int | str]:
    """The category id of each class that the labels have.

    A model without names writes each index as the name. Such classes are matched by index, unless
    the labels have all of those names, as for a detector of digits.
    """
    names = [name for _, name in classes]
    has_names = any(name != str(index) for index, name in classes) or {*names} <= {*dataset.names}
    if dataset.names and has_names:
        indices = match_names(names, dataset.names)
    else:
        indices = [index for index, _ in classes]
        if dataset.names and max(indices, default=0) >= len(dataset.names):
            raise ValueError(
                f"class {max(indices)} has no name, and the labels have {len(dataset.names)}"
            )
    return {
        key: category_id
        for key, index in zip(classes, indices, strict=True)
        if index != UNMATCHED and index < len(dataset.category_ids)
        if (category_id := dataset.category_ids[index]) is not None
    }
