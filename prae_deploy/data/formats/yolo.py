"""YOLO labels: one text file for each image, in normalized coordinates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import PraeError
from ...spec.settings import MAX_CLASSES
from ..classes import format_truncated_list, parse_document_names, read_names
from ..dataset import Dataset, GroundTruth, Label, Sample
from ..documents import read_lines, read_yaml, wrap_parse_errors
from ..image_matching import normalize_name
from ..images import find_images, walk_files
from .fields import assign_image_ids, locate_images, parse_finite

KeypointShape = tuple[int, int] | None

# Boxes may extend past their image. Larger coordinates must be pixels.
_MAX_COORDINATE = 1.5
# COCO scales keypoint errors by the mask's area, which is about this fraction of the box's.
_MASK_AREA_RATIO = 0.53


def read_data_yaml(
    path: Path, images: Path | None, keypoint_shape: KeypointShape, split: str
) -> Dataset:
    """Read the labels of the images of `split`, or of those in `images`."""
    document = read_yaml(path)
    with wrap_parse_errors(path):
        if not isinstance(document, dict):
            raise ValueError("expected a YOLO data.yaml, with names and val")
        has_names = document.get("names") or "nc" not in document
        names = parse_document_names(document) if has_names else ()
        if "kpt_shape" in document:
            keypoint_shape = _parse_keypoint_shape(document["kpt_shape"])
        sources = [images] if images else _resolve_split_sources(path, document, split)
    # Sources may overlap, and an image counts once.
    image_paths = list(dict.fromkeys(image for source in sources for image in _list_images(source)))
    # Each directory is listed once, however many images or subdirectories it has.
    lookup_subdirectory, list_label_files = cache(find_subdirectory), cache(_index_label_files)
    find_labels = cache(lambda directory: _find_label_directory(directory, lookup_subdirectory))
    pairs = [
        (image, list_label_files(find_labels(image.parent)).get(normalize_name(image.stem)))
        for image in image_paths
    ]
    # A list of images may select a subset of the labels; a directory must cover all of them.
    label_directories = {find_labels(source) for source in sources if source.is_dir()}
    files = [
        file
        for label_directory in label_directories
        for file in list_files(label_directory)
        if _is_label_file(file)
    ]
    return _build_dataset(path, pairs, names, keypoint_shape, files)


def read_label_directory(directory: Path, images: Path, keypoint_shape: KeypointShape) -> Dataset:
    """Read labels that mirror the layout of `images`, and a names file beside or above them."""
    files = {
        _make_pairing_key(file, directory): file
        for file in list_files(directory)
        if _is_label_file(file)
    }
    names_file = _find_names_file(directory)
    files = {name: file for name, file in files.items() if file != names_file}
    image_paths = find_images([images])
    pairs = [(image, files.get(_make_pairing_key(image, images))) for image in image_paths]
    names = read_names(names_file) if names_file else ()
    dataset = _build_dataset(directory, pairs, names, keypoint_shape, files.values())
    if names_file and names_file.parent != directory:
        return replace(dataset, notes=(*dataset.notes, f"Class names are from {names_file}."))
    return dataset


def _make_pairing_key(path: Path, root: Path) -> str:
    """The key that an image shares with its label file."""
    return normalize_name(str(path.relative_to(root).with_suffix("")))


def list_files(directory: Path) -> list[Path]:
    files = list(walk_files(directory))
    for unreadable in filter(Path.is_dir, files):
        raise PraeError(f"cannot read the directory {unreadable}")
    return files


def _parse_keypoint_shape(shape: object) -> tuple[int, int]:
    match shape:
        case [str(count), "2" | "3" as value_count] if count.isdecimal():
            return int(count), int(value_count)
    raise ValueError(f"kpt_shape must be [keypoint count, 2 or 3], not {shape}")


def _find_names_file(directory: Path) -> Path | None:
    """LabelImg and Label Studio write classes.txt; Darknet and CVAT write a .names file."""
    for parent in (directory, directory.absolute().parent):
        for file in sorted(parent.iterdir()):
            if file.name.lower() == "classes.txt" or file.suffix.lower() == ".names":
                return file
    return None


def _resolve_split_sources(path: Path, document: dict[str, Any], split: str) -> list[Path]:
    if not (entries := document.get(split)):
        other_splits = " or ".join(
            key for key in ("train", "val", "valid", "test") if document.get(key)
        )
        remedy = (
            f"choose {other_splits} with --split" if other_splits else "give them with --images"
        )
        raise ValueError(f"it lists no {split} images; {remedy}")
    sources = []
    for entry in [entries] if isinstance(entries, str) else entries:
        entry = entry.replace("\\", "/")
        # `path` often names another machine's directory, and Roboflow writes a needless "../".
        roots = [path.parent / document.get("path", ""), path.parent]
        candidates = [root / name for name in (entry, entry.removeprefix("../")) for root in roots]
        if not entry or not any(candidate.exists() for candidate in candidates):
            raise ValueError(
                f"there are no {split} images at {candidates[0]}; give them with --images"
            )
        sources.append(next(candidate for candidate in candidates if candidate.exists()))
    return sources


def _list_images(source: Path) -> list[Path]:
    if source.suffix.lower() == ".txt":
        lines = read_lines(source)
        with wrap_parse_errors(source):
            if not lines:
                raise ValueError("the list has no image paths")
            return locate_images(source.parent, [line for _, line in lines])
    return list(find_images([source]))


def _find_label_directory(
    image_directory: Path, lookup_subdirectory: Callable[[Path, str], Path | None]
) -> Path:
    """The last `images` of the path becomes `labels`. Failing that, labels lie beside images."""
    directory = image_directory.absolute()
    for parent in (directory, *directory.parents):
        if parent.name.lower() == "images":
            labels = lookup_subdirectory(parent.parent, "labels")
            label_directory = labels and labels / directory.relative_to(parent)
            return label_directory if label_directory and label_directory.is_dir() else directory
    return directory


def find_subdirectory(directory: Path, name: str) -> Path | None:
    """The entry whose name equals `name`, ignoring case."""
    return next((entry for entry in directory.glob("*") if entry.name.lower() == name), None)


def _index_label_files(directory: Path) -> dict[str, Path]:
    return {normalize_name(file.stem): file for file in directory.glob("*") if _is_label_file(file)}


def _is_label_file(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and not path.name.startswith(".")


def _build_dataset(
    source: Path,
    pairs: Sequence[tuple[Path, Path | None]],
    names: tuple[str, ...],
    keypoint_shape: KeypointShape,
    label_files: Iterable[Path],
) -> Dataset:
    unlabelled = [image.name for image, file in pairs if file is None]
    if len(unlabelled) == len(pairs):
        raise PraeError(
            f"{source} has no label file for any of the images "
            f"({format_truncated_list(unlabelled, 2)})"
        )
    notes = []
    if unlabelled:
        notes.append(
            f"Images without a label file count as empty: {format_truncated_list(unlabelled)}."
        )
    unpaired_files = {file.absolute() for file in label_files} - {
        file.absolute() for _, file in pairs if file
    }
    unmatched = tuple(
        f"the image of {file} is not found"
        for file in sorted(unpaired_files)
        if _has_labels(file, keypoint_shape)
    )

    samples = []
    ids = assign_image_ids([image.stem for image, _ in pairs], [image for image, _ in pairs])
    for id, (image, file) in zip(ids, pairs, strict=True):
        labels = _read_labels(file, len(names) or MAX_CLASSES, keypoint_shape) if file else []
        samples.append(Sample(id, image, GroundTruth.from_labels(labels), is_normalized=True))
    count = len(names) or 1 + max(sample.ground_truth.classes.max(initial=0) for sample in samples)
    return Dataset(source, tuple(samples), names, tuple(range(count)), tuple(notes), unmatched)


def _has_labels(path: Path, keypoint_shape: KeypointShape) -> bool:
    """False for other text files, such as a README or a list of images."""
    try:
        return bool(_read_labels(path, MAX_CLASSES, keypoint_shape))
    except PraeError:
        return False


def _read_labels(path: Path, num_classes: int, keypoint_shape: KeypointShape) -> list[Label]:
    labels: dict[tuple[float, ...], Label] = {}  # A repeated line is one object, as in training.
    for number, line in read_lines(path):
        with wrap_parse_errors(path, f"line {number}"):
            category, *values = parse_finite(line.split())
            if not (category.is_integer() and 0 <= category < num_classes):
                raise ValueError(f"the class must be from 0 to {num_classes - 1}, not {category:g}")
            labels[(category, *values)] = _parse_label(
                int(category), np.array(values), keypoint_shape
            )
    return list(labels.values())


def _parse_label(
    category: int, values: NDArray[np.float64], keypoint_shape: KeypointShape
) -> Label:
    points, size = keypoint_shape or (0, 0)
    outline = keypoints = area = None
    if len(values) in (4, 4 + points * size):
        centre, extent = values[:2], values[2:4]
        box = np.concatenate([centre - extent / 2, centre + extent / 2])
        if len(values) > 4:
            keypoints = values[4:].reshape(points, size)
            if size == 2:
                # As in Ultralytics 8.4.277: `0 0` or a negative value marks a missing keypoint.
                is_visible = (keypoints >= 0).all(axis=1) & keypoints.any(axis=1)
                keypoints = np.column_stack([keypoints, is_visible])
            area = _MASK_AREA_RATIO * extent.prod()
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = values.reshape(-1, 2)
        box, outline = np.concatenate([corners.min(axis=0), corners.max(axis=0)]), [values.tolist()]
    else:
        raise ValueError(
            f"{len(values)} numbers after the class are not a box (4), a polygon (pairs) "
            "or a pose (which needs kpt_shape in data.yaml)"
        )
    if np.abs(box).max() > _MAX_COORDINATE or (box[2:] < box[:2]).any():
        raise ValueError(f"{values[:4].tolist()} are not normalized coordinates, from 0 to 1")
    return Label(box.tolist(), category, area=area, segmentation=outline, keypoints=keypoints)
