"""Detection over many sources, where a failing source or output does not affect the others."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched
from pathlib import Path

import numpy as np

from ...data.detections import Detections
from ...data.images import Image, read_image
from ...data.labelled_images import ProgressTracker, skip_progress
from ...data.video import VideoReader
from ...errors import PraeError
from .model import DetectionModel
from .sources import Sources
from .writers import DetectionResult, Writer

type Reporter = Callable[[str | Exception], None]


class DetectionJob:
    """One run of `model` over `sources`.

    Args:
        model: The detector and the options of its calls.
        sources: The images and videos to process.
        writers: The outputs. Each receives every result.
        report: Receives a summary line for each source, and each error.
        track: Wraps an iterable in a progress bar.
        frame_stride: The minimum difference between the indices of two processed video frames.
    """

    def __init__(
        self,
        model: DetectionModel,
        sources: Sources,
        writers: Sequence[Writer],
        report: Reporter,
        track: ProgressTracker = skip_progress,
        frame_stride: int = 1,
    ) -> None:
        self._model, self._detector = model, model.detector
        self._sources, self._writers = sources, writers
        self._report, self._track, self._frame_stride = report, track, frame_stride
        self.source_error_count = self.write_error_count = 0
        self.truncation_counts: Counter[str] = Counter()
        """For each limit's option name, the number of images and frames that lost boxes to it."""

    def process_sources(self) -> None:
        """Process every source, and count the errors.

        A video may be endless, so in a job with videos an interruption commits the results so far.
        """
        interruption = None
        with ExitStack() as stack:
            for writer in self._writers:
                stack.enter_context(self._open_writer(writer))
            try:
                self._detect_sources()
            except (KeyboardInterrupt, SystemExit) as error:
                if not self._sources.videos:
                    raise
                interruption = error
        if interruption:
            raise interruption

    @contextmanager
    def _open_writer(self, writer: Writer) -> Iterator[None]:
        """Report a failure to commit, so that it does not roll back the other writers."""
        with ExitStack() as stack:
            stack.enter_context(writer.open_outputs())
            yield
            with self._report_write_errors():
                stack.close()

    @contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (PraeError, OSError) as error:
            self.write_error_count += 1
            self._report(error)

    def _have_all_writers_failed(self) -> bool:
        return bool(self._writers) and all(writer.has_failed for writer in self._writers)

    def _detect_sources(self) -> None:
        batches = list(batched(self._sources.images, self._detector.batch_size))
        for paths in self._track(batches, "Detecting"):
            if self._have_all_writers_failed():
                return
            self._detect_images(paths)
        for source in self._sources.videos:
            if self._have_all_writers_failed():
                return
            self._detect_video(source)

    def _iter_detections(self, images: Iterable[Image]) -> Iterator[tuple[Detections, list[str]]]:
        detector, score_threshold, iou_threshold, classes = self._model
        for detections, limits in detector.iter_detections(images, score_threshold, iou_threshold):
            yield (
                detections[np.isin(detections.classes, classes)] if classes else detections,
                limits,
            )

    def _detect_images(self, paths: Sequence[Path]) -> None:
        images = {}
        for path in paths:
            try:
                images[path] = self._detector.check_image(read_image(path), path)
            except PraeError as error:
                self._record_source_error(path, error)
        results = self._iter_detections(images.values())
        for path, (detections, limits) in zip(images, results, strict=True):
            self._write_result(DetectionResult(path, detections, images[path], limits))
            self._report(f"{path}: {_summarize_detections(detections)}")

    def _detect_video(self, source: str) -> None:
        frame_count = detection_count = dropped_count = next_number = 0
        try:
            with VideoReader(source) as video:
                frame_rate = video.frame_rate / self._frame_stride
                for frame in self._track(video, video.name):
                    if frame.number < next_number:
                        continue
                    next_number = frame.number + self._frame_stride
                    image = self._detector.check_image(frame.image, video.name)
                    ((detections, limits),) = self._iter_detections([image])
                    self._write_result(
                        DetectionResult(source, detections, image, limits, frame, frame_rate)
                    )
                    frame_count += 1
                    detection_count += len(detections)
                    dropped_count = frame.dropped
                    if self._have_all_writers_failed():
                        break
        except PraeError as error:
            self._record_source_error(source, error)
        finally:
            for writer in self._writers:
                with self._report_write_errors():
                    writer.finish_video()
            if frame_count:
                dropped_note = f", {dropped_count:,} stale frames dropped" * video.is_live
                self._report(
                    f"{video.name}: {frame_count:,} frames, "
                    f"{detection_count:,} detections{dropped_note}"
                )

    def _write_result(self, result: DetectionResult) -> None:
        self.truncation_counts.update(result.limits)
        for writer in self._writers:
            if not writer.has_failed:
                with self._report_write_errors():
                    writer.write_result(result)

    def _record_source_error(self, source: Path | str, error: PraeError) -> None:
        self.source_error_count += 1
        self._write_result(DetectionResult(source, error))
        self._report(error)


def _summarize_detections(detections: Detections) -> str:
    prefix = "" if detections.names else "of class "
    counts = Counter(detections.class_names).most_common()
    return ", ".join(f"{count} {prefix}{name}" for name, count in counts) or "nothing"
