"""Oriented boxes on arrays: the properties of the overlap and the vote, and the results' fields."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from prae_deploy import PraeError, _native, cp_cluster, p_nms, postprocess, postprocess_padded
from tests import cases, reference

PI = np.pi
MESSAGES_ONLY = {"conf": 0.0, "iterations": 1, "friend_threshold": 1.0, "vote": False}
# Ultralytics' angles wrap at -π/4 and 3π/4, and the range reduction at every odd multiple of π/4.
NEAR_WRAP = st.builds(lambda n, x: n * PI / 4 + x, st.integers(-8, 8), st.floats(-1e-3, 1e-3))
ANGLES = NEAR_WRAP | st.floats(-7, 7)
ASPECTS = st.sampled_from([1, 1.001, 3, 100, 1000])


@st.composite
def draw_pairs(draw, aspects=ASPECTS):
    """Two boxes that differ by a fraction of their size, along their own axes."""
    width, aspect, angle = draw(st.floats(4, 900)), draw(aspects), draw(ANGLES)
    scale = draw(st.sampled_from([1e-4, 0.1, 1.0]))
    changes = scale * np.array(draw(st.tuples(*[st.floats(-1, 1)] * 5)))
    offset = (changes[0] + 1j * changes[1] / aspect) * width * np.exp(1j * angle)
    sides = np.array([width, width / aspect])
    other = [offset.real, offset.imag, *sides * np.exp(changes[2:4]), angle + changes[4] / aspect]
    return np.float32([[0, 0, *sides, angle], other])


def measure_overlap(pair, threshold=0.0, copies=1, to_device=np.asarray):
    """The overlap by which the first box suppresses the second, or 0 if it does not."""
    arrays = np.repeat(pair, copies, axis=0), np.repeat(np.float32([1, 0.5]), copies)
    detections = cp_cluster(*map(to_device, arrays), iou_threshold=threshold, **MESSAGES_ONLY)
    scores = dict(zip(detections.indices.tolist(), detections.scores.tolist(), strict=True))
    return 1 - scores.get(copies, 0) / 0.5


def get_tolerance(pair):
    """An angle's rounding error is magnified by the aspect ratio."""
    return 1e-6 * float(1 + pair[0, 2] / pair[0, 3])


def turn_box(box, quarter_turns):
    """Another description of the same rectangle."""
    x, y, *sides, angle = box.tolist()
    return [x, y, *sides[:: -1 if quarter_turns % 2 else 1], angle + quarter_turns * PI / 2]


@given(draw_pairs())
def test_overlap_is_symmetric_and_matches_reference(pair):
    expected = reference.compute_prob_iou(pair, pair)[0, 1]
    assert measure_overlap(pair) == measure_overlap(pair[::-1])
    assert measure_overlap(pair) == pytest.approx(expected, abs=get_tolerance(pair) + 2e-5)


@given(draw_pairs())
def test_identical_boxes_have_overlap_one(pair):
    assert measure_overlap(pair[[1, 1]]) == 1


@given(draw_pairs(), st.integers(-4, 4))
def test_quarter_turns_of_voter_change_neither_overlap_nor_vote(pair, quarter_turns):
    assume(abs(pair[1, 4] - pair[0, 4]) < 0.78 and measure_overlap(pair) > 0.11)
    turned = np.float32([pair[0], turn_box(pair[1], quarter_turns)])
    assert measure_overlap(turned) == pytest.approx(measure_overlap(pair), abs=get_tolerance(pair))
    voted = cp_cluster(turned, [0.9, 0.6], vote_threshold=0.1).oriented_boxes[0]
    np.testing.assert_allclose(voted, [0.6, 0.4] @ pair, 1e-5, 1e-5)


@given(draw_pairs(st.just(1)), ANGLES)
def test_overlap_with_square_does_not_depend_on_its_angle(pair, angle):
    rotated = np.float32([[*pair[0, :4], angle], pair[1]])
    assert measure_overlap(rotated) == pytest.approx(measure_overlap(pair), abs=2e-6)


def assert_filter_keeps_pair(pair, to_device=np.asarray):
    """With 160 copies, no CPU block holds both boxes, and the GPU builds its spatial index."""
    overlap = measure_overlap(pair)
    assert measure_overlap(pair, max(overlap - 1e-5, 0), 160, to_device) == overlap


@given(draw_pairs())
def test_filter_keeps_pairs_just_above_threshold(pair):
    assert_filter_keeps_pair(pair)


@pytest.mark.parametrize("scale", [1, 1.5, 4])
@pytest.mark.parametrize("distance", [3, 25])
def test_gpu_filter_keeps_pairs_just_above_threshold(mock_cupy, scale, distance):
    pair = np.float32([[0, 0, 40, 8, 0.1], [distance, 0, 40 * scale, 8, 0.1]])
    assert_filter_keeps_pair(pair, mock_cupy.asarray)


