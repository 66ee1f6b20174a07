"""`image_size` and `batch` on static exports, `rect`, and models prepared for a frame size."""

import json
from functools import cache

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.deploy.frame_input import prepare_for_frames
from prae_deploy.evaluation.runner import ModelRunner
from prae_deploy.head_analysis.input_shape import set_batch
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.spec.calibration import CalibrationTable
from prae_deploy.spec.settings import MODEL_OPTION_GROUPS, Options
from prae_deploy.spec.table_origin import get_table_origin
from tests.commands import run_cli
from tests.conftest import ROOT
from tests.graph.models import make_session, make_static_demo

# For each size of image, its input in a 320×320 network of stride 32.
INPUT_SIZES = {
    (360, 640): (224, 320),
    (640, 480): (320, 288),
    (256, 1024): (128, 320),
    (300, 320): (320, 320),
    (416, 640): (256, 320),  # 208 rows: 224 would leave only 16 of padding.
}
TARGETS = "any", "tensorrt", "portable"


@cache
def make_image(size, seed=0):
    return demo.scene(seed, size)[0]


def get_shape(value):
    return [dim.dim_value or None for dim in value.type.tensor_type.shape.dim]


@cache
def detect_with_dynamic_export(image_size, input_size, seed=0, pixels=None):
    """The reference: the dynamic export, which is not rewritten, at a fixed `input_size`."""
    fused = append(demo.MODEL, image_size=input_size, rect=False, pixels=pixels)
    return Detector(fused, threads=1)(make_image(image_size, seed))[0]


def assert_same_detections(actual, expected):
    assert len(expected) > 0
    np.testing.assert_array_equal(actual.classes, expected.classes)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=4e-4)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("batch", [2, "dynamic"])
def test_resized_batch_equals_dynamic_export_on_single_images(target, batch):
    fused = append(
        make_static_demo(), image_size=(256, 448), batch=batch, target=target, rect=False
    )
    onnx.checker.check_model(fused)
    assert get_shape(fused.graph.input[0]) == [2 if batch == 2 else None, 3, 256, 448]
    detector = Detector(fused, threads=1)
    detector.batch_size = 2
    for seed, actual in enumerate(detector([make_image((360, 640), seed) for seed in range(2)])):
        assert_same_detections(actual, detect_with_dynamic_export((360, 640), (256, 448), seed))


def test_batch_flag_fixes_the_batch_of_a_dynamic_export(tmp_path):
    assert run_cli("append", demo.MODEL, "-o", tmp_path / "a.onnx", "--batch", 3).code == 0
    graph = onnx.load(tmp_path / "a.onnx").graph
    assert {get_shape(value)[0] for value in (*graph.input, *graph.output)} == {3}


@pytest.mark.parametrize("batch", ["0", "4097", "any", "1.5"])
def test_invalid_batch_is_refused(tmp_path, batch):
    code, _, error = run_cli("append", demo.MODEL, "-o", tmp_path / "a.onnx", "--batch", batch)
    assert code != 0 and "batch" in error and "Traceback" not in error


def test_invalid_image_size_is_refused():
    with pytest.raises(PraeError, match=r"image_size cannot be 100×320.*stride 32"):
        append(make_static_demo(), image_size=(100, 320))
    with pytest.raises(PraeError, match=r"image_size cannot be 256×320.*decoded by the graph"):
        append(make_static_demo(), image_size=(256, 320), fuse_head=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": "tensorrt"},
        {"target": "portable"},
        {"batch": 3},
        {"batch": 2, "original_coordinates": True, "runtime_thresholds": True},
        {"packed": True},
        {"pixels": "bgr"},
    ],
    ids=str,
)
def test_rect_pads_each_image_to_its_own_input_size(options, monkeypatch):
    fused = append(make_static_demo(), **options)
    if "pixels" not in options:
        assert get_shape(fused.graph.input[0]) == [options.get("batch", 1), 3, 320, 320]
    expected = [
        detect_with_dynamic_export(*sizes, pixels=options.get("pixels"))
        for sizes in INPUT_SIZES.items()
    ]
    detector = Detector(fused, threads=1)
    monkeypatch.delattr(onnxruntime, "InferenceSession")  # No other session may be needed.
    results = detector(map(make_image, INPUT_SIZES))
    for actual, reference in zip(results, expected, strict=True):
        assert_same_detections(actual, reference)


