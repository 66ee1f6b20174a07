"""Published detectors, decoded in plain NumPy as their own projects describe it.

Each decoder yields boxes [N,4], scores [N,C] and optional keypoints [N,P,2], in input pixels.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
import onnxruntime
from scipy.special import expit, softmax

from tests.head_analysis.graphs import ANCHORS

FACE_ANCHORS = 4, 5, 8, 10, 13, 16, 23, 29, 43, 55, 73, 105, 146, 217, 231, 300, 335, 433
FASTEST_ANCHORS = (
    12.64,
    19.39,
    37.88,
    51.48,
    55.71,
    138.31,
    126.91,
    78.23,
    131.57,
    214.55,
    279.92,
    258.87,
)
PRIORS = (10, 16, 24), (32, 48), (64, 96), (128, 192, 256)
IMAGENET = np.array([123.675, 116.28, 103.53]), np.array([58.395, 57.12, 57.375])


def make_cells(rows, columns=None):
    return np.indices((rows, columns or rows)).reshape(2, -1)[::-1].T


def to_corners(center, size):
    return np.hstack([center - size / 2, center + size / 2])


def offset_sides(point, sides):
    return np.hstack([point - sides[:, :2], point + sides[:, 2:]])


def concat_levels(levels):
    return [np.concatenate(parts) for parts in zip(*levels, strict=True)]


def compute_expectation(sides):
    return softmax(sides.reshape(len(sides), 4, -1), axis=2) @ np.arange(sides.shape[1] // 4)


def select_by_shape(outputs, *shape):
    return [array[0] for array in outputs.values() if array.shape[1:] == shape]


def decode_nanodet(outputs):
    for stride in 8, 16, 32:
        grid = make_cells(320 // stride)
        (scores,), (sides,) = (select_by_shape(outputs, len(grid), width) for width in (80, 32))
        yield offset_sides(grid + 0.5, compute_expectation(sides)) * stride, scores


def decode_scrfd(outputs):
    for stride in 8, 16, 32:
        grid = make_cells(640 // stride).repeat(2, axis=0)
        (scores,), (sides,), (points,) = (
            select_by_shape(outputs, len(grid), n) for n in (1, 4, 10)
        )
        yield (
            offset_sides(grid, sides) * stride,
            scores,
            (points.reshape(-1, 5, 2) + grid[:, None]) * stride,
        )


def decode_yunet(outputs):
    for stride in 8, 16, 32:
        grid = make_cells(640 // stride)
        label, objectness_score, box, points = (
            outputs[f"{x}_{stride}"][0] for x in ("cls", "obj", "bbox", "kps")
        )
        boxes = to_corners(box[:, :2] + grid, np.exp(box[:, 2:])) * stride
        yield (
            boxes,
            np.sqrt(label * objectness_score),
            (points.reshape(-1, 5, 2) + grid[:, None]) * stride,
        )


def decode_anchor_boxes(activated, side, stride, anchor):
    return to_corners(
        (2 * activated[:, :2] - 0.5 + make_cells(side)) * stride,
        4 * activated[:, 2:4] ** 2 * anchor,
    )


def decode_v5lite(outputs):
    ((rows,),) = outputs.values()
    for stride, anchor in zip(np.repeat([8, 16, 32], 3), np.reshape(ANCHORS, (9, 2)), strict=True):
        level, rows = np.split(rows, [(320 // stride) ** 2])
        yield (
            decode_anchor_boxes(level, 320 // stride, stride, anchor),
            level[:, 4:5] * level[:, 5:],
        )


def decode_yolov5_face(outputs):
    for stride, anchors in zip((8, 16, 32), np.reshape(FACE_ANCHORS, (3, 3, 2)), strict=True):
        side = 640 // stride
        for plane, anchor in zip(
            *select_by_shape(outputs, 3, side, side, 16), anchors, strict=True
        ):
            raw = plane.reshape(-1, 16)
            points = raw[:, 5:15].reshape(-1, 5, 2) * anchor + make_cells(side)[:, None] * stride
            scores = expit(raw[:, 4:5]) * expit(raw[:, 15:])
            yield decode_anchor_boxes(expit(raw), side, stride, anchor), scores, points


def decode_fastest(outputs):
    for stride, anchors in zip((16, 32), np.reshape(FASTEST_ANCHORS, (2, 3, 2)), strict=True):
        side = 352 // stride
        rows = select_by_shape(outputs, side, side, 95)[0].reshape(-1, 95)
        for n, anchor in enumerate(anchors):
            yield (
                decode_anchor_boxes(rows[:, 4 * n :], side, stride, anchor),
                rows[:, 12 + n, None] * rows[:, 15:],
            )


def decode_ultraface(outputs):
    yield outputs["boxes"][0] * [320, 240, 320, 240], outputs["scores"][0, :, 1:]


def decode_ultraface_raw(outputs):
    priors = [
        [*(cell + 0.5) / grid[::-1] * (320, 240), side, side]
        for grid, sides in zip(((30, 40), (15, 20), (8, 10), (4, 5)), PRIORS, strict=True)
        for cell in make_cells(*grid)
        for side in sides
    ]
    (center, size), deltas = np.hsplit(np.array(priors), 2), outputs["boxes"][0]
    boxes = to_corners(center + 0.1 * deltas[:, :2] * size, size * np.exp(0.2 * deltas[:, 2:]))
    yield boxes, outputs["scores"][0, :, 1:]


def make_row_decoder(boxes, score, label):
    """For a model that ends in detections, by the columns of its first output."""

    def decode(outputs):
        first = next(iter(outputs.values()))
        rows = first.reshape(-1, first.shape[-1])
        yield rows[:, boxes : boxes + 4], (rows[:, label, None] == range(80)) * rows[:, score, None]

    return decode


def decode_blazeface(outputs):
    centers = np.concatenate(
        [
            (make_cells(128 // stride).repeat(n, axis=0) + 0.5) * stride
            for stride, n in [(8, 2), (16, 6)]
        ]
    )
    rows = outputs["regressors"][0]
    points = rows[:, 4:].reshape(-1, 6, 2) + centers[:, None]
    yield (
        to_corners(centers + rows[:, :2], rows[:, 2:4]),
        expit(outputs["classificators"][0]),
        points,
    )


def decode_deim(outputs):
    """With an `orig_target_sizes` of 1, the boxes are fractions."""
    labels, boxes, scores = (outputs[name][0] for name in ("labels", "boxes", "scores"))
    yield boxes * 320, (labels[:, None] == range(80)) * scores[:, None]


def decode_deim_wholebody(outputs):
    for boxes, scores in make_row_decoder(1, 5, 0)(outputs):
        yield boxes * 320, scores


def decode_raw_yolo11(outputs):
    for stride in 8, 16, 32:
        side = 640 // stride
        sides, scores = (
            select_by_shape(outputs, n, side, side)[0].reshape(n, -1).T for n in (64, 80)
        )
        scores = expit(scores) if scores.min() < -1 else scores
        yield offset_sides(make_cells(side) + 0.5, compute_expectation(sides)) * stride, scores


def decode_raw_yolov5(outputs):
    for stride, anchors in zip((8, 16, 32), np.reshape(ANCHORS, (3, 3, 2)), strict=True):
        side = 640 // stride
        planes = select_by_shape(outputs, 255, side, side)[0].reshape(3, 85, -1).swapaxes(1, 2)
        for rows, anchor in zip(
            expit(planes) if planes.min() < -1 else planes, anchors, strict=True
        ):
            yield decode_anchor_boxes(rows, side, stride, anchor), rows[:, 4:5] * rows[:, 5:]


class ReferenceDecoder(NamedTuple):
    decode: Any
    order: str = "rgb"
    mean: Any = 0
    std: Any = 255
    anchors: Any = None

    def detect_image(self, session: onnxruntime.InferenceSession, image):
        """`image` has the network's size, so the kind of resizing does not matter."""
        pixels = ((image[..., ::-1] if self.order == "rgb" else image) * 1.0 - self.mean) / self.std
        image_input, *others = sorted(session.get_inputs(), key=lambda value: -len(value.shape))
        pixels = pixels if image_input.shape[3] == 3 else pixels.transpose(2, 0, 1)
        feeds = {x.name: np.ones((1, 2), "i8" if "int64" in x.type else "f") for x in others}
        feeds[image_input.name] = pixels[None].astype("f")
        names = [value.name for value in session.get_outputs()]
        boxes, scores, *points = concat_levels(
            self.decode(dict(zip(names, session.run(None, feeds), strict=True)))
        )
        sizes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        best, labels = scores.max(axis=1), scores.argmax(axis=1)
        kept = np.array(cv2.dnn.NMSBoxes(sizes.tolist(), best.tolist(), 0.5, 0.45), int)
        limits = image.shape[1::-1] * 2
        return boxes[kept].clip(0, limits), labels[kept], points[0][kept] if points else None


REFERENCE_DECODERS = {
    "nanodet_m_320": ReferenceDecoder(decode_nanodet, "bgr", IMAGENET[0][::-1], IMAGENET[1][::-1]),
    "scrfd_500m": ReferenceDecoder(decode_scrfd, mean=127.5, std=128),
    "yunet_n_2023": ReferenceDecoder(decode_yunet, "bgr", std=1),
    "v5lite_e_320": ReferenceDecoder(decode_v5lite, anchors=ANCHORS),
    "yolov5n05_face": ReferenceDecoder(decode_yolov5_face, anchors=FACE_ANCHORS),
    "yolo_fastestv2_official": ReferenceDecoder(decode_fastest, "bgr", anchors=FASTEST_ANCHORS),
    "ultraface_rfb320": ReferenceDecoder(decode_ultraface, mean=127, std=128),
    "ultraface_rfb320_raw": ReferenceDecoder(
        decode_ultraface_raw, mean=127, std=128, anchors=sum(PRIORS, ())
    ),
    "picodet_xs_postprocessed": ReferenceDecoder(make_row_decoder(2, 1, 0), "rgb", *IMAGENET),
    "deimv2_atto": ReferenceDecoder(decode_deim),
}
