"""Oriented models, through the real parser and builder of TensorRT-RTX."""

import numpy as np

from prae_deploy import append
from prae_deploy.deploy.engine_build import build_engine
from tests.oriented_models import make_oriented_model


def test_default_limits_build_as_standard_layers_with_frame_coordinates(rtx, tmp_path):
    model = append(make_oriented_model(), pixels="bgr", frame_size=(90, 160))
    result = build_engine(model, tmp_path / "a.engine", plugin="none")
    assert ("det_oriented_boxes", np.float32, (1, 2000, 5)) in result.outputs
    assert result.metadata.settings.max_candidates == 3840
