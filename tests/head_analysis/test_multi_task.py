"""Models such as YOLOP, which output segmentation masks beside their detection head."""

from math import prod

import numpy as np
import pytest

from prae_deploy import PraeError
from prae_deploy.head_analysis.families import FAMILIES
from tests.head_analysis import graphs
from tests.head_analysis.checks import analyze_model, assert_correct_analysis

SIZE = 64, 96
MASK_SHAPES = [(1, 2, *SIZE), (2, *SIZE), (1, *SIZE), (1, 16, 24), (1, *SIZE, 2)]


def add_mask(net, shape):
    """Return a sigmoid at stride 8 that is upsampled to `shape`."""
    size = (16, 24) if 16 in shape else SIZE
    logits = net.add_conv(8, prod(shape) // prod(size))
    scales = np.array([1, 1, size[0] / 8, size[1] / 12], np.float32)
    return net.ops.Sigmoid(net.ops.Resize(logits, None, scales)).reshape(*shape)


def build_yolop(mask_shape, has_batch_axis, is_decoded=True, classes=1):
    net = graphs.DetectorBuilder(classes=classes, size=SIZE, batch=1)
    levels, rows = net.add_anchor_levels()
    net.set_expected(*net.split_rows(rows))
    if not is_decoded:
        flattened = [level.reshape(1, -1, 5 + classes) for level in levels]
        rows = net.ops.Sigmoid(net.ops.Concat(*flattened, axis=1))
    head = rows if has_batch_axis else rows.reshape(-1, 5 + classes)
    masks = {name: add_mask(net, mask_shape) for name in ("drivable", "lanes")}
    return net.build_model(detections=head, **masks)


@pytest.mark.parametrize("head", [None, "yolov5"])
@pytest.mark.parametrize("has_batch_axis", [False, True])
@pytest.mark.parametrize("mask_shape", MASK_SHAPES, ids=str)
def test_the_detection_head_is_selected(mask_shape, has_batch_axis, head):
    model, analysis = analyze_model(build_yolop(mask_shape, has_batch_axis), head=head)
    assert (analysis.family, analysis.head.num_classes) == ("yolov5", 1)
    assert any("kept: 'drivable', 'lanes'" in note for note in analysis.notes)
    assert_correct_analysis(model, analysis)


@pytest.mark.parametrize("has_batch_axis", [False, True])
@pytest.mark.parametrize("mask_shape", MASK_SHAPES[:2], ids=str)
def test_an_undecoded_head_requires_anchors(mask_shape, has_batch_axis):
    arguments = mask_shape, has_batch_axis, False
    with pytest.raises(PraeError, match="--anchors 18 numbers"):
        analyze_model(build_yolop(*arguments), head="yolov5")
    assert_correct_analysis(
        *analyze_model(build_yolop(*arguments), head="yolov5", anchors=graphs.ANCHORS)
    )


def build_levels_beside_map(stride, channels):
    """Undecoded levels, their anchors as a constant output as in YOLOPv2, and one more map."""
    net = graphs.DetectorBuilder(size=SIZE, batch=1)
    levels, rows = net.add_anchor_levels()
    net.set_expected(*net.split_rows(rows))
    anchors = net.ops.Identity(np.reshape(graphs.ANCHORS, (3, 3, 2)) * 1.0)
    return net.build_model(*levels, anchors=anchors, segments=net.add_conv(stride, channels))


@pytest.mark.parametrize(("stride", "channels"), [(1, 2), (4, 2), (8, 19)])
def test_undecoded_head_is_recognized_beside_segmentation_map(stride, channels):
    model, analysis = analyze_model(
        build_levels_beside_map(stride, channels), anchors=graphs.ANCHORS
    )
    assert [value.name for value in analysis.side_outputs] == ["segments"]
    assert_correct_analysis(model, analysis)


def test_undecoded_head_with_prototypes_raises():
    with pytest.raises(PraeError, match="differ in their channels"):
        analyze_model(build_levels_beside_map(4, 32), anchors=graphs.ANCHORS)


@pytest.mark.parametrize("head", [None, *FAMILIES])
def test_no_hint_selects_a_mask(head):
    net = graphs.DetectorBuilder(size=SIZE, batch=1)
    for model in net.build_model(add_mask(net, (2, *SIZE))), graphs.make_opaque((2, 640, 640)):
        with pytest.raises(PraeError, match=r"not a detector's|requires one output of shape"):
            analyze_model(model, head=head)


@pytest.mark.parametrize("head", ["yolov5", "yolox-decoded", "xyxy", "cxcywh"])
def test_no_hint_reads_undecoded_boxes_as_decoded(head):
    net = graphs.DetectorBuilder(size=SIZE, batch=1)
    model = net.build_model(net.ops.Sigmoid(net.add_branch(9)), net.add_conv(4, 7).reshape(-1))
    with pytest.raises(
        PraeError,
        match=r"flat head \(the boxes are not decoded|boxes are not decoded[;,] |contradicts",
    ):
        analyze_model(model, head=head)


def test_features_with_the_shape_of_the_head_are_not_selected():
    net = graphs.DetectorBuilder()
    rows = net.add_anchor_levels()[1]
    net.set_expected(*net.split_rows(rows))
    features = net.ops.Concat(*[net.add_branch(8) for _ in range(3)], axis=1)
    assert_correct_analysis(
        *analyze_model(net.build_model(rows, net.ops.Sigmoid(features)), head="yolov5")
    )


def test_a_mask_is_not_read_as_prototypes():
    analysis = analyze_model(graphs.make_opaque((1, 25200, 15), (1, 2, 640, 640)), head="yolov5")[1]
    assert (analysis.task, analysis.head.num_classes) == ("detect", 10)
