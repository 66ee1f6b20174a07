"""`ensemble`: the graph against its members run one by one, and the offline merge."""

import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from scipy.optimize import nnls

import prae_deploy
from prae_deploy import PraeError, demo
from prae_deploy.data.images import read_image
from prae_deploy.evaluation.runner import ModelRunner
from prae_deploy.fitting.ensemble.fit import fit_ensemble
from prae_deploy.graph import io
from prae_deploy.head_analysis.errors import AmbiguousHeadError
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.runtime.pipeline import apply_table
from prae_deploy.runtime.preprocessing import preprocess_images
from tests.evaluation import scenes
from tests.evaluation.shapes import write_fused_model
from tests.graph.models import make_session, make_static_demo
from tests.graph.test_runtimes import check_builds
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401

# The second member swaps the names of circles and squares, and renames hearts.
SWAPPED = ("square", "circle", "triangle", "star", "pip")


def build_ensemble(shapes, *models, **options):
    return fit_ensemble(models, shapes.annotations, threads=1, **options)


@pytest.fixture(scope="module")
def dissimilar_model(tmp_path_factory):
    """The demo detector at another opset and size, taking BGR of 0 to 255 in a corner."""
    model = onnx.version_converter.convert_version(onnx.load(demo.MODEL), 17)
    model.graph.input[0].name = "bgr"
    prefix = onnx.parser.parse_graph("""prefix (float bgr) => (float images) {
        order = Constant <value_ints = [2, 1, 0]> ()
        most = Constant <value_float = 255.0> ()
        rgb = Gather <axis = 1> (bgr, order)
        images = Div(rgb, most)
    }""")
    for node in reversed(prefix.node):
        model.graph.node.insert(0, node)
    path = tmp_path_factory.mktemp("stranger") / "stranger.onnx"
    input_options = {"channel_order": "bgr", "std": 1, "resize": "corner", "image_size": 256}
    return write_fused_model(path, model, names=SWAPPED, **input_options)


@pytest.mark.parametrize("merge", ["weighted", "paper"])
def test_graph_matches_p_nms_of_calibrated_members(shapes, merge):
    method = "paper" if merge == "paper" else "monotone"
    graph, fitted = build_ensemble(
        shapes, demo.MODEL, flip=True, merge=merge, method=method, score_threshold=0
    )
    onnx.checker.check_model(graph)
    member = prae_deploy.Detector(prae_deploy.append(demo.MODEL, raise_scores=True))
    for seed in range(3):
        image = np.pad(demo.scene(seed, (280, 280))[0], [(20, 20), (20, 20), (0, 0)], "edge")
        plain, mirrored = member([image, image[:, ::-1]])
        mirrored.boxes = np.abs([320, 0, 320, 0] - mirrored.boxes[:, [2, 1, 0, 3]]).astype("f")
        expected, (actual,) = fitted.merger([plain, mirrored]), prae_deploy.Detector(graph)(image)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)
        np.testing.assert_array_equal(actual.classes, expected.classes)


def test_nms_like_defaults_raise_ap_of_paper_merge(shapes):
    def compute_ap(**options):
        graph, _ = build_ensemble(
            shapes, demo.MODEL, preset="eval", flip=True, merge="paper", **options
        )
        return scenes.compute_coco_stats(shapes.ground_truth, shapes.make_results(graph))[0]

    assert compute_ap() > compute_ap(iterations=2) + 0.02


def test_members_may_differ_in_opset_input_format_and_classes(shapes, dissimilar_model, tmp_path):
    shapes.run_cli(
        "ensemble", dissimilar_model, demo.MODEL, "-o", tmp_path / "e.onnx", "--preset", "eval"
    )
    metadata = prae_deploy.Detector(tmp_path / "e.onnx").card
    assert (metadata.names, metadata.preprocessing.size) == ((*SWAPPED, "heart"), (320, 320))
    p_nms, *others = shapes.evaluate_model(tmp_path / "e.onnx", "--compare")["compare"]
    ap_by_method = {row["method"]: row["ap"] for row in others}
    assert list(ap_by_method) == ["stranger", "detector", "WBF", "NMW"]
    assert 0.25 < ap_by_method["stranger"] < 0.45  # Correct for two classes of five.
    assert p_nms["ap"] > ap_by_method["detector"] - 0.02 > 0.7


def test_a_class_that_one_member_lacks_is_not_penalised(shapes, tmp_path):
    def compute_median_heart_score(second_members_name):
        names = (*demo.NAMES[:4], second_members_name)
        second = write_fused_model(tmp_path / "second.onnx", names=names, image_size=288)
        results = shapes.detect_images(
            build_ensemble(shapes, demo.MODEL, second, classes=demo.NAMES)[0]
        )
        assert max(detections.classes.max() for detections in results) == 4
        return np.median(
            np.concatenate([detections.scores[detections.classes == 4] for detections in results])
        )

    assert compute_median_heart_score("pip") == pytest.approx(
        compute_median_heart_score("heart"), abs=0.05
    )


