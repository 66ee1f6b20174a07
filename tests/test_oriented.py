"""Oriented heads from recognition to every output, against the unfused graph's own rows."""

import json

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from prae_deploy import Detections, Detector, PraeError, append, cp_cluster, postprocess
from prae_deploy.autoconfig.limits import RowCounts, raise_limits
from prae_deploy.benchmark.models import Benchmark
from prae_deploy.data.images import read_image, write_image
from prae_deploy.data.oriented_boxes import compute_corners, compute_hulls
from prae_deploy.deploy.bundles.model_files import lower_to_standard_layers
from prae_deploy.deploy.engine_model import prepare_engine_model
from prae_deploy.deploy.expectation import read_detection_rows
from prae_deploy.deploy.self_test import create_self_test
from prae_deploy.evaluation.evaluate import evaluate_model
from prae_deploy.fitting.calibrate import calibrate_model
from prae_deploy.fitting.ensemble.fit import fit_ensemble
from prae_deploy.fitting.tables import MIN_IMAGES
from prae_deploy.graph import io
from prae_deploy.head_analysis.head_file import save_head_file
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.runtime.backends.onnxruntime import open_session
from prae_deploy.runtime.drawing import draw_detections
from prae_deploy.runtime.rerun import UntruncatedRunner
from prae_deploy.spec.letterbox import transform_oriented_boxes
from prae_deploy.spec.settings import BuildOptions, HeadHints, Options, RuntimeOptions
from tests.commands import run_cli
from tests.head_analysis.exporters import export_ultralytics
from tests.head_analysis.graphs import DetectorBuilder, make_opaque
from tests.oriented_models import make_oriented_model

SIZE = 64, 96


def make_image(size=SIZE, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)


def run_unfused(model, image):
    pixels = image[None, :, :, ::-1].transpose(0, 3, 1, 2).astype(np.float32) / 255
    return open_session(model, threads=1).run(None, {"images": pixels})


def cluster_output(output, **options):
    """The documented meaning of [1, 4 + classes + 1, anchors]."""
    rows = output[0].T
    scores = rows[:, 4:-1]
    return cp_cluster(rows[:, [0, 1, 2, 3, -1]], scores.max(1), scores.argmax(1), **options)


def detect_image(model, image):
    return Detector(model, threads=1)([image])[0]


def assert_same_detections(actual, expected, tolerance=0.01):
    assert len(actual) == len(expected) > 1 and actual.extras is None
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    np.testing.assert_array_equal(actual.classes, expected.classes)
    np.testing.assert_allclose(actual.oriented_boxes, expected.oriented_boxes, atol=tolerance)


@pytest.mark.parametrize(
    ("bins", "classes", "options"),
    [(16, 3, {}), (16, 1, {}), (1, 3, {}), (1, 1, {}), (16, 3, {"fuse_head": False})],
)
def test_head_without_metadata_gives_the_graphs_own_boxes(bins, classes, options):
    model, image = make_oriented_model(bins, classes), make_image()
    fused = append(model, **options)
    assert [value.name for value in fused.graph.output][4:] == ["det_oriented_boxes"]
    assert any(node.op_type == "Sin" for node in fused.graph.node) == bool(options)
    (output,) = run_unfused(model, image)
    expected = cluster_output(output)
    assert_same_detections(detect_image(fused, image), expected)
    assert_same_detections(postprocess(output, "yolov8-obb")[0], expected)


@pytest.mark.parametrize(("bins", "task"), [(16, None), (1, "obb")])
def test_undecoded_head_and_its_head_file(tmp_path, bins, task):
    model, image = make_oriented_model(bins, form="maps", task=task), make_image()
    expected = cluster_output(*run_unfused(make_oriented_model(bins), image))
    loaded = open_model(model, allow_unknown_scale=True)
    save_head_file(path := tmp_path / "head.json", *loaded.to_options())
    assert_same_detections(detect_image(append(model, head=path, std=255), image), expected)
    assert_same_detections(postprocess(run_unfused(model, image), path)[0], expected)


def test_opaque_outputs_follow_the_metadata():
    options = Options(hints=HeadHints(head="yolov8"))
    head = open_model(make_opaque((1, 20, 8400), metadata={"task": "obb"}), options).head
    assert (head.num_classes, head.is_oriented) == (15, True)
    metadata = {"task": "obb", "names": "['a', 'b']"}
    with pytest.raises(PraeError, match="--head rows"):
        open_model(make_opaque((1, 300, 7), metadata=metadata))


