"""Running a tiled model on arrays. `graph/passes/tiles.py` builds the same steps as nodes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..data.detections import Detections
from ..data.images import Image
from ..head_analysis.loader import LoadedModel, remove_input_conversion
from ..spec.letterbox import LetterboxTransform
from ..spec.postprocess import PostprocessSpec
from ..spec.settings import OutputOptions, RuntimeOptions
from ..spec.tiles import MAX_TILED_ROWS
from .arrays.cluster import run_cluster_node
from .backends.onnxruntime import Session
from .pipeline import NetworkOutputs


@dataclass(frozen=True)
class FrameOutputs(NetworkOutputs):
    """The candidates of all views of one frame, in its pixels.

    `tensors` has a row for each candidate, view by view. `is_best` marks its anchor's best class.
    """

    def _run_cluster_node(self, spec: PostprocessSpec, index: int) -> Detections:
        node, scores = spec.frame_node, self.tensors["scores"]
        classes, per_class = self.tensors["classes"], node.class_thresholds
        threshold = (
            node.settings.candidate_threshold if per_class is None else per_class[0, classes]
        )
        passes = scores > np.float32(threshold)
        rows = np.flatnonzero(passes & (spec.settings.multi_label | self.tensors["is_best"]))
        selected = rows[np.argsort(-scores[rows], kind="stable")[: node.settings.max_candidates]]
        one_hot = np.zeros((len(selected), node.head.num_classes), np.float32)
        one_hot[np.arange(len(selected)), classes[selected]] = scores[selected]
        boxes = self.tensors["extras" if node.head.is_oriented else "boxes"]
        head = boxes[selected], one_hot, self.tensors["extras"][selected]
        tensors = [tensor[None] for tensor in head[: len(node.head.channels_last)]]
        return replace(run_cluster_node(tensors, node), candidates=len(rows))


class ViewRunner:
    """Runs the network of a tiled model on one view at a time, and keeps only the candidates.

    Args:
        model: A fused model with tiles. Its network is mutated.
        runtime: Where the network runs.
    """

    def __init__(self, model: LoadedModel, runtime: RuntimeOptions) -> None:
        self._model = remove_input_conversion(model)
        metadata = replace(self._model.metadata, outputs=OutputOptions())
        self._session = Session(self._model.network, runtime, metadata)

    def run_views(self, image: Image, spec: PostprocessSpec) -> NetworkOutputs:
        """Return the candidates of `spec`, which also serve any higher threshold."""
        metadata, tiles, (height, width) = self._model.metadata, spec.tiles, image.shape[:2]
        assert tiles
        node = spec.view_node
        settings = replace(
            node.settings, max_candidates=MAX_TILED_ROWS, max_detections=MAX_TILED_ROWS
        )
        node = replace(node, settings=settings)
        frame_size, views = np.array([height, width], float), []
        for index in np.arange(tiles.count_frame_views(image.shape), dtype=float):
            pixels, transform = image, metadata.get_transform(image.shape)
            if index:
                top, left = tiles.locate_tiles(frame_size, index[None]).astype(int)
                pixels = image[top : top + tiles.size[0], left : left + tiles.size[1]]
                size = pixels.shape[0], pixels.shape[1]
                transform = LetterboxTransform(size, size, (0, 0), tiles.size)
            tensors = self._session.run_images([pixels], [transform])
            rows = run_cluster_node(
                [tensors[x.name or ""] for x in self._model.heads[0].tensors], node
            )
            extras = rows.oriented_boxes if metadata.is_oriented else rows.extras
            extras = np.empty((len(rows), 0)) if extras is None else extras
            boxes, extras, is_whole = tiles.map_candidates(
                frame_size, index[None], rows.boxes, extras, metadata.transform_extras
            )
            columns = {
                "boxes": boxes.astype(np.float32),
                "scores": rows.scores,
                "classes": rows.classes,
                "extras": extras.astype(np.float32),
                "is_best": _mask_first_occurrences(np.asarray(rows.indices)),
            }
            views.append({name: column[is_whole] for name, column in columns.items()})
        joined = {name: np.concatenate([view[name] for view in views]) for name in views[0]}
        size = height, width
        return FrameOutputs(self._model, joined, LetterboxTransform(size, size, (0, 0), size))


def _mask_first_occurrences(values: NDArray[np.int32]) -> NDArray[np.bool_]:
    mask = np.zeros(len(values), bool)
    mask[np.unique(values, return_index=True)[1]] = True
    return mask
