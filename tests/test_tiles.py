"""`append --tile`, against views that are cut in NumPy and clustered by the reference."""

import json
import subprocess
import sys
from functools import cache
from math import ceil

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from prae_deploy import Detector, PraeError, append, demo, ort_library
from prae_deploy.benchmark.run import run_benchmark
from prae_deploy.deploy.frame_input import prepare_for_frames
from prae_deploy.evaluation.evaluate import evaluate_model
from prae_deploy.evaluation.runner import ModelRunner
from prae_deploy.fitting.calibrate import calibrate_model
from prae_deploy.fitting.ensemble.fit import fit_ensemble
from prae_deploy.graph import io
from prae_deploy.graph.builder import GraphBuilder
from prae_deploy.graph.decompositions import DecompositionMode, decompose_cp_cluster
from prae_deploy.runtime.backends.onnxruntime import make_dense_model
from prae_deploy.runtime.truncation import TruncationWarning
from prae_deploy.spec.head import BoxCoding, Head
from prae_deploy.spec.nodes import ClusterNodeSpec
from prae_deploy.spec.settings import Options, RuntimeOptions, Settings
from prae_deploy.spec.tiles import TileSpec, make_frame_head
from tests import reference
from tests.commands import run_cli
from tests.graph.models import make_empty_model, make_session

# A ratio of 3 to the demo's input, at which every implementation resizes to the same pixels.
WIDE, TALL = (300, 960), (960, 420)
NO_CLUSTERING = {"iou_threshold": 1, "friend_threshold": 1, "vote": False, "max_detections": 3840}
ONE_THREAD = Options(runtime=RuntimeOptions(threads=1))


@cache
def fuse_tiled(path=demo.MODEL, **options):
    return append(path, tile=True, **options)


@cache
def make_frame(size):
    return demo.scene(3, size)[0]


