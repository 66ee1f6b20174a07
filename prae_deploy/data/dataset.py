"""Labelled images, whichever format they came in."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..errors import PraeError
from .classes import UNMATCHED, format_truncated_list, infer_class_names, match_names
from .files import PathLike
from .image_matching import match_images

type Outline = list[list[float]] | dict[str, object]
"""COCO's polygons or run-length encoding."""


class Label(NamedTuple):
    """One object, as parsed from a label file. See `GroundTruth` for the fields."""

    box: Sequence[float]
    category: int
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    segmentation: Outline | None = None
    keypoints: NDArray[np.float64] | None = None


@dataclass(frozen=True)
class GroundTruth:
    """The ground truth of one image."""

    boxes: NDArray[np.float64]
    """[G, 4]: x1, y1, x2, y2."""
    classes: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    """A region of many objects. Detections inside it are ignored."""
    difficult: NDArray[np.bool_]
    """An object that need not be found. Detections of it are ignored."""
    areas: NDArray[np.float64]
    segmentations: NDArray[np.object_]
    """For each object, COCO's polygons or run lengths, or None."""
    keypoints: NDArray[np.object_]
    """For each object, [P, 3] of x, y and visibility, or None."""

    @classmethod
    def from_labels(cls, labels: Sequence[Label]) -> "GroundTruth":
        boxes = np.array([label.box for label in labels], float).reshape(-1, 4)
        stated_areas = np.array([label.area for label in labels], float)
        return cls(
            boxes,
            np.array([label.category for label in labels], np.int64),
            np.array([label.crowd for label in labels], bool),
            np.array([label.difficult for label in labels], bool),
            np.where(
                np.isnan(stated_areas), (boxes[:, 2:] - boxes[:, :2]).prod(axis=1), stated_areas
            ),
            np.fromiter((label.segmentation for label in labels), object),
            np.fromiter((label.keypoints for label in labels), object),
        )

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, indices: NDArray[np.intp]) -> "GroundTruth":
        return GroundTruth(*(getattr(self, field.name)[indices] for field in fields(self)))

    @cached_property
    def quadrilaterals(self) -> NDArray[np.float64]:
        """[G, 4, 2]: the corners of each object's oriented box, or NaN if it has no polygon."""
        corners = np.full((len(self), 4, 2), np.nan)
        for index, outline in enumerate(self.segmentations):
            if outline and isinstance(outline, list):
                corners[index] = _fit_quadrilateral(outline)
        return corners

    def remap_classes(self, classes: NDArray[np.int64]) -> "GroundTruth":
        """Class c becomes `classes[c]`, and objects of an UNMATCHED class are dropped."""
        remaining = self[np.flatnonzero(classes[self.classes] != UNMATCHED)]
        return replace(remaining, classes=classes[remaining.classes])

    def scale_to_pixels(self, height: int, width: int) -> "GroundTruth":
        """Convert normalized coordinates to pixels."""
        polygons = (
            outline
            and [(np.reshape(part, (-1, 2)) * (width, height)).ravel().tolist() for part in outline]
            for outline in self.segmentations
        )
        points = (
            None if keypoints is None else keypoints * (width, height, 1)
            for keypoints in self.keypoints
        )
        return replace(
            self,
            boxes=self.boxes * (width, height, width, height),
            areas=self.areas * width * height,
            segmentations=np.fromiter(polygons, object),
            keypoints=np.fromiter(points, object),
        )


def _fit_quadrilateral(polygons: list[list[float]]) -> NDArray[np.floating]:
    """Four vertices are put in cyclic order. More get their smallest rectangle, as in training."""
    try:
        points = np.concatenate(polygons, dtype=np.float64).reshape(-1, 2)
    except (ValueError, TypeError):
        points = np.zeros((0, 2))
    if len(points) < 3 or not np.isfinite(points).all():
        raise PraeError(f"a segmentation is not polygons of x, y pairs: {polygons!r:.80}")
    if len(points) != 4:
        return np.asarray(cv2.boxPoints(cv2.minAreaRect(points.astype(np.float32))), np.float64)
    x, y = (points - points.mean(axis=0)).T
    return points[np.argsort(np.arctan2(y, x))]


@dataclass(frozen=True)
class Sample:
    id: int | str
    """The image_id in a result file."""
    path: Path
    ground_truth: GroundTruth
    size: tuple[int, int] | None = None
    """Height and width, where the labels state them."""
    is_normalized: bool = False
    """The coordinates are normalized by the image's size."""

    def get_ground_truth(self, size: tuple[int, int]) -> GroundTruth:
        """The objects in pixels, for the decoded image's `size` (height, width).

        Raises:
            PraeError: The labels state another size.
        """
        if self.size not in (None, size):
            assert self.size is not None
            raise PraeError(
                f"{self.path} is {size[1]}×{size[0]} pixels, but was labelled at "
                f"{self.size[1]}×{self.size[0]}; it was resized or rotated since"
            )
        return self.ground_truth.scale_to_pixels(*size) if self.is_normalized else self.ground_truth


