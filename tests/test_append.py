"""The fused file's contract and options, for every target."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest

import prae_deploy
from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.runtime.preprocessing import preprocess_images
from prae_deploy.spec.metadata import METADATA_KEY

IMAGES = [demo.scene(0)[0], demo.scene(1)[0][:333, :], demo.scene(2)[0][:, :301].repeat(2, 0)]
TARGETS = "tensorrt", "portable"  # The native op, and the standard ops.


@cache
def detect_baseline(**options):
    return Detector(append(demo.MODEL, **options), threads=1)(IMAGES)


def assert_same(detections, expected, keep=lambda detections: slice(None)):
    for actual_image, expected_image in zip(detections, expected, strict=True):
        kept = keep(expected_image)
        np.testing.assert_array_equal(actual_image.classes, expected_image.classes[kept])
        np.testing.assert_allclose(actual_image.scores, expected_image.scores[kept], atol=1e-5)
        np.testing.assert_allclose(actual_image.boxes, expected_image.boxes[kept], atol=1e-2)
    assert sum(map(len, detections))


@pytest.mark.parametrize("target", ["any", *TARGETS])
def test_output_names_types_and_padding(target):
    fused = append(demo.MODEL, target=target)
    onnx.checker.check_model(fused, full_check=True)
    options = onnxruntime.SessionOptions()
    if target == "tensorrt":
        options.register_custom_ops_library(prae_deploy.ort_library())
    session = onnxruntime.InferenceSession(fused.SerializeToString(), options)
    assert [(output.name, output.type, output.shape[1:]) for output in session.get_outputs()] == [
        ("num_dets", "tensor(int32)", [1]),
        ("det_boxes", "tensor(float)", [300, 4]),
        ("det_scores", "tensor(float)", [300]),
        ("det_classes", "tensor(int32)", [300]),
    ]
    batch, _ = preprocess_images(IMAGES, Detector(fused).card.preprocessing)
    counts, *rows = session.run(None, {"images": batch})
    assert counts[:, 0].tolist() == [len(detections) for detections in detect_baseline()]
    assert not any(array[n, count:].any() for array in rows for n, (count,) in enumerate(counts))


def test_names_accept_index_mapping():
    assert Detector(append(demo.MODEL, names=dict(enumerate("abcde")))).card.names == (*"abcde",)


def test_ai_onnx_domain_is_default_domain():
    model = onnx.load(demo.MODEL)
    model.opset_import[0].domain = "ai.onnx"
    assert_same(Detector(append(model))(IMAGES), detect_baseline())


def test_append_does_not_mutate_model():
    model = onnx.load(demo.MODEL)
    assert append(model).SerializeToString() == append(demo.MODEL).SerializeToString()
    assert model == onnx.load(demo.MODEL)


@pytest.mark.parametrize("target", TARGETS)
class TestOptions:
    def make_detector(self, target, **options):
        return Detector(append(demo.MODEL, target=target, **options), threads=1)

    def test_packed(self, target):
        fused = append(demo.MODEL, target=target, packed=True)
        assert [value.name for value in fused.graph.output] == ["detections"]
        assert_same(Detector(fused)(IMAGES), detect_baseline())

    @pytest.mark.parametrize("resize", ["letterbox", "corner", "stretch"])
    def test_original_coordinates(self, target, resize):
        detector = self.make_detector(target, original_coordinates=True, resize=resize)
        assert_same(detector(IMAGES), detect_baseline(resize=resize))
        assert not any(
            rows["det_boxes"][-1].any() for _, rows, _ in detector.iter_raw_outputs(IMAGES)
        )

    def test_class_filter(self, target):
        detections = self.make_detector(target, classes=[demo.NAMES[1], 3])(IMAGES)
        assert_same(
            detections, detect_baseline(), lambda detections: np.isin(detections.classes, [1, 3])
        )

    def test_class_thresholds(self, target):
        detections = self.make_detector(target, class_thresholds={demo.NAMES[0]: 0.97})(IMAGES)
        assert_same(
            detections,
            detect_baseline(),
            lambda detections: (detections.classes != 0) | (detections.scores > 0.97),
        )
        assert sum(map(len, detections)) < sum(map(len, detect_baseline()))

    def test_low_class_threshold_does_not_affect_other_classes(self, target):
        detections = self.make_detector(target, class_thresholds={2: 0.1})(IMAGES)
        for actual_image, low, baseline in zip(
            detections, detect_baseline(score_threshold=0.1), detect_baseline(), strict=True
        ):
            for expected, same in ((low, np.equal), (baseline, np.not_equal)):
                scores = (
                    detections.scores[same(detections.classes, 2)]
                    for detections in (actual_image, expected)
                )
                np.testing.assert_allclose(*scores, atol=1e-5)

    def test_runtime_thresholds(self, target):
        detector = self.make_detector(target, runtime_thresholds=True)
        for thresholds in (
            {},
            {"score_threshold": 0.9},
            {"score_threshold": 0.1, "iou_threshold": 0.8},
        ):
            assert_same(detector(IMAGES, **thresholds), detect_baseline(**thresholds))
        with pytest.raises(PraeError, match="--runtime-thresholds"):
            self.make_detector(target)(IMAGES, score_threshold=0.1)

    def test_class_thresholds_override_runtime_threshold(self, target):
        class_options = {"class_thresholds": {0: 0.1, 1: 0.9}, "classes": [0, 1, 2]}
        detections = self.make_detector(target, runtime_thresholds=True, **class_options)(
            IMAGES, score_threshold=0.6
        )
        assert_same(
            detections, self.make_detector(target, score_threshold=0.6, **class_options)(IMAGES)
        )

    def test_indices_and_candidate_count(self, target):
        detector = self.make_detector(
            target, indices=True, candidate_count=True, max_candidates=512, rect=False
        )
        batch, _ = preprocess_images(IMAGES, detector.card.preprocessing)
        (output,) = onnxruntime.InferenceSession(demo.MODEL).run(None, {"images": batch})
        for detections, rows in zip(detector(IMAGES), output, strict=True):
            assert (
                detections.classes.tolist() == rows[detections.indices, 5:].argmax(axis=1).tolist()
            )
            assert detections.candidates == (rows[:, 4] * rows[:, 5:].max(axis=1) > 0.25).sum()


def test_keypoints_in_original_coordinates(data):
    model, image = data / "models/yolo11n-pose.onnx", data / "coco/images/000000001000.jpg"
    outside, inside = (
        Detector(append(model, original_coordinates=x))(image)[0] for x in (False, True)
    )
    np.testing.assert_allclose(inside.keypoints, outside.keypoints, atol=1e-2)
    x, y, visibility = outside.keypoints[0].T
    x1, y1, x2, y2 = outside.boxes[0]
    assert ((x1 < x) & (x < x2) & (y1 < y) & (y < y2))[visibility > 0.5].mean() > 0.9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "jetson"}, "any, portable, tensorrt"),
        ({"multilabel": True}, "try multi_label"),
        ({"vote": "no"}, "vote must be"),
        ({"classes": ["unicorn"]}, "no class named 'unicorn'"),
        ({"names": ["a"]}, "1 names, but the model has 5"),
        ({"mean": [1, 2]}, "1 or 3 values"),
        ({"class_thresholds": [0.5, 0.2]}, "class_thresholds"),
        ({"std": [0.229, 0.224, 0.225]}, "multiply both by 255"),
        ({"names": {1: "a"}}, "class 0 has no name"),
        ({"classes": 1.5}, "classes"),
        ({"image_size": 333}, "333"),
        ({"image_size": 333, "fuse_head": False}, "stride 32"),
        ({"target": "portable", "max_candidates": 5000}, "3,840"),
    ],
)
def test_invalid_option_raises(options, cause):
    with pytest.raises(PraeError, match=cause):
        append(demo.MODEL, **options)


@pytest.mark.parametrize(
    ("metadata_text", "cause"),
    [('{"format_version": 99}', "newer"), ("{", "metadata"), ("[]", "metadata")],
)
def test_invalid_metadata_raises(metadata_text, cause):
    fused = append(demo.MODEL)
    next(entry for entry in fused.metadata_props if entry.key == METADATA_KEY).value = metadata_text
    with pytest.raises(PraeError, match=cause):
        Detector(fused)


def test_unknown_target_raises():
    with pytest.raises(PraeError, match="target must be one of"):
        append(demo.MODEL, target="trt")
