"""The outputs of `detect`. Each writer validates its paths on construction, before inference."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...data.dataset import Dataset
from ...data.detections import Detections
from ...data.files import (
    ANY_FILE,
    DRAWN_IMAGE,
    REPORT,
    RESULTS,
    check_output,
    is_stream,
    open_json_list,
    write_atomic,
)
from ...data.formats.results import to_coco_rows
from ...data.images import Image, write_image
from ...data.video import Frame
from ...data.video_sources import redact_source
from ...errors import PraeError
from ...runtime.drawing import draw_detections
from ...spec.metadata import ModelMetadata
from .yolo_labels import format_labels

if TYPE_CHECKING:
    from ...data.video_encoder import VideoEncoder

# COCO's 80 category ids: 1 to 90, with these unused.
_COCO_IDS = sorted({*range(1, 91)} - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


class DetectionResult(NamedTuple):
    """The detections of one image or video frame, or the error of its source."""

    source: Path | str
    """An image's path, or a video as it was named."""
    detections: Detections | PraeError
    image: Image | None = None
    """None if `detections` is an error."""
    limits: Sequence[str] = ()
    """The names of the options whose limits truncated confident detections."""
    frame: Frame | None = None
    frame_rate: float = 0.0


class Writer:
    """An output. `write_result` and `finish_video` are valid only inside `open_outputs`."""

    paths: Sequence[Path]
    has_failed = False
    """Whether the file in progress was discarded after an error. If so, skip `write_result`."""

    @contextmanager
    def open_outputs(self) -> Iterator[None]:
        """Commit the output if the block succeeds, and discard it otherwise."""
        with ExitStack() as self._open_files:
            yield

    def write_result(self, result: DetectionResult) -> None:
        """Add `result` to the output, or raise PraeError or OSError if it cannot be written."""
        raise NotImplementedError

    def finish_video(self) -> None:
        """Called after the last result of each video."""

    @contextmanager
    def _discard_on_error(self) -> Iterator[None]:
        """Pass an error to the open files' context managers, which delete their partial output."""
        try:
            yield
        except Exception:
            self.has_failed = True
            with self._open_files:
                raise


class _NoResultsError(Exception):
    """Rolls back an output that has no successful result."""


class JsonWriter(Writer):
    """A JSON list with an entry for each image or frame, written incrementally.

    Args:
        path: The output file.
        inputs: Paths that the output must not replace.
        created_directories: Directories that other writers create, and so need not exist yet.
    """

    file_type = REPORT

    def __init__(
        self, path: Path, inputs: Sequence[Path], created_directories: Sequence[Path | None]
    ) -> None:
        self.paths = [
            check_output(
                path, self.file_type, inputs, creates_directories=path.parent in created_directories
            )
        ]

    @contextmanager
    def open_outputs(self) -> Iterator[None]:
        """An existing file is kept if no image or frame could be processed."""
        (path,), self._has_results = self.paths, False
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(_NoResultsError), super().open_outputs():
            self._append_entry = self._open_files.enter_context(
                open_json_list(path, self.file_type)
            )
            yield
            if not self._has_results and not is_stream(path) and path.exists():
                raise _NoResultsError

    def write_result(self, result: DetectionResult) -> None:
        self._has_results |= not isinstance(result.detections, PraeError)
        with self._discard_on_error():
            for entry in self._make_entries(result):
                self._append_entry(entry)

    def _make_entries(self, result: DetectionResult) -> list[dict[str, object]]:
        entry: dict[str, object] = {"image": redact_source(result.source)}
        if isinstance(detections := result.detections, PraeError):
            return [entry | {"error": str(detections)}]
        if result.frame:
            entry |= {"frame": result.frame.number, "time": round(result.frame.time, 6)}
        if result.limits:
            entry["truncated"] = list(result.limits)
        columns = {"box": detections.boxes, "score": detections.scores, "class": detections.classes}
        lists = {key: column.tolist() for key, column in columns.items()} | {
            "name": detections.class_names
        }
        optional_columns = {
            "oriented_box": detections.oriented_boxes,
            "index": detections.indices,
            "keypoints": detections.keypoints,
        }
        for key, column in optional_columns.items():
            lists |= {} if column is None else {key: column.tolist()}
        if detections.lazy_masks is not None:
            lists["mask"] = [_encode_mask(detections, index) for index in range(len(detections))]
        rows = zip(*lists.values(), strict=True)
        return [entry | {"detections": [dict(zip(lists, row, strict=True)) for row in rows]}]


class CocoWriter(JsonWriter):
    """A COCO result file. Call `assign_ids` before `write_result`."""

    file_type = RESULTS

    def assign_ids(
        self, metadata: ModelMetadata, images: Sequence[Path], labels: Dataset | None
    ) -> None:
        """Choose the image and category ids.

        Args:
            metadata: The model's metadata.
            images: The images of the job.
            labels: Supplies the ids; its classes are in the model's order, and its samples are
                among `images`. If None, the ids derive from the file names and the class indices.

        Raises:
            PraeError: Two images have the same id.
        """
        if labels:
            self._category_ids: Sequence[int | str | None] = labels.category_ids
            self._image_ids = {sample.path: sample.id for sample in labels.samples}
        else:
            is_coco = (
                metadata.names[::79] == ("person", "toothbrush") and metadata.num_classes == 80
            )
            self._category_ids = _COCO_IDS if is_coco else range(metadata.num_classes)
            self._image_ids = {
                path: int(path.stem) if path.stem.isdecimal() else path.stem for path in images
            }
        paths_by_id: dict[int | str, Path] = {}
        for path, image_id in self._image_ids.items():
            if (first := paths_by_id.setdefault(image_id, path)) != path:
                raise PraeError(f"{first} and {path} would both be image {image_id}; use --json")

    def _make_entries(self, result: DetectionResult) -> list[dict[str, object]]:
        image_id = self._image_ids.get(Path(result.source))
        if isinstance(detections := result.detections, PraeError) or image_id is None:
            return []
        rows = to_coco_rows(image_id, detections, self._category_ids)
        for index, row in enumerate(rows):
            if detections.lazy_masks is not None:
                row["segmentation"] = _encode_mask(detections, index)
            if detections.keypoints is not None:
                row["keypoints"] = [
                    value
                    for point in detections.keypoints[index].tolist()
                    for value in [*point, 1][:3]
                ]
        return [row for row in rows if row["category_id"] is not None]


