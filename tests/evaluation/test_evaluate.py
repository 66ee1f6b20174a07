"""`evaluate`, on the demo detector."""

import copy
import json

import numpy as np
import pytest
from faster_coco_eval import mask as rle

import prae_deploy
from prae_deploy import PraeError, demo
from prae_deploy.data.labelled_images import skip_progress
from prae_deploy.evaluation.baselines import BASELINES
from prae_deploy.evaluation.evaluate import evaluate_model, measure_source
from prae_deploy.evaluation.report import compare_methods
from prae_deploy.evaluation.schema import EvaluationReport, ImageCounts
from prae_deploy.spec.settings import EVALUATE_OPTION_GROUPS, Options
from tests.evaluation.scenes import compute_coco_stats, write_json
from tests.evaluation.shapes import IMAGE_COUNT, to_xywh, write_fused_model
from tests.mocks import tensorrt as tensorrt_mock
from tests.tensorrt.fixtures import no_plugin  # noqa: F401

METRIC_NAMES = ("ap", "ap50", "precision", "recall", "f1", "duplicates", "ece", "detections")


def select_metrics(report):
    return {name: report[name] for name in METRIC_NAMES}


@pytest.fixture(scope="module")
def unfused_report(shapes):
    return shapes.evaluate_model(demo.MODEL)


def test_ap_at_deploy_equals_ap_at_eval_preset(shapes, unfused_report):
    def compute_ap(preset):
        return compute_coco_stats(
            shapes.ground_truth,
            shapes.make_results(prae_deploy.append(demo.MODEL, preset, rect=True)),
        )[0]

    assert (
        unfused_report["ap"] == pytest.approx(compute_ap("eval"))
        and not unfused_report["ap_is_truncated"]
    )
    assert unfused_report["ap_of_output"] == pytest.approx(compute_ap("deploy"))
    assert unfused_report["ap_of_output"] < unfused_report["ap"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": "portable", "max_candidates": 700},
        {"packed": True, "runtime_thresholds": True, "original_coordinates": True},
    ],
)
def test_fused_model_metrics_equal_unfused_metrics(shapes, unfused_report, tmp_path, options):
    assert select_metrics(
        shapes.evaluate_model(write_fused_model(tmp_path / "fused.onnx", **options))
    ) == pytest.approx(select_metrics(unfused_report), abs=1e-4)


def test_result_file_metrics_equal_model_metrics(shapes, unfused_report, tmp_path):
    report = shapes.evaluate_model(
        write_json(tmp_path / "r.json", shapes.make_results(prae_deploy.append(demo.MODEL)))
    )
    assert (report["ap"], report["f1"]) == pytest.approx(
        (unfused_report["ap_of_output"], unfused_report["f1"])
    )
    assert report["ap_is_truncated"]
    assert "Truncated AP" in shapes.run_cli("evaluate", tmp_path / "r.json")


def test_class_order_of_yolo_labels_does_not_change_metrics(shapes, unfused_report, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(name.upper() for name in demo.NAMES[::-1]))
    for label in shapes.ground_truth["annotations"]:
        x, y, width, height = np.divide(label["bbox"], [400, 320] * 2)
        with (tmp_path / f"{label['image_id']}.txt").open("a") as file:
            print(
                14 - label["category_id"], x + width / 2, y + height / 2, width, height, file=file
            )
    assert select_metrics(shapes.evaluate_model(demo.MODEL, annotations=tmp_path)) == pytest.approx(
        select_metrics(unfused_report), abs=1e-4
    )


def test_compare_reports_gain_over_each_baseline(shapes, unfused_report):
    cp_cluster, *others = shapes.evaluate_model(demo.MODEL, "--compare")["compare"]
    assert (cp_cluster["method"], cp_cluster["ap"]) == ("CP-Cluster", unfused_report["ap"])
    assert [row["method"] for row in others] == list(BASELINES)
    for row in others:
        low, high = row["ap_gain_interval"]
        assert low < row["ap_gain"] == cp_cluster["ap"] - row["ap"] < high
        assert abs(row["ap_gain"]) < 0.05


def test_truncation_by_max_candidates_is_reported(shapes, unfused_report):
    assert unfused_report["images_cut"] == 0
    output = shapes.run_cli("evaluate", demo.MODEL, "--max-candidates", 5)
    assert f"In {IMAGE_COUNT} of the images, there were more than 5 candidates" in output