def test_vote_averages_across_angle_wrap():
    boxes = [[50, 50, 60, 20, -PI / 4 + 0.01], [50, 50, 60, 20, 3 * PI / 4 - 0.03]]
    (voted,) = cp_cluster(boxes, [0.5, 0.5]).oriented_boxes
    np.testing.assert_allclose(voted, [50, 50, 60, 20, -PI / 4 - 0.01], atol=1e-5)


def test_parallel_slivers_are_kept_although_their_hulls_overlap():
    boxes = [[100 + n * 4, 100 - n * 4, 200, 2, PI / 4] for n in range(5)]
    detections = cp_cluster(boxes, [0.9] * 5)
    np.testing.assert_array_equal(detections.oriented_boxes, np.float32(boxes))
    assert len(cp_cluster(detections.boxes, detections.scores)) == 1


@pytest.mark.parametrize("to_array", [np.asarray, torch.from_numpy])
def test_cp_cluster_matches_reference(to_array):
    rng = np.random.default_rng(0)
    boxes, classes = np.float32(cases.make_oriented_crowd(rng, 200)), rng.integers(3, size=200)
    scores = rng.random(200, np.float32)
    expected = reference.cp_cluster(
        *cases.make_oriented_case(boxes, np.eye(3)[classes] * scores[:, None])
    )
    actual = cp_cluster(*map(to_array, (boxes, scores, classes)))
    rows = np.s_[0, : expected.count[0, 0]]
    assert type(actual.oriented_boxes) is type(to_array(boxes)) and actual.extras is None
    np.testing.assert_array_equal(actual.indices, expected.indices[rows])
    np.testing.assert_allclose(actual.boxes, expected.boxes[rows], atol=1e-3)
    np.testing.assert_allclose(actual.oriented_boxes, expected.extras[rows], atol=1e-3)
    np.testing.assert_array_equal(actual[2:4].oriented_boxes, actual.oriented_boxes[2:4])


def test_cp_cluster_accepts_no_oriented_boxes():
    assert cp_cluster(np.zeros((0, 5)), []).oriented_boxes.shape == (0, 5)


@pytest.mark.parametrize("layout", cases.ORIENTED_LAYOUTS.values(), ids=cases.ORIENTED_LAYOUTS)
def test_postprocess_matches_reference_on_cpu_and_gpu(mock_cupy, layout):
    head, tensors = cases.generate_head(np.random.default_rng(0), **layout, batch=2)
    expected = reference.cp_cluster(*cases.make_cluster_case(head, tensors))
    padded = postprocess_padded(tensors, head)
    cases.assert_same_rows(padded, expected)
    on_gpu = [mock_cupy.asarray(tensor) for tensor in tensors]
    np.testing.assert_array_equal(postprocess_padded(on_gpu, head).extras.get(), padded.extras)
    images = zip(postprocess(tensors, head), postprocess(on_gpu, head), padded.extras, strict=True)
    for from_cpu, from_gpu, rows in images:
        assert len(from_cpu) > 0
        np.testing.assert_array_equal(from_cpu.oriented_boxes, rows[: len(from_cpu)])
        np.testing.assert_array_equal(from_gpu.oriented_boxes.get(), from_cpu.oriented_boxes)


@pytest.mark.parametrize("layout", cases.ORIENTED_LAYOUTS.values(), ids=cases.ORIENTED_LAYOUTS)
def test_native_decode_returns_hulls_and_oriented_boxes(layout):
    head, tensors = cases.generate_head(np.random.default_rng(0), **layout)
    actual = _native.decode(head.to_attributes(), tensors)
    for pair in zip(actual, reference.decode_head(head, tensors), strict=True):
        np.testing.assert_allclose(*pair, 1e-5, 1e-4)


def test_to_supervision_has_corners():
    detections = cp_cluster([[10, 20, 8, 4, PI / 2]], [0.9]).to_supervision()
    corners = [[8, 24], [12, 24], [12, 16], [8, 16]]
    np.testing.assert_allclose(detections.data["xyxyxyxy"], [corners], atol=1e-5)
    np.testing.assert_allclose(detections.xyxy, [[8, 16, 12, 24]], atol=1e-5)


def test_p_nms_rejects_oriented_boxes():
    with pytest.raises(PraeError, match="only upright boxes"):
        p_nms([cp_cluster([[10, 20, 8, 4, 1]], [0.9])])


@pytest.mark.parametrize(
    "change",
    [
        {"box_coding": 0},
        {"num_extras": 0},
        {"num_extras": 2},
        {"per_class_boxes": 1},
        {"angle_coding": 3},
    ],
)
def test_node_rejects_invalid_oriented_head(change):
    attributes = cases.make_oriented_case([[0, 0, 1, 1, 0]], [[1]]).attributes
    with pytest.raises(PraeError, match=next(iter(change))):
        _native.CpCluster(attributes | change)
