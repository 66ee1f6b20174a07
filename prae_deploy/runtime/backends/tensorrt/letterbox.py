"""Preprocessing on the GPU, so that only uint8 pixels are copied to the device."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from ....data.images import Image
from ....errors import PraeError
from ....spec.letterbox import LetterboxTransform
from ....spec.metadata import PAD_VALUE, Preprocessing
from ...gpu import HostDeviceBuffer, import_cupy

SOURCE = Path(__file__).with_suffix(".cu")

_THREADS = 256


class GpuLetterbox:
    """Fills `tensor`, an engine's image input, on the current stream."""

    def __init__(
        self, preprocessing: Preprocessing, shape: tuple[int, ...], dtype: DTypeLike
    ) -> None:
        (rows, columns), channels = preprocessing.size, preprocessing.channels
        if shape[1:] != preprocessing.shape:  # The kernel would write past the tensor.
            raise PraeError(f"the engine takes {list(shape)}, but its metadata has {preprocessing}")
        self._cupy = cp = import_cupy()
        self.tensor = cp.empty(shape, dtype)
        self._floats = self.tensor if dtype == np.float32 else cp.empty(shape, np.float32)
        self._pixels = HostDeviceBuffer((shape[0] * rows * columns * 3,), np.uint8)
        self._frames = HostDeviceBuffer((shape[0], 7), np.int64)
        self._scaling = HostDeviceBuffer((2, 3), np.float32)
        self._scaling.host[:] = np.resize(preprocessing.mean, 3), np.resize(preprocessing.std, 3)
        self._scaling.copy_to_device()
        self._kernel = cp.RawKernel(SOURCE.read_text(), "prae_letterbox")
        self._blocks = -(-rows * columns // _THREADS)
        flags = preprocessing.channels_last, preprocessing.channel_order == "rgb"
        numbers = np.array([rows, columns, channels, *flags, PAD_VALUE], np.int32)
        self._arguments = (self._frames.device, self._scaling.device, self._floats, *numbers)

    def upload_images(
        self, images: Sequence[Image], transforms: Sequence[LetterboxTransform]
    ) -> None:
        """Start copying a batch. Its size in bytes varies, so this stays outside the CUDA graph."""
        if (byte_count := sum(image.size for image in images)) > len(self._pixels.host):
            self._pixels = HostDeviceBuffer(
                (max(byte_count, 2 * len(self._pixels.host)),), np.uint8
            )
        self._frames.host[:] = 0  # The unused entries of a fixed batch are all padding.
        start = 0
        for index, (image, transform) in enumerate(zip(images, transforms, strict=True)):
            self._pixels.host[start : start + image.size].reshape(*image.shape[:2], 3)[:] = image
            address = self._pixels.device.data.ptr + start
            self._frames.host[index] = address, *image.shape[:2], *transform.size, *transform.offset
            start += image.size
        self._pixels.copy_to_device(rows=byte_count)
        self._frames.copy_to_device()

    def enqueue_kernel(self, batch: int) -> None:
        self._kernel((self._blocks, batch), (_THREADS,), self._arguments)
        if self._floats is not self.tensor:
            self._cupy.copyto(self.tensor, self._floats, casting="unsafe")
