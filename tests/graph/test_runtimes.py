"""The bodies beyond generated tensors in ONNX Runtime: whole detectors, and other runtimes."""

from functools import cache, partial

import numpy as np
import pytest

import prae_deploy
from prae_deploy import demo
from prae_deploy.data.images import find_images, read_image
from prae_deploy.graph import io
from prae_deploy.runtime.backends.tensorrt.api import get_logger, import_tensorrt
from prae_deploy.runtime.preprocessing import preprocess_images
from prae_deploy.spec.nodes import PaddedDetections
from tests import cases, merge_cases
from tests.graph.models import (
    compile_in_openvino,
    limit_for_portable,
    lower_case,
    make_session,
    make_static_demo,
    run_reference,
)
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401

NAMED_CASES = cases.CASES | merge_cases.MERGE_CASES
# OpenVINO's TopK is not stable, so none of these cases has a tie at a truncation limit.
OPENVINO_CASES = [
    *cases.LAYOUTS,
    *("masks_half_eval", "v5_non_finite", "v5_raw_non_finite", "keypoints_non_finite"),
    *("yolox_non_finite", "eight_iterations", "mixed_alphas", "runtime_and_class_thresholds"),
    *("tied_scores", "duplicates", "degenerate_boxes", "no_candidates", "uneven_batch"),
    *("weighted_batch", "weighted_ties", "weighted_non_finite", "paper_batch"),
]


@pytest.mark.parametrize("name", OPENVINO_CASES)
def test_openvino_agrees_with_the_reference(name):
    case = limit_for_portable(NAMED_CASES[name]())
    proto, feeds = lower_case(case, "portable")
    cases.assert_same_rows(
        PaddedDetections(*compile_in_openvino(proto)(feeds)), run_reference(case)
    )


@pytest.mark.parametrize(
    "name",
    [
        "keypoints",
        "per_class_boxes_half_eval",
        "runtime_and_class_thresholds",
        "weighted_usual",
        "paper_usual",
    ],
)
def test_tensorrt_rtx_builds_the_static_body(rtx, name):  # noqa: F811
    check_builds(lower_case(limit_for_portable(NAMED_CASES[name]()), "portable")[0])


def test_tensorrt_rtx_builds_a_dense_file_of_one_image_without_the_plugin(rtx):  # noqa: F811
    check_builds(prae_deploy.append(make_static_demo(), sparse_head=False))


def check_builds(proto):
    trt = import_tensorrt()
    builder = trt.Builder(get_logger(trt))
    network = builder.create_network()
    parser = trt.OnnxParser(network, get_logger(trt))
    assert parser.parse(proto.SerializeToString()), parser.get_error(0)
    assert builder.build_serialized_network(network, builder.create_builder_config())


def compile_in_onnxruntime(proto):
    return partial(make_session(proto).run, None)


def check_against_native(model, images, target, runtime=compile_in_onnxruntime, **options):
    fused = prae_deploy.append(model, target=target, indices=True, **options)
    metadata = io.read_metadata(fused, model)
    limit = {"max_candidates": metadata.settings.max_candidates}
    plugin = prae_deploy.append(model, target="tensorrt", indices=True, **options | limit)
    native = make_session(plugin, prae_deploy.ort_library())
    run = runtime(fused)
    for image in images:
        feeds = {metadata.input: preprocess_images([image], metadata.preprocessing)[0]}
        actual, expected = (
            PaddedDetections(*outputs[:5]) for outputs in (run(feeds), native.run(None, feeds))
        )
        assert expected.count > 0
        np.testing.assert_array_equal(actual.count, expected.count)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
        # Scores that differ in their last bits may swap.
        actual, expected = (sort_by_anchor(rows) for rows in (actual, expected))
        np.testing.assert_array_equal(actual[:, :2], expected[:, :2])
        np.testing.assert_allclose(actual, expected, atol=0.02)


def sort_by_anchor(rows):
    table = np.column_stack([rows.indices[0], rows.classes[0], rows.boxes[0]])
    return table[np.lexsort(table.T[1::-1])]


@cache
def read_real_images(data):
    return [read_image(path) for path in find_images([data / "coco/images"])[:4]]


@pytest.mark.parametrize("fuse_head", [True, False])
@pytest.mark.parametrize(
    "target, runtime",
    [
        ("any", compile_in_onnxruntime),
        ("portable", compile_in_onnxruntime),
        ("portable", compile_in_openvino),
    ],
)
def test_the_demo_detector_agrees_with_the_native_op(target, runtime, fuse_head):
    images = [demo.scene(seed)[0] for seed in range(3)]
    check_against_native(demo.MODEL, images, target, runtime, fuse_head=fuse_head)


@pytest.mark.parametrize("target", ["any", "portable"])
@pytest.mark.parametrize(
    "name", ["yolov5n", "yolov8n", "yolox_nano", "yolov8n-int8", "yolo11n-pose"]
)
def test_real_detectors_agree_with_the_native_op(data, name, target):
    check_against_native(data / f"models/{name}.onnx", read_real_images(data), target)


@pytest.mark.parametrize("name", ["yolov5n", "yolov8n"])
def test_real_detectors_agree_at_eval(data, name):
    check_against_native(
        data / f"models/{name}.onnx", read_real_images(data)[:2], "any", preset="eval"
    )


@pytest.mark.parametrize("name", ["yolov5n", "yolov8n", "yolox_nano"])
def test_real_detectors_agree_in_openvino(data, name):
    model = data / f"models/{name}.onnx"
    check_against_native(model, read_real_images(data), "portable", compile_in_openvino)
