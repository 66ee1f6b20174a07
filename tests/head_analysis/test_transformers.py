"""Transformer detectors, TensorFlow's exports, and models that resize their own input."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from prae_deploy import Detector, PraeError, append
from prae_deploy.graph import io
from prae_deploy.runtime.backends.onnxruntime import open_session
from tests.head_analysis.checks import analyze_model, assert_correct_analysis
from tests.head_analysis.graphs import FLOAT, DetectorBuilder

QUERY_COUNT = 20
PIXEL_SCALE = [96.0, 64.0, 96.0, 64.0]
RF_DETR_METADATA = {
    "means": [0.485, 0.456, 0.406],
    "stds": [0.229, 0.224, 0.225],
    "class_names": ["cat", "dog"],
    "class_id_to_name": {"1": "cat", "2": "dog"},
}


def add_linear(net, features, input_width, output_width):
    return net.ops.MatMul(features, net.random.normal(0, 0.2, (input_width, output_width)))


def add_queries(net, refinement):
    """Return normalized cxcywh boxes and class logits, as in RT-DETR, RF-DETR or D-FINE."""
    builder, features = net.ops, net.add_branch(8).slice(1, 0, QUERY_COUNT)
    logits = add_linear(net, features, 8, net.classes)
    boxes = builder.Sigmoid(add_linear(net, features, 8, 4))
    center, size = boxes.slice(2, 0, 2), boxes.slice(2, 2, 4)
    if refinement == "deltas":
        deltas = add_linear(net, features, 8, 4)
        center, size = (
            deltas.slice(2, 0, 2) * size + center,
            builder.Exp(deltas.slice(2, 2, 4)) * size,
        )
        boxes = net.concat_channels(center, size)
    elif refinement == "distributions":
        bins = builder.Softmax(add_linear(net, features, 8, 36).reshape(0, 0, 4, 9), axis=3)
        sides = (builder.MatMul(bins, np.linspace(-4, 4, 9)) + 2.0) / 4.0
        low, high = center - sides.slice(2, 0, 2) * size, center + sides.slice(2, 2, 4) * size
        boxes = net.to_center_size(net.concat_channels(low, high))
        best_bins = builder.add_node("TopK", bins, [2], outputs=2)[0].reshape(0, 0, 8)
        logits = logits + add_linear(net, best_bins, 8, 1)
    corners = net.to_corners(boxes.slice(2, 0, 2), boxes.slice(2, 2, 4))
    net.set_expected(corners * PIXEL_SCALE, builder.Sigmoid(logits))
    return boxes, logits


def add_postprocessor(net, boxes, logits, scale):
    """Return the labels, xyxy boxes and scores of the best pairs of a query and a class."""
    builder = net.ops
    corners = net.to_corners(boxes.slice(2, 0, 2), boxes.slice(2, 2, 4)) * scale
    scores, indices = builder.add_node(
        "TopK", builder.Sigmoid(logits).reshape(0, -1), [QUERY_COUNT], outputs=2
    )
    queries = builder.Expand((indices / net.classes).unsqueeze(2), [1, 1, 4])
    return (
        builder.Mod(indices, net.classes),
        builder.GatherElements(corners, queries, axis=1),
        scores,
    )


def make_detr(refinement="none", ending="logits", metadata=None, **options):
    net = DetectorBuilder(**options)
    outputs, scale = add_queries(net, refinement), PIXEL_SCALE
    if ending == "target sizes":
        sizes = net.ops.add_input("orig_target_sizes", ir.DataType.INT64, ["batch", 2])
        scale = net.ops.Tile(sizes, [1, 2]).unsqueeze(1).cast(FLOAT)
    if ending != "logits":
        outputs = add_postprocessor(net, *outputs, scale)
    return net.build_model(*outputs, metadata=metadata)


@pytest.mark.parametrize("classes", [1, 4, 7])
@pytest.mark.parametrize("ending", ["logits", "constant size", "target sizes"])
@pytest.mark.parametrize("refinement", ["none", "deltas", "distributions"])
def test_queries_decode_to_ground_truth(refinement, ending, classes):
    model, analysis = analyze_model(
        make_detr(refinement, ending, classes=classes),
        activation="sigmoid" if ending == "logits" else None,
    )
    assert (analysis.family, analysis.head.num_classes) == ("detr", classes)
    assert [x.name for x in analysis.auxiliary_inputs] == [x.name for x in model.graph.inputs[1:]]
    del model.graph.inputs[1:]
    assert_correct_analysis(model, analysis)


def test_focal_bias_implies_sigmoid():
    def build_model(bias):
        net = DetectorBuilder()
        boxes = add_queries(net, "none")[0]
        return net.build_model(
            boxes, add_linear(net, net.add_branch(8).slice(1, 0, QUERY_COUNT), 8, 3) + bias
        )

    assert analyze_model(build_model([-4.0, -5.0, -3.0]))[1].head.logits
    with pytest.raises(PraeError, match="they are logits"):
        analyze_model(build_model([-2.0, -2.0, 4.0]))


def test_rf_detr_metadata_gives_preprocessing_and_names():
    model = make_detr("deltas", metadata={"rfdetr_inference": json.dumps(RF_DETR_METADATA)})
    metadata = io.read_metadata(append(ir.to_proto(model)), "")
    assert metadata.names == ("0", "cat", "dog")
    assert str(metadata.preprocessing) == (
        "64×96 RGB, stretched, minus 123.675, 116.28, 103.53, divided by 58.395, 57.12, 57.375"
    )


@pytest.mark.parametrize("text", ["", "[", "[]", json.dumps(RF_DETR_METADATA | {"stds": [0] * 3})])
def test_malformed_rf_detr_metadata_is_ignored(text):
    with pytest.raises(PraeError, match="they are logits"):
        analyze_model(make_detr(metadata={"rfdetr_inference": text}))


def add_fixed_resize(net):
    shape = net.ops.Concat(net.ops.Shape(net.image).slice(0, 0, 2), list(net.size), axis=0)
    return net.ops.resize(net.image, shape)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("input_size", [None, (480, 640)])
def test_queries_behind_resize_get_its_size_and_channel_order(input_size, is_reversed):
    net = DetectorBuilder(dynamic=input_size is None, size=input_size)
    net.size = 64, 96
    image = add_fixed_resize(net)
    channels = [image.slice(1, n, n + 1) for n in range(3)][:: -1 if is_reversed else 1]
    net.image = net.ops.Concat(*channels, axis=1) / 255.0
    labels, boxes, scores = add_postprocessor(net, *add_queries(net, "distributions"), 1.0)
    rows = net.concat_channels(labels.cast(FLOAT).unsqueeze(2), boxes, scores.unsqueeze(2))
    model, analysis = analyze_model(net.build_model(rows))
    preprocessing = analysis.preprocessing
    assert (analysis.image_size, preprocessing.resize) == ((64, 96), "stretch")
    assert (preprocessing.channel_order, preprocessing.std[0]) == (
        "bgr" if is_reversed else "rgb",
        1,
    )
    assert_correct_analysis(model, analysis)


@pytest.mark.parametrize("size", [(64, 96), (256, 384)])
def test_grid_head_behind_resize_is_fused(size):
    net = DetectorBuilder(dynamic=True, size=size)
    net.image = add_fixed_resize(net)
    rows = net.add_anchor_levels()[1]
    net.set_expected(*net.split_rows(rows))
    model, analysis = analyze_model(net.build_model(rows))
    assert (analysis.fused, analysis.image_size) == (True, size)
    assert analysis.preprocessing.resize == "stretch"
    assert_correct_analysis(model, analysis)


def make_tensorflow(is_frozen=False):
    """A uint8 image of any size, a resize, an NMS, and the best ten rows with labels from 1."""
    net = DetectorBuilder(batch=1)
    builder = net.ops
    net.graph.inputs.clear()
    image = builder.add_input("input_tensor", ir.DataType.UINT8, [1, "height", "width", 3])
    net.image = builder.Transpose(image.cast(FLOAT) / 127.5 - 1.0, perm=[0, 3, 1, 2])
    net.image = add_fixed_resize(net)
    boxes = builder.Gather(net.add_priors_boxes() / PIXEL_SCALE, [1, 0, 3, 2], axis=2)
    all_scores = builder.Sigmoid(net.add_branch(1 + net.classes))
    scores = net.swap_axes(all_scores.slice(2, 1, 1 + net.classes))
    kept = builder.NonMaxSuppression(boxes, scores, [4], [0.5]).slice(0, 0, 10)
    outputs = {
        "detection_boxes": builder.GatherND(boxes, builder.Gather(kept, [0, 2], axis=1)).unsqueeze(
            0
        ),
        "detection_scores": builder.GatherND(scores, kept).unsqueeze(0),
        "detection_classes": builder.Gather(kept, 1, axis=1).cast(FLOAT).unsqueeze(0) + 1.0,
    }
    if is_frozen:
        return net.build_model(**{f"{name}:0": tensor for name, tensor in outputs.items()})
    return net.build_model(**outputs, raw_detection_boxes=boxes, raw_detection_scores=all_scores)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_tensorflow_detections_match_its_outputs(is_frozen):
    unfused = onnx.shape_inference.infer_shapes(ir.to_proto(make_tensorflow(is_frozen)))
    detector = Detector(append(unfused, num_classes=3 if is_frozen else None), threads=1)
    assert str(detector.card.preprocessing) == "64×96 RGB, stretched, not scaled"
    assert detector.card.num_classes == 3
    image = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    outputs = open_session(unfused).run(None, {"input_tensor": image[None, ..., ::-1].copy()})
    boxes, scores, labels = (array[0] for array in outputs[:3])
    order, (detections,) = np.argsort(-scores), detector(image)
    np.testing.assert_allclose(detections.scores, scores[order], atol=1e-5)
    np.testing.assert_array_equal(detections.classes, labels[order] - 1)
    expected = boxes[order][:, [1, 0, 3, 2]].clip(0, 1) * PIXEL_SCALE
    np.testing.assert_allclose(detections.boxes, expected, atol=1e-3)
