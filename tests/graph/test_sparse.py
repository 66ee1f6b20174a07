"""A sparse head gives the dense head's detections, and turns back into it."""

import json
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prae_deploy import Detector, append, demo
from prae_deploy.graph.passes.sparse import branches, cell_selection, is_sparse
from prae_deploy.runtime.backends.onnxruntime import make_dense_model, open_session
from tests.commands import run_cli
from tests.head_analysis import graphs


class BranchBuilder(graphs.DetectorBuilder):
    """Each head convolution comes after the `steps` that are named, on a map of 8 channels."""

    def __init__(self, steps, **options):
        super().__init__(**options)
        self.steps = steps

    def add_conv(self, stride, channels):
        x = self.ops.Tanh(super().add_conv(stride, 8))
        for step in self.steps:
            x = STEPS[step](self, x)
        return self.add_layer(x, channels, (1, 1))

    def add_layer(self, x, channels=8, kernel=(3, 3), group=1, dilation=1, bias=True):
        weight = self.random.normal(
            0, (8 / group * np.prod(kernel)) ** -0.5, (channels, 8 // group, *kernel)
        )
        pads = [side // 2 * dilation for side in kernel] * 2
        biases = [self.random.normal(size=channels) * 0.3] * bias
        return self.ops.Conv(x, weight, *biases, pads=pads, group=group, dilations=[dilation] * 2)


STEPS = {
    "3x3": lambda net, x: net.add_layer(x),
    "1x5": lambda net, x: net.add_layer(x, kernel=(1, 5), bias=False),
    "dilated": lambda net, x: net.add_layer(x, dilation=2),
    "depthwise": lambda net, x: net.add_layer(x, group=8),
    "grouped": lambda net, x: net.add_layer(x, group=4),
    "silu": lambda net, x: x * net.ops.Sigmoid(x),
    "residual": lambda net, x: x + net.add_layer(x),
    "prelu": lambda net, x: net.ops.PRelu(x, net.random.random((8, 1, 1))),
    "norm": lambda net, x: net.ops.BatchNormalization(x, *net.random.uniform(0.5, 1.5, (4, 8))),
    "pool": lambda net, x: net.ops.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "squeeze": lambda net, x: x * net.ops.Sigmoid(net.ops.GlobalAveragePool(x)),
}


def assert_same(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=2e-3)


@settings(max_examples=25)
@given(
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=4),
    family=st.sampled_from(["yolov8", "yolov5", "yolox"]),
    batch=st.sampled_from([1, 3, None]),
    opset=st.sampled_from([13, 18]),
    threshold=st.sampled_from([0.0, 0.3, 0.55, 0.7, 0.99]),
    has_library=st.booleans(),
)
def test_sparse_branch_matches_dense(steps, family, batch, opset, threshold, has_library):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "DetectorBuilder", lambda **options: BranchBuilder(steps, **options))
        model = getattr(graphs, f"make_{family}")(batch=batch or 1, opset=opset)
        if batch is None:
            model.graph.inputs[0].shape = ir.Shape(["batch", 3, 64, 96])
        # The sparse branch must also be right where it is slower.
        patch.setattr(
            cell_selection, "_get_max_sparse_fraction", lambda _: 2.0 if threshold else 0.5
        )
        patch.setattr(branches, "_OVERHEAD_MULTIPLICATIONS", 0 if opset == 13 else 1e9)
        options = {"indices": True, "candidate_count": True, "runtime_thresholds": True}
        sparse, dense = (
            append(ir.to_proto(model), sparse_head=x, **options) for x in (True, False)
        )
    assert is_sparse(sparse) and not is_sparse(dense)
    feeds = {
        "images": np.random.default_rng(0).random((batch or 2, 3, 64, 96), "f"),
        "score_threshold": np.array([threshold], "f"),
        "iou_threshold": np.array([0.5], "f"),
    }
    expected = open_session(dense).run(None, feeds)
    session = (
        open_session(sparse)
        if has_library
        else onnxruntime.InferenceSession(sparse.SerializeToString())
    )
    actual = session.run(None, feeds)
    # Near ties may swap two rows, so compare by anchor.
    orders = [np.argsort(outputs[4], axis=1, kind="stable") for outputs in (actual, expected)]
    assert_same(
        *(
            [*x[::5], *(y[np.arange(len(order))[:, None], order] for y in x[1:5])]
            for x, order in zip((actual, expected), orders, strict=True)
        )
    )
    assert_same(open_session(make_dense_model(sparse, "any")).run(None, feeds), expected)


@pytest.mark.parametrize("size", [(320, 320), (96, 160)])
@pytest.mark.parametrize(
    "options", [{}, {"class_thresholds": {1: 0.01}}, {"preset": "eval"}], ids=str
)
def test_sparse_matches_dense_at_dynamic_sizes_and_corners(size, options):
    scene, ((x1, y1, x2, y2), *_), _ = demo.scene(0)
    x, y = int(x1 + x2) // 2, int(y1 + y2) // 2
    images = [scene, scene[y:, x:], scene[:y, :x]]  # An object's centre lies in a corner.
    sparse, dense = (
        Detector(
            append(
                demo.MODEL,
                image_size=size,
                resize="stretch",
                sparse_head=x,
                indices=True,
                **options,
            )
        )(images)
        for x in (True, False)
    )
    assert sum(map(len, dense)) > 3
    for actual, expected in zip(sparse, dense, strict=True):
        assert_same(
            [actual.boxes[:9], actual.indices[:9]], [expected.boxes[:9], expected.indices[:9]]
        )


def test_gpu_targets_restore_dense_graph():
    sparse = append(demo.MODEL)
    onnx.checker.check_model(sparse, full_check=True)
    for target in "tensorrt", "portable":
        restored = make_dense_model(sparse, target)
        direct = append(demo.MODEL, target=target, max_candidates=3840)
        op_counts = [
            Counter(node.op_type for node in model.graph.node) for model in (restored, direct)
        ]
        assert not op_counts[0] - op_counts[1] and op_counts[0]["Conv"] == op_counts[1]["Conv"]
    assert not is_sparse(append(demo.MODEL, fp16=True))


def test_inspect_reports_dense_fields(data):
    assert (
        "boxes at strides 8, 16, 32: sparse" in run_cli("inspect", data / "models/yolov8n.onnx").out
    )
    assert (
        "Sparse    nothing: the head is not"
        in run_cli("inspect", data / "models/yolov8n-int8.onnx").out
    )


@pytest.mark.parametrize("name", ["yolov5n-dynamic", "yolox_nano", "yolov8n-seg", "yolo11n-pose"])
def test_sparse_matches_dense_on_real_models(data, name):
    image_records = json.loads((data / "coco/test.json").read_text())["images"][:4]
    images = [data / "coco/images" / image["file_name"] for image in image_records]
    sparse, dense = (append(data / f"models/{name}.onnx", sparse_head=x) for x in (True, False))
    assert sparse.ByteSize() < 1.03 * dense.ByteSize()
    for actual, expected in zip(Detector(sparse)(images), Detector(dense)(images), strict=True):
        fields = ["boxes", "scores", "classes", *["extras"] * (expected.extras is not None)]
        assert_same(*([getattr(x, field) for field in fields] for x in (actual, expected)))
