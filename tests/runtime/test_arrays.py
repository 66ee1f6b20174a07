"""`postprocess`, `cp_cluster` and `p_nms` on the CPU, as users call them."""

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prae_deploy import Detections, PraeError, cp_cluster, p_nms, postprocess
from tests import reference
from tests.cases import make_xyxy_case
from tests.runtime.inputs import make_labelled_boxes, make_v5_output, make_v8_output


def assert_detections_equal(actual, expected):
    for name in ("boxes", "scores", "classes", "indices"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


def assert_matches_reference(actual, boxes, scores, **options):
    """`scores` is [N, classes]."""
    rows = reference.cp_cluster(*make_xyxy_case(boxes, scores, **options))
    count = rows.count[0, 0]
    np.testing.assert_array_equal(actual.indices, rows.indices[0, :count])
    np.testing.assert_array_equal(actual.classes, rows.classes[0, :count])
    np.testing.assert_allclose(actual.scores, rows.scores[0, :count], atol=1e-6)
    np.testing.assert_allclose(actual.boxes, rows.boxes[0, :count], atol=1e-3)


def test_cp_cluster_matches_closed_form_for_two_boxes():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 9]]  # IoU 0.9
    actual = cp_cluster(boxes, [0.8, 0.6], [7, 7], preset="eval")
    best, second = 0.8 + 0.5 * 0.2 * 0.6, 0.6 * 0.1
    best, second = best + 0.5 * (1 - best) * second, second * 0.1
    np.testing.assert_allclose(actual.scores, [best, second], rtol=1e-5)
    np.testing.assert_allclose(actual.boxes, [[0, 0, 10, (8 + 5.4) / 1.4], boxes[1]], rtol=1e-6)
    assert (actual.classes.tolist(), actual.indices.tolist()) == ([7, 7], [0, 1])


# A coarse lattice makes ties, duplicates, and empty and inverted boxes common.
CORNER, SCORE = st.integers(0, 6), st.sampled_from([0, 0.125, 0.25, 0.5, 0.75, 1, np.nan])
OPTIONS = st.fixed_dictionaries(
    {"preset": st.sampled_from(["deploy", "eval", "paper"])},
    optional={
        "iou_threshold": st.sampled_from([0, 0.25, 0.5, 1]),
        "iterations": st.integers(1, 5),
        "max_suppressions": st.integers(1, 3),
        "alphas": st.sampled_from([(0,), (1,), (0.5, 1)]),
        "class_agnostic": st.booleans(),
        "max_candidates": st.integers(1, 30),
        "max_detections": st.integers(1, 30),
    },
)


@given(
    st.lists(st.tuples(*[CORNER] * 4, SCORE, st.integers(0, 1)), min_size=1, max_size=70), OPTIONS
)
def test_cp_cluster_matches_reference(rows, options):
    boxes, scores, classes = np.split(np.float32(rows), [4, 5], axis=1)
    actual = cp_cluster(boxes, scores[:, 0], classes[:, 0], **options)
    assert_matches_reference(actual, boxes, np.where(classes == [0, 1], scores, 0), **options)


@pytest.mark.parametrize("preset", ["deploy", "eval", "paper"])
def test_postprocess_matches_reference_for_both_layouts(preset):
    rows = make_v5_output()[0]
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    (actual,) = postprocess(make_v5_output(), "yolov5", preset)
    assert_matches_reference(actual, boxes, rows[:, 5:] * rows[:, 4:5], preset=preset)
    (actual,) = postprocess([make_v8_output()], head="yolov8", preset=preset)
    assert_matches_reference(actual, boxes, rows[:, 5:], preset=preset)


def test_higher_score_threshold_only_filters():
    unfiltered, best = (
        postprocess(make_v8_output(), "yolov8", score_threshold=t)[0] for t in (0.25, 0.9)
    )
    assert 0 < len(best) < len(unfiltered)
    np.testing.assert_array_equal(best.scores, unfiltered.scores[unfiltered.scores > 0.9])


def test_lower_score_threshold_lowers_default_candidate_threshold():
    def count_candidates(**options):
        return postprocess(make_v8_output(), "yolov8", **options)[0].candidates

    assert count_candidates(score_threshold=0.1) > count_candidates()
    assert count_candidates(score_threshold=0.1, candidate_threshold=0.25) == count_candidates()


