"""Every documented layout decodes to the detector's true boxes and scores."""

from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prae_deploy import Detector, PraeError, append
from prae_deploy.head_analysis.errors import AmbiguousHeadError
from prae_deploy.spec.head import BoxCoding
from tests.head_analysis import graphs
from tests.head_analysis.checks import (
    analyze_model,
    assert_close,
    assert_correct_analysis,
    decode_analysis,
)
from tests.head_analysis.graphs import (
    ANCHORS,
    make_centernet,
    make_generic,
    make_yolov5,
    make_yolov8,
    make_yolox,
)

make_yolo_nas = partial(make_generic, boxes="distribution")
make_gridless, make_end_to_end = graphs.make_yolov7_without_grid, graphs.make_yolov7_end_to_end

# The graph, the hints that it needs, its family, and whether its decoding can be fused.
LAYOUTS = {
    "v5": (make_yolov5, {}, "yolov5", True),
    "v5 at opset 11": (partial(make_yolov5, opset=11), {}, "yolov5", True),
    "v5 with its raw levels": (partial(make_yolov5, raw_levels=True), {}, "yolov5", True),
    "v5 with one class": (partial(make_yolov5, classes=1), {}, "yolov5", True),
    "v5 with masks": (partial(make_yolov5, extras=32), {}, "yolov5", True),
    "v5 declared dynamic": (
        partial(make_yolov5, dynamic=True, metadata={"imgsz": "[64, 96]"}),
        {},
        "yolov5",
        True,
    ),
    "v7 with one class": (
        partial(make_yolov5, classes=1, objectness_alone=True),
        {"head": "yolov7"},
        "yolov7",
        True,
    ),
    "v7 without grid": (make_gridless, {"anchors": ANCHORS}, "yolov7", True),
    "v7 without grid, one class": (
        partial(make_gridless, classes=1),
        {"anchors": ANCHORS, "head": "yolov7"},
        "yolov7",
        True,
    ),
    "v7 end to end": (make_end_to_end, {}, "yolov5", True),
    "v7 end to end, one class": (partial(make_end_to_end, classes=1), {}, "yolov7", True),
    "v6": (partial(make_yolov8, ones=True), {}, "yolov5", True),
    "v8 transposed": (partial(make_yolov8, transposed=True), {}, "cxcywh", True),
    "v8 by an alias": (make_yolov8, {"head": "yolo11"}, "yolov8", True),
    "v9 dual": (partial(make_yolov8, dual=True), {}, "yolov8", True),
    "YOLOX": (make_yolox, {}, "yolox", True),
    "YOLOX with one class": (partial(make_yolox, classes=1), {}, "yolox", True),
    "YOLOX with four classes": (partial(make_yolox, classes=4), {}, "yolox", True),
    "YOLOX dynamic": (partial(make_yolox, dynamic=True), {}, "yolox", True),
    "YOLOX decoded": (partial(make_yolox, decoded=True), {}, "yolox-decoded", True),
    "YOLO-NAS": (make_yolo_nas, {}, "xyxy", True),
    "PP-YOLOE": (partial(make_yolo_nas, form="classes first"), {}, "xyxy", True),
    "four classes first": (
        partial(make_generic, classes=4, form="scores first"),
        {},
        "xyxy",
        False,
    ),
    "normalized, four classes first": (
        partial(make_generic, classes=4, normalized=True, form="scores first"),
        {},
        "xyxy",
        False,
    ),
    "no batch": (partial(make_generic, form="no batch", batch=1), {}, "xyxy", False),
    "softmax": (partial(make_generic, scores="softmax"), {"background": "first"}, "xyxy", False),
    "sigmoid logits": (
        partial(make_yolo_nas, scores="logits"),
        {"activation": "sigmoid"},
        "xyxy",
        True,
    ),
    "softmax logits": (
        partial(make_generic, scores="softmax logits", form="packed", opset=11),
        {"activation": "softmax", "background": "first"},
        "xyxy",
        False,
    ),
    "two stages": (graphs.make_two_stage, {"background": "first", "head": "xyxy"}, "xyxy", False),
    "NMS": (partial(make_yolo_nas, form="nms"), {}, "xyxy", True),
    "NMS of yxyx": (partial(make_generic, form="nms", order="yxyx"), {}, "yxyx", False),
    "EfficientNMS": (
        partial(make_yolo_nas, form="efficient nms", order="cxcywh"),
        {},
        "cxcywh",
        True,
    ),
    "EfficientNMS of logits": (
        partial(make_yolo_nas, form="efficient nms with sigmoid", scores="logits"),
        {},
        "xyxy",
        True,
    ),
    "EfficientNMS with background": (
        partial(make_generic, form="efficient nms with background", scores="softmax"),
        {},
        "xyxy",
        False,
    ),
}