@pytest.mark.parametrize("target", TARGETS)
def test_rect_runs_an_image_of_one_row(target):
    detector = Detector(append(make_static_demo(), target=target), threads=1)
    ((_, _, transform),) = detector.iter_raw_outputs(np.zeros((1, 900, 3), np.uint8))
    assert transform.input_size == (32, 320)


@pytest.mark.parametrize(
    ("options", "stride"),
    [
        ({}, 32),
        ({"resize": "corner"}, 32),
        ({"preset": "eval", "rect": True}, 32),
        ({"rect": False}, 0),
        ({"preset": "eval"}, 0),
        ({"preset": "paper"}, 0),
        ({"resize": "stretch"}, 0),
        ({"fuse_head": False}, 0),
    ],
    ids=str,
)
def test_rect_default(options, stride):
    metadata = {x.key: x.value for x in append(make_static_demo(), **options).metadata_props}
    assert json.loads(metadata["prae_deploy"])["rect_stride"] == stride


def test_unsupported_rect_is_refused_and_explained_by_inspect():
    with pytest.raises(PraeError, match=r"rect is not supported.*stretched"):
        append(demo.MODEL, resize="stretch", rect=True)
    assert "Rect      not supported: its input is stretched" in (
        run_cli("inspect", demo.MODEL, "--resize", "stretch").out
    )
    assert "Rect      supported" in run_cli("inspect", demo.MODEL).out