@pytest.mark.parametrize(
    "convert",
    [
        np.float64,
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=2)[..., ::2],
        lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    ],
)
@pytest.mark.parametrize(("head", "make"), [("yolov5", make_v5_output), ("yolov8", make_v8_output)])
def test_result_is_independent_of_dtype_and_strides(head, make, convert):
    output = make(batch=2)
    for pair in zip(postprocess(convert(output), head), postprocess(output, head), strict=True):
        assert_detections_equal(*pair)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_input_returns_torch_tensors(dtype):
    output = torch.from_numpy(make_v8_output()).to(dtype).requires_grad_()
    (actual,) = postprocess(output, "yolov8")
    assert isinstance(actual.boxes, torch.Tensor) and actual.scores.dtype == torch.float32
    assert_detections_equal(actual, postprocess(output.detach().float().numpy(), "yolov8")[0])


def test_sigmoid_activation_accepts_logits():
    boxes, scores, classes = make_labelled_boxes(99)
    actual = cp_cluster(boxes, np.log(scores / (1 - scores)), classes, activation="sigmoid")
    np.testing.assert_allclose(actual.scores, cp_cluster(boxes, scores, classes).scores, atol=1e-6)


def test_postprocess_accepts_torch_yolo_output_tuple():
    output = torch.from_numpy(make_v5_output())
    returned = output, [torch.zeros(1, 3, 8, 8, 10), torch.zeros(1, 3, 4, 4, 10)]
    assert_detections_equal(postprocess(returned, "yolov5")[0], postprocess(output, "yolov5")[0])


def test_large_class_ids_are_compared_exactly():
    boxes, scores, classes = make_labelled_boxes(200)
    ids = np.array([2**31 - 1, 2**31 - 1 - 2**24, -5])
    actual, expected = cp_cluster(boxes, scores, ids[classes]), cp_cluster(boxes, scores, classes)
    np.testing.assert_array_equal(actual.scores, expected.scores)
    np.testing.assert_array_equal(actual.classes, ids[expected.classes])


def test_empty_input_returns_empty_detections():
    actual = cp_cluster([], [], [])
    assert (actual.boxes.shape, actual.scores.shape, actual.candidates) == ((0, 4), (0,), 0)
    assert postprocess(make_v8_output()[:0], "yolov8") == []
    assert len(p_nms([actual, actual])) == 0


def test_results_are_not_overwritten_by_later_calls():
    (first,) = postprocess(make_v8_output(), "yolov8")
    snapshot = first.boxes.copy()
    postprocess(make_v8_output(seed=1), "yolov8")
    np.testing.assert_array_equal(first.boxes, snapshot)


def test_p_nms_matches_closed_form():
    one = Detections(
        np.float32([[0, 0, 10, 10], [50, 50, 60, 60]]), np.float32([0.8, 0.7]), np.zeros(2)
    )
    other = Detections(np.float32([[0, 0, 10, 9]]), np.float32([0.4]), np.zeros(1))
    weighted, paper = p_nms([one, other], [0.75, 0.25]), p_nms([one, other], merge="paper")
    np.testing.assert_allclose(weighted.scores, [0.7, 0.525], rtol=1e-6)
    np.testing.assert_allclose(weighted.boxes[0, 3], (0.64 * 10 + 0.16 * 9) / 0.8, rtol=1e-6)
    np.testing.assert_allclose(paper.scores, [0.7, 0.6], rtol=1e-6)
    np.testing.assert_allclose(paper.boxes[1, 3], (0.8 * 10 + 0.4 * 9) / 1.2, rtol=1e-6)