def list_origins(length, side, overlap):
    count = 1 + ceil(max(length - side, 0) / round(side * (1 - overlap)))
    return [index * (length - side) // max(count - 1, 1) for index in range(count)]


def cluster_by_reference(boxes, scores, classes, extras, num_classes, settings):
    """Returns boxes, scores, classes and extras."""
    view_head = Head((), (), num_classes, BoxCoding.XYXY, num_extras=extras.shape[1])
    node = ClusterNodeSpec(make_frame_head(view_head), settings)
    one_hot = np.eye(num_classes, dtype=np.float32)[classes] * scores[:, None]
    tensors = [x[None].astype(np.float32) for x in (boxes, one_hot, extras) if x.shape[1]]
    count, boxes, scores, classes, indices, *_ = reference.cp_cluster(
        node.get_attributes(), tensors
    )
    return *(x[0, : count.item()] for x in (boxes, scores, classes)), extras[
        indices[0, : count.item()]
    ]


def detect_by_reference(path, frame, overlap=0.2, preset="deploy", **options):
    """The frame's longer side must be three times the model's input."""
    view_options = options | NO_CLUSTERING | {"rect": False, "sparse_head": False}
    view_options["score_threshold"] = options.get("candidate_threshold")
    model = append(path, preset, **view_options)
    metadata, session = io.read_metadata(model, path), make_session(model, ort_library())
    side, (height, width) = metadata.preprocessing.size[0], frame.shape[:2]
    views = [(frame[1::3, 1::3], 3, None)] + [
        (frame[top : top + side, left : left + side], 1, np.array([left, top]))
        for top in list_origins(height, side, overlap)
        for left in list_origins(width, side, overlap)
    ]
    rows = []
    for pixels, gain, origin in views:
        left, top = (side - np.array(pixels.shape[1::-1])) // 2 * (origin is None)
        padded = np.full((side, side, 3), 114, np.float32)
        padded[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels[..., ::-1]
        count, *outputs = session.run(None, {"images": padded.transpose(2, 0, 1)[None] / 255})
        boxes, scores, classes, *extras = (x[0, : count.item()] for x in outputs)
        is_whole, shift = np.ones(len(boxes), bool), np.array([-3 * left, -3 * top])
        if origin is not None:
            shift = origin
            is_whole &= ~((boxes[:, :2] <= 6) & (origin > 0)).any(axis=1)
            is_whole &= ~((boxes[:, 2:] >= side - 6) & (origin + side < [width, height])).any(
                axis=1
            )
        points = extras[0].reshape(-1, 17, 3) if extras else np.zeros((len(boxes), 0, 3))
        points = (points * [gain, gain, 1] + [*shift, 0]).reshape(len(boxes), 3 * points.shape[1])
        rows.append(
            [x[is_whole] for x in (boxes * gain + np.tile(shift, 2), scores, classes, points)]
        )
    options["iou_step"] = 0.0 if preset == "deploy" else 0.1
    settings = Settings.from_preset(preset, **options, max_detections=4096, max_candidates=65_536)
    columns = map(np.concatenate, zip(*rows, strict=True))
    boxes, *others = cluster_by_reference(*columns, metadata.num_classes, settings)
    return boxes.clip(0, [width, height] * 2), *others


@cache
def get_expected(size, overlap=0.2, **options):
    return detect_by_reference(demo.MODEL, make_frame(size), overlap, **options)


def assert_same_rows(actual, expected):
    """Both are boxes, scores, classes and optionally extras."""
    assert len(actual[0]) == len(expected[0]) > 3
    for left, right, tolerance in zip(actual, expected, (0.02, 1e-3, 0, 0.02), strict=False):
        np.testing.assert_allclose(left, right, atol=tolerance)


def run_model(model, frame, library=None):
    count, *outputs = make_session(model, library).run(None, {"images": frame[None]})
    assert not any(x[0, count.item() :].any() for x in outputs)
    return [x[0, : count.item()] for x in outputs]


def get_columns(detections):
    return detections.boxes, detections.scores, detections.classes


@pytest.mark.parametrize("has_library", [True, False])
def test_one_file_matches_reference_at_several_frame_sizes(has_library):
    onnx.checker.check_model(fuse_tiled(), full_check=True)
    for size in WIDE, TALL:
        actual = run_model(fuse_tiled(), make_frame(size), has_library and ort_library())
        assert_same_rows(actual, get_expected(size))


@pytest.mark.parametrize(
    ("size", "overlap", "target", "is_fixed", "loop_count"),
    [
        (WIDE, 0.2, "portable", True, 0),
        (WIDE, 0.2, "portable", False, 1),
        (WIDE, 0.2, "any", True, 1),
        (TALL, 0.7, "tensorrt", True, 1),  # 25 views: two batches of 13.
    ],
)
def test_targets_match_reference(size, overlap, target, is_fixed, loop_count):
    options = {"frame_size": size} if is_fixed else {}
    options |= {"max_candidates": 1024} if target == "portable" else {}
    model = fuse_tiled(target=target, tile_overlap=overlap, **options)
    assert sum(node.op_type == "Loop" for node in model.graph.node) == loop_count
    for form in model, make_dense_model(model, "any"):
        actual = run_model(form, make_frame(size), ort_library())
        assert_same_rows(actual, get_expected(size, overlap))


def test_multi_label_candidates_match_reference():
    options = {"preset": "eval", "candidate_threshold": 0.02, "score_threshold": 0.1}
    for library in ort_library(), None:
        actual = run_model(fuse_tiled(**options), make_frame(WIDE), library)
        assert_same_rows(actual, get_expected(WIDE, **options))


def test_frame_within_one_tile_equals_untiled_model():
    frame, untiled = (
        make_frame((256, 300)),
        append(demo.MODEL, pixels="bgr", rect=False, iou_step=0),
    )
    actual, expected = (run_model(x, frame, ort_library()) for x in (fuse_tiled(), untiled))
    assert len(expected[0]) > 0
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_allclose(left, right, atol=1e-3)


@pytest.mark.parametrize("overlap", [0, 0.2, 0.75])
@pytest.mark.parametrize("size", [(1, 1), (64, 97), (65, 96), (20, 700), (16_384, 333)])
def test_tiles_cover_frame_with_minimum_overlap(size, overlap):
    tiles = TileSpec((64, 96), overlap, "letterbox", {}, True)
    rows, columns = (list_origins(*pair, overlap) for pair in zip(size, tiles.size, strict=True))
    expected = [[top, left] for top in rows for left in columns] if rows[1:] or columns[1:] else []
    indices = np.arange(1.0, tiles.count_frame_views(size))[:, None]
    assert tiles.locate_tiles(np.array(size, float), indices).tolist() == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_agnostic": True, "raise_scores": True, "max_detections": 50},
        {"iterations": 4, "alphas": (1.0, 0.5), "max_suppressions": 1, "vote": False},
    ],
)
def test_blocked_decomposition_matches_reference(options):
    rng = np.random.default_rng(0)
    centers = np.repeat(rng.uniform(0, 1500, (90, 2)), 8, axis=0)
    radii = np.repeat(np.exp(rng.uniform(2, 6, (90, 1))), 8, axis=0)
    boxes = np.hstack([centers - radii, centers + radii]) + rng.normal(0, 0.1, (720, 4)) * radii
    boxes[::50] = boxes[::50, [2, 1, 0, 3]]  # Inverted boxes overlap nothing.
    scores = (rng.integers(10, 100, 720) / 100).astype(np.float32)  # With ties.
    classes = np.repeat(rng.integers(0, 3, 90), 8)
    settings = Settings(**{"max_detections": 720, "max_candidates": 4000} | options)
    node = ClusterNodeSpec(make_frame_head(Head((), (), 3, BoxCoding.XYXY)), settings)
    builder = GraphBuilder((model := make_empty_model()).graph)
    feeds = {"boxes": boxes[None], "scores": (np.eye(3)[classes] * scores[:, None])[None]}
    inputs = [builder.add_input(name, ir.DataType.FLOAT, x.shape) for name, x in feeds.items()]
    rows = decompose_cp_cluster(node.get_attributes(), inputs, DecompositionMode.DYNAMIC)
    model.graph.outputs.extend(tensor.value for tensor in rows[:4])
    feeds = {name: x.astype(np.float32) for name, x in feeds.items()}
    count, *outputs = make_session(ir.to_proto(model)).run(None, feeds)
    expected = cluster_by_reference(boxes, scores, classes, np.zeros((720, 0)), 3, settings)
    assert_same_rows([x[0, : count.item()] for x in outputs], expected)


