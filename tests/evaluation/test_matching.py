"""Matching and AP, against faster-coco-eval."""

import copy
from collections import UserList

import numpy as np
import pytest
from faster_coco_eval import mask as rle

from prae_deploy import PraeError
from prae_deploy.data.dataset import GroundTruth, Label
from prae_deploy.data.detections import Detections
from prae_deploy.data.formats import read_dataset
from prae_deploy.data.formats.results import read_results
from prae_deploy.evaluation.matching import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE, Matcher
from prae_deploy.evaluation.metrics import (
    MatchCounts,
    Reliability,
    compute_match_rates,
    count_duplicates,
    find_best_f1,
)
from prae_deploy.evaluation.precision import AREA_RANGES, compute_average_precision
from prae_deploy.evaluation.similarity import encode_rle
from tests.evaluation import scenes
from tests.evaluation.scenes import compute_coco_stats


def compute_overlaps(directory, truth, rows, shape="boxes", add_shapes=lambda detections: None):
    dataset = read_dataset(scenes.write_json(directory / "truth.json", truth))
    results = read_results(scenes.write_json(directory / "results.json", rows), dataset)
    matcher = Matcher(dataset.labelled_classes, shape)
    for sample in dataset.samples:
        detections = copy.copy(results.get_detections(sample.id))
        add_shapes(detections)
        matcher.add_image(detections, sample.ground_truth)
    return matcher.get_overlaps()


def match_one_image(boxes, scores, labels, classes=None, labelled=(True,)):
    matcher = Matcher(np.array(labelled))
    classes = np.int32(classes or [0] * len(scores))
    detections = Detections(np.float32(boxes).reshape(-1, 4), np.float32(scores), classes)
    matcher.add_image(detections, GroundTruth.from_labels(labels))
    return matcher.get_overlaps()


@pytest.mark.parametrize(("seed", "clutter", "decimals"), [(0, 10, 4), (1, 160, 4), (2, 10, 1)])
def test_box_ap_matches_coco(tmp_path, seed, clutter, decimals):
    truth = scenes.make_annotations(seed=seed)
    rows = scenes.make_results(truth, seed, clutter=clutter, decimals=decimals)
    overlaps = compute_overlaps(tmp_path, truth, rows)
    (by_iou,) = compute_average_precision(overlaps)
    by_size = [
        compute_average_precision(overlaps, sizes=sizes).mean() for sizes in AREA_RANGES.values()
    ]
    actual = [by_iou.mean(), by_iou[0], by_iou[5], *by_size]
    np.testing.assert_allclose(actual, compute_coco_stats(truth, rows)[:6], atol=1e-9)


def make_triangle(x, y, width, height):
    return [[x, y, x + width, y, x, y + height]]


class Triangles(UserList):
    image_size = scenes.HEIGHT, scenes.WIDTH
    encode_rle = UserList.__getitem__

    def __getitem__(self, rows):
        return Triangles(self.data[row] for row in rows)


def test_mask_ap_matches_coco(tmp_path):
    def encode_triangle(*bbox):
        return rle.merge(rle.frPyObjects(make_triangle(*bbox), scenes.HEIGHT, scenes.WIDTH))

    def add_shapes(detections):
        detections.lazy_masks = Triangles(
            encode_triangle(x, y, r - x, b - y) for x, y, r, b in detections.boxes.tolist()
        )

    truth = scenes.make_annotations(images=8)
    for label in truth["annotations"]:
        label["segmentation"] = make_triangle(*label["bbox"])
        if label["iscrowd"]:
            runs = encode_triangle(*label["bbox"])
            label["segmentation"] = runs | {"counts": runs["counts"].decode()}
    rows = scenes.make_results(truth)
    actual = compute_average_precision(
        compute_overlaps(tmp_path, truth, rows, "masks", add_shapes)
    ).mean()
    rows = [row | {"segmentation": encode_triangle(*row["bbox"])} for row in rows]
    assert actual == pytest.approx(compute_coco_stats(truth, rows, "segm")[0], abs=1e-9)
    assert actual > 0.05


def test_keypoint_ap_matches_coco(tmp_path):
    rng = np.random.default_rng(0)
    skeleton = rng.random((17, 2))

    def make_pose(x, y, width, height, visible=1):
        return np.column_stack([skeleton * (width, height) + (x, y), np.broadcast_to(visible, 17)])

    def add_shapes(detections):
        poses = [make_pose(x, y, r - x, b - y) for x, y, r, b in detections.boxes.tolist()]
        detections.keypoints = np.reshape(poses, (-1, 17, 3))

    truth = scenes.make_annotations()
    for label in truth["annotations"]:
        visible = rng.integers(0, 3, 17) * (rng.random() > 0.2)
        label["keypoints"] = make_pose(*label["bbox"], visible).ravel().tolist()
        label["num_keypoints"] = int(np.count_nonzero(visible))
    rows = scenes.make_results(truth, clutter=30)
    actual = compute_average_precision(
        compute_overlaps(tmp_path, truth, rows, "keypoints", add_shapes)
    ).mean()
    rows = [row | {"keypoints": make_pose(*row["bbox"]).ravel().tolist()} for row in rows]
    assert actual == pytest.approx(compute_coco_stats(truth, rows, "keypoints")[0], abs=1e-9)
    assert actual > 0.05