BOXES, SCORES, CLASSES = make_labelled_boxes(20)
UNALIGNED = np.frombuffer(b"\0" + SCORES.tobytes(), np.float32, offset=1)
LOGITS = make_v8_output() - np.float32([0] * 4 + [5] * 5)[:, None]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: postprocess(make_v8_output(), "yolo99"), "yolov8"),
        (lambda: postprocess(make_v8_output()[0], "yolov8"), r"\[9,336\]"),
        (lambda: postprocess(make_v8_output(), "yolov5"), "transposed"),
        (lambda: postprocess(make_v8_output() * 8, "yolov8"), "logits"),
        (lambda: postprocess(LOGITS, "yolov8"), "logits"),
        (lambda: postprocess(make_v8_output(), "yolov8", "fast"), "deploy, eval, paper"),
        (lambda: postprocess(make_v8_output(), "yolov8", iou_treshold=0.4), "try iou_threshold"),
        (
            lambda: postprocess(make_v8_output(), "yolov8", score_threshold=np.nan),
            "from 0.0 to 1.0",
        ),
        (lambda: postprocess(make_v8_output(), "yolov8", max_candidates=2**21), "1,048,576"),
        (lambda: postprocess(make_v8_output(), "yolov8", max_detections=2.5), "an integer"),
        (lambda: postprocess(make_v8_output(), "yolov8", classes=[5]), "no class 5"),
        (lambda: postprocess(make_v8_output(), "yolov8", threads=0), "threads"),
        (
            lambda: postprocess(np.broadcast_to(make_v8_output(), (65536, 9, 336)), "yolov8"),
            "65535",
        ),
        (lambda: postprocess(np.broadcast_to(np.float32(0), (1, 9, 2**25)), "yolov8"), "anchors"),
        (lambda: cp_cluster(BOXES, SCORES[:5], CLASSES), r"not \[20, 4\], \[5\], \[20\]"),
        (lambda: cp_cluster(BOXES, SCORES * 100, CLASSES), "0 to 1"),
        (lambda: cp_cluster(BOXES, SCORES, CLASSES + 0.5), "integers"),
        (lambda: cp_cluster(BOXES, SCORES, CLASSES + 2**32), "32 bits"),
        (lambda: cp_cluster(BOXES, SCORES, ["cat"] * 20), "integers"),
        (lambda: cp_cluster(BOXES.astype(str), SCORES, CLASSES), "must be numbers"),
        (lambda: cp_cluster(BOXES, UNALIGNED, CLASSES), "not aligned"),
        (lambda: cp_cluster([[0, 0, 1, 1], [0]], [1, 1], [0, 0]), "ragged"),
        (lambda: p_nms([(BOXES, SCORES, CLASSES)]), "Detections"),
        (lambda: p_nms([]), "at least one"),
        (lambda: p_nms([Detections(BOXES, SCORES, CLASSES)], [1, 2]), "weights"),
        (lambda: p_nms([Detections(BOXES, SCORES, CLASSES)], [[1], [1]]), "classes 0 to 1"),
        (lambda: p_nms([Detections(BOXES, SCORES * 100, CLASSES)]), "0 to 1"),
    ],
)
def test_invalid_input_raises_with_cause(call, cause):
    with pytest.raises(PraeError, match=cause):
        call()


def test_multithreaded_batch_matches_single_images():
    batch = make_v5_output(batch=7)
    expected = [postprocess(image[None], "yolov5", "eval")[0] for image in batch]
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(
            lambda n: postprocess(batch, "yolov5", "eval", threads=n), [1, 3] * 8
        ):
            for pair in zip(actual, expected, strict=True):
                assert_detections_equal(*pair)


def test_cp_cluster_releases_gil():
    boxes, scores = np.tile(np.float32([0, 0, 9, 9]), (8000, 1)), np.full(8000, 0.5, np.float32)
    order = []
    worker = threading.Thread(
        target=lambda: (cp_cluster(boxes, scores, max_candidates=8000), order.append("worker"))
    )
    cp_cluster(boxes[:1], scores[:1], max_candidates=8000)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # Only a thread that gives up the GIL lets another run.
    try:
        worker.start()
        order.append("main")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["main", "worker"]


def test_memory_is_constant_over_100_000_calls():
    def get_allocated_bytes():  # Not the resident size, which moves when the system reclaims pages.
        with open("/proc/self/statm") as status:  # noqa: PTH123
            return int(status.read().split()[5]) * resource.getpagesize()

    output, member = make_v8_output(anchors=21), Detections(BOXES, SCORES, CLASSES)
    for calls in (1000, 100_000):
        before = get_allocated_bytes()
        for n in range(calls):
            postprocess(output, "yolov8"), cp_cluster(BOXES, SCORES, CLASSES)
            if n % 10 == 0:
                p_nms([member])
    assert get_allocated_bytes() - before < 1 << 20