def test_rect_does_not_change_the_files_own_outputs():
    feeds = {"images": cv2.dnn.blobFromImage(make_image((320, 320)), 1 / 255, swapRB=True)}
    rect, square = (
        make_session(append(make_static_demo(), rect=rect)).run(None, feeds)
        for rect in (True, False)
    )
    assert square[0] > 0
    for actual, expected in zip(rect, square, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_file_with_shapes_fixed_by_another_tool_keeps_its_size():
    fused = onnx.shape_inference.infer_shapes(append(make_static_demo(), target="portable"))
    (actual,) = Detector(fused, threads=1)(make_image((360, 640)))
    assert_same_detections(actual, detect_with_dynamic_export((360, 640), (320, 320)))


@pytest.mark.parametrize(("rect", "input_size"), [(None, (224, 320)), (False, (320, 320))])
def test_evaluation_of_unfused_model_pads_as_detector_does(tmp_path, rect, input_size):
    onnx.save(make_static_demo(), tmp_path / "static.onnx")
    options = Options.from_keywords({"rect": rect}, *MODEL_OPTION_GROUPS)
    result = ModelRunner(tmp_path / "static.onnx", options).detect_image(make_image((360, 640)))
    assert_same_detections(result.detections, detect_with_dynamic_export((360, 640), input_size))


@pytest.mark.parametrize("rect", [True, False])
def test_table_keeps_the_padding_of_its_fit(rect):
    origin = get_table_origin(Detector(append(demo.MODEL, rect=rect)).card)
    table = CalibrationTable.create_identity(origin=origin)
    assert Detector(append(demo.MODEL, calibration=table)).card.rect_stride == 32 * rect
    with pytest.raises(PraeError, match=f"fitted with rect {rect}"):
        append(demo.MODEL, calibration=table, rect=not rect)


def test_stored_table_keeps_the_full_padding():
    fused = append(demo.MODEL, calibration=ROOT / "tests/stored/table-1.json")
    assert Detector(fused).card.rect_stride == 0


def test_second_run_of_a_truncated_image_has_the_same_padding():
    fused = append(make_static_demo(), max_detections=2)
    (entry,) = (entry for entry in fused.metadata_props if entry.key == "prae_deploy")
    document = json.loads(entry.value)
    document["spec"]["explicit_options"] = []  # The limit may then be raised.
    entry.value = json.dumps(document)
    (actual,) = Detector(fused, threads=1)(make_image((360, 640)))
    assert len(actual) > 2
    assert_same_detections(actual, detect_with_dynamic_export((360, 640), (224, 320)))


@pytest.mark.parametrize(
    ("options", "input_shape"),
    [
        ({}, [None, 3, 224, 320]),
        ({"target": "portable"}, [None, 3, 224, 320]),
        ({"pixels": "bgr"}, [None, 360, 640, 3]),
        ({"pixels": "rgb", "frame_size": (480, 640)}, [None, 360, 640, 3]),
    ],
    ids=str,
)
def test_prepared_model_has_the_smallest_input_and_a_dynamic_batch(options, input_shape):
    prepared = prepare_for_frames(append(make_static_demo(), **options), (360, 640), 4)
    onnx.checker.check_model(prepared)
    assert get_shape(prepared.graph.input[0]) == input_shape
    detector = Detector(prepared, threads=1)
    detector.batch_size = 2
    for seed, actual in enumerate(detector([make_image((360, 640), seed) for seed in range(2)])):
        expected = detect_with_dynamic_export((360, 640), (224, 320), seed, options.get("pixels"))
        assert_same_detections(actual, expected)


def test_prepared_model_with_only_a_new_batch_keeps_rect():
    detector = Detector(prepare_for_frames(append(make_static_demo()), max_batch=4), threads=1)
    detector.batch_size = 4
    for actual, sizes in zip(
        detector(map(make_image, INPUT_SIZES)), INPUT_SIZES.items(), strict=True
    ):
        assert_same_detections(actual, detect_with_dynamic_export(*sizes))


def test_prepared_model_without_rect_keeps_its_padding(caplog):
    fused = append(make_static_demo(), rect=False)
    assert prepare_for_frames(fused, (360, 640), 1) == fused
    assert "without rect" in caplog.text


@pytest.mark.parametrize(
    ("name", "options"),
    [("yolo11n-pose", {}), ("yolov8n-seg", {}), ("yolov8n-seg", {"pixels": "bgr"})],
    ids=str,
)
def test_rect_keypoints_and_masks_equal_those_at_a_fixed_size(data, name, options):
    path = data / "models" / f"{name}.onnx"
    image = cv2.resize(cv2.imread(str(min((data / "coco/images").iterdir()))), (640, 360))
    (actual,) = Detector(append(path, **options), threads=1)(image)
    fixed = append(path, image_size=(384, 640), rect=False, sparse_head=False)
    (expected,) = Detector(fixed, threads=1)(image)
    assert_same_detections(actual, expected)
    if "pose" in name:
        np.testing.assert_allclose(actual.keypoints, expected.keypoints, atol=0.02)
    else:
        assert expected.masks.sum() > 1000 > 100 * (actual.masks != expected.masks).sum()


@pytest.mark.parametrize(
    ("options", "node"),
    [({"image_size": (384, 640)}, "Sub node '/model.22/Sub'"), ({"batch": 2}, "DynamicQuantize")],
)
def test_refusal_names_the_node_of_a_quantized_export(data, options, node):
    with pytest.raises(PraeError, match=node):
        append(data / "models/yolov8n-int8.onnx", **options)


def test_network_with_attention_is_padded_to_twice_its_stride(data):
    metadata = Detector(append(data / "models/yolo11n.onnx"), threads=1).card
    sizes = [metadata.get_transform(x).input_size for x in ((1080, 1920), (427, 640), (480, 640))]
    assert sizes == [(384, 640), (512, 640), (512, 640)]


def test_resized_yolov5_equals_its_dynamic_export(data):
    image = min((data / "coco/images").iterdir())
    static, dynamic = (
        Detector(append(data / "models" / name, image_size=(352, 480), rect=False), threads=1)
        for name in ("yolov5n.onnx", "yolov5n-dynamic.onnx")
    )
    assert_same_detections(static(image)[0], dynamic(image)[0])


@pytest.mark.exporters
@pytest.mark.parametrize("config", ["yolov8n", "yolo11n", "yolo12n", "yolo26n"])
def test_resized_ultralytics_export_equals_dynamic_export(config):
    from tests.head_analysis.exporters import export_ultralytics

    options = Options.from_keywords({"image_size": (160, 96)}, *MODEL_OPTION_GROUPS)
    static = open_model(export_ultralytics(config), options)
    set_batch(static, 3)
    dynamic = open_model(export_ultralytics(config, dynamic=True))
    images = np.random.default_rng(0).random((3, 3, 160, 96), np.float32)
    outputs = make_session(ir.to_proto(static.network)).run(None, {"images": images})
    session = make_session(ir.to_proto(dynamic.network))
    for index, image in enumerate(images):
        for actual, expected in zip(
            outputs, session.run(None, {"images": image[None]}), strict=True
        ):
            assert expected.std() > 0.1
            np.testing.assert_allclose(actual[index], expected[0], atol=2e-3)