@pytest.mark.parametrize("fuse_head", [True, False])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_decodes_to_ground_truth(name, fuse_head):
    build, hints, family, fusable = LAYOUTS[name]
    model, analysis = analyze_model(build(), fuse_head=fuse_head, **hints)
    assert (analysis.family, analysis.fused) == (family, fusable and fuse_head)
    assert any("is kept" in note for note in analysis.notes) == (fuse_head and not fusable)
    assert_correct_analysis(model, analysis)


@settings(max_examples=60)
@given(
    boxes=st.sampled_from(["priors", "distribution"]),
    order=st.sampled_from(["xyxy", "yxyx", "cxcywh"]),
    normalized=st.booleans(),
    form=st.sampled_from([*graphs.FORMS][:7]),
    classes=st.integers(1, 6),
    size=st.sampled_from([(64, 64), (64, 160), (128, 32)]),
    opset=st.sampled_from([11, 13, 18]),
    fuse_head=st.booleans(),
)
def test_generic_layouts_decode_to_ground_truth(fuse_head, **form):
    model, analysis = analyze_model(make_generic(**form), fuse_head=fuse_head)
    assert analysis.family == form["order"]
    assert_correct_analysis(model, analysis, 1e-3 if form["form"] == "half scores" else 1e-4)


@pytest.mark.parametrize(
    ("options", "hints"),
    [
        ({}, {}),
        ({"ending": "sigmoid", "dynamic": True}, {}),
        ({"ending": "peaks"}, {}),
        ({"names": ("heat", "offset", "size"), "offsets_first": True}, {}),
        ({"names": "abc", "classes": 2}, {"head": "centernet"}),
        ({"ending": "top-k"}, {}),
        ({"ending": "top-k", "offsets_first": True, "classes": 2}, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("fuse_head", [True, False])
def test_centernet_decodes_to_ground_truth(options, hints, fuse_head):
    model, analysis = analyze_model(make_centernet(**options), fuse_head=fuse_head, **hints)
    assert (analysis.head.box_coding, analysis.fused) == (BoxCoding.CENTERNET, fuse_head)
    assert_correct_analysis(model, analysis)


def test_anchors_and_strides_are_exact():
    levels = analyze_model(make_yolov5())[1].head.levels
    assert [side for level in levels for side in level.anchor] == list(ANCHORS)
    assert [level.stride for level in levels] == [8] * 3 + [16] * 3 + [32] * 3


def test_undecoded_levels_support_dynamic_size():
    fused, unfused = (
        decode_analysis(
            *analyze_model(make_yolox(dynamic=True), fuse_head=fuse), shape=(3, 3, 160, 32)
        )[0]
        for fuse in (True, False)
    )
    assert_close(unfused, fused)


def test_one_class_model_notes_assumed_family():
    assert "--head yolov7" in analyze_model(make_yolov5(classes=1))[1].notes[0]
    assert not analyze_model(make_yolov5(classes=1), head="yolov5")[1].notes


def test_unused_anchors_are_noted():
    assert "--anchors is not used" in analyze_model(make_yolov5(), anchors=ANCHORS)[1].notes[0]


def test_separate_extras_tensor_is_passed_through():
    net = graphs.DetectorBuilder()
    model, analysis = analyze_model(
        net.build_model(net.add_branch(5), net.add_distribution_boxes(), net.add_scores())
    )
    actual, (extras, boxes, scores) = decode_analysis(model, analysis, list(model.graph.outputs))
    assert analysis.fused
    assert_close(actual, [boxes, scores, extras])


def test_masks_need_no_metadata():
    model, analysis = analyze_model(make_yolov5(extras=32))
    assert (analysis.task, analysis.prototypes) == ("segment", model.graph.outputs[1])


def test_channels_after_num_classes_become_extras():
    model, analysis = analyze_model(make_yolov8(classes=5), num_classes=2)
    (_, scores, extras), (output,) = decode_analysis(model, analysis, list(model.graph.outputs))
    assert_close([scores, extras], np.split(output.swapaxes(1, 2)[..., 4:], [2], axis=2))


def test_different_decoding_is_not_fused():
    net = graphs.DetectorBuilder()
    boxes, scores = net.add_distribution_boxes(16) + 0.1, net.add_scores()
    net.set_expected(boxes, scores)
    model, analysis = analyze_model(
        net.build_model(net.swap_axes(net.concat_channels(net.to_center_size(boxes), scores)))
    )
    assert (analysis.family, analysis.fused) == ("yolov8", False)
    assert "up to 0.1 pixels" in analysis.notes[0]
    assert_correct_analysis(model, analysis)


@pytest.mark.parametrize(("shift", "is_fused"), [(0.0, True), (0.1, False)])
def test_float16_casts_do_not_affect_fusion(shift, is_fused):
    net = graphs.DetectorBuilder()
    boxes, scores = net.add_distribution_boxes(16) + shift, net.add_scores()
    net.set_expected(boxes, scores)
    rows = net.concat_channels(net.to_center_size(boxes), scores)
    rounded = rows.cast(ir.DataType.FLOAT16).cast(ir.DataType.FLOAT)
    model, analysis = analyze_model(net.build_model(net.swap_axes(rounded)))
    assert analysis.fused == is_fused
    assert_correct_analysis(model, analysis, 1e-4 if is_fused else 2e-3)


def test_clipped_boxes_stay_clipped():
    net = graphs.DetectorBuilder()
    boxes, scores = net.ops.Clip(net.add_distribution_boxes(), 0.0, 96.0), net.add_scores()
    net.set_expected(boxes, scores)
    model, analysis = analyze_model(net.build_model(boxes, scores))
    assert (analysis.family, analysis.fused) == ("xyxy", False)
    assert_correct_analysis(model, analysis)


def test_shared_quantization_scale_is_bypassed():
    model, analysis = analyze_model(graphs.make_quantized(2.5))
    assert analysis.fused
    assert "one scale for boxes and scores" in analysis.notes[0]
    assert_correct_analysis(model, analysis)


def test_per_channel_quantization_is_not_fused():
    _, analysis = analyze_model(graphs.make_quantized(np.array([1.0] * 4 + [1 / 255] * 3)))
    assert (analysis.fused, analysis.notes) == (
        False,
        ["The graph's own decoding is kept: it is quantized."],
    )


@pytest.mark.parametrize(
    ("shapes", "hints", "metadata", "expected"),
    [
        ([(1, 25200, 85)], {}, None, ("yolov5", 80, "detect")),
        ([(1, 25200, 6)], {}, None, ("yolov5", 1, "detect")),
        ([(1, 84, 8400)], {}, None, ("yolov8", 80, "detect")),
        ([(1, 116, 8400), (1, 32, 160, 160)], {}, None, ("yolov8", 80, "segment")),
        ([(1, 56, 8400)], {}, {"kpt_shape": "[17, 3]"}, ("yolov8", 1, "pose")),
        ([(1, 56, 8400)], {"head": "yolo11-pose"}, None, ("yolov8", 1, "pose")),
        ([(1, 8400, 85)], {"head": "yolox"}, None, ("yolox", 80, "detect")),
        ([(1, 100, 4), (1, 100, 7)], {"head": "yxyx"}, None, ("yxyx", 7, "detect")),
    ],
    ids=str,
)
def test_custom_operator_requires_explicit_head(shapes, hints, metadata, expected):
    with pytest.raises(PraeError, match="--head"):
        analyze_model(graphs.make_opaque(*shapes, metadata=metadata))
    _, analysis = analyze_model(
        graphs.make_opaque(*shapes, metadata=metadata), **{"head": expected[0]} | hints
    )
    assert (analysis.family, analysis.head.num_classes, analysis.task) == expected
    assert "cannot be evaluated" in analysis.notes[0]


def test_box_format_of_constants_is_inferred_from_values():
    random = np.random.default_rng(0)
    low, scores = random.uniform(0, 60, (1, 50, 2)), random.random((1, 50, 3))
    assert (
        analyze_model(graphs.make_constant(np.dstack([low, low + 9]), scores))[1].family == "xyxy"
    )
    assert (
        analyze_model(graphs.make_constant(np.dstack([low, low * 0 + 9]), scores))[1].family
        == "cxcywh"
    )


def make_undecoded_model(kind):
    """A graph's undecoded outputs, and the decoding that must be among the choices."""
    net, sizes = graphs.DetectorBuilder(), np.reshape(graphs.ANCHORS, (3, 3, 2))
    (cells, strides), builder = net.make_grid(), net.ops
    if kind in ("rtmdet", "fcos"):
        sides, logits, objectness_score = net.add_branch(4), net.add_branch(3), net.add_branch(1)
        if kind == "rtmdet":
            net.set_expected(net.add_distances_boxes(sides / strides), builder.Sigmoid(logits))
            return (
                net.build_model(logits, sides),
                {},
                {"in_pixels": True, "cell_offset": 0.5, "activation": "sigmoid"},
            )
        net.set_expected(
            net.add_distances_boxes(sides),
            builder.Sqrt(builder.Sigmoid(logits) * builder.Sigmoid(objectness_score)),
        )
        return (
            net.build_model(logits, sides, objectness_score),
            {},
            {"coding": "distances", "in_pixels": False, "cell_offset": 0.5},
        )
    if kind == "fastestdet":
        objectness_score, box, logits = (net.add_conv(16, width) for width in (1, 4, 3))
        activated = builder.Sigmoid(objectness_score), box, builder.Softmax(logits, axis=1)
        rows = [net.flatten_levels([x], n) for x, n in zip(activated, (1, 4, 3), strict=True)]
        center = (builder.Tanh(rows[1].slice(2, 0, 2)) + net.make_cells(16)) * 16.0
        size = builder.Sigmoid(rows[1].slice(2, 2, 4)) * [96.0, 64.0]
        net.set_expected(net.to_corners(center, size), rows[0] ** 0.6 * rows[2] ** 0.4)
        return net.build_model(builder.Concat(*activated, axis=1)), {}, {"coding": "fastestdet"}
    anchors = (
        np.vstack(
            [
                np.tile(pairs, (len(net.make_cells(n)), 1))
                for n, pairs in zip(graphs.STRIDES, sizes, strict=True)
            ]
        )
        * 1.0
    )
    cells, strides, hints = cells.repeat(3, 0), strides.repeat(3, 0), {"anchors": graphs.ANCHORS}
    if kind == "yolov3":
        maps = [net.add_conv(stride, 24) for stride in graphs.STRIDES]
        rows = net.flatten_levels(maps, 24).reshape(0, -1, 8)
        center = (builder.Sigmoid(rows.slice(2, 0, 2)) + cells) * strides
        scores = builder.Sigmoid(rows.slice(2, 4, 5)) * builder.Sigmoid(rows.slice(2, 5, 8))
        net.set_expected(net.to_corners(center, builder.Exp(rows.slice(2, 2, 4)) * anchors), scores)
        return net.build_model(*maps), hints, {"coding": "yolov3", "num_classes": 3}
    deltas, logits, points = (net.add_branch(3 * n).reshape(0, -1, n) for n in (4, 2, 10))
    center = deltas.slice(2, 0, 2) * (0.1 * anchors) + (cells + 0.5) * strides
    scores = builder.Softmax(logits, axis=2)
    net.set_expected(
        net.to_corners(center, builder.Exp(deltas.slice(2, 2, 4) * 0.2) * anchors),
        scores.slice(2, 1, 2),
    )
    return (
        net.build_model(deltas, scores, points),
        hints,
        {"background": "first", "keypoint_size": 2},
    )


@pytest.mark.parametrize("kind", ["rtmdet", "fcos", "fastestdet", "yolov3", "retinaface"])
def test_choices_include_true_decoding(kind):
    model, hints, attributes = make_undecoded_model(kind)
    with pytest.raises(AmbiguousHeadError) as error:
        analyze_model(model, **hints)
    choices = [choice.decoding for choice in error.value.choices]
    (true_decoding,) = [
        x for x in choices if all(getattr(x, key) == attributes[key] for key in attributes)
    ]
    model, analysis = analyze_model(make_undecoded_model(kind)[0], decoding=true_decoding)
    actual, ground_truth = decode_analysis(
        model,
        analysis,
        [
            ir.convenience.create_value_mapping(model.graph)[n]
            for n in ("true_boxes", "true_scores")
        ],
    )
    # The anchors are in another order.
    assert_close(*([np.sort(x, axis=1) for x in arrays] for arrays in (actual, ground_truth)))


def test_detr_queries_are_not_clustered():
    net = graphs.DetectorBuilder()
    queries = net.add_branch(8).slice(1, 0, 20)
    logits, raw = (net.ops.MatMul(queries, net.random.normal(size=(8, n))) for n in (6, 4))
    box = net.ops.Sigmoid(raw)
    pixels = net.to_corners(box.slice(2, 0, 2), box.slice(2, 2, 4)) * [96.0, 64.0, 96.0, 64.0]
    net.set_expected(pixels, net.ops.Softmax(logits, axis=2).slice(2, 0, 5))
    model, analysis = analyze_model(
        net.build_model(logits, box), activation="softmax", background="last"
    )
    assert analysis.head.final
    assert_correct_analysis(model, analysis)


def test_final_rows_get_the_standard_outputs():
    rows = np.array([[[1, 2, 30, 40, 0.5, 2], [1, 2, 30, 41, 0.9, 2], [0, 0, 9, 9, 0.1, 0]]], "f")
    fused = append(ir.to_proto(graphs.make_constant(rows)), head="rows", num_classes=3)
    (detections,) = Detector(fused)(np.zeros((64, 96, 3), np.uint8))
    np.testing.assert_array_equal(
        np.c_[detections.boxes, detections.scores, detections.classes], rows[0, [1, 0]]
    )
