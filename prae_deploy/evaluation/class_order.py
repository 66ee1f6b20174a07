"""Validating an assumed class order against the detections on labelled objects."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ..data.boxes import compute_iou
from ..data.classes import format_truncated_list
from ..data.dataset import Dataset, GroundTruth
from ..data.detections import Detections
from ..data.files import PathLike
from ..data.formats.results import DetectionResults, read_results
from ..data.images import Image
from ..data.labelled_images import LabelledImages
from ..errors import PraeError
from ..spec.metadata import ModelMetadata

SAMPLE_IMAGE_COUNT = 100
"""The maximum number of images that are checked."""

_MIN_SCORE, _MIN_IOU = 0.25, 0.5
_BOXES_PER_IMAGE = 300
# Two classes are identified if they have this many matches, and this fraction of each one's.
_MIN_MATCHES, _MIN_FRACTION = 5, 0.75
# A detector makes one mistake for all the similar objects of an image, so those count this much.
_MAX_MISMATCHES_PER_IMAGE = 2


def sample_evenly(dataset: Dataset) -> Dataset:
    """At most `SAMPLE_IMAGE_COUNT` evenly spaced samples, of those that have objects."""
    labelled = [sample for sample in dataset.samples if len(sample.ground_truth)]
    return replace(
        dataset, samples=tuple(labelled[:: -(-len(labelled) // SAMPLE_IMAGE_COUNT) or 1])
    )


def align_to_model(
    dataset: Dataset, metadata: ModelMetadata, detect: Callable[[Image], Detections]
) -> Dataset:
    """Map the labels to a model's class indices.

    Args:
        dataset: The labels.
        metadata: The model's metadata.
        detect: Runs the model. It is called only if either side has no class names.

    Raises:
        PraeError: The classes do not match, or their order is ambiguous.
    """
    dataset = dataset.map_to_model_classes(metadata.names, metadata.num_classes)
    if not dataset.is_class_order_assumed or metadata.num_classes == 1:
        return dataset
    sample = LabelledImages(sample_evenly(dataset)).iter_images()
    return check_class_order(dataset, ((detect(image), objects) for image, objects in sample))


def read_aligned_results(path: PathLike, dataset: Dataset) -> tuple[DetectionResults, Dataset]:
    """Read the result file `path`, and map the labels in `dataset` to its class indices.

    Returns:
        The detections, and the labels, whose notes include those on the result file.

    Raises:
        PraeError: The file is invalid or does not match the labels.
    """
    results = read_results(path, dataset)
    if dataset.is_class_order_assumed:
        samples = sample_evenly(dataset).samples
        checked = check_class_order(
            dataset, ((results.get_detections(s.id), s.ground_truth) for s in samples)
        )
        dataset = replace(checked, category_ids=dataset.category_ids)  # Those of the file.
    return results, replace(dataset, notes=(*dataset.notes, *results.notes))


def check_class_order(
    dataset: Dataset, image_pairs: Iterable[tuple[Detections, GroundTruth]]
) -> Dataset:
    """Reorder the classes of `dataset` to agree with the detections in `image_pairs`.

    Raises:
        PraeError: The detections contradict the order, but do not determine another.
    """
    matches: Counter[tuple[int, int]] = Counter()  # By the label's class and the detection's.
    for detections, objects in image_pairs:
        confident = np.flatnonzero(detections.scores > _MIN_SCORE)[:_BOXES_PER_IMAGE]
        is_match = (
            compute_iou(detections.boxes[confident], objects.boxes) > _MIN_IOU
        ) & ~objects.crowd
        image_matches: Counter[tuple[int, int]] = Counter()
        for column in np.flatnonzero(is_match.any(axis=0)):
            best = confident[is_match[:, column].argmax()]
            image_matches[int(objects.classes[column]), int(detections.classes[best])] += 1
        for (label, detected), count in image_matches.items():
            limit = count if label == detected else _MAX_MISMATCHES_PER_IMAGE
            matches[label, detected] += min(count, limit)

    label_counts, detection_counts = Counter[int](), Counter[int]()
    for (label, detected), count in matches.items():
        label_counts[label] += count
        detection_counts[detected] += count
    class_map = {
        label: detected
        for (label, detected), count in matches.items()
        if count
        >= max(_MIN_MATCHES, _MIN_FRACTION * max(label_counts[label], detection_counts[detected]))
    }
    agreeing = sum(matches[label, label] for label in label_counts)
    is_mostly_mismatched = matches.total() >= 4 * _MIN_MATCHES and 2 * agreeing < matches.total()
    if not is_mostly_mismatched and all(label == detected for label, detected in class_map.items()):
        return dataset

    count = len(dataset.category_ids)
    names = dataset.names or tuple(map(str, range(count)))
    reassignments = [
        f"{class_index} is {names[label]}"
        for label, class_index in sorted(class_map.items())
        if label != class_index
    ]
    unmapped = [label for label in range(count) if label not in class_map]
    used = {label for sample in dataset.samples for label in sample.ground_truth.classes.tolist()}
    if not reassignments or (len(unmapped) > 1 and used.intersection(unmapped)):
        detail = f" (class {format_truncated_list(reassignments)})" if reassignments else ""
        raise PraeError(
            f"the detections contradict the assumed class order of {dataset.source}{detail}; "
            "give both sides class names, as with `prae-deploy append --names FILE`"
        )
    class_map |= zip(unmapped, sorted(set(range(count)) - set(class_map.values())), strict=True)
    order = np.array([class_map[label] for label in range(count)])
    return replace(
        dataset.remap_classes(order),
        names=tuple(names[label] for label in order.argsort()),
        category_ids=tuple(dataset.category_ids[label] for label in order.argsort()),
        notes=(
            *dataset.notes,
            f"The detections show that their class {format_truncated_list(reassignments, 10)}.",
        ),
    )