def test_unusable_images_are_skipped_with_exit_code_1(shapes, tmp_path):
    truth = copy.deepcopy(shapes.ground_truth)
    truth["images"][0]["file_name"] = "annotations.json"
    truth["images"][1]["width"] = 800
    report = shapes.evaluate_model(
        demo.MODEL, annotations=write_json(tmp_path / "a.json", truth), code=1
    )
    assert report["images"] == IMAGE_COUNT - 2
    assert "not an image" in report["unreadable"][0] and "800×320" in report["unreadable"][1]


def test_notes_on_a_result_file_are_listed_once(shapes, tmp_path):
    rows = [{"image_id": 1, "category_id": 10, "bbox": [1, 2, 3, 4], "score": 0.5}]
    notes = evaluate_model(write_json(tmp_path / "r.json", rows), shapes.annotations)["notes"]
    assert sum("labelled images have no detection" in note for note in notes) == 1


def test_report_has_the_keys_of_its_schema(unfused_report):
    image_counts = set(ImageCounts.__annotations__)
    assert set(unfused_report) == EvaluationReport.__required_keys__ | image_counts


def test_two_sources_can_be_compared(shapes, tmp_path):
    rows = shapes.make_results(prae_deploy.append(demo.MODEL))
    sources = {"model": demo.MODEL, "half": write_json(tmp_path / "r.json", rows[::2])}
    options = Options.from_keywords({"threads": 1}, *EVALUATE_OPTION_GROUPS)
    methods = {
        name: measure_source(source, shapes.annotations, None, options).metrics
        for name, source in sources.items()
    }
    model, half = compare_methods(methods, skip_progress)
    assert half["ap"] == pytest.approx(compute_coco_stats(shapes.ground_truth, rows[::2])[0])
    low, high = half["ap_gain_interval"]
    assert 0 < low < model["ap"] - half["ap"] < high and "ap_gain" not in model


def test_invalid_arguments_are_rejected(shapes, tmp_path):
    assert "iou_threshold cannot be changed" in shapes.run_cli(
        "evaluate", write_fused_model(tmp_path / "fused.onnx"), "--iou-threshold", 0.6, code=1
    )
    assert "is also an input" in shapes.run_cli(
        "evaluate", demo.MODEL, "--json", shapes.annotations, code=1
    )
    assert "compare needs a model" in shapes.run_cli(
        "evaluate", tmp_path / "results.json", "--compare", code=1
    )
    with pytest.raises(PraeError, match="none of the images"):
        evaluate_model(demo.MODEL, shapes.annotations, tmp_path)


@pytest.mark.parametrize(
    ("name", "metric"), [("yolov8n-seg", "mask_ap"), ("yolo11n-pose", "keypoint_ap")]
)
def test_ap_is_1_when_labels_equal_predicted_masks_or_keypoints(data, tmp_path, name, metric):
    model, images = data / f"models/{name}.onnx", data / "coco/images"
    truth = json.loads((data / "coco/test.json").read_text())
    truth["images"], truth["annotations"] = truth["images"][1:2], []
    detector = prae_deploy.Detector(prae_deploy.append(model, "eval", max_detections=3))
    for image in truth["images"]:
        (detections,) = detector(images / image["file_name"])
        for row in np.flatnonzero(detections.classes == 0):
            label = {
                "image_id": image["id"],
                "category_id": 1,
                "bbox": to_xywh(*detections.boxes[row].tolist()),
            }
            if detections.masks is None:
                label["keypoints"] = detections.keypoints[row].ravel().tolist()
            else:
                runs = rle.encode(np.asfortranarray(detections.masks[row], np.uint8))
                label["segmentation"] = runs | {"counts": runs["counts"].decode()}
            truth["annotations"].append(label)
    for source in (model, write_fused_model(tmp_path / "fused.onnx", model)):
        assert evaluate_model(source, write_json(tmp_path / "a.json", truth), images)[
            metric
        ] == pytest.approx(1)


def test_engine_is_evaluated_without_second_pass(mock_tensorrt, shapes, unfused_report, tmp_path):
    tensorrt_mock.write_plan(prae_deploy.append(demo.MODEL), engine := tmp_path / "fused.engine")
    report = shapes.evaluate_model(engine)
    assert report["ap_is_truncated"]
    assert (report["ap"], report["f1"]) == pytest.approx(
        (unfused_report["ap_of_output"], unfused_report["f1"]), abs=0.02
    )
    assert "compare its ONNX model" in shapes.run_cli("evaluate", engine, "--compare", code=1)