def test_default_row_count_grows_with_views_and_explicit_one_does_not():
    def count_rows(size, **options):
        session = make_session(fuse_tiled(**options), ort_library())
        return session.run(None, {"images": make_frame(size)[None]})[2].shape[1]

    assert [count_rows((256, 300)), count_rows(WIDE)] == [300, 5 * 300]
    assert count_rows(WIDE, target="any", tile_overlap=0.2, frame_size=WIDE) == 5 * 300
    assert count_rows(WIDE, max_detections=4) == 4
    with pytest.warns(TruncationWarning, match="4 rows"):
        Detector(fuse_tiled(max_detections=4), threads=1)(make_frame(WIDE))


@pytest.mark.parametrize("limits", [{"max_detections": 1}, {"max_candidates": 8}])
def test_detector_reruns_frame_that_exceeds_default_limit(monkeypatch, limits):
    monkeypatch.setitem(sys.modules["prae_deploy.spec.settings"].PRESETS, "deploy", limits)
    model, expected = append(demo.MODEL, tile=True), get_expected.__wrapped__
    monkeypatch.undo()
    assert len(run_model(model, make_frame(WIDE), ort_library())[0]) < len(expected(WIDE)[0])
    (detections,) = Detector(model, threads=1)(make_frame(WIDE))
    assert_same_rows(get_columns(detections), get_expected(WIDE))


def test_runtime_threshold_and_packed_rgb_output():
    model = fuse_tiled(runtime_thresholds=True, packed=True, pixels="rgb")
    (detections,) = Detector(model, threads=1)(make_frame(WIDE), score_threshold=0.1)
    expected = get_expected(WIDE, candidate_threshold=0.1, score_threshold=0.1)
    assert_same_rows(get_columns(detections), expected)


def test_class_filter_keeps_those_classes():
    *_, classes, _ = expected = get_expected(TALL)
    (detections,) = Detector(fuse_tiled(classes=(0, 1, 3)), threads=1)(make_frame(TALL))
    assert_same_rows(get_columns(detections), [x[np.isin(classes, (0, 1, 3))] for x in expected])


def test_array_pipeline_matches_reference_at_other_settings(tmp_path):
    onnx.save(fuse_tiled(), tmp_path / "tiled.onnx")
    runner = ModelRunner(tmp_path / "tiled.onnx", ONE_THREAD)
    outputs, spec = runner.run_network(make_frame(WIDE)), runner.metadata.spec
    thresholds = {"candidate_threshold": 0.02, "score_threshold": 0.1}
    eval_spec = spec.replace_settings(
        **thresholds, multi_label=True, raise_scores=True, iou_step=0.1
    )
    for variant, options in (spec, {}), (eval_spec, {"preset": "eval", **thresholds}):
        detections = outputs.map_to_image(outputs.postprocess(variant)[0])
        assert_same_rows(get_columns(detections), get_expected(WIDE, **options))


def test_frame_size_can_be_fixed_later():
    model = prepare_for_frames(fuse_tiled(), WIDE)
    assert io.read_metadata(model, model).settings.max_detections == 5 * 300
    assert_same_rows(run_model(model, make_frame(WIDE), ort_library()), get_expected(WIDE))


def test_max_batch_is_rejected():
    with pytest.raises(PraeError, match="max_batch cannot be 4"):
        prepare_for_frames(fuse_tiled(), WIDE, max_batch=4)


