"""A member's input from the shared one, against preparing the image for that member directly."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from prae_deploy.fitting.ensemble.views import SharedInput
from prae_deploy.graph.builder import GraphBuilder
from prae_deploy.runtime.preprocessing import preprocess_images
from prae_deploy.spec.letterbox import LetterboxTransform
from prae_deploy.spec.metadata import Preprocessing
from prae_deploy.spec.postprocess import MemberSpec

SHARED = Preprocessing((96, 128))
IMAGENET = replace(SHARED, mean=(124.0, 116.0, 104.0), std=(58.0, 57.0, 56.0))
BYTES = Preprocessing((96, 128), channel_order="bgr", std=(1.0, 1.0, 1.0), channels_last=True)
INPUT_FORMATS = {
    "same": (SHARED, np.float32),
    "imagenet": (IMAGENET, np.float16),
    "bytes": (BYTES, np.uint8),
    "corner": (replace(BYTES, size=(64, 64), resize="corner", channels_last=False), np.float32),
    "letterbox": (replace(IMAGENET, size=(48, 96)), np.float32),
    "stretch": (Preprocessing((40, 72), "stretch"), np.float32),
    "grey": (Preprocessing((48, 64), channels=1), np.float32),
}
# Smooth, and of the shared input's shape, so that one or two resizes give equal pixels.
ROWS, COLUMNS = np.indices((96, 128))
IMAGE = np.uint8(np.dstack([2 * COLUMNS, 2 * ROWS, 250 - ROWS - COLUMNS]))


def run_view(images, shared_input, member, opset=17, flip=False, zoom=1.0):
    """Return the member's input, its `MemberSpec`, and each image's transform or None."""
    (shared, shared_type), (target, target_type) = shared_input, member
    batch, _ = preprocess_images(images, shared, shared_type)
    builder = GraphBuilder(ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="view"))
    image = builder.add_input(
        "image", ir.DataType.from_numpy(batch.dtype), ["batch", *shared.shape]
    ).value
    letterbox = LetterboxTransform.from_preprocessing(shared.size, target, zoom, flip)
    dtype = ir.DataType.from_numpy(np.dtype(target_type))
    outputs = SharedInput(builder, image, shared).add_view(letterbox, target, dtype)
    builder.graph.outputs.extend(output.value for output in outputs if output is not None)
    model = ir.to_proto(ir.Model(builder.graph, ir_version=8)).SerializeToString()
    pixels, *transforms = onnxruntime.InferenceSession(model).run(None, {"image": batch})
    return pixels, MemberSpec(None, transform=letterbox), transforms[0] if transforms else [None]


@pytest.mark.parametrize(("opset", "flip"), [(11, True), (17, False)])
@pytest.mark.parametrize("member", INPUT_FORMATS)
@pytest.mark.parametrize("shared_input", ["same", "imagenet", "bytes"])
def test_member_view_matches_direct_preprocessing(shared_input, member, opset, flip):
    target, target_type = INPUT_FORMATS[member]
    actual, view, (transform,) = run_view(
        [IMAGE], INPUT_FORMATS[shared_input], INPUT_FORMATS[member], opset, flip
    )

    expected, _ = preprocess_images([IMAGE[:, ::-1].copy() if flip else IMAGE], target, target_type)
    assert actual.dtype == target_type
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=1.5 / min(target.std))

    box = np.float32([[10, 12, 30, 35]]) + view.transform.offset[::-1] * 2
    x1, y1, x2, y2 = LetterboxTransform.from_preprocessing(IMAGE.shape, target).map_boxes_to_image(
        box
    )[0]
    (mapped,) = view.map_boxes(box, transform)
    np.testing.assert_allclose(
        mapped, [128 - x2, y1, 128 - x1, y2] if flip else [x1, y1, x2, y2], 1e-5
    )


@pytest.mark.parametrize(("flip", "zoom"), [(False, 1.0), (True, 0.5)])
@pytest.mark.parametrize("member", ["stretch", "letterbox"])
@pytest.mark.parametrize("shared_input", ["imagenet", "bytes"])
@pytest.mark.parametrize("resize", ["letterbox", "corner"])
def test_shared_padding_is_removed_for_each_image(resize, shared_input, member, flip, zoom):
    images = [IMAGE[:41], IMAGE[:, :75], IMAGE, IMAGE[:95]]
    shared, (target, target_type) = (
        replace(INPUT_FORMATS[shared_input][0], resize=resize),
        INPUT_FORMATS[member],
    )
    actual, view, transforms = run_view(
        images, (shared, INPUT_FORMATS[shared_input][1]), INPUT_FORMATS[member], 11, flip, zoom
    )
    for image, pixels, transform in zip(images, actual, transforms, strict=True):
        letterbox = LetterboxTransform.from_preprocessing(image.shape, target, zoom, flip)
        source = np.ascontiguousarray(image[:, ::-1] if flip else image)
        (expected,), _ = preprocess_images([source], target, target_type, [letterbox])
        np.testing.assert_allclose(pixels, expected, atol=1.5 / min(target.std))

        box = np.float32([[2, 3, 12, 9]]) + letterbox.offset[::-1] * 2
        mapped = LetterboxTransform.from_preprocessing(image.shape, shared).map_boxes_to_image(
            view.map_boxes(box, transform)
        )
        np.testing.assert_allclose(mapped, letterbox.map_boxes_to_image(box), atol=1e-3)


@pytest.mark.parametrize("object_size", [0, 20])
def test_background_of_the_padding_color_is_not_cropped(object_size):
    image = np.full_like(IMAGE, 114)
    image[40 : 40 + object_size, 50 : 50 + object_size] = 250
    actual, *_ = run_view([image], INPUT_FORMATS["same"], INPUT_FORMATS["stretch"])
    np.testing.assert_allclose(
        actual, preprocess_images([image], INPUT_FORMATS["stretch"][0])[0], atol=1 / 255
    )
