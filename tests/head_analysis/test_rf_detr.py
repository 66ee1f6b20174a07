"""RF-DETR's own export, with random weights."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from prae_deploy import Detector, append, demo
from prae_deploy.graph import io
from prae_deploy.runtime.backends.onnxruntime import open_session
from tests.head_analysis.plain_decoders import IMAGENET, to_corners


@pytest.mark.exporters
def test_detections_match_its_outputs(tmp_path):
    from rfdetr import RFDETRNano

    torch.manual_seed(0)
    sizes = {"resolution": 128, "num_queries": 40, "num_select": 40}
    model = RFDETRNano(pretrain_weights=None, num_classes=3, device="cpu", **sizes)
    path = model.export(output_dir=str(tmp_path), verbose=False)
    detector = Detector(append(path, "eval"), threads=1)
    assert detector.card.names[:3] == tuple(model.class_names[:3])
    assert detector.card.preprocessing.resize == "stretch"

    image = demo.scene(0)[0][:128, :128]
    pixels = ((image[..., ::-1] - IMAGENET[0]) / IMAGENET[1]).transpose(2, 0, 1)[None]
    (boxes,), (logits,) = open_session(io.read_proto(path)).run(None, {"input": pixels.astype("f")})
    queries, classes = np.unravel_index(np.argsort(-logits, axis=None)[:10], logits.shape)
    detections = detector(image)[0][:10]
    np.testing.assert_allclose(detections.scores, expit(logits[queries, classes]), atol=1e-5)
    np.testing.assert_array_equal(detections.classes, classes)
    expected = to_corners(boxes[queries, :2], boxes[queries, 2:]).clip(0, 1) * 128
    np.testing.assert_allclose(detections.boxes, expected, atol=0.01)
