"""The tint that a mask gives to its pixels."""

from unittest import mock

import numpy as np

from prae_deploy.data.detections import Detections
from prae_deploy.data.masks import LazyMasks
from prae_deploy.runtime import drawing
from prae_deploy.spec.letterbox import LetterboxTransform
from prae_deploy.spec.metadata import Preprocessing


def test_masks_are_averaged_with_their_class_colours():
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (30, 40, 3), np.uint8)
    # Overlapping, empty, one column, one row, and one pixel.
    boxes = np.float32(
        [[0, 0, 40, 30], [3, 4, 30, 22], [7, 7, 7, 9], [5, 0, 6, 30], [0, 9, 40, 10], [2, 2, 3, 3]]
    )
    transform = LetterboxTransform.from_preprocessing(image.shape, Preprocessing((64, 64)))
    prototypes = np.float32(rng.normal(0.5, 1, (1, 16, 16)))
    masks = LazyMasks(np.ones((6, 1), np.float32), prototypes, boxes, transform, (64, 64))
    expected = image.copy()
    for index, mask in reversed(list(enumerate(masks.to_array()))):
        expected[mask] = expected[mask] // 2 + np.uint8(drawing._get_colour(index % 3)) // 2

    detections = Detections(boxes, np.ones(6), np.arange(6) % 3, lazy_masks=masks)
    with mock.patch.multiple("cv2", rectangle=mock.DEFAULT, putText=mock.DEFAULT):
        np.testing.assert_array_equal(drawing.draw_detections(image, detections), expected)
    assert (expected != image).mean() > 0.3
