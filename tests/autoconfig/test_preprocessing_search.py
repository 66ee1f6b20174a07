"""`--images` on preprocessings that all locate most objects."""

import re
import shlex

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from prae_deploy import append, demo
from prae_deploy.autoconfig.paired import SIGNIFICANT_Z, PairedComparison
from prae_deploy.autoconfig.trials import Trial
from prae_deploy.data.detections import Detections
from prae_deploy.graph import io
from prae_deploy.graph.builder import GraphBuilder
from prae_deploy.graph.passes.prune import prune_to_outputs
from prae_deploy.spec.metadata import Preprocessing
from tests.commands import run_cli
from tests.head_analysis.test_published import list_images

CAFFE_MEAN = 104.0, 117.0, 123.0


def build_generic_detector(requires_red=False):
    """Return the demo detector in a layout of no known family.

    With `requires_red`, it detects nothing unless its first channel is brighter than its last.
    """
    model = io.load_model(demo.MODEL)
    model.metadata_props.clear()
    (image,), builder = model.graph.inputs, GraphBuilder(model.graph)
    image.shape = ir.Shape([1, 3, 320, 320])
    if requires_red:
        uses = [use for use in image.uses() if use.node.op_type != "Shape"]
        means = builder.GlobalAveragePool(image)
        gate = builder.Greater(means.slice(1, 0, 1), means.slice(1, 2, 3)).cast(ir.DataType.FLOAT)
        gated = gate * builder.to_tensor(image)
        for node, index in uses:
            node.replace_input_with(index, gated.value)
    rows = builder.to_tensor(model.graph.outputs[0])
    centres, half_sizes = rows.slice(2, 0, 2), rows.slice(2, 2, 4) * 0.5
    boxes = builder.Concat(centres - half_sizes, centres + half_sizes, axis=2)
    scores = builder.Pow(rows.slice(2, 4, 5) * rows.slice(2, 5, 10), 1.2)
    for output in boxes, scores:
        output.value.dtype = ir.DataType.FLOAT
    model.graph.sort()
    prune_to_outputs(model, [boxes.value, scores.value])
    return onnx.shape_inference.infer_shapes(ir.to_proto(model))


def write_images(directory, images):
    directory.mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(directory / f"{index}.png", image)
    return directory


def get_preprocessing(fused):
    return io.read_metadata(fused, "").preprocessing


def test_tie_with_different_detections_prints_two_valid_commands(tmp_path, monkeypatch):
    """Each scene comes in both channel orders, so neither order has an advantage."""
    monkeypatch.chdir(tmp_path)
    onnx.save(build_generic_detector(requires_red=True), "my model.onnx")
    images = [demo.scene(seed)[0][..., ::step] for seed in range(4) for step in (1, -1)]
    flags = "--images", write_images(tmp_path / "images", images), "--std", 255, "--no-sparse-head"
    outcome = run_cli("append", "my model.onnx", "-o", "out.onnx", "--conf", 0.4, *flags)
    assert outcome.code == 1
    orders = []
    for command in map(shlex.split, re.findall("`(.*?)`", outcome.err)):
        assert "--no-sparse-head" in command
        assert run_cli(*command[1:]).code == 0
        metadata = io.read_metadata(onnx.load(command[command.index("--output") + 1]), "")
        assert metadata.settings.score_threshold == 0.4
        orders.append(metadata.preprocessing.channel_order)
    assert orders == ["rgb", "bgr"]


def test_tie_with_equal_detections_keeps_default(tmp_path):
    """On square images, letterboxing and stretching are equal."""
    model = build_generic_detector()
    images = [cv2.resize(demo.scene(seed)[0], (320, 320)) for seed in range(8)]
    fused = append(model, images=write_images(tmp_path / "images", images), std=255)
    assert get_preprocessing(fused) == Preprocessing(size=(320, 320))


def make_trial(scores):
    box, label = np.array([[0.0, 0, 9, 9]]), np.zeros(1, int)
    views = [[Detections(box, np.array([score]), label)] * 2 for score in scores]
    return Trial(None, Preprocessing(), views)


def test_consistent_gain_is_significant_but_outlier_is_not():
    baseline = make_trial([0.5] * 16)
    steady = PairedComparison(baseline, make_trial([0.51] * 16), 16)
    outlier = PairedComparison(baseline, make_trial([0.495] * 15 + [1.0]), 16)
    assert steady.z_score == pytest.approx(16**0.5)
    assert outlier.ratio > steady.ratio
    assert outlier.z_score < SIGNIFICANT_Z


@pytest.mark.parametrize("start", [16, 32])
def test_ultraface_gets_rgb_and_stretch(data, start):
    images = list_images(data, "fit", 48)[start : start + 16]
    preprocessing = get_preprocessing(append(data / "wild/ultraface_rfb320.onnx", images=images))
    assert (preprocessing.channel_order, preprocessing.resize) == ("rgb", "stretch")


def test_mean_subtraction_is_detected(data):
    """UltraFace behind an affine layer, so that it takes BGR minus Caffe's mean."""
    model = io.upgrade_opset(io.load_model(data / "wild/ultraface_rfb320.onnx"), 13)
    image, builder = model.graph.inputs[0], GraphBuilder(model.graph)
    uses = list(image.uses())
    weight, bias = np.eye(3)[::-1, :, None, None] / 128, (np.array(CAFFE_MEAN[::-1]) - 127) / 128
    normalised = builder.Conv(image, weight, bias)
    for node, index in uses:
        node.replace_input_with(index, normalised.value)
    model.graph.sort()
    preprocessing = get_preprocessing(
        append(ir.to_proto(model), images=list_images(data, "fit", 16))
    )
    assert str(preprocessing) == "240×320 BGR, stretched, minus 104, 117, 123, not scaled"