@pytest.fixture(scope="module")
def labelled_frames(tmp_path_factory):
    """The paths of a tiled model, of COCO labels, and of frames with small objects."""
    directory, images, annotations = tmp_path_factory.mktemp("frames"), [], []
    for index in range(20):
        frame, boxes, classes = demo.scene(index, (256, 560))
        cv2.imwrite(directory / f"{index}.png", frame)
        images.append({"id": index, "file_name": f"{index}.png", "height": 256, "width": 560})
        annotations += [
            {"image_id": index, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for (x1, y1, x2, y2), label in zip(boxes.tolist(), classes, strict=True)
        ]
    document = {
        "images": images,
        "annotations": [{"id": n, **entry} for n, entry in enumerate(annotations)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(demo.NAMES)],
    }
    (directory / "labels.json").write_text(json.dumps(document))
    onnx.save(fuse_tiled(), directory / "tiled.onnx")
    return directory / "tiled.onnx", directory / "labels.json", directory


def test_evaluate_measures_tiled_model_and_baselines(labelled_frames):
    report = evaluate_model(*labelled_frames, compare=True, threads=1)
    assert report["ap50"] > 0.8 and report["recall"] > 0.8


def test_table_from_tiled_model_applies_inside_graph(labelled_frames):
    table = calibrate_model(*labelled_frames, threads=1)[0].table
    model = append(demo.MODEL, tile=True, calibration=table, score_threshold=0)
    _, raw_scores, *_ = get_expected(WIDE, raise_scores=True)
    scores = run_model(model, make_frame(WIDE), ort_library())[1]
    np.testing.assert_allclose(scores, table.interpolate_scores(raw_scores), atol=1e-2)
    with pytest.raises(PraeError, match="tile cannot be combined with a context network"):
        calibrate_model(*labelled_frames, method="context", threads=1)


def test_benchmark_times_tiled_model(labelled_frames):
    table, *_ = run_benchmark(labelled_frames[0], [make_frame((256, 560))], seconds=0)
    assert table.rows[0].timings["Time"].calls > 0


def test_triton_bundle_has_frame_row_count(labelled_frames, tmp_path):
    result = run_cli(
        "deploy", "triton", labelled_frames[0], "-o", tmp_path / "bundle", "--frame-size", "256,560"
    )
    assert result.code == 0
    (config,) = tmp_path.rglob("config.pbtxt")
    assert "900" in config.read_text()


def test_ensemble_rejects_tiled_member(labelled_frames):
    path, *labels = labelled_frames
    with pytest.raises(PraeError, match="has tiles"):
        fit_ensemble([path, demo.MODEL], *labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile_overlap": 0.3}, "tile_overlap requires tile"),
        ({"tile": True, "tile_overlap": 0.9}, "tile_overlap"),
        ({"tile": True, "batch": 4}, "batch cannot be combined with tile"),
        ({"tile": True, "indices": True}, "indices cannot be combined with tile"),
        ({"tile": True, "rect": True}, "rect cannot be combined with tile"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(PraeError, match=message):
        append(demo.MODEL, **options)


def test_masks_are_rejected(data):
    with pytest.raises(PraeError, match="tile does not support masks"):
        append(data / "models" / "yolov8n-seg.onnx", tile=True)


@pytest.mark.parametrize("name", ["yolo11n-pose", "yolov8n-int8"])
def test_real_models_match_reference(data, name):
    paths = sorted((data / "coco" / "images").iterdir())[:4]
    frame = np.hstack([cv2.resize(cv2.imread(path), (480, 360)) for path in paths])
    path = data / "models" / f"{name}.onnx"
    actual = run_model(append(path, tile=True), frame, ort_library())
    assert len(actual) == 3 + ("pose" in name)
    assert_same_rows(actual, detect_by_reference(path, frame))


def test_peak_memory_does_not_follow_view_count(tmp_path):
    """The demo's activations take about 10 MB for each view of a batch."""
    onnx.save(fuse_tiled(), tmp_path / "tiled.onnx")
    script = f"""
import numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession({str(tmp_path / "tiled.onnx")!r}, options)
scene = np.load({str(tmp_path / "scene.npy")!r})
for frame in scene, np.tile(scene, (9, 3, 1)):
    count = session.run(None, {{"images": frame[None]}})[0].item()
    print(count, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    np.save(tmp_path / "scene.npy", make_frame(WIDE))
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    _, small_peak_kb, count, large_peak_kb = map(int, output.split())
    assert count > 300 and large_peak_kb - small_peak_kb < 200_000