class YoloLabelWriter(Writer):
    """A new YOLO label file for each image. The arguments are those of `map_output_paths`."""

    def __init__(
        self, output_directory: Path, images: Sequence[Path], roots: Sequence[Path]
    ) -> None:
        self._targets = {
            image_path: output_path.with_suffix(".txt")
            for image_path, output_path in map_output_paths(output_directory, images, roots).items()
        }
        self.paths = list(self._targets.values())
        for path in self.paths:
            # A label file has no marker that distinguishes it from a manual annotation.
            if check_output(path, ANY_FILE, creates_directories=True).exists():
                raise PraeError(
                    f"{path} exists, and labels are never replaced; choose a new --labels directory"
                )

    def write_result(self, result: DetectionResult) -> None:
        if isinstance(result.detections, PraeError) or result.image is None or result.frame:
            return
        text = format_labels(result.detections, result.image.shape[:2])
        (path := self._targets[Path(result.source)]).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, ANY_FILE, text.encode())


class DrawingWriter(Writer):
    """An annotated image for each image, and an annotated MP4 file for each video."""

    def __init__(
        self,
        output_directory: Path,
        images: Sequence[Path],
        roots: Sequence[Path],
        videos: Sequence[str],
    ) -> None:
        files = [Path(source) for source in videos if os.path.isfile(source)]  # noqa: PTH113
        output_paths = map_output_paths(output_directory, [*images, *files], roots)
        self._targets: dict[Path | str, Path] = {path: output_paths[path] for path in images}
        mp4_counts = Counter(output_paths[path].with_suffix(".mp4") for path in files)
        for number, source in enumerate(videos, 1):
            if (path := output_paths.get(Path(source))) is None:
                name = re.sub(r"\W+", "_", redact_source(source)).strip("_")
                path = output_directory / f"{name}{f'_{number}' * (len(videos) > 1)}.mp4"
            elif path.suffix != ".mp4" and mp4_counts[path.with_suffix(".mp4")] > 1:
                path = path.with_name(f"{path.name}.mp4")
            self._targets[source] = path.with_suffix(".mp4")
        self.paths = list(self._targets.values())
        input_paths = {path.resolve() for path in output_paths}
        for path in self.paths:
            if path.resolve() in input_paths:
                raise PraeError(f"--draw {output_directory} would replace the input {path}")
            if not path.is_dir():
                check_output(path, DRAWN_IMAGE, creates_directories=True)
        self._reserved_paths = input_paths | {path.resolve() for path in self.paths}
        self._encoder: VideoEncoder | None = None

    def write_result(self, result: DetectionResult) -> None:
        if isinstance(result.detections, PraeError) or result.image is None:
            return
        target = self._targets[result.source]
        drawn_image = draw_detections(result.image, result.detections)
        if result.frame:
            with self._discard_on_error():
                self._write_frame(target, drawn_image, result.frame.time, result.frame_rate)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            write_image(target, drawn_image, self._reserved_paths)

    def _write_frame(self, target: Path, drawn_image: Image, seconds: float, rate: float) -> None:
        if self._encoder is None:
            from ...data.video_encoder import open_video_encoder

            target.parent.mkdir(parents=True, exist_ok=True)
            size = drawn_image.shape[0], drawn_image.shape[1]
            self._encoder = self._open_files.enter_context(open_video_encoder(target, rate, size))
        self._encoder.write_frame(drawn_image, seconds)

    def finish_video(self) -> None:
        self._encoder, self.has_failed = None, False
        self._open_files.close()


def map_output_paths(
    output_directory: Path, paths: Sequence[Path], roots: Sequence[Path]
) -> dict[Path, Path]:
    """Map each of `paths` into `output_directory`, relative to the common parent of `roots`.

    Raises:
        PraeError: `output_directory` is a file.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise PraeError(f"{output_directory} is a file; expected a directory")

    def make_absolute(path: Path) -> Path:
        return Path(os.path.normpath(path.absolute()))

    root_directories = [make_absolute(path if path.is_dir() else path.parent) for path in roots]
    common_root = os.path.commonpath(root_directories) if root_directories else ""
    return {path: output_directory / make_absolute(path).relative_to(common_root) for path in paths}


def check_distinct_outputs(writers: Sequence[Writer]) -> None:
    """Raise PraeError if two outputs of `writers` resolve to the same path."""
    seen = set()
    for path in (path for writer in writers for path in writer.paths):
        if path.resolve() in seen:
            raise PraeError(f"{path} is the path of two outputs; rename one")
        seen.add(path.resolve())


def _encode_mask(detections: Detections, row: int) -> dict[str, object]:
    assert detections.lazy_masks
    rle = detections.lazy_masks.encode_rle(row)
    return {"size": list(rle["size"]), "counts": rle["counts"].decode()}
