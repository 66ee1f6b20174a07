"""Metrics of oriented boxes, against OpenCV's polygon intersection and hand-made scenes."""

import json

import cv2
import numpy as np
import pytest

from prae_deploy import Detections, PraeError
from prae_deploy.data.dataset import GroundTruth, Label
from prae_deploy.data.images import write_image
from prae_deploy.data.oriented_boxes import compute_corners, compute_hulls, compute_polygon_iou
from prae_deploy.evaluation.baselines import GreedyMethod, GreedyNms
from prae_deploy.evaluation.evaluate import evaluate_model
from prae_deploy.evaluation.metrics import count_duplicates
from prae_deploy.evaluation.similarity import compute_box_iou
from prae_deploy.spec.settings import Settings
from tests.reference import compute_prob_iou

# They have one hull, and cross in a square of 10×10.
DIAGONALS = np.array([[50, 50, 80, 10, np.pi / 4], [50, 50, 80, 10, -np.pi / 4]], np.float32)


def make_detections(boxes):
    boxes = np.array(boxes, np.float32)
    scores = np.linspace(0.9, 0.6, len(boxes), dtype=np.float32)
    return Detections(
        compute_hulls(boxes), scores, np.zeros(len(boxes), np.int32), oriented_boxes=boxes
    )


def make_objects(polygons):
    box = compute_hulls(DIAGONALS[0]).tolist()
    return GroundTruth.from_labels([Label(box, 0, segmentation=x) for x in polygons])


def test_polygon_iou_equals_opencv():
    random = np.random.default_rng(0)
    boxes = random.uniform([0, 0, 2, 2, -7], [40, 40, 60, 30, 7], (60, 5))
    rectangles = [(box[:2], box[2:4], np.degrees(box[4])) for box in boxes]
    corners = np.array([cv2.boxPoints(rectangle) for rectangle in rectangles])
    polygons = [cv2.convexHull(x + random.uniform(-0.4, 0.4, (4, 2)).astype("f")) for x in corners]
    intersections = np.array(
        [[cv2.intersectConvexConvex(x, y)[0] for y in polygons[30:]] for x in corners[:30]]
    )
    areas = np.add.outer(boxes[:30, 2:4].prod(axis=1), [*map(cv2.contourArea, polygons[30:])])
    actual = compute_polygon_iou(boxes[:30], np.array(polygons[30:])[:, :, 0])
    assert (actual == 0).any() and actual.max() > 0.5
    np.testing.assert_allclose(actual, intersections / (areas - intersections), atol=1e-4)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([5, 2, 10, 4, 0], 1),
        ([5, 2, 4, 10, np.pi / 2], 1),
        ([10, 2, 10, 4, np.pi], 1 / 3),
        ([15, 2, 10, 4, 0], 0),
        ([5, 2, 1, 1, 0.3], 1 / 40),
        ([5, 2, 0, 4, 0.3], 0),
        ([5, 2, -3, -4, 0.3], 0),
    ],
)
def test_polygon_iou_of_shared_edges_and_degenerate_boxes(box, expected):
    polygon = np.array([[[0, 0], [10, 0], [10, 4], [0, 4]]], float)
    assert compute_polygon_iou(np.array([box], float), polygon).item() == pytest.approx(expected)


def test_each_label_form_is_matched_by_its_own_geometry():
    corners = compute_corners(DIAGONALS[0])
    orders = [0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 2, 3, 0]
    objects = make_objects([*([corners[order].ravel().tolist()] for order in orders), None])
    expected = [[1, 1, 1, 1], [1 / 15, 1 / 15, 1 / 15, 1]]
    assert np.allclose(compute_box_iou(make_detections(DIAGONALS), objects), expected, atol=1e-4)
    with pytest.raises(PraeError, match="not polygons"):
        compute_box_iou(make_detections(DIAGONALS), make_objects([[[1, 2, 3]]]))


def test_crossing_boxes_are_not_duplicates():
    assert count_duplicates(make_detections(DIAGONALS)) == 0
    assert count_duplicates(make_detections(DIAGONALS[[0, 1, 0]])) == 1


def test_greedy_baseline_suppresses_by_prob_iou_and_votes_across_a_quarter_turn():
    turned = [50, 50, 10, 76, 3 * np.pi / 4]
    greedy = GreedyNms(make_detections([DIAGONALS[0], DIAGONALS[1], turned]), Settings())
    voted = greedy.run_method(GreedyMethod(0.5, vote=True)).oriented_boxes
    np.testing.assert_allclose(voted, [[50, 50, 78.4, 10, np.pi / 4], DIAGONALS[1]], atol=1e-4)
    soft = greedy.run_method(GreedyMethod(0.5, soft=True, friends=False))
    assert len(soft) == 2
    pair = make_detections([DIAGONALS[0], [52, 49, 70, 12, 0.7]])
    scores = GreedyNms(pair, Settings(score_threshold=0)).run_method(GreedyMethod(0.1, soft=True))
    overlap = compute_prob_iou(pair.oriented_boxes[:1], pair.oriented_boxes[1:]).item()
    assert scores.scores[1] == pytest.approx(0.6 * (1 - overlap), abs=1e-4)


@pytest.mark.parametrize(("index", "expected_ap"), [(0, 1), (1, 0)])
def test_result_file_with_rbox_is_matched_by_polygons(tmp_path, index, expected_ap):
    write_image(tmp_path / "a.png", np.zeros((100, 200, 3), np.uint8))
    corners = (compute_corners(DIAGONALS[0]) / [200, 100]).ravel()
    (tmp_path / "a.txt").write_text(f"0 {' '.join(map(str, corners))}")
    row = {"image_id": "a", "category_id": 0, "score": 0.9, "rbox": DIAGONALS[index].tolist()}
    (results := tmp_path / "results.json").write_text(json.dumps([row]))
    report = evaluate_model(results, tmp_path)
    assert (report["ap"], report["ap_small"]) == pytest.approx((expected_ap, expected_ap))
    results.write_text(json.dumps([row, row | {"rbox": [1, 2, 3, 4]}]))
    with pytest.raises(PraeError, match=r"detection 1.*cx, cy, w, h and an angle"):
        evaluate_model(results, tmp_path)
