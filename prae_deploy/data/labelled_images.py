"""One pass over labelled images, which records and skips unreadable ones."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from ..errors import PraeError
from .dataset import Dataset, GroundTruth, Sample
from .documents import wrap_parse_errors
from .images import Image, read_image


class ProgressTracker(Protocol):
    """Wraps `items` in a progress bar labelled `description`."""

    def __call__[T](self, items: Iterable[T], description: str, /) -> Iterable[T]: ...


def skip_progress[T](items: Iterable[T], description: str) -> Iterable[T]:
    """A `ProgressTracker` without a progress bar."""
    return items


class LabelledImages:
    """Iterates once over `dataset`, and appends to `failures` for each skipped image."""

    def __init__(self, dataset: Dataset, track: ProgressTracker = skip_progress) -> None:
        self.dataset, self.track_progress, self.notes = dataset, track, list(dataset.notes)
        self.failures = list(dataset.missing_images)
        """An error message for each skipped image."""

    def iter_images(self) -> Iterator[tuple[Image, GroundTruth]]:
        """Yield each readable image with its objects. Raises PraeError if there is none."""
        samples = self.dataset.samples
        if not any(sample.path.is_file() for sample in samples):
            raise PraeError(
                f"none of the images of {self.dataset.source} exists, such as {samples[0].path}; "
                "give their directory with --images"
            )
        return self._read_all(_load_sample)

    def iter_labels(self) -> Iterator[tuple[Sample, GroundTruth]]:
        """Like `iter_images`, but an image is decoded only if its labels are normalized."""
        return self._read_all(
            lambda sample: (
                sample,
                _load_sample(sample)[1] if sample.is_normalized else sample.ground_truth,
            )
        )

    def _read_all[T](self, read: Callable[[Sample], T]) -> Iterator[T]:
        for sample in self.track_progress(self.dataset.samples, "Labelled images"):
            try:
                item = read(sample)
            except PraeError as error:
                self.failures.append(str(error))
            else:
                yield item
        if len(self.failures) == len(self.dataset.samples) + len(self.dataset.missing_images):
            raise PraeError(f"no image could be used: {self.failures[-1]}")


def _load_sample(sample: Sample) -> tuple[Image, GroundTruth]:
    with wrap_parse_errors(repr(str(sample.path))):  # Labels may hold a path that no file can have.
        if b"\0" in os.fsencode(sample.path):
            raise ValueError("the path contains a null byte")
    image = read_image(sample.path)
    return image, sample.get_ground_truth((image.shape[0], image.shape[1]))