@pytest.fixture(scope="module")
def static_model(tmp_path_factory):
    onnx.save(make_static_demo(), path := tmp_path_factory.mktemp("static") / "static.onnx")
    return path


@pytest.mark.parametrize("target", ["any", "portable"])
def test_ensemble_runs_without_custom_op_library(shapes, static_model, target):
    graph, _ = build_ensemble(shapes, static_model, scales=(1, 0.8), target=target)
    metadata = io.read_metadata(graph, graph)
    feeds = {
        metadata.input: preprocess_images([read_image(shapes.paths[0])], metadata.preprocessing)[0]
    }
    native, _ = build_ensemble(shapes, static_model, scales=(1, 0.8), target="tensorrt")
    expected = make_session(native, prae_deploy.ort_library()).run(None, feeds)
    assert expected[0] > 3
    for actual, reference in zip(make_session(graph).run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=0.01)


def test_tensorrt_rtx_builds_a_portable_ensemble(rtx, shapes, static_model, tmp_path):  # noqa: F811
    other = write_fused_model(tmp_path / "other.onnx", image_size=(224, 256), channel_order="bgr")
    check_builds(build_ensemble(shapes, static_model, other, flip=True, target="portable")[0])


def test_additional_inputs_of_fused_member_are_removed(shapes, tmp_path):
    member = write_fused_model(
        tmp_path / "m.onnx", runtime_thresholds=True, original_coordinates=True
    )
    graph, _ = build_ensemble(shapes, member, flip=True)
    assert len(graph.graph.input) == 1


def test_output_options_and_thresholds_apply_to_the_merged_score(shapes):
    plain = shapes.detect_images(
        build_ensemble(shapes, demo.MODEL, flip=True, score_threshold=0)[0]
    )
    outputs = {"packed": True, "original_coordinates": True, "runtime_thresholds": True}
    graph, _ = build_ensemble(
        shapes, demo.MODEL, flip=True, class_thresholds={"star": 0.85}, **outputs
    )
    results = prae_deploy.Detector(graph)(shapes.paths, score_threshold=0.3)
    for unfiltered, actual in zip(plain, results, strict=True):
        kept = unfiltered.scores > np.where(unfiltered.classes == 3, 0.85, 0.3)
        np.testing.assert_allclose(actual.scores, unfiltered.scores[kept], atol=1e-5)
        np.testing.assert_allclose(actual.boxes, unfiltered.boxes[kept], atol=0.01)


def assert_same_detections(actual, expected, box_tolerance=0.01, score_tolerance=1e-4):
    assert len(expected) > 0
    np.testing.assert_array_equal(actual.classes, expected.classes)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=score_tolerance)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=box_tolerance)


@pytest.mark.parametrize("stretched_size", [256, 352], ids=["smaller", "largest"])
def test_stretched_and_letterboxed_members_keep_their_resize(shapes, tmp_path, stretched_size):
    members = [
        write_fused_model(tmp_path / "stretched.onnx", resize="stretch", image_size=stretched_size),
        write_fused_model(tmp_path / "letterboxed.onnx"),
    ]
    graph, fitted = build_ensemble(shapes, *members, merge="paper", score_threshold=0)
    runner = ModelRunner(open_model(graph))
    side = max(stretched_size, 320)
    image = demo.scene(3, (side - 96, side))[0]  # The shared input pads it without resizing.
    result = runner.detect_image(image)
    outputs = result.network
    detections = [outputs.cluster_member(runner.metadata.spec, index) for index in range(2)]
    (stretched,) = prae_deploy.Detector(
        write_fused_model(
            tmp_path / "raised.onnx", resize="stretch", image_size=stretched_size, raise_scores=True
        )
    )(image)
    actual = outputs.map_to_image(detections[0])
    order, expected_order = (np.argsort(x.boxes[:, 0]) for x in (actual, stretched))
    assert_same_detections(actual[order], stretched[expected_order], 0.3, 0.02)
    assert runner.metadata.input_format.resize == "letterbox"
    assert_same_detections(result.detections, outputs.map_to_image(fitted.merger(detections)))


@pytest.fixture(scope="module")
def with_zero_weight(shapes, tmp_path_factory):
    """Ensembles without and with a third, largest member, which least squares gives weight 0."""
    directory = tmp_path_factory.mktemp("zero_weight")
    members = [demo.MODEL, write_fused_model(directory / "small.onnx", image_size=288)]
    largest = write_fused_model(directory / "largest.onnx", image_size=352)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "prae_deploy.fitting.ensemble.merging.nnls",
            lambda scores, targets: nnls(scores * (np.arange(scores.shape[1]) < 2), targets),
        )
        return build_ensemble(shapes, *members), build_ensemble(shapes, *members, largest)


def test_zero_weight_member_does_not_change_the_result(shapes, with_zero_weight):
    (expected_graph, _), (graph, fitted) = with_zero_weight
    assert not fitted.merger.spec.weight_matrix[:, 2].any()
    for actual, expected in zip(
        shapes.detect_images(graph), shapes.detect_images(expected_graph), strict=True
    ):
        assert_same_detections(actual, expected)