def test_final_rows_are_only_filtered():
    net = DetectorBuilder(batch=1)
    rows = np.array([[[9, 8, 7, 6, 0.5, 1, 0.3], [9, 8, 7, 6, 0.9, 1, 0.3], [0] * 7]], np.float32)
    model = ir.to_proto(net.build_model(net.ops.ReduceMean(net.image, keepdims=0) * 0.0 + rows))
    fused = append(model, head="rows-obb", num_classes=2, std=255)
    detections = detect_image(fused, make_image())
    np.testing.assert_allclose(detections.oriented_boxes, [[9, 8, 7, 6, 0.3]] * 2, atol=1e-5)
    assert detections.scores.tolist() == pytest.approx([0.9, 0.5])


def test_class_count_that_leaves_no_single_angle_raises():
    with pytest.raises(PraeError, match=r"1 angle channel.*has 2 after 2 classes"):
        append(make_oriented_model(), num_classes=2)


def test_defaults_yield_to_explicit_options():
    def get_values(**options):
        settings = io.read_metadata(append(make_oriented_model(), **options), "model").settings
        return settings.vote_threshold, settings.max_detections, settings.max_candidates

    assert get_values() == (0.8, 2000, 16_384)
    assert get_values(vote_threshold=0.7, max_detections=300, max_candidates=9) == (0.7, 300, 9)
    inherited = Options.from_keywords({}, default_settings={"vote_threshold": 0.7})
    assert inherited.resolve_settings(open_model(make_oriented_model()).head).vote_threshold == 0.7


def test_sample_images_raise_only_the_limit_that_they_exceed(caplog):
    head = open_model(make_oriented_model()).head
    settings = raise_limits(Options(), head, [RowCounts(2048, 5000)]).resolve_settings(head)
    assert (settings.max_detections, settings.max_candidates) == (3072, 16_384)
    assert "max_candidates" not in caplog.text


def test_benchmark_has_no_upright_baseline():
    methods = Benchmark(make_oriented_model(), [make_image()]).methods
    assert {"unfused", "fused"} <= methods.keys() and not any("NMS" in name for name in methods)


def test_unequal_gains_keep_the_center_the_area_and_the_long_side():
    boxes = np.random.default_rng(0).uniform([0, 0, 1, 1, -7], [99, 99, 60, 60, 7], (50, 5))
    actual = transform_oriented_boxes(boxes, np.array([2, 0.5, 1, 3, 4, 0]))
    mapped, corners = compute_corners(boxes) * [2, 0.5] + [3, 4], compute_corners(actual)
    np.testing.assert_allclose(actual[:, :2], mapped.mean(axis=1))
    np.testing.assert_allclose(actual[:, 2:4].prod(axis=1), boxes[:, 2:4].prod(axis=1))
    rows, neighbor = np.arange(50), np.where(boxes[:, 3] > boxes[:, 2], 1, 3)
    long_sides = [x[rows, neighbor] - x[:, 0] for x in (corners, mapped)]
    np.testing.assert_allclose(*long_sides, atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True},
        {"original_coordinates": True},
        {"pixels": "bgr", "packed": True},
        {"target": "portable", "max_candidates": 128},
    ],
    ids=str,
)
def test_boxes_are_in_image_pixels(options):
    """The image is twice the size of the input's middle rows."""
    small = make_image((48, 96))
    padded = cv2.copyMakeBorder(small, 8, 8, 0, 0, cv2.BORDER_CONSTANT, value=[114] * 3)
    expected = cluster_output(*run_unfused(make_oriented_model(), padded))
    expected.oriented_boxes = (expected.oriented_boxes - [0, 8, 0, 0, 0]) * [2, 2, 2, 2, 1]
    fused = append(make_oriented_model(), rect=False, **options)
    actual = detect_image(fused, small.repeat(2, 0).repeat(2, 1))
    assert_same_detections(actual, expected)
    hulls = compute_hulls(expected.oriented_boxes).clip(0, [192, 96, 192, 96])
    np.testing.assert_allclose(actual.boxes, hulls, atol=0.02)


