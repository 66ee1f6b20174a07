"""The NMS baselines must compute complete, correct results for their timings to be comparable."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import torch

from benchmarks.lower_bound import get_selection_scores
from prae_deploy import Detections, PraeError
from prae_deploy.benchmark.agreement import check_agreement
from prae_deploy.benchmark.graph_nms import add_onnx_nms, parse_onnx_nms
from prae_deploy.benchmark.torch_nms import TorchPipeline, copy_to_host, get_nms_threshold
from prae_deploy.graph.builder import GraphBuilder
from prae_deploy.spec.settings import Settings
from tests import cases, reference
from tests.graph.models import make_empty_model, make_session


def generate_head(layout, **changes):
    return cases.generate_head(np.random.default_rng(1), **cases.LAYOUTS[layout] | changes)


def select_reference_candidates(head, tensors, settings, image):
    boxes, scores, _ = (array[image] for array in reference.decode_head(head, tensors))
    boxes = np.broadcast_to(boxes.reshape(len(scores), -1, 4), (*scores.shape, 4))
    indices = reference.select_candidates(
        boxes, scores, settings.candidate_threshold, settings.multi_label
    )
    return boxes[indices], scores[indices], indices[1]


def run_greedy_nms(boxes, scores, classes, threshold):
    overlaps, kept = (
        (reference.compute_iou(boxes, boxes) > threshold) & (classes == classes[:, None]),
        [],
    )
    for index in range(len(scores)):
        if not overlaps[index, kept].any():
            kept.append(index)
    return boxes[kept], scores[kept], classes[kept]


def assert_same_set(actual, expected):
    def sort_rows(boxes, scores, classes):
        rows = np.column_stack([classes, boxes, scores])
        return rows[np.lexsort((rows[:, 1], rows[:, 0]))]

    assert len(expected[1]) > 10
    np.testing.assert_allclose(sort_rows(*actual), sort_rows(*expected), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("preset", ["deploy", "eval"])
@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_torch_candidates_match_reference(layout, preset):
    (head, tensors), settings = generate_head(layout), Settings.from_preset(preset)
    actual = TorchPipeline(head, settings).select_candidates(
        [torch.from_numpy(tensor[0]) for tensor in tensors]
    )
    assert_same_set(actual, select_reference_candidates(head, tensors, settings, 0))


def run_torch_peer(head, tensors, settings):
    return copy_to_host(TorchPipeline(head, settings)([*map(torch.from_numpy, tensors)]))


def run_onnx_peer(head, tensors, settings):
    model, feeds = make_empty_model(), {f"in{n}": tensor for n, tensor in enumerate(tensors)}
    builder = GraphBuilder(model.graph)
    inputs = [
        builder.add_input(name, ir.DataType.FLOAT, array.shape) for name, array in feeds.items()
    ]
    add_onnx_nms(builder, head, inputs, settings)
    return parse_onnx_nms(make_session(ir.to_proto(model)).run(None, feeds), len(tensors[0]))


@pytest.mark.parametrize("peer", [run_torch_peer, run_onnx_peer])
@pytest.mark.parametrize("layout", ["v5", "v8", "xyxy"])
def test_peer_matches_reference_nms(layout, peer):
    head, tensors = generate_head(layout, batch=2)
    settings = Settings.from_preset("eval", score_threshold=0.2, candidate_threshold=0.2)
    for image, detections in enumerate(peer(head, tensors, settings)):
        candidates = select_reference_candidates(head, tensors, settings, image)
        expected = run_greedy_nms(*candidates, get_nms_threshold(settings))
        assert_same_set((detections.boxes, detections.scores, detections.classes), expected)


@pytest.mark.parametrize("layout, values", [("v5", 157), ("v8", 157 * 19), ("v5_raw", 3 * 83)])
def test_lower_bound_reads_objectness_or_all_class_scores(layout, values):
    assert sum(view.size for view in get_selection_scores(*generate_head(layout))) == values


def test_check_agreement_raises_on_mismatch():
    boxes = np.float32([[0, 0, 10, 10], [50, 50, 70, 70]])
    detections = Detections(boxes, np.float32([0.9, 0.8]), np.int32([0, 1]))
    check_agreement("both", [detections], [replace(detections, boxes=boxes + 1)])
    empty = Detections(boxes[:0], detections.scores[:0], detections.classes[:0])
    for other in (
        replace(detections, boxes=boxes + 9),
        replace(detections, classes=np.int32([1, 0])),
        empty,
    ):
        with pytest.raises(PraeError, match="disagree on 2 of the top 2"):
            check_agreement("both", [detections], [other])
