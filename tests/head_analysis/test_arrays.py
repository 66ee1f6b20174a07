"""`describe_arrays` derives a head from a family name and array shapes."""

import subprocess
import sys
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
import torch

from prae_deploy.errors import PraeError
from prae_deploy.head_analysis.arrays import describe_arrays
from prae_deploy.spec.settings import HeadHints
from tests import reference
from tests.head_analysis import graphs
from tests.head_analysis.checks import assert_close, evaluate_values
from tests.head_analysis.graphs import ANCHORS, make_generic, make_yolov5, make_yolov8, make_yolox

CASES = {
    "yolov5": (make_yolov5, {}),
    "yolov5-seg": (partial(make_yolov5, extras=32), {}),
    "yolov5-seg with 8 prototypes": (partial(make_yolov5, extras=8), {}),
    "yolov5 with its raw levels": (partial(make_yolov5, raw_levels=True), {}),
    "yolov7 with one class": (partial(make_yolov5, classes=1, objectness_alone=True), {}),
    "yolov7 without grid": (graphs.make_yolov7_without_grid, {"anchors": ANCHORS}),
    "yolo26": (make_yolov8, {}),
    "yolox square": (partial(make_yolox, size=(96, 96)), {}),
    "yolox oblong": (make_yolox, {"image_size": (64, 96)}),
    "yolox-decoded": (partial(make_yolox, decoded=True), {}),
    "xyxy": (make_generic, {}),
    "xyxy transposed": (partial(make_generic, form="both transposed"), {}),
    "xyxy of logits": (partial(make_generic, scores="logits"), {"activation": "sigmoid"}),
    "xyxy by class": (graphs.make_two_stage, {"background": "first"}),
    "yxyx": (partial(make_generic, order="yxyx", form="one box for all"), {}),
    "cxcywh": (partial(make_generic, order="cxcywh", form="packed"), {}),
}


def describe_shapes(name, shapes, image_size=None, **hints):
    return describe_arrays(name, tuple(map(tuple, shapes)), HeadHints(**hints), image_size)


def evaluate_outputs_and_ground_truth(model):
    values = ir.convenience.create_value_mapping(model.graph)
    expected = [*model.graph.outputs, values["true_boxes"], values["true_scores"]]
    *outputs, boxes, scores = evaluate_values(model, expected, (2, 3, 64, 96))
    return outputs, (boxes, scores)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("case", CASES)
def test_arrays_decode_to_ground_truth(case, convert):
    build, hints = CASES[case]
    outputs, ground_truth = evaluate_outputs_and_ground_truth(build())
    head, views = describe_shapes(case.split()[0], [output.shape for output in outputs], **hints)
    tensors = [
        np.asarray(tensor) for tensor in (views or list)([convert(output) for output in outputs])
    ]
    assert all(any(np.shares_memory(tensor, output) for output in outputs) for tensor in tensors)
    assert_close(reference.decode_head(head, tensors), ground_truth)


def test_centernet_arrays_decode_to_ground_truth():
    (heat, *pair), ground_truth = evaluate_outputs_and_ground_truth(graphs.make_centernet())
    tensors = [heat, np.concatenate(pair, axis=1)]
    head, _ = describe_shapes(
        "centernet", [tensor.shape for tensor in tensors], activation="sigmoid"
    )
    assert_close(reference.decode_head(head, tensors), ground_truth)


@pytest.mark.parametrize(
    ("name", "shape", "hints", "expected"),
    [
        ("yolov8-pose", (1, 56, 8400), {}, (1, 51)),
        ("yolov8-pose", (1, 56, 8400), {"num_classes": 4}, (4, 48)),
        ("yolov8-seg", (1, 116, 8400), {}, (80, 32)),
        ("yolov8", (1, 1204, 84), {}, (1200, 0)),
        ("yolov8", (1, 5004, 84), {"num_classes": 5000}, (5000, 0)),
        ("yolov5", (1, 10, 84), {}, (79, 0)),
    ],
)
def test_channels_split_into_classes_and_extras(name, shape, hints, expected):
    head, _ = describe_shapes(name, [shape], **hints)
    assert (head.num_classes, head.num_extras) == expected


@pytest.mark.parametrize(
    ("name", "shapes", "hints", "message"),
    [
        ("yolov8", [(1, 8400, 84)], {}, r"is \[B,4\+classes,anchors\], and .* looks transposed"),
        ("yolov5", [(1, 84, 8400)], {}, "looks transposed"),
        ("yolov5", [(1, 85, 2100)], {"num_classes": 80}, "looks transposed"),
        ("yolov5", [(25200, 85)], {}, r"one array \[B,anchors,5\+classes\], not \[25200,85\]"),
        ("yolov5", [(1, 100, 5)], {}, r"not \[1,100,5\]"),
        ("yolov8-seg", [(1, 20, 8400)], {}, "16 channels for classes and extras"),
        ("yolov8", [(1, 84, 8400)], {"num_classes": 81}, "cannot be 81 classes"),
        ("yolov8-obb", [(1, 20, 8400)], {"num_classes": 16}, "1 angle channel"),
        ("yolox", [(1, 5040, 85)], {}, "pass the network's height and width"),
        ("yolov7", [(1, 3, 8, 8, 85)], {}, "--anchors 6 numbers"),
        ("xyxy", [(1, 100, 4), (1, 99, 3)], {}, "expected boxes"),
        ("xyxy", [(1, 9, 7)], {"activation": "softmax"}, "apply it to the scores"),
        ("xyxy", [(1, 9, 4), (1, 9, 1)], {"background": "last"}, "only one class"),
        ("centernet", [(1, 3, 8, 8), (1, 2, 8, 8), (1, 2, 8, 8)], {}, "concatenated"),
        ("centernet", [(1, 3, 8, 8), (1, 4, 8, 8)], {"image_size": (24, 32)}, "does not cover"),
        ("yolov8", [(1, 116, 84), (1, 32, 16, 16)], {}, "with mask prototypes, it is yolov8-seg"),
        ("yolov8", [(1, 5, 84)], {"num_classes": 2}, "has 1 channel for"),
        ("yolov8", [], {}, "no outputs"),
        ("yolov4", [(1, 9, 9)], {}, "head must be one of"),
    ],
)
def test_invalid_shapes_raise(name, shapes, hints, message):
    with pytest.raises(PraeError, match=message):
        describe_shapes(name, shapes, **hints)


def test_onnx_is_not_imported():
    code = "import sys, prae_deploy.head_analysis.arrays; "
    code += "print([m for m in sys.modules if 'onnx' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