def test_resample_equals_dataset_with_repeated_images(tmp_path):
    truth = scenes.make_annotations(images=12)
    rows = scenes.make_results(truth, decimals=7)
    draws = np.random.default_rng(0).multinomial(12, [1 / 12] * 12, 3)
    actual = compute_average_precision(compute_overlaps(tmp_path, truth, rows), draws).mean(axis=1)
    for ap, counts in zip(actual, draws, strict=True):

        def repeat_entries(entries, key, counts=counts):
            pairs = ((entry, n) for entry in entries for n in range(counts[entry[key] - 1]))
            return [entry | {key: entry[key] + 100 * n} for entry, n in pairs]

        objects = repeat_entries(truth["annotations"], "image_id")
        resample = truth | {
            "images": repeat_entries(truth["images"], "id"),
            "annotations": [label | {"id": id} for id, label in enumerate(objects, 1)],
        }
        assert ap == pytest.approx(
            compute_coco_stats(resample, repeat_entries(rows, "image_id"))[0], abs=1e-9
        )


def test_crowds_difficult_objects_and_unlabelled_classes_are_ignored():
    labels = [
        Label((0, 0, 10, 10), 0),
        Label((20, 0, 30, 10), 0, difficult=True),
        Label((40, 0, 90, 50), 0, crowd=True),
    ]
    regular, difficult = (0, 0, 10, 10), (20, 0, 30, 10)
    inside_crowd, inside_difficult = (45, 5, 50, 10), (21, 1, 23, 3)
    boxes = [regular, regular, difficult, difficult, inside_difficult, inside_crowd, regular]
    overlaps = match_one_image(
        boxes, np.linspace(0.9, 0.3, 7), labels, [0] * 6 + [1], (True, False)
    )
    expected = [TRUE_POSITIVE, FALSE_POSITIVE, IGNORED, IGNORED, FALSE_POSITIVE, IGNORED, IGNORED]
    assert overlaps.match_detections([0.5])[0].tolist() == expected
    counts = MatchCounts.from_overlaps(overlaps)
    assert (counts.precision, counts.recall, counts.f1) == (1 / 3, 1, 0.5)


def test_fraction_of_thresholds_follows_the_iou():
    overlaps = match_one_image(
        [(0, 0, 10, 7.2), (50, 50, 60, 60)], [0.9, 0.8], [Label((0, 0, 10, 10), 0)]
    )
    assert compute_match_rates(overlaps).tolist() == [0.5, 0]
    assert compute_match_rates(overlaps, [0.7]).tolist() == [1, 0]


def test_no_detections_score_zero():
    overlaps = match_one_image([], [], [Label((0, 0, 10, 10), 0)])
    assert (
        compute_average_precision(overlaps).mean()
        == MatchCounts.from_overlaps(overlaps).f1
        == find_best_f1(overlaps)[0]
        == 0
    )


def test_best_f1_is_the_best_of_every_threshold(tmp_path):
    truth = scenes.make_annotations(images=10)
    rows = scenes.make_results(truth, decimals=1)

    def compute_f1_above(threshold):
        kept = [row for row in rows if row["score"] > threshold]
        return MatchCounts.from_overlaps(compute_overlaps(tmp_path, truth, kept)).f1

    f1, threshold = find_best_f1(compute_overlaps(tmp_path, truth, rows))
    assert (
        f1 == compute_f1_above(threshold) == max(map(compute_f1_above, np.arange(0.05, 0.8, 0.1)))
    )


@pytest.mark.parametrize(("false_positive_count", "cuts"), [(2, False), (20, True)])
def test_a_margin_ignores_an_insignificant_peak(false_positive_count, cuts):
    boxes = [(20 * n, 0, 20 * n + 10, 10) for n in range(30 + false_positive_count)]
    labels = [Label(box, 0) for box in boxes[:30]]
    overlaps = match_one_image(boxes, [0.9] * 30 + [0.3] * false_positive_count, labels)
    assert find_best_f1(overlaps) == pytest.approx((1, 0.6))
    assert (find_best_f1(overlaps, margin=2)[1] > 0.3) == cuts


def test_duplicates_overlap_a_higher_scoring_box_of_their_class():
    boxes = np.float32(
        [(0, 0, 10, 10), (0, 0, 10, 9), (0, 0, 10, 8), (0, 0, 10, 10), (0, 0, 10, 4)]
    )
    assert count_duplicates(Detections(boxes, np.ones(5), np.int32([0, 0, 0, 1, 0]))) == 2


def test_calibration_error_weighs_bins_by_their_detections():
    scores, match_rates = np.array([0.05, 0.05, 0.05, 1.0, 0.5]), np.array([0, 0, 0.3, 0.6, np.nan])
    assert Reliability.from_scores(scores, match_rates).error == pytest.approx(
        0.75 * 0.05 + 0.25 * 0.4
    )


@pytest.mark.parametrize(
    "outline",
    [
        [1, 2, 30, 4, 5, 6],
        [[1e12, 2, 3, 4, 5, 6]],
        [[float("nan"), 2, 3, 4, 5, 6]],
        {"size": [5, 5], "counts": [3, 22]},
        {"size": [20, 30], "counts": "zz!"},
        "text",
    ],
)
def test_an_invalid_outline_is_refused(outline):
    with pytest.raises(PraeError, match="30×20 image"):
        encode_rle(outline, 20, 30)
