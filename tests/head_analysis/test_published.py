"""Compares third-party detectors and truncated NPU exports with reference decoders."""

import json
import re
from functools import cache

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from prae_deploy import Detector, PraeError, append, demo, postprocess
from prae_deploy.data.boxes import compute_iou
from prae_deploy.data.images import read_image
from prae_deploy.graph import io
from prae_deploy.graph.passes.prune import prune_to_outputs
from prae_deploy.runtime.backends.onnxruntime import open_session
from prae_deploy.runtime.preprocessing import preprocess_images
from tests.commands import run_cli
from tests.conftest import ROOT
from tests.head_analysis import graphs, plain_decoders
from tests.head_analysis.checks import analyze_model, parse_advice
from tests.head_analysis.plain_decoders import REFERENCE_DECODERS, ReferenceDecoder


@cache
def list_images(data, split, count):
    entries = json.loads((data / f"coco/{split}.json").read_text())["images"][:count]
    return [data / "coco/images" / image["file_name"] for image in entries]


def assert_matches_reference(data, fused, unfused, reference, count=16):
    detector, session = Detector(fused, threads=1), open_session(io.read_proto(unfused))
    hits, keypoint_errors = [], []
    for path in list_images(data, "test", count):
        image = cv2.resize(read_image(path), detector.card.preprocessing.size[::-1])
        (detections,), (boxes, labels, points) = (
            detector(image),
            reference.detect_image(session, image),
        )
        overlaps = compute_iou(boxes, detections.boxes) * (labels[:, None] == detections.classes)
        hits += list(overlaps.max(axis=1, initial=0) > 0.7)
        assert (detections.keypoints is None) == (points is None)
        if points is not None and len(detections):
            matched_points = detections.keypoints[overlaps.argmax(axis=1)]
            keypoint_errors += [*abs(matched_points - points).max(axis=(1, 2))]
    assert len(hits) >= 10
    assert np.mean(hits) >= 0.9
    if points is not None:
        assert len(keypoint_errors) >= 0.9 * len(hits)
        assert np.median(keypoint_errors) < 1


@pytest.mark.parametrize("name", REFERENCE_DECODERS)
def test_sample_images_resolve_ambiguous_model(data, tmp_path, name):
    unfused, reference, head = (
        data / f"wild/{name}.onnx",
        REFERENCE_DECODERS[name],
        tmp_path / "head.json",
    )
    refusal = run_cli("append", unfused, "-o", tmp_path / "fused.onnx")
    images = list_images(data, "fit", 16)
    with_images, *without_images = parse_advice(refusal.err, images, reference.anchors)
    assert run_cli("inspect", unfused, *with_images, "--save-head", head).code == 0
    fused = append(unfused, head=head)
    assert_matches_reference(data, fused, unfused, reference)
    for flags in without_images:
        assert run_cli("append", unfused, "-o", tmp_path / "fused.onnx", *flags).code == 0

    if "decoding" in json.loads(head.read_text()):
        detector = Detector(fused)
        image = cv2.resize(
            read_image(list_images(data, "fit", 16)[1]), detector.card.preprocessing.size[::-1]
        )
        feeds = {detector.card.input: preprocess_images([image], detector.card.preprocessing)[0]}
        (direct,) = postprocess(open_session(io.read_proto(unfused)).run(None, feeds), head)
        np.testing.assert_allclose(direct.scores, detector(image)[0].scores, atol=1e-4)


def test_end_to_end_model_needs_no_flags(data):
    unfused, reference = (
        data / "wild/yolo26n_int8.onnx",
        ReferenceDecoder(plain_decoders.make_row_decoder(0, 4, 5)),
    )
    assert_matches_reference(data, append(unfused), unfused, reference, count=5)


@pytest.mark.parametrize("has_images", [False, True])
def test_blazeface_matches_reference(data, has_images):
    unfused = data / "wild/blazeface.onnx"
    reference = ReferenceDecoder(plain_decoders.decode_blazeface, mean=127.5, std=127.5)
    fused = append(unfused, images=list_images(data, "fit", 16) if has_images else None)
    assert_matches_reference(data, fused, unfused, reference, count=48)


def test_yolo26_is_named(data):
    assert "Head      yolo26" in run_cli("inspect", data / "wild/yolo26n_int8.onnx").out


def test_model_that_resizes_its_input_needs_no_flags(data):
    unfused = data / "wild/deimv2_wholebody.onnx"
    reference = ReferenceDecoder(plain_decoders.decode_deim_wholebody, "bgr", std=1)
    fused = append(unfused)
    assert str(io.read_metadata(fused, "").preprocessing) == "320×320 BGR, stretched, not scaled"
    assert_matches_reference(data, fused, unfused, reference, count=5)