def test_zero_weight_member_is_masked_in_the_graph(shapes, monkeypatch):
    """The mirrored view overlaps every box, so it would move them if it were merged."""
    monkeypatch.setattr(
        "prae_deploy.fitting.ensemble.merging._fit_weights", lambda *_: np.float32([[1, 0]] * 5)
    )
    graph, fitted = build_ensemble(shapes, demo.MODEL, flip=True, score_threshold=0)
    (actual,) = prae_deploy.Detector(graph)(shapes.paths[0])
    (alone,) = prae_deploy.Detector(prae_deploy.append(demo.MODEL, raise_scores=True, rect=False))(
        shapes.paths[0]
    )
    assert_same_detections(actual, apply_table(fitted.merger.tables[0], alone))


def test_stored_ensemble_still_merges_zero_weight_members(with_zero_weight):
    merger = with_zero_weight[1][1].merger
    members = [
        prae_deploy.Detections(np.float32([[x, 0, x + 100, 100]]), np.float32([0.9]), np.int32([0]))
        for x in (0, 0, 8)
    ]
    assert merger(members).boxes[0, 0] == 0
    unmasked = merger.replace_spec(node=replace(merger.spec.node, masks_zero_weights=False))
    assert unmasked(members).boxes[0, 0] > 0


@pytest.mark.parametrize("merge", ["weighted", "paper"])
@pytest.mark.parametrize("weights", [[1, 0], [[1, 0], [1, 0]]])
def test_p_nms_ignores_zero_weight_members(merge, weights):
    boxes, classes = np.float32([[0, 0, 100, 100], [200, 0, 300, 100]]), np.int32([0, 1])
    expected = prae_deploy.Detections(boxes, np.float32([0.6, 0.5]), classes)
    ignored = prae_deploy.Detections(boxes + 4, np.float32([0.9, 0.9]), classes)
    assert_same_detections(prae_deploy.p_nms([expected, ignored], weights, merge=merge), expected)


def test_packed_member_and_packed_ensemble_keep_the_result(shapes, tmp_path):
    options = {"resize": "stretch", "mean": 9, "channel_order": "bgr"}
    plain, packed = (
        write_fused_model(tmp_path / f"{x}.onnx", packed=x, **options) for x in (False, True)
    )
    expected = shapes.detect_images(build_ensemble(shapes, plain, flip=True)[0])
    actual = shapes.detect_images(build_ensemble(shapes, packed, flip=True, packed=True)[0])
    for pair in zip(actual, expected, strict=True):
        assert_same_detections(*pair, score_tolerance=1e-3)


@pytest.mark.parametrize(
    ("error", "suggests_append"),
    [(AmbiguousHeadError("unknown scale", "a scale"), True), (PraeError("node a--b"), False)],
)
def test_append_is_suggested_only_for_an_ambiguous_head(
    shapes, monkeypatch, error, suggests_append
):
    monkeypatch.setattr("prae_deploy.fitting.ensemble.members.open_model", Mock(side_effect=error))
    with pytest.raises(PraeError, match=r"detector\.onnx: ") as raised:
        build_ensemble(shapes, demo.MODEL, flip=True)
    assert ("its output can be a member" in str(raised.value)) == suggests_append


def test_invalid_arguments_are_rejected(shapes, static_model, tmp_path):
    with pytest.raises(PraeError, match="2 to 16 members, not 1"):
        build_ensemble(shapes, demo.MODEL)
    with pytest.raises(PraeError, match="scales must be 1 or less"):
        build_ensemble(shapes, static_model, scales=(1, 1.5))
    assert "do not mix" in shapes.run_cli(
        "ensemble", demo.MODEL, tmp_path / "a.json", "-o", tmp_path / "e.onnx", code=1
    )


def test_result_files_are_fitted_on_the_labelled_images_and_merged_on_all(shapes, tmp_path):
    truth = scenes.make_annotations(images=160)
    fit, test = (
        truth
        | {"images": [image for image in truth["images"] if image["id"] % 2 == half]}
        | {
            "annotations": [
                label for label in truth["annotations"] if label["image_id"] % 2 == half
            ]
        }
        for half in (0, 1)
    )

    def compute_ap(rows):
        return scenes.compute_coco_stats(test, [row for row in rows if row["image_id"] % 2])[0]

    def merge_results(*members):
        files = [scenes.write_json(tmp_path / f"{n}.json", rows) for n, rows in enumerate(members)]
        labels = scenes.write_json(tmp_path / "fit.json", fit)
        shapes.run_cli("ensemble", *files, "-o", tmp_path / "merged.json", annotations=labels)
        return json.loads((tmp_path / "merged.json").read_text())

    good, poor = scenes.make_results(truth, 1, noise=0.7), scenes.make_results(truth, 2)
    plain = compute_ap(merge_results(good, poor))
    assert plain > max(compute_ap(good), compute_ap(poor)) + 0.03
    inflated = [row | {"score": row["score"] ** 0.25} for row in poor]
    assert compute_ap(merge_results(good, inflated)) == pytest.approx(plain, abs=0.005)
