"""The torchvision baseline: select candidates, decode only those, and call `batched_nms`."""

from collections.abc import Sequence

from ..data.detections import Array, Detections
from ..errors import import_optional
from ..graph.boxes import decode_corners
from ..spec.head import ABSENT, BoxCoding, Field, Head, Level
from ..spec.settings import Settings


def get_nms_threshold(settings: Settings) -> float:
    """Return YOLOv5's IoU threshold: for validation if `multi_label`, else for deployment."""
    return 0.65 if settings.multi_label else 0.45


class TorchPipeline:
    """NMS on torch head tensors, on their device, with CP-Cluster's candidate selection.

    Raises:
        MissingExtraError: torch or torchvision is not installed.
    """

    def __init__(self, head: Head, settings: Settings) -> None:
        self.nms = import_optional("torchvision", "the comparison with NMS").ops.batched_nms
        self._torch = import_optional("torch", "the comparison with NMS")
        self.head, self.settings = head, settings
        self._threshold = min(
            [settings.candidate_threshold, *dict(settings.class_thresholds).values()]
        )
        threshold = self._torch.tensor(self._threshold)
        self._raw_threshold = float(threshold.logit() if head.logits else threshold)

    def __call__(self, tensors: Sequence[Array]) -> list[Detections]:
        """Return each image's detections in network pixels, from a batch of head `tensors`."""
        results = []
        for image in range(len(tensors[0])):
            boxes, scores, classes = self.select_candidates([tensor[image] for tensor in tensors])
            groups = classes * 0 if self.settings.class_agnostic else classes
            kept = self.nms(boxes, scores, groups, get_nms_threshold(self.settings))
            kept = kept[: self.settings.max_detections]
            results.append(Detections(boxes[kept], scores[kept], classes[kept]))
        return results

    def select_candidates(self, tensors: Sequence[Array]) -> tuple[Array, Array, Array]:
        """Return the boxes, scores and classes that enter NMS, from one image's `tensors`."""
        levels = [self._select_level(level, tensors) for level in self.head.levels]
        joined = map(self._torch.cat, zip(*levels, strict=True))
        boxes, scores, classes = joined if len(levels) > 1 else levels[0]
        if len(scores) > self.settings.max_candidates:
            scores, best = scores.topk(self.settings.max_candidates, sorted=False)
            boxes, classes = boxes[best], classes[best]
        return boxes, scores, classes

    def _select_level(self, level: Level, tensors: Sequence[Array]) -> tuple[Array, Array, Array]:
        head, threshold = self.head, self._threshold

        def slice_channels(field: Field, width: int) -> Array:
            """Return a view of shape [anchors, width]."""
            tensor = tensors[field.tensor]
            rows = (
                tensor.flatten(0, -2) if head.channels_last[field.tensor] else tensor.flatten(1).T
            )
            return rows[:, field.channel : field.channel + width]

        def activate_scores(raw: Array) -> Array:
            return raw.sigmoid() if head.logits else raw

        raw = slice_channels(level.scores, head.num_classes)
        has_objectness = level.objectness != ABSENT
        score_upper_bound = (
            slice_channels(level.objectness, 1)[:, 0] if has_objectness else raw.amax(1)
        )
        anchors = (score_upper_bound > self._raw_threshold).nonzero()[:, 0]
        scores = activate_scores(raw[anchors])
        if has_objectness:
            scores = scores * activate_scores(score_upper_bound[anchors])[:, None]
        if self.settings.multi_label:
            rows, classes = (scores > threshold).nonzero(as_tuple=True)
            anchors, scores = anchors[rows], scores[rows, classes]
        else:
            scores, classes = scores.max(1)
            if has_objectness:
                rows = (scores > threshold).nonzero()[:, 0]
                anchors, scores, classes = anchors[rows], scores[rows], classes[rows]

        if head.per_class_boxes:
            boxes = slice_channels(level.boxes, 4 * head.num_classes).unflatten(1, (-1, 4))[
                anchors, classes
            ]
        else:
            boxes = slice_channels(level.boxes, 4 * head.bins)[anchors]
        grid = tensors[level.boxes.tensor]
        columns = grid.shape[-2 if head.channels_last[level.boxes.tensor] else -1]
        return self._decode_boxes(boxes.float(), level, anchors, columns), scores.float(), classes

    def _decode_boxes(self, raw: Array, level: Level, anchors: Array, columns: int) -> Array:
        torch, coding = self._torch, self.head.box_coding
        if coding in (BoxCoding.XYXY, BoxCoding.YXYX):
            return raw if coding == BoxCoding.XYXY else raw[:, [1, 0, 3, 2]]
        if (bins := self.head.bins) > 1:
            raw = raw.unflatten(1, (4, bins)).softmax(2) @ torch.arange(bins).to(raw)
        grid: tuple[Array, ...] = ()
        if coding.is_grid_based:
            cell = torch.stack([anchors % columns, anchors // columns], 1)
            grid = cell, level.stride, raw.new_tensor(level.anchor)
        return torch.cat(decode_corners(torch, self.head, raw[:, :2], raw[:, 2:], *grid), 1)


def copy_to_host(results: Sequence[Detections]) -> list[Detections]:
    """Return `results` with their torch tensors converted to NumPy arrays."""
    parts = ((detections.boxes, detections.scores, detections.classes) for detections in results)
    return [Detections(*(tensor.cpu().numpy() for tensor in tensors)) for tensors in parts]
