"""Files as each released format wrote them. They must keep opening, so never write them again."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from prae_deploy import Detector, append, demo
from prae_deploy.data.images import read_image
from prae_deploy.data.table_file import load_table, save_table
from prae_deploy.evaluation.runner import ModelRunner
from prae_deploy.graph import io
from prae_deploy.graph.passes.targets import lower_custom_ops, restore_custom_ops
from prae_deploy.spec.letterbox import LetterboxTransform
from prae_deploy.spec.metadata import METADATA_KEY, parse_metadata, serialize_metadata
from prae_deploy.spec.nodes import MergeNodeSpec

STORED = Path(__file__).parent / "stored"


def assert_detects(model, name):
    detector = Detector(model)
    (actual,) = detector(STORED / "scene.jpg")
    expected = json.loads((STORED / name).read_text())[0]["detections"]
    assert [*map(detector.card.name_of, actual.classes)] == [row["name"] for row in expected]
    np.testing.assert_allclose(actual.scores, [row["score"] for row in expected], atol=1e-3)
    np.testing.assert_allclose(actual.boxes, [row["box"] for row in expected], atol=0.1)


@pytest.mark.parametrize("target", [None, "any", "portable"])
@pytest.mark.parametrize("release", [1, 2])  # The second has a sparse head and a context network.
def test_stored_model_gives_stored_detections(release, target):
    model = io.load_model(STORED / f"fused-{release}.onnx")
    if target:  # As `build` does, for the TensorRT at hand.
        restore_custom_ops(model)
        lower_custom_ops(model, target)
    assert_detects(ir.to_proto(model), f"detections-{release}.json")


def test_stored_ensemble_gives_stored_detections():
    assert_detects(STORED / "ensemble-1.onnx", "detections-ensemble-1.json")


def test_stored_ensemble_gives_same_detections_on_arrays():
    """Its heads and merge weights are read from the graph, since format 1 does not store them."""
    runner = ModelRunner(STORED / "ensemble-1.onnx")
    result = runner.detect_image(read_image(STORED / "scene.jpg"))
    actual, _ = result.network.postprocess(runner.model.metadata.spec)
    np.testing.assert_allclose(actual.scores, result.detections.scores, atol=1e-5)


def test_head_file_of_format_1_gives_its_detections():
    fused = append(demo.MODEL, head=STORED / "head-1.json", raise_scores=True, rect=False)
    assert_detects(fused, "detections-head-1.json")


@pytest.mark.filterwarnings("ignore::prae_deploy.TruncationWarning")
def test_table_of_format_2_gives_its_detections():
    """Its weights are random, so that every input of the network matters."""
    table = STORED / "table-2.json"
    fused = append(demo.MODEL, preset="eval", max_detections=20, calibration=table)
    assert_detects(fused, "detections-2.json")


def test_table_of_format_1_gives_its_detections():
    assert_detects(
        append(demo.MODEL, calibration=STORED / "table-1.json"), "detections-table-1.json"
    )


@pytest.mark.parametrize("version", [1, 2])
def test_table_migration_keeps_every_value(tmp_path, version):
    stored = json.loads((STORED / f"table-{version}.json").read_text())
    assert stored["format_version"] == version
    save_table(load_table(STORED / f"table-{version}.json"), tmp_path / "table.json")
    context = stored["context"] | {"neighbor_count": None} if "context" in stored else None
    expected = stored | {"format_version": 3, "context": context}
    expected["origin"]["settings"]["rect"] = False
    assert json.loads((tmp_path / "table.json").read_text()) == expected


@pytest.mark.parametrize("name", ["fused-1.onnx", "fused-2.onnx", "ensemble-card-1.json"])
def test_metadata_migration_keeps_every_value(name):
    if name.endswith(".onnx"):
        text = io.load_model(STORED / name).metadata_props[METADATA_KEY]
    else:
        text = (STORED / name).read_text()
    metadata, stored = parse_metadata(text, name), json.loads(text)
    assert parse_metadata(serialize_metadata(metadata), name) == metadata
    migrated = json.loads(serialize_metadata(metadata))
    spec, calibration = migrated["spec"], stored.pop("calibration")
    assert (stored.pop("format_version"), migrated["format_version"]) == (1, 2)
    is_fixed = stored["settings"].pop("candidate_threshold_is_fixed")
    assert is_fixed == ("candidate_threshold" in spec["explicit_options"])
    assert spec["settings"] == stored.pop("settings") | {"raise_scores": True, "conf": None}
    assert spec["num_classes"] == stored.pop("num_classes")
    assert migrated["outputs"].items() >= stored.pop("outputs").items()
    assert migrated.items() >= stored.items()
    tables = [x["table"] for x in calibration["members"]] if spec["merge"] else [calibration]
    assert [x["table"] and x["table"]["knots"] for x in spec["members"]] == [
        table and table["knots"] for table in tables
    ]


def test_ensemble_metadata_of_format_1():
    spec = parse_metadata((STORED / "ensemble-card-1.json").read_text(), "stored").spec
    member = spec.members[3]
    size = (256, 256)
    assert member.transform == LetterboxTransform((320, 320), size, (0, 0), size, flip=True)
    assert (spec.members[1].name, spec.members[1].mean_weight) == ("detector flipped", 0.6451)
    assert (spec.cluster_threshold, spec.settings.score_threshold) == (0.25, 0.339896)
    assert spec.merge.node == MergeNodeSpec("weighted", 0.65, False, masks_zero_weights=False)
