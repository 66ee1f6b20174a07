"""Conversion of images to the network's input tensor."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import DTypeLike, NDArray

from ..data.images import Image
from ..spec.letterbox import LetterboxTransform
from ..spec.metadata import PAD_VALUE, Preprocessing


def preprocess_images(
    images: Sequence[Image],
    preprocessing: Preprocessing,
    dtype: DTypeLike = np.float32,
    transforms: Sequence[LetterboxTransform] = (),
) -> tuple[NDArray[Any], Sequence[LetterboxTransform]]:
    """Resize, pad and normalize uint8 BGR `images`. `transforms` must have one `input_size`.

    Returns:
        The batch in `dtype`, and `transforms`, which default to those of `preprocessing`.
    """
    transforms = transforms or [
        LetterboxTransform.from_preprocessing(image.shape, preprocessing) for image in images
    ]
    batch = np.empty((len(images), preprocessing.channels, *transforms[0].input_size), np.float32)
    for planes, image, transform in zip(batch, images, transforms, strict=True):
        channels = _split_channels(_resize_and_pad(image, transform), preprocessing)
        for plane, channel, table in zip(
            planes, channels, _get_lookup_tables(preprocessing), strict=False
        ):
            cv2.LUT(channel, table, plane)
    if preprocessing.channels_last:
        batch = batch.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(batch, dtype), transforms


@lru_cache
def _get_lookup_tables(preprocessing: Preprocessing) -> list[NDArray[np.float32]]:
    """Return the normalized value of each uint8 level, for each channel."""
    pairs = zip(preprocessing.mean, preprocessing.std, strict=True)
    return [(np.arange(256, dtype=np.float32) - mean) / std for mean, std in pairs]


def _resize_and_pad(image: MatLike, transform: LetterboxTransform) -> MatLike:
    (height, width), (top, left) = transform.size, transform.offset
    if transform.size != transform.image_size:
        # At a ratio of 3, such as 1920 to 640, each bilinear sample is exactly one pixel.
        is_subsampled = transform.image_size == (3 * height, 3 * width)
        method = cv2.INTER_NEAREST_EXACT if is_subsampled else cv2.INTER_LINEAR
        image = cv2.resize(image, (width, height), interpolation=method)
    input_height, input_width = transform.input_size
    borders = top, input_height - height - top, left, input_width - width - left
    return cv2.copyMakeBorder(image, *borders, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3)


def _split_channels(image: MatLike, preprocessing: Preprocessing) -> Sequence[MatLike]:
    if preprocessing.channels == 1:
        return [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)]
    return cv2.split(image)[:: -1 if preprocessing.channel_order == "rgb" else 1]
