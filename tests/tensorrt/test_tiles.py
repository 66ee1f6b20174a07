"""Tiled models, through the real parser and builder of TensorRT-RTX."""

import numpy as np
import pytest

from prae_deploy import PraeError
from prae_deploy.deploy.engine_build import build_engine
from tests.tensorrt.fixtures import make_fused_demo


@pytest.mark.parametrize(
    ("frame_size", "view_count", "fp16"), [((300, 560), 3, True), ((1080, 1280), 21, False)]
)
def test_tiled_model_builds_with_fixed_shapes(rtx, tmp_path, frame_size, view_count, fp16):
    model = make_fused_demo(tile=True, frame_size=frame_size)
    result = build_engine(model, tmp_path / "a.engine", fp16=fp16)
    assert result.inputs == [("images", np.uint8, (1, *frame_size, 3))]
    assert result.outputs[1] == ("det_boxes", np.float32, (1, 300 * view_count, 4))


def test_tiled_model_without_frame_size_raises(rtx, tmp_path):
    with pytest.raises(PraeError, match="--frame-size"):
        build_engine(make_fused_demo(tile=True), tmp_path / "a.engine")
