"""A second run for an image whose detections exceed the fixed shapes of a fused model."""

import onnx

from ..data.detections import Detections
from ..data.images import Image
from ..head_analysis.loader import open_model
from ..spec.letterbox import LetterboxTransform
from ..spec.settings import RuntimeOptions
from .backends.onnxruntime import Session
from .pipeline import NetworkOutputs
from .results import split_batch
from .tiles import ViewRunner


class UntruncatedRunner:
    """Runs the network of a fused model, and its post-processing on arrays of any size."""

    def __init__(self, serialized_model: bytes, runtime: RuntimeOptions) -> None:
        self._model = open_model(onnx.load_from_string(serialized_model))
        self._runner = (
            ViewRunner(self._model, runtime)
            if self._model.metadata.spec.tiles
            else Session(self._model.network, runtime, self._model.metadata)
        )

    def detect_image(
        self,
        image: Image,
        transform: LetterboxTransform,
        score_threshold: float | None,
        iou_threshold: float | None,
    ) -> tuple[Detections, list[str]]:
        """Return the detections in the image's pixels, and the limits that could not be raised."""
        metadata = self._model.metadata
        spec = metadata.spec.replace_thresholds(score_threshold, iou_threshold)
        if isinstance(self._runner, ViewRunner):
            outputs = self._runner.run_views(image, spec)
        else:
            tensors = split_batch(self._runner.run_images([image], [transform], {}))[0]
            outputs = NetworkOutputs(self._model, tensors, transform)
        detections, limits = outputs.postprocess_untruncated(spec)
        detections = outputs.map_to_image(detections)
        if not metadata.outputs.indices:
            detections.indices = None
        return detections, limits
