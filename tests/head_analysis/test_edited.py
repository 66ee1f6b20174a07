"""Hand-written and edited graphs are recognized correctly, or raise an error."""

from functools import partial

import numpy as np
import onnx_ir as ir
import pytest

from prae_deploy.errors import PraeError
from prae_deploy.graph.builder import GraphBuilder
from tests.head_analysis import graphs
from tests.head_analysis.checks import (
    analyze_model,
    assert_close,
    assert_correct_analysis,
    decode_analysis,
)
from tests.head_analysis.graphs import (
    FLOAT,
    DetectorBuilder,
    make_generic,
    make_yolov5,
    make_yolov8,
    make_yolox,
)


def make_identity_model(shape, source="input"):
    """One Identity, from an input, a constant, or an input of a model that takes no image."""
    net = DetectorBuilder(size=(640, 640), batch=1)
    if source == "no image":
        net.graph.inputs.clear()
    source_value = (
        np.zeros(shape) if source == "constant" else net.ops.add_input("head", FLOAT, shape)
    )
    return net.build_model(net.ops.Identity(source_value))


def replace_outputs(model, edit):
    """The model with `edit(ops, output)` as its outputs."""
    builder = GraphBuilder(model.graph)
    model.graph.outputs[:] = [
        tensor.value for tensor in edit(builder, builder.to_tensor(model.graph.outputs[0]))
    ]
    return model


def add_transpose(builder, output):
    return [builder.Transpose(output, perm=[0, 2, 1])]


@pytest.mark.parametrize("source", ["input", "constant", "no image"])
@pytest.mark.parametrize(
    ("shape", "head", "classes"),
    [
        ((1, 20, 85), "yolov5", 80),
        ((1, 3, 85), "yolov5", 80),
        ((1, 84, 20), "yolov8", 80),
        ((1, 84, 3), "yolov8", 80),
        ((1, 6, 6), "yolov8", 2),
        ((1, 3, 84), "xyxy", 80),
    ],
    ids=str,
)
def test_explicit_head_accepts_few_anchors(shape, head, classes, source):
    _, analysis = analyze_model(make_identity_model(shape, source), head=head)
    assert (analysis.family, analysis.head.num_classes) == (head, classes)


@pytest.mark.parametrize(
    ("shape", "hints", "family", "side"),
    [
        ((1, 84, 8400), {}, "yolov8", 640),
        (("batch", 25200, 85), {}, "yolov5", 640),
        ((1, 84, 2100), {}, "yolov8", 320),
        ((1, 3549, 85), {"head": "yolox"}, "yolox", 416),
    ],
    ids=str,
)
def test_model_without_image_input_is_recognized(shape, hints, family, side):
    _, analysis = analyze_model(make_identity_model(shape, "no image"), **hints)
    assert (analysis.family, analysis.head.num_classes) == (family, 80)
    assert analysis.image_size == (side, side)


def make_downscaling_model(downscale, **options):
    net = DetectorBuilder(size=(128, 192), **options)
    net.size, net.image = (64, 96), downscale(net.ops, net.image)
    return net.build_model(net.add_distribution_boxes(), net.add_scores())


def add_resize(builder, image):
    return builder.Resize(image, None, [1.0, 1.0, 0.5, 0.5])


def add_pool(builder, image):
    return builder.AveragePool(image, kernel_shape=[2, 2], strides=[2, 2])


def make_top_left_model(decoding):
    net = DetectorBuilder()
    boxes = decoding(net)
    low, high = boxes.slice(2, 0, 2), boxes.slice(2, 2, 4)
    return net.build_model(net.swap_axes(net.concat_channels(low, high - low, net.add_scores())))


def add_best_class(builder, scores):
    return [builder.ReduceMax(scores, axes=[2]), builder.ArgMax(scores, axis=2).cast(FLOAT)]


def make_best_class_model():
    net = DetectorBuilder()
    return net.build_model(net.add_distribution_boxes(), *add_best_class(net.ops, net.add_scores()))


ERROR_CASES = {
    "resized": (partial(make_downscaling_model, add_resize), {}, "resizes the image itself"),
    "resized, dynamic": (
        partial(make_downscaling_model, add_resize, dynamic=True),
        {},
        "resizes the image itself",
    ),
    "pooled": (
        partial(make_downscaling_model, add_pool),
        {},
        "not boxes in the pixels of a 128×192 input",
    ),
    "top left": (
        partial(make_top_left_model, DetectorBuilder.add_distribution_boxes),
        {},
        "top-left corner and a size",
    ),
    "top left, zero size for zero logits": (
        partial(make_top_left_model, DetectorBuilder.add_distances_boxes),
        {},
        "top-left corner and a size",
    ),
    "best class": (make_best_class_model, {}, "only each anchor's best class"),
    "few anchors": (
        partial(make_identity_model, (1, 20, 85)),
        {},
        "yolov5` or `--head yolov7` or `--head yolov8`",
    ),
    "the other family": (
        partial(make_identity_model, (1, 84, 8400)),
        {"head": "yolov5"},
        "contradicts",
    ),
    "one cell each": (
        partial(graphs.make_opaque, (1, 8400, 85)),
        {},
        "pass `--head yolox` or `--head yolox-decoded` or `--head xyxy",
    ),
    "objectness or a class": (
        lambda: replace_outputs(
            make_generic(form="packed"), lambda builder, rows: [rows.slice(2, 0, 6)]
        ),
        {},
        r"pass `--head xyxy --std S` \(",
    ),
}


