"""The preprocessing that a detector's family implies, which is kept when the images are tied."""

from dataclasses import dataclass

from ..spec.metadata import Preprocessing
from .trials import HeadCandidate

_YOLOV8_BINS = 16
UNSCALED = Preprocessing(channel_order="bgr", std=(1.0,) * 3)
UNIT_RANGE = Preprocessing()
SYMMETRIC_RANGE = Preprocessing(mean=(127.5,) * 3, std=(127.5,) * 3)
IMAGENET = Preprocessing(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
CAFFE = Preprocessing(channel_order="bgr", mean=(104.0, 117.0, 123.0), std=(1.0,) * 3)


@dataclass(frozen=True)
class Prior:
    """A field is None where the published models of the family differ."""

    channel_order: str | None = None
    resize: str | None = None
    subtracts_mean: bool | None = None
    """Whether a model whose std is 1 subtracts Caffe's mean."""
    min_ratio: float = 1.05
    """The ratio of confidence that an alternative needs to override the prior."""


def get_implied_scale(candidate: HeadCandidate) -> Preprocessing | None:
    """Return the pixel scale that most models with this decoding take, if there is one."""
    decoding = candidate.hints.decoding or candidate.analysis.decoding
    if _is_ssd(candidate):
        return CAFFE if candidate.has_keypoints else SYMMETRIC_RANGE  # The first is RetinaFace.
    if not decoding:
        return None
    if decoding.coding != "distances":
        return UNSCALED if decoding.coding in ("yolox", "centerface") else UNIT_RANGE
    if decoding.bins > 1:  # NanoDet and PicoDet have 8.
        return {_YOLOV8_BINS: UNIT_RANGE, 8: IMAGENET}.get(decoding.bins)
    return SYMMETRIC_RANGE if candidate.has_keypoints else None  # SCRFD


def _is_ssd(candidate: HeadCandidate) -> bool:
    if decoding := candidate.hints.decoding or candidate.analysis.decoding:
        return decoding.coding == "ssd"
    return candidate.hints.background in ("first", "last") and not candidate.analysis.head.final


def get_prior(candidate: HeadCandidate, preprocessing: Preprocessing) -> Prior:
    """Return the prior for a head configuration whose pixel scale is that of `preprocessing`."""
    analysis, default = candidate.analysis, candidate.default_preprocessing
    if analysis.has_family_preprocessing:
        return Prior(default.channel_order, default.resize, any(default.mean), min_ratio=1.2)
    decoding = candidate.hints.decoding or analysis.decoding
    coding = decoding.coding if decoding else None
    is_unscaled = set(preprocessing.std) == {1}
    if decoding and coding in ("yolov5", "yolov3"):
        shares_classes = decoding.boxes.step and not decoding.scores.step  # YOLO-FastestV2
        return Prior("bgr", "stretch") if shares_classes else Prior("rgb", "letterbox", False)
    if coding in ("blazeface", "centerface"):
        return Prior("rgb", "letterbox", False)
    if coding == "fastestdet":
        return Prior("bgr", "stretch")
    if coding == "yolox":
        return Prior("bgr" if is_unscaled else "rgb", "letterbox", False)
    if decoding and decoding.bins == _YOLOV8_BINS:
        return Prior("rgb", "letterbox", False)
    if analysis.head.final:
        return Prior("rgb", default.resize if default.resize == "stretch" else None)

    has_keypoints = candidate.has_keypoints  # SCRFD and RetinaFace preserve the aspect ratio.
    if _is_ssd(candidate):
        # A graph that normalises its own input need not follow Caffe's conventions.
        is_caffe = is_unscaled and not analysis.preprocessing
        order = "bgr" if is_caffe else None if is_unscaled else "rgb"
        return Prior(order, "letterbox" if has_keypoints else "stretch", is_caffe or None)
    if analysis.auxiliary_inputs:  # PaddleDetection has one scale factor for each axis.
        return Prior("rgb", "stretch")
    is_symmetric = preprocessing.mean == preprocessing.std  # Pixels of -1 to 1.
    return Prior("rgb" if is_symmetric else None, "letterbox" if has_keypoints else None)