@dataclass(frozen=True)
class Dataset:
    source: Path
    samples: tuple[Sample, ...]
    names: tuple[str, ...]
    """Empty if the labels give only class indices."""
    category_ids: tuple[int | str | None, ...]
    """Each class's category_id in a result file; None for an unlabelled class."""
    notes: tuple[str, ...] = ()
    """Messages on how the labels were interpreted."""
    missing_images: tuple[str, ...] = ()
    """A message for each file of labels whose image was not found."""
    is_class_order_assumed: bool = False
    """The class order is assumed by convention, not matched by name."""

    @property
    def labelled_classes(self) -> NDArray[np.bool_]:
        """For each class, whether its detections can be evaluated."""
        return np.array([id is not None for id in self.category_ids], bool)

    def compute_digests(self) -> list[str]:
        """Content hashes of the image files, which identify them after renaming."""
        paths = (sample.path for sample in self.samples)
        return [
            blake2b(path.read_bytes(), digest_size=6).hexdigest()
            for path in paths
            if path.is_file() and os.access(path, os.R_OK)
        ]

    def match_samples(self, paths: Sequence[PathLike]) -> dict[int, Sample]:
        """The sample of each labelled image among `paths`, by its index there.

        Raises:
            PraeError: A match is ambiguous; see `match_images`.
        """
        matches = match_images(paths, [sample.path for sample in self.samples])
        return {index: self.samples[matches[index]] for index in sorted(matches)}

    def select_images(self, paths: Sequence[Path]) -> "Dataset":
        """The samples of the image files `paths`, with their paths replaced by those.

        Raises:
            PraeError: No image is labelled, or a match is ambiguous.
        """
        matches = self.match_samples(paths)
        if not matches:
            raise PraeError(f"{self.source} has none of these images")
        samples = tuple(replace(sample, path=paths[index]) for index, sample in matches.items())
        return replace(self, samples=samples, missing_images=())

    def map_to_model_classes(self, names: Sequence[str], num_classes: int) -> "Dataset":
        """Map the labels to a model's class indices: by name, or by order if a side has no names.

        Args:
            names: The model's class names. May be empty.
            num_classes: The model's class count.

        Raises:
            PraeError: No class name matches, or the class counts are incompatible.
        """
        notes, is_order_assumed = list(self.notes), not (names and self.names)
        if not self.names:
            if len(self.category_ids) > num_classes:
                raise PraeError(
                    f"{self.source} uses class {len(self.category_ids) - 1}, "
                    f"but the model has 0 to {num_classes - 1}"
                )
            label_names = names = names or [str(index) for index in range(num_classes)]
            ids: Sequence[int | str | None] = range(num_classes)
            notes.append("The labels have no class names, so classes are matched by index.")
        else:
            label_names, ids = self.names, self.category_ids
            if not names:
                names = infer_class_names(num_classes, [label_names], "the model")
                notes.append("The model has no class names, so it takes the labels'.")

        classes = np.array(match_names(label_names, names), np.int64)
        notes += self._describe_unmatched_classes(classes, label_names, names)
        id_by_class = dict(zip(classes.tolist(), ids, strict=True))
        category_ids = tuple(id_by_class.get(index) for index in range(num_classes))
        return replace(
            self.remap_classes(classes),
            names=tuple(names),
            category_ids=category_ids,
            notes=tuple(notes),
            is_class_order_assumed=is_order_assumed,
        )

    def filter_classes(self, classes: Sequence[int] | None) -> "Dataset":
        """Without the labels of the classes that a model's filter leaves out."""
        if classes is None:
            return self
        kept = set(classes)
        class_map = np.array([n if n in kept else UNMATCHED for n in range(len(self.names))])
        ids = (id if n in kept else None for n, id in enumerate(self.category_ids))
        return replace(self.remap_classes(class_map), category_ids=tuple(ids))

    def remap_classes(self, classes: NDArray[np.int64]) -> "Dataset":
        samples = (
            replace(sample, ground_truth=sample.ground_truth.remap_classes(classes))
            for sample in self.samples
        )
        return replace(self, samples=tuple(samples))

    def _describe_unmatched_classes(
        self, classes: NDArray[np.int64], label_names: Sequence[str], names: Sequence[str]
    ) -> list[str]:
        unknown = [label_names[index] for index in np.flatnonzero(classes == UNMATCHED).tolist()]
        unlabelled = [names[index] for index in np.setdiff1d(range(len(names)), classes)]
        if len(unknown) == len(label_names):
            raise PraeError(
                f"no class of {self.source} ({format_truncated_list(label_names)}) "
                f"has the name of one of the "
                f"model's ({format_truncated_list(names)}); "
                "rename the model's with `prae-deploy append --names FILE`"
            )
        reasons = {"the model does not know them": unknown, "they have no labels": unlabelled}
        return [
            f"Classes left out because {reason}: {format_truncated_list(excluded, 10)}."
            for reason, excluded in reasons.items()
            if excluded
        ]
