"""COCO's annotation file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..classes import parse_names
from ..dataset import Dataset, GroundTruth, Label, Sample
from ..documents import read_json, wrap_parse_errors
from .fields import locate_images, normalize_id, parse_finite, parse_flag, parse_size


def read_coco(path: Path, images: Path) -> Dataset:
    document = read_json(path)
    with wrap_parse_errors(path):
        if not isinstance(document, dict):
            raise ValueError("expected COCO annotations, with images, annotations and categories")
        categories, entries = _index_by_id(document, "categories"), _index_by_id(document, "images")
        annotations = list(document["annotations"])
    with wrap_parse_errors(path, "categories"):
        # A model without class names is taken to number them in the order of their ids.
        order = _sort_ids(categories)
        names = parse_names([str(categories[key]["name"]) for key in order])

    classes = {key: index for index, key in enumerate(order)}
    labels: dict[str, list[Label]] = {key: [] for key in entries}
    for index, annotation in enumerate(annotations):
        with wrap_parse_errors(path, f"annotations[{index}]"):
            image, category = (
                normalize_id(annotation["image_id"]),
                normalize_id(annotation["category_id"]),
            )
            if image not in labels:
                raise ValueError(f"image_id {image} is not among the images")
            if category not in classes:
                raise ValueError(f"category_id {category} is not among the categories")
            labels[image].append(_parse_label(annotation, classes[category]))

    # COCO's tools sort by id, and that order breaks ties between equal scores.
    image_keys, file_names, sizes = _sort_ids(entries), [], []
    for key in image_keys:
        entry = entries[key]
        with wrap_parse_errors(path, f"image {key}"):
            if not isinstance(file_name := entry["file_name"], str):
                raise ValueError(f"file_name must be a string, not {file_name!r}")
            file_names.append(file_name)
            sizes.append(parse_size(entry.get("height"), entry.get("width")))
    with wrap_parse_errors(path):
        files = locate_images(images, file_names)
    samples = (
        Sample(entries[key]["id"], file, GroundTruth.from_labels(labels[key]), size)
        for key, file, size in zip(image_keys, files, sizes, strict=True)
    )
    return Dataset(path, tuple(samples), names, tuple(categories[key]["id"] for key in order))


def _sort_ids(ids: Iterable[str]) -> list[str]:
    return sorted(ids, key=lambda key: int(key) if key.isdecimal() else -1)


def _index_by_id(document: dict[str, Any], section: str) -> dict[str, Any]:
    entries = {}
    for index, entry in enumerate(document[section]):
        if not isinstance(entry, dict) or "id" not in entry:
            raise ValueError(f"{section}[{index}] has no id")
        if (key := normalize_id(entry["id"])) in entries:
            raise ValueError(f"{section}[{index}] repeats the id {key}")
        entries[key] = entry
    return entries


def _parse_label(annotation: dict[str, Any], category: int) -> Label:
    box = parse_finite(annotation["bbox"] or ())
    if len(box) != 4 or min(box[2:]) < 0:
        raise ValueError(f"bbox must be x, y, width and height, not {annotation['bbox']}")
    x, y, width, height = box
    points = annotation.get("keypoints")
    return Label(
        (x, y, x + width, y + height),
        category,
        crowd=parse_flag("iscrowd", annotation.get("iscrowd")),
        difficult=parse_flag("difficult", annotation.get("difficult")),
        area=float(annotation.get("area") or 0) or None,
        segmentation=annotation.get("segmentation") or None,
        keypoints=np.reshape(parse_finite(points), (-1, 3)) if points else None,
    )
