"""`--images` and head files, on the demo detector truncated before its decoding."""

import json

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from prae_deploy import Detector, PraeError, append, demo, postprocess
from prae_deploy.graph import io
from prae_deploy.graph.builder import GraphBuilder
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.runtime.backends.onnxruntime import open_session
from prae_deploy.runtime.preprocessing import preprocess_images
from tests.commands import run_cli
from tests.head_analysis import graphs

SCENE = demo.scene(99)[0]
ANCHORS = [n for level in open_model(demo.MODEL).head.levels for n in level.anchor]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    for name, images in {
        "images": [demo.scene(seed)[0] for seed in range(8)],
        "empty": [np.full((99, 120, 3), 25 * n, np.uint8) for n in range(8)],
    }.items():
        (directory / name).mkdir()
        for n, image in enumerate(images):
            cv2.imwrite(directory / name / f"{n}.png", image)
    network = open_model(demo.MODEL).network
    network.metadata_props.clear()
    network.graph.inputs[0].shape = ir.Shape([1, 3, 320, 320])
    onnx.save(ir.to_proto(network), directory / "truncated.onnx")
    flags = "--images", directory / "images", "--anchors", ",".join(map(str, ANCHORS))
    outcome = run_cli(
        "inspect", directory / "truncated.onnx", *flags, "--save-head", directory / "head.json"
    )
    assert outcome.out.count(" on 320×320") > 4, outcome.err
    return directory


def assert_matches_original(fused):
    (actual,), (expected,) = Detector(fused)(SCENE), Detector(append(demo.MODEL))(SCENE)
    assert len(expected) > 3
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)


def test_images_select_decoding_and_scale(directory):
    with pytest.raises(PraeError, match="--images"):
        append(directory / "truncated.onnx", anchors=ANCHORS)
    assert_matches_original(
        append(directory / "truncated.onnx", anchors=ANCHORS, images=directory / "images")
    )


@pytest.mark.parametrize("model", ["truncated.onnx", demo.MODEL])
def test_images_without_objects_raise(directory, model):
    with pytest.raises(PraeError, match=r"flip-consistency check \(mean IoU"):
        append(directory / model, anchors=ANCHORS, images=directory / "empty")


def test_options_contradicted_by_images_raise(directory, tmp_path):
    with pytest.raises(PraeError, match=r"contradict.*divided by 255\) fits"):
        append(demo.MODEL, std=1, images=directory / "images")
    wrong_head = tmp_path / "wrong.json"
    wrong_head.write_text((directory / "head.json").read_text().replace('"yolov5"', '"yolov3"'))
    with pytest.raises(PraeError, match=r"contradict.*\(yolov5 boxes"):
        append(directory / "truncated.onnx", head=wrong_head, images=directory / "images")


def test_crowded_images_raise_default_limits(tmp_path):
    for n in range(2):
        tiles = [cv2.resize(demo.scene(n + seed)[0], (320, 320)) for seed in range(36)]
        cv2.imwrite(
            tmp_path / f"{n}.png", np.vstack([np.hstack(tiles[row::6]) for row in range(6)])
        )
    options = {"images": tmp_path, "image_size": 1920}
    detector = Detector(append(demo.MODEL, **options))
    assert 300 < len(detector(tmp_path / "0.png")[0]) < detector.card.settings.max_detections
    assert (
        Detector(append(demo.MODEL, max_detections=9, **options)).card.settings.max_detections == 9
    )


def test_saved_head_file_works_in_append_and_postprocess(directory, tmp_path):
    head = tmp_path / "head.json"
    head.write_bytes((directory / "head.json").read_bytes())
    fused = append(directory / "truncated.onnx", head=head)
    assert_matches_original(fused)
    metadata = io.read_metadata(fused, "")
    feeds = {metadata.input: preprocess_images([SCENE], metadata.preprocessing)[0]}
    outputs = open_session(io.read_proto(directory / "truncated.onnx")).run(None, feeds)
    (before,) = postprocess(outputs, str(head))
    square = append(directory / "truncated.onnx", head=head, rect=False)
    np.testing.assert_allclose(before.scores, Detector(square)(SCENE)[0].scores, atol=1e-5)
    head.write_text(head.read_text().replace('"yolov5"', '"yolov3"'))
    assert not np.array_equal(postprocess(outputs, str(head))[0].boxes, before.boxes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strids": [8]}, "no key strids; try strides"),
        ({"strides": [4, 16, 32]}, "rows of at least"),
        ({"coding": "yolo"}, "coding must be one of"),
        ({"anchors": []}, "anchors must list"),
        ({"boxes": {"outputs": [9]}}, "output 9, of 0 to"),
        ({"scores": None}, "the key scores is missing"),
    ],
    ids=str,
)
def test_invalid_head_file_raises(directory, tmp_path, change, message):
    stored = json.loads((directory / "head.json").read_text())
    stored["decoding"] |= change
    (tmp_path / "head.json").write_text(json.dumps(stored))
    with pytest.raises(PraeError, match=message):
        append(directory / "truncated.onnx", head=tmp_path / "head.json")


def test_pixel_scale_is_inferred_from_division_in_graph():
    model = io.load_model(demo.MODEL)
    (image,), builder = model.graph.inputs, GraphBuilder(model.graph)
    uses = [use for use in image.uses() if use.node.op_type != "Shape"]
    scaled = builder.to_tensor(image) / 255.0
    for node, index in uses:
        node.replace_input_with(index, scaled.value)
    model.graph.sort()
    assert_matches_original(append(ir.to_proto(model)))


def test_unknown_family_requires_pixel_scale():
    model = ir.to_proto(graphs.make_generic())
    with pytest.raises(PraeError, match=r"how its pixels are scaled.*--images.*--std"):
        append(model)
    assert Detector(append(model, std=58)).card.preprocessing.std == (58,) * 3
