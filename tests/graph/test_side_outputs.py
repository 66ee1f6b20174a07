"""A fused model keeps the segmentation outputs of a multi-task detector."""

import numpy as np
import onnx_ir as ir
import pytest

from prae_deploy import Detector, append
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.runtime.backends.onnxruntime import open_session
from tests.head_analysis.graphs import ANCHORS
from tests.head_analysis.test_multi_task import MASK_SHAPES, SIZE, build_yolop


@pytest.mark.parametrize("is_decoded", [False, True])
@pytest.mark.parametrize("options", [{}, {"target": "portable"}, {"packed": True}], ids=str)
@pytest.mark.parametrize("mask_shape", MASK_SHAPES[:2], ids=str)
def test_masks_equal_those_of_unfused_model(mask_shape, options, is_decoded):
    unfused = ir.to_proto(build_yolop(mask_shape, True, is_decoded))
    fused = append(unfused, head="yolov5", anchors=None if is_decoded else ANCHORS, **options)
    feeds = {"images": np.random.default_rng(0).random((1, 3, *SIZE), np.float32)}
    actual, expected = (open_session(x).run(["drivable", "lanes"], feeds) for x in (fused, unfused))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert open_model(fused).network.graph.outputs[-1].name == "lanes"
    assert len(Detector(fused, threads=1)(np.zeros((30, 90, 3), np.uint8))[0]) > 0


def test_masks_are_kept_with_frame_input():
    fused = append(ir.to_proto(build_yolop(MASK_SHAPES[0], True)), pixels="bgr", rect=False)
    feeds = {fused.graph.input[0].name: np.zeros((1, 30, 90, 3), np.uint8)}
    assert open_session(fused).run(["lanes"], feeds)[0].shape == MASK_SHAPES[0]