@pytest.mark.parametrize("options", [{"original_coordinates": True}, {"packed": True}], ids=str)
def test_graph_maps_stretched_boxes_as_the_host_does(options):
    image = make_image().repeat(2, 0).repeat(2, 1)[:64]
    image[:] = image[:1]  # Vertical resampling does not change it.
    host, graph = (append(make_oriented_model(), resize="stretch", **x) for x in ({}, options))
    actual, expected = detect_image(graph, image), detect_image(host, image)
    if "packed" in options:  # It resamples twice, so compare with its own run on arrays.
        runner = UntruncatedRunner(graph.SerializeToString(), RuntimeOptions(threads=1))
        transform = Detector(graph).card.get_transform(image.shape)
        expected = runner.detect_image(image, transform, None, None)[0]
    assert_same_detections(actual, expected)


@pytest.mark.parametrize("has_custom_ops", [True, False])
def test_tiled_graph_equals_clustering_of_all_views(has_custom_ops):
    """Two tiles that do not overlap, and the whole frame at half the scale."""
    model, frame = make_oriented_model(1), make_image((32, 96)).repeat(2, 0).repeat(2, 1)
    whole = cv2.copyMakeBorder(frame[::2, ::2], 16, 16, 0, 0, cv2.BORDER_CONSTANT, value=[114] * 3)
    view, left, right = (run_unfused(model, x)[0][0].T for x in (whole, *np.hsplit(frame, 2)))
    view[:, :4] = (view[:, :4] - [0, 16, 0, 0]) * 2
    left = left[compute_hulls(left[:, [0, 1, 2, 3, -1]])[:, 2] < 90]
    right = right[compute_hulls(right[:, [0, 1, 2, 3, -1]])[:, 0] > 6] + np.eye(8)[0] * 96
    options = {"iou_threshold": 0.3, "iou_step": 0.1, "vote_threshold": 0.3}
    expected = cluster_output(np.vstack([view, left, right]).T[None].astype("f"), **options)

    fused = append(model, tile=True, tile_overlap=0, **options)
    if has_custom_ops:
        runner = UntruncatedRunner(fused.SerializeToString(), RuntimeOptions(threads=1))
        assert_same_detections(runner.detect_image(frame, None, None, None)[0], expected)
        assert_same_detections(detect_image(fused, frame), expected)
    else:
        session = onnxruntime.InferenceSession(fused.SerializeToString())
        count, boxes = session.run(["num_dets", "det_oriented_boxes"], {"images": frame[None]})
        np.testing.assert_allclose(boxes[0, : count.item()], expected.oriented_boxes, atol=0.01)


@pytest.mark.parametrize("packed", [False, True])
def test_self_test_passes_standard_layers_and_detects_a_mirrored_angle(packed):
    fused = append(
        make_oriented_model(), "deploy", packed=packed, max_candidates=128, target="tensorrt"
    )
    model = prepare_engine_model(fused, BuildOptions())
    postprocessing, case = create_self_test(model).postprocessing
    session = open_session(lower_to_standard_layers(postprocessing, False), threads=1)
    names = [value.name for value in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, case.inputs), strict=True))
    assert not case.expectation.find_mismatches(*read_detection_rows(outputs))
    outputs["detections" if packed else "det_oriented_boxes"][..., -1] *= -1
    assert case.expectation.find_mismatches(*read_detection_rows(outputs))


def test_default_limit_is_lowered_for_standard_layers():
    model = prepare_engine_model(append(make_oriented_model(), target="tensorrt"), BuildOptions())
    network = ir.to_proto(lower_to_standard_layers(model, False))
    assert io.read_metadata(network, "model").settings.max_candidates == 3840


