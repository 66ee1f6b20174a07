"""The interface that `Detector` requires of ONNX Runtime and of TensorRT."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from ...data.images import Image
from ...spec.letterbox import LetterboxTransform
from ...spec.metadata import ModelMetadata

type Tensors = Mapping[str, NDArray[Any]]
"""Inputs or outputs of a model, by name."""


class InferenceBackend(Protocol):
    """A loaded model that preprocesses images and runs on them. Threads may share it."""

    @property
    def metadata(self) -> ModelMetadata: ...

    @property
    def max_batch(self) -> int:
        """The maximum number of images in a call of `run_images`."""

    @property
    def serialized_model(self) -> bytes | None:
        """The fused ONNX model that runs, or None if the graph is not available."""

    def run_images(
        self, images: Sequence[Image], transforms: Sequence[LetterboxTransform], feeds: Tensors
    ) -> Tensors:
        """Run the model.

        Args:
            images: uint8 BGR.
            transforms: The position of each image in the network's input.
            feeds: The model's other inputs.

        Returns:
            The output tensors. A fixed batch may have more entries than `images`.
        """
