"""Interoperability with external thresholds, image types, label formats and libraries."""

import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image

from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.evaluation.evaluate import evaluate_model
from prae_deploy.graph import io
from prae_deploy.runtime.preprocessing import preprocess_images
from tests.commands import run_cli
from tests.conftest import ROOT

SCENE = demo.scene(1)[0]


@pytest.fixture(scope="module")
def detector():
    return Detector(append(demo.MODEL))


def test_conf_sets_both_thresholds():
    settings = io.read_metadata(append(demo.MODEL, conf=0.5), "").settings
    assert (settings.candidate_threshold, settings.score_threshold) == (0.5, 0.5)


def test_coco_output_uses_annotation_ids(tmp_path, monkeypatch):
    """The model has no names, the categories are in another order, and one image is unlabelled."""
    monkeypatch.chdir(tmp_path)
    run_cli("demo")
    unfused = onnx.load(demo.MODEL)
    del unfused.metadata_props[:]
    onnx.save(append(unfused, image_size=320), "nameless.onnx")
    ground_truth = json.loads(Path("demo/annotations.json").read_text())
    for entry, key in [(x, "id") for x in ground_truth["categories"]] + [
        (x, "category_id") for x in ground_truth["annotations"]
    ]:
        entry[key] = 100 - entry[key]
    removed_image_id = ground_truth["images"].pop(7)["id"]
    ground_truth["annotations"] = [
        x for x in ground_truth["annotations"] if x["image_id"] != removed_image_id
    ]
    Path("truth.json").write_text(json.dumps(ground_truth))
    arguments = "detect", "nameless.onnx", "demo/images"
    result = run_cli(
        *arguments, "--coco", "a.json", "--annotations", "truth.json", "--labels", "yolo"
    )
    assert result.code == 0 and "lack 1 of the images" in result.err
    results = COCO("truth.json").loadRes("a.json")
    evaluator = COCOeval_faster(COCO("truth.json"), results, "bbox")
    evaluator.run()
    assert evaluator.stats[1] > 0.9
    assert run_cli(*arguments, "--coco", "b.json", "--annotations", "yolo").code == 0

    shutil.copytree("demo/images", "again")
    assert "would both be image 0" in run_cli(*arguments, "again", "--coco", "c.json").err


def test_best_f1_threshold_reproduces_best_f1_with_class_thresholds(tmp_path):
    run_cli("demo", "--output", tmp_path)
    inputs = demo.MODEL, tmp_path / "annotations.json", tmp_path / "images"
    options = {"class_thresholds": dict.fromkeys(range(4), 0.05)}
    report = evaluate_model(*inputs, **options)
    rerun_report = evaluate_model(*inputs, score_threshold=report["best_f1_threshold"], **options)
    assert rerun_report["f1"] == pytest.approx(report["best_f1"])


def test_report_with_braces_in_image_name_is_replaceable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(append(demo.MODEL), "fused.onnx")
    cv2.imwrite("{x}.png", SCENE)
    assert [run_cli("detect", "fused.onnx", "{x}.png", "--json", "a.json").code for _ in "12"] == [
        0,
        0,
    ]


def test_higher_score_threshold_only_filters(detector):
    (detections,), (expected,) = (
        detector(SCENE, 0.9),
        Detector(append(demo.MODEL, score_threshold=0.9))(SCENE),
    )
    assert 0 < len(detections) < len(detector(SCENE)[0])
    np.testing.assert_array_equal(detections.boxes, expected.boxes)
    with pytest.raises(PraeError, match=r"stored value: 0\.25"):
        detector(SCENE, 0.1)


def test_detections_are_indexed_like_arrays(detector):
    (detections,) = detector(SCENE)
    assert [len(detections[rows]) for rows in (-1, slice(2), [0, 2, 1], detections.scores > 2)] == [
        1,
        2,
        3,
        0,
    ]
    assert [detection.class_names[0] for detection in detections] == [
        demo.NAMES[n] for n in detections.classes
    ]
    converted = detections[1:].to_supervision()
    assert converted.xyxy.tolist() == detections.boxes[1:].tolist()
    assert converted["class_name"].tolist() == detections.class_names[1:]
    assert not len(detections[:0].to_supervision())