@pytest.mark.parametrize("name", ERROR_CASES)
def test_unsupported_graph_raises(name):
    build, hints, message = ERROR_CASES[name]
    model = build()
    with pytest.raises(PraeError, match=message):
        analyze_model(model, **hints)


def test_decoding_that_reads_an_input_is_not_fused():
    net = DetectorBuilder()
    factor = net.ops.add_input("scale_factor", FLOAT, [1])
    _, analysis = analyze_model(
        net.build_model(net.add_distribution_boxes() / factor, net.add_scores())
    )
    assert not analysis.fused
    assert "'scale_factor' is optional" in analysis.notes[-1]


def test_input_of_replaced_nms_produces_note():
    net = DetectorBuilder()
    boxes, kept = graphs.FORMS["nms"](net, net.add_distribution_boxes(), net.add_scores())
    _, analysis = analyze_model(
        net.build_model(boxes / net.ops.add_input("scale_factor", FLOAT, [1]), kept)
    )
    assert "'scale_factor' no longer changes" in analysis.notes[-1]


@pytest.mark.parametrize(
    "change",
    [lambda builder, scores: builder.Min(scores, 0.998), lambda _, s: s * (s > 0.002).cast(FLOAT)],
    ids=["clipped", "zeroed"],
)
def test_decoding_that_changes_extreme_scores_is_not_fused(change):
    net = DetectorBuilder()
    assert not analyze_model(
        net.build_model(net.add_distribution_boxes(), change(net.ops, net.add_scores()))
    )[1].fused


@pytest.mark.parametrize("joined", [True, False])
def test_head_is_recognized_before_argmax(joined):
    def add_deepstream_outputs(builder, rows):
        parts = [rows.slice(2, 0, 4), *add_best_class(builder, rows.slice(2, 4, 7))]
        return [builder.Concat(*parts, axis=2)] if joined else parts

    model, analysis = analyze_model(
        replace_outputs(make_yolov8(transposed=True), add_deepstream_outputs)
    )
    assert (analysis.head.num_classes, analysis.fused) == (3, True)
    assert_correct_analysis(model, analysis)


@pytest.mark.parametrize("fuse_head", [True, False])
@pytest.mark.parametrize("normalized_keypoints", [True, False])
def test_keypoints_are_in_pixels(normalized_keypoints, fuse_head):
    net = DetectorBuilder(classes=1)
    (cells, strides), point, sides = (
        net.make_grid(),
        net.add_branch(3),
        np.array(net.size[::-1]) * 1.0,
    )
    xy, visibility = (
        (point.slice(2, 0, 2) * 2.0 + cells) * strides,
        net.ops.Sigmoid(point.slice(2, 2, 3)),
    )
    boxes, ground_truth = (
        net.to_center_size(net.add_distribution_boxes(16)) / np.tile(sides, 2),
        net.concat_channels(xy, visibility),
    )
    rows = net.concat_channels(
        boxes, net.add_scores(), xy / sides if normalized_keypoints else xy, visibility
    )
    model = net.build_model(net.swap_axes(rows), metadata={"kpt_shape": "[1, 3]"})
    model, analysis = analyze_model(model, fuse_head=fuse_head)
    assert (analysis.task, analysis.fused, analysis.notes) == ("pose", fuse_head, [])
    (_, _, keypoints), expected = decode_analysis(model, analysis, [ground_truth.value])
    assert_close([keypoints], expected)


def test_kept_and_removed_outputs_are_listed_in_note():
    net = DetectorBuilder()
    boxes, scores = net.add_distribution_boxes(16), net.add_scores()
    net.set_expected(boxes, scores)
    head = net.swap_axes(net.concat_channels(net.to_center_size(boxes), scores))
    model, analysis = analyze_model(
        net.build_model(head, features=net.add_branch(16), lanes=net.add_conv(4, 2))
    )
    assert analysis.notes == [
        "Outputs that are not part of the head are kept: 'lanes'.",
        "Outputs that are not part of the head are removed: 'features'.",
    ]
    assert_correct_analysis(model, analysis)
    assert not analyze_model(make_yolov5(raw_levels=True))[1].notes


@pytest.mark.parametrize("fuse_head", [True, False])
def test_stride_is_independent_of_fuse_head(fuse_head):
    strides = [
        analyze_model(build(), fuse_head=fuse_head)[1].stride
        for build in (make_yolov5, make_yolox, make_generic)
    ]
    assert strides == [32, 32, 1]


@pytest.mark.parametrize("fuse_head", [True, False])
def test_transposed_yolox_is_recognized(fuse_head):
    model, analysis = analyze_model(
        replace_outputs(make_yolox(), add_transpose), fuse_head=fuse_head
    )
    assert (analysis.family, analysis.fused) == ("yolox", fuse_head)
    assert_correct_analysis(model, analysis)


@pytest.mark.parametrize(
    ("build", "channels", "hints", "classes"),
    [
        (partial(make_yolox, classes=9), [0, 1, 2, 3, 4, 5, 7, 12], {}, [0, 2, 7]),
        (partial(make_yolov8, transposed=True, classes=9), range(6), {"head": "yolov8"}, [0, 1]),
    ],
    ids=["YOLOX", "transposed v8"],
)
def test_class_subset_decodes_to_ground_truth(build, channels, hints, classes):
    model = replace_outputs(
        build(), lambda builder, rows: [builder.Gather(rows, list(channels), axis=2)]
    )
    values = ir.convenience.create_value_mapping(model.graph)
    actual, (boxes, scores) = decode_analysis(
        *analyze_model(model, **hints), [values["true_boxes"], values["true_scores"]]
    )
    assert_close(actual, [boxes, scores[..., classes]])
