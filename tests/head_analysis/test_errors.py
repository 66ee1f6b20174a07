"""An unsupported or ambiguous head raises an error that names the cause and the remedy."""

from functools import partial

import pytest

from prae_deploy.errors import PraeError
from tests.head_analysis import graphs
from tests.head_analysis.checks import analyze_model
from tests.head_analysis.graphs import (
    make_centernet,
    make_generic,
    make_opaque,
    make_quantized,
    make_yolov5,
    make_yolov8,
    make_yolox,
)


def make_undecoded_priors():
    net = graphs.DetectorBuilder()
    return net.build_model(net.add_branch(4), net.add_scores())


def make_boxes_in_cells():
    net = graphs.DetectorBuilder(size=(256, 256))
    return net.build_model(net.add_priors_boxes() / net.make_grid()[1], net.add_scores())


def make_nms_after_top_k():
    net = graphs.DetectorBuilder()
    builder, selections = net.ops, []
    for _ in range(2):
        boxes, scores = net.add_priors_boxes(), net.add_scores()
        best, indices = builder.add_node(
            "TopK", builder.ReduceMax(scores, axes=[2]), [9], axis=1, outputs=2
        )
        selections.append(
            (builder.GatherElements(boxes, builder.Expand(indices, [1, 1, 4]), axis=1), best)
        )
    joined = [builder.Concat(*pair, axis=1) for pair in zip(*selections, strict=True)]
    return net.build_model(*graphs.FORMS["nms"](net, *joined))


ERROR_CASES = {
    "ambiguous": (
        partial(make_opaque, (1, 8400, 85)),
        {},
        "pass `--head yolox` or `--head yolox-decoded`",
    ),
    "boxes without a grid": (
        partial(make_opaque, (1, 100, 4), (1, 100, 7)),
        {},
        r"pass `--head xyxy --std S` or `--head cxcywh --std S` or `--head yxyx --std S` \(",
    ),
    "unknown name": (make_yolov5, {"head": "yolov4"}, "head must be one of yolov5, "),
    "v8 for v5": (make_yolov5, {"head": "yolov8"}, "contradicts .* matches yolov5;"),
    "v5 for v8": (make_yolov8, {"head": "yolov5"}, "contradicts .* matches yolov8;"),
    "v5 for decoded YOLOX": (
        partial(make_yolox, decoded=True),
        {"head": "yolov5"},
        "matches yolox-decoded;",
    ),
    "decoded for undecoded": (make_yolox, {"head": "yolox-decoded"}, "matches yolox;"),
    "centres for corners": (make_generic, {"head": "cxcywh"}, "matches xyxy;"),
    "y first for x first": (make_generic, {"head": "yxyx"}, "matches xyxy;"),
    "pose for detection": (make_yolov8, {"head": "yolov8-pose"}, "whose task is detect"),
    "v8 for CenterNet": (make_centernet, {"head": "yolov8"}, "matches centernet;"),
    "too many classes": (make_yolov8, {"num_classes": 4}, "fewer than 4 classes"),
    "logits": (
        partial(make_generic, scores="logits"),
        {},
        "`--activation sigmoid --std S` or `--activation softmax --background first --std S`",
    ),
    "a second sigmoid": (make_generic, {"activation": "sigmoid"}, "omit --activation"),
    "softmax": (
        partial(make_generic, scores="softmax"),
        {},
        "--background first .*--background last .*--background none",
    ),
    "softmax of two stages": (graphs.make_two_stage, {"head": "xyxy"}, "--background"),
    "no anchors": (graphs.make_yolov7_without_grid, {}, "--anchors 18 numbers"),
    "too few anchors": (
        graphs.make_yolov7_without_grid,
        {"anchors": (10, 13)},
        "--anchors has 2 numbers, expected 18",
    ),
    "unnamed maps": (
        partial(make_centernet, names="abc"),
        {},
        "whether 'b' holds the sizes.*--head centernet",
    ),
    "undecoded priors": (make_undecoded_priors, {}, "boxes are not decoded"),
    "boxes in cells": (make_boxes_in_cells, {}, "not boxes in the pixels of a 256×256 input"),
    "NMS after TopK": (make_nms_after_top_k, {}, "export it without NMS"),
    "shared scale, unfused": (
        partial(make_quantized, 2.5),
        {"fuse_head": False},
        "destroys the scores; omit --no-fuse-head",
    ),
    "shared scale, unknown": (
        partial(make_quantized, 2.5, "priors"),
        {},
        "destroys the scores; leave",
    ),
    "final": (partial(make_opaque, (1, 300, 6)), {}, "already outputs final detections"),
    "final by its values": (
        partial(graphs.make_constant, [[[1, 2, 3, 4, 0.5, 17]] * 9]),
        {},
        "final",
    ),
    "a softmax heat map": (make_centernet, {"activation": "softmax"}, "independent sigmoids"),
    "oriented": (
        partial(make_opaque, (1, 20, 8400), metadata={"task": "obb"}),
        {"head": "yolov8", "num_classes": 16},
        "1 angle channel",
    ),
    "classifier": (partial(make_opaque, (1, 1000)), {}, r"\[1,1000\] are not a detector's"),
    "segmenter": (partial(make_opaque, (1, 21, 64, 64)), {}, "are not a detector's"),
    "no outputs": (lambda: graphs.DetectorBuilder().build_model(), {}, "no outputs"),
    "no shape": (partial(make_opaque, (1, "a", "b")), {}, "neither declared nor computable"),
}


@pytest.mark.parametrize("name", ERROR_CASES)
def test_error_names_cause(name):
    build, hints, message = ERROR_CASES[name]
    model = build()
    with pytest.raises(PraeError, match=message):
        analyze_model(model, **hints)