def test_pickled_detector_accepts_pil_images(detector):
    copy, pil_image = pickle.loads(pickle.dumps(detector)), Image.fromarray(SCENE[..., ::-1])
    for detections in copy([pil_image, pil_image.convert("RGBA")]) + copy(pil_image):
        np.testing.assert_array_equal(detections.boxes, detector(SCENE)[0].boxes)
    grey = SCENE[..., 1]
    uint16_image = Image.fromarray(grey.astype(np.uint16) * 257)
    np.testing.assert_array_equal(copy(uint16_image)[0].boxes, copy(grey)[0].boxes)


def test_detect_outputs_round_trip_through_evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("demo")
    labels, images = "demo/annotations.json", "demo/images"
    arguments = "detect", "demo/fused.onnx", images, "--labels", "yolo"
    assert (
        run_cli(*arguments, "--json", "a.json", "--coco", "b.json", "--annotations", labels).code
        == 0
    )
    f1_scores = [
        evaluate_model(x, labels, images)["f1"] for x in ("demo/fused.onnx", "a.json", "b.json")
    ]
    assert f1_scores == pytest.approx([f1_scores[0]] * 3) and f1_scores[0] > 0.8
    assert evaluate_model("demo/fused.onnx", "yolo", images)["f1"] == 1
    assert "labels are never replaced" in run_cli(*arguments).err


@pytest.mark.parametrize("name", ["yolov5n", "yolov8n-seg", "yolo11n-pose"])
def test_ultralytics_predictions_match_detector(data, tmp_path, name):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(tmp_path))
    from ultralytics import YOLO

    model, image = (
        io.read_proto(data / f"models/{name}.onnx"),
        cv2.imread(data / "coco/images/000000001000.jpg"),
    )
    del model.metadata_props[:]
    onnx.save(append(model, packed=True, rect=False), path := tmp_path / "fused.onnx")
    (actual,), (expected,) = (
        YOLO(path).predict(image, retina_masks=True, verbose=False),
        Detector(path)(image),
    )
    assert len(expected) > 5
    np.testing.assert_allclose(actual.boxes.xyxy, expected.boxes, atol=0.05)
    if "pose" in name:
        inside = expected.keypoints[..., :2].clip(0, image.shape[1::-1])
        np.testing.assert_allclose(actual.keypoints.xy, inside, atol=0.05)
    if "seg" in name:
        masks = actual.masks.data.numpy().astype(bool)
        assert (masks & expected.masks).sum() > 0.97 * (masks | expected.masks).sum()


def test_opencv_runs_a_portable_file(detector, tmp_path):
    onnx.save(append(demo.MODEL, target="portable"), tmp_path / "a.onnx")
    network, image = cv2.dnn.readNet(tmp_path / "a.onnx"), cv2.resize(SCENE, (320, 320))
    network.setInput(preprocess_images([image], detector.card.preprocessing)[0])
    count, scores = network.forward(["num_dets", "det_scores"])
    np.testing.assert_allclose(scores[0, : count.item()], detector(image)[0].scores, atol=1e-4)


@pytest.mark.web
def test_onnxruntime_web_runs_the_default_file(tmp_path):
    onnx.save(model := append(demo.MODEL, pixels="bgr"), tmp_path / "a.onnx")
    SCENE.tofile(tmp_path / "frame")
    script = """
        const ort = require("onnxruntime-web"), { readFileSync } = require("node:fs");
        ort.env.wasm.numThreads = 1;
        ort.InferenceSession.create(readFileSync("a.onnx")).then(async (session) => {
          const frame = new Uint8Array(readFileSync("frame"));
          const images = new ort.Tensor("uint8", frame, [1, 480, 640, 3]);
          const { num_dets, det_boxes } = await session.run({ images });
          console.log(JSON.stringify([...det_boxes.data.slice(0, 4 * num_dets.data[0])]));
        });"""
    modules = {"NODE_PATH": str(ROOT / ".cache/web/node_modules")}
    output = subprocess.check_output(["node", "-e", script], cwd=tmp_path, env=os.environ | modules)
    boxes = np.reshape(json.loads(output), (-1, 4))
    np.testing.assert_allclose(boxes, Detector(model)(SCENE)[0].boxes, atol=0.01)