def test_deim_before_its_postprocessor_matches_reference(data):
    unfused = data / "wild/deimv2_atto.onnx"
    model = io.load_model(unfused)
    values = ir.convenience.create_value_mapping(model.graph)
    outputs = [x for name, x in values.items() if re.search("l/decoder/Gather_[78]_out", name)]
    for value in outputs:
        value.dtype = ir.DataType.FLOAT
    prune_to_outputs(model, outputs)
    del model.graph.inputs[1]
    fused = append(ir.to_proto(model), images=list_images(data, "fit", 8))
    assert_matches_reference(data, fused, unfused, REFERENCE_DECODERS["deimv2_atto"], count=8)


def test_yolox_with_nms_keeps_family_preprocessing(data):
    unfused = data / "wild/yolox_naruto_post.onnx"
    detector = Detector(append(unfused, score_threshold=0.001))
    assert str(detector.card.preprocessing) == "416×416 BGR, padded right and below, not scaled"
    image = cv2.resize(read_image(list_images(data, "fit", 1)[0]), (416, 416))
    assert detector(image)[0].scores.max() > 0.001


def make_npu_export(path, sigmoid, sums):
    """The last convolutions, in a seeded order."""
    model = io.load_model(path)
    analysis = analyze_model(model)[1]
    builder, outputs = graphs.GraphBuilder(model.graph), []
    for value in analysis.tensors:
        width = value.producer().inputs[1].shape[0]
        outputs.append(builder.Sigmoid(value).value if sigmoid and width != 64 else value)
        if sums and width == 80:
            outputs.append(builder.Clip(builder.ReduceSum(outputs[-1], axes=[1]), 0.0, 1.0).value)
    for value in outputs:
        value.dtype = ir.DataType.FLOAT
    prune_to_outputs(model, np.random.default_rng(0).permutation(outputs).tolist())
    model.metadata_props.clear()
    return onnx.shape_inference.infer_shapes(ir.to_proto(model))


@pytest.mark.parametrize(
    ("name", "sigmoid", "sums"),
    [
        ("yolo11n", False, False),
        ("yolo11n", True, True),
        ("yolov5n", False, False),
        ("yolov5n", True, False),
    ],
)
def test_npu_export_matches_reference(data, name, sigmoid, sums):
    unfused, reference = (
        make_npu_export(data / f"models/{name}.onnx", sigmoid, sums),
        ReferenceDecoder(plain_decoders.decode_raw_yolo11),
    )
    if name == "yolov5n":
        reference = ReferenceDecoder(plain_decoders.decode_raw_yolov5, anchors=graphs.ANCHORS)
    with pytest.raises(PraeError, match=r"--images|--anchors"):
        append(unfused)
    fused = append(unfused, images=list_images(data, "fit", 4), anchors=reference.anchors)
    assert_matches_reference(data, fused, unfused, reference, count=5)


@pytest.mark.parametrize("name", ["scrfd_500m", "ultraface_rfb320"])
def test_images_without_objects_raise(data, tmp_path, name):
    for seed in range(8):
        cv2.imwrite(tmp_path / f"{seed}.png", demo.scene(seed)[0])
    with pytest.raises(PraeError, match="flip-consistency check"):
        append(data / f"wild/{name}.onnx", images=tmp_path)


def test_scale_factor_input_divides_boxes(data):
    fused = append(
        data / "wild/picodet_xs_postprocessed.onnx",
        mean=[*REFERENCE_DECODERS["picodet_xs_postprocessed"].mean],
        std=58,
    )
    metadata = io.read_metadata(fused, "")
    feeds = {
        metadata.input: preprocess_images(
            [read_image(list_images(data, "fit", 1)[0])], metadata.preprocessing
        )[0]
    }
    unscaled, halved = (
        open_session(fused).run(["det_boxes"], feeds | extra_feeds)[0]
        for extra_feeds in ({}, {"scale_factor": np.full((1, 2), 2, "f")})
    )
    assert unscaled.any()
    np.testing.assert_allclose(unscaled, 2 * halved, atol=1e-3)


def test_documented_head_file_matches_reference(data, tmp_path):
    (text,) = re.findall("```json\n(.*?)```", (ROOT / "docs/heads.md").read_text(), re.S)
    (head := tmp_path / "head.json").write_text(text)
    unfused = data / "wild/scrfd_500m.onnx"
    assert_matches_reference(
        data, append(unfused, head=head), unfused, REFERENCE_DECODERS["scrfd_500m"]
    )


def test_scale_folded_into_weights_is_detected(data):
    model = io.load_model(data / "models/yolov5n.onnx")
    weight = next(node for node in model.graph if node.op_type == "Conv").inputs[1]
    weight.const_value = ir.tensor(weight.const_value.numpy() / 255, name=weight.name)
    with pytest.raises(PraeError, match="how its pixels are scaled"):
        append(ir.to_proto(model))
    fused = append(ir.to_proto(model), images=list_images(data, "fit", 4))
    assert str(io.read_metadata(fused, "").preprocessing) == "640×640 RGB, letterboxed, not scaled"


def test_nanodet_as_yolov8_requires_pixel_scale(data):
    with pytest.raises(PraeError, match="how its pixels are scaled"):
        append(data / "wild/nanodet_m_320.onnx", head="yolov8")