def test_detect_outputs_round_trip_through_evaluate_and_calibrate(tmp_path):
    onnx.save(make_oriented_model(1), model := tmp_path / "model.onnx")
    onnx.save(append(model), fused := tmp_path / "fused.onnx")
    (images := tmp_path / "images").mkdir()
    for seed in range(MIN_IMAGES):
        write_image(images / f"{seed}.png", make_image(seed=seed))
    flags = {name: tmp_path / name for name in ("labels", "draw")}
    flags |= {name: tmp_path / f"{name}.json" for name in ("json", "coco")}
    assert run_cli("detect", fused, images, *(f"--{k}={v}" for k, v in flags.items())).code == 0

    expected = detect_image(fused, make_image()).oriented_boxes
    rows = json.loads(flags["json"].read_text())[0]["detections"]
    np.testing.assert_allclose([row["oriented_box"] for row in rows], expected, atol=1e-4)
    labels = np.loadtxt(flags["labels"] / "0.txt")[:, 1:].reshape(-1, 4, 2)
    np.testing.assert_allclose(labels, (compute_corners(expected) / [96, 64]).clip(0, 1), atol=1e-5)

    reports = [evaluate_model(x, tmp_path) for x in (fused, flags["json"], flags["coco"])]
    assert 0.1 < reports[0]["f1"] < 1  # Clipped corners no longer match their boxes.
    assert [x["f1"] for x in reports] == pytest.approx([reports[0]["f1"]] * 3, abs=0.005)
    fit, _ = calibrate_model(model, tmp_path, method="context")
    calibrated = detect_image(append(model, calibration=fit.table, score_threshold=0), make_image())
    distances = np.abs(calibrated.oriented_boxes[:, None] - expected).max(axis=2)
    assert distances.min(axis=0).max() < 0.01


def test_drawing_follows_the_oriented_outline():
    boxes = np.array([[100, 100, 120, 20, np.pi / 4]], np.float32)
    detections = Detections(
        compute_hulls(boxes), np.ones(1), np.zeros(1, int), oriented_boxes=boxes
    )
    is_drawn = draw_detections(np.zeros((200, 200, 3), np.uint8), detections).any(axis=2)
    assert is_drawn[107, 93] and is_drawn[93, 107] and not is_drawn[145:155, 45:55].any()


def test_ensemble_raises(tmp_path):
    onnx.save(make_oriented_model(), tmp_path / "model.onnx")
    write_image(tmp_path / "a.png", make_image())
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(PraeError, match="has oriented boxes"):
        fit_ensemble([tmp_path / "model.onnx"], tmp_path, flip=True)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("yolov8n-obb", {}),
        ("yolo11n-obb", {"nms": True}),
        ("yolo26n-obb", {"classes": 1}),
        ("yolo26n-obb", {"nms": False, "dynamic": True}),
    ],
    ids=str,
)
@pytest.mark.exporters
def test_ultralytics_export_without_metadata_gives_its_own_boxes(config, options):
    model, image = export_ultralytics(config, **options), make_image()
    (output,) = run_unfused(model, image)
    rows = output[0] if "nms" in options else output[0].T
    if options.get("nms"):  # The untrained scores are below the threshold of its NMS.
        rows = run_unfused(export_ultralytics(config), image)[0][0].T
    stripped = onnx.ModelProto.FromString(model.SerializeToString())
    del stripped.metadata_props[:]
    settings = {"conf": 0, "iou_threshold": 1, "vote": False, "image_size": SIZE}
    fused = append(stripped, **settings)
    assert not any(node.op_type == "Sin" for node in fused.graph.node)
    actual = detect_image(fused, image).oriented_boxes
    errors = np.abs(rows[:, None, [0, 1, 2, 3, -1]] - actual).max(axis=2).min(axis=1)
    assert len(actual) == 126 and errors.max() < 0.01


@pytest.mark.exporters
def test_ultralytics_loads_a_packed_model(tmp_path):
    fused = append(export_ultralytics("yolov8n-obb"), packed=True, conf=0)
    from ultralytics import YOLO

    onnx.save(fused, path := tmp_path / "packed.onnx")
    (result,) = YOLO(path)(image := make_image((128, 192)), conf=0, verbose=False)
    expected = detect_image(fused, image)
    assert len(expected) > 1
    np.testing.assert_allclose(result.obb.xywhr, expected.oriented_boxes, atol=0.01)


def test_marina_loses_no_ship_to_the_default_limits(data):
    model, image = data / "models/yolo11n-obb.onnx", read_image(data / "dota/images/val/P0706.jpg")
    detector, tile = Detector(append(model), threads=1), image[-1024:, -1024:]
    ((_, outputs, _),) = detector.iter_raw_outputs([tile])
    expected = cluster_output(*run_unfused(onnx.load(model), tile))
    assert expected.candidates > 3840 and outputs["num_dets"].item() == len(expected) > 400
    np.testing.assert_allclose(outputs["det_scores"][: len(expected)], expected.scores, atol=1e-3)
