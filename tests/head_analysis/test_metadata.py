"""Valid exporter metadata is used, and malformed or incorrect metadata is ignored."""

import pytest

from prae_deploy.head_analysis.exporter_metadata import ExporterMetadata
from tests.head_analysis.checks import analyze_model
from tests.head_analysis.graphs import make_generic, make_yolov8


@pytest.mark.parametrize(
    "text",
    ["{1: 'café', 0: \"it's\"}", '{"0": "it\'s", "1": "caf\\u00e9"}', "[\"it's\", 'café']"],
)
def test_names_are_parsed_from_literals_and_json(text):
    assert ExporterMetadata.from_properties({"names": text}).names == ("it's", "café")


@pytest.mark.parametrize(
    "text",
    ["", "{0: 'a', 2: 'b'}", "{[]: 1}", "[[1], [2]]", "[-1, 1e9]", "[" * 100_000, "9" * 5000, "\0"],
    ids=lambda text: text[:20],
)
def test_malformed_values_are_ignored(text):
    assert (
        ExporterMetadata.from_properties(dict.fromkeys(["names", "imgsz", "kpt_shape"], text))
        == ExporterMetadata()
    )


def test_expressions_are_not_evaluated(tmp_path):
    marker = tmp_path / "ran"
    assert (
        ExporterMetadata.from_properties({"names": f"[open({str(marker)!r}, 'w').name]"}).names
        == ()
    )
    assert not marker.exists()


def test_lone_surrogate_is_replaced():
    assert ExporterMetadata.from_properties({"names": r"['a\ud800']"}).names == ("a?",)


def test_graph_overrides_metadata():
    incorrect_metadata = {
        "names": "['a']",
        "task": "obb",
        "kpt_shape": "[1, 2]",
        "imgsz": "[32, 32]",
    }
    _, analysis = analyze_model(make_yolov8(metadata=incorrect_metadata))
    assert (analysis.head.num_classes, analysis.task, analysis.image_size) == (
        3,
        "detect",
        (64, 96),
    )
    assert analysis.names == ()
    assert "names 1 class but the head has 3" in analysis.notes[0]


def test_background_name_is_dropped():
    model = make_generic(scores="softmax")
    model.metadata_props["names"] = "['background', 'cat', 'dog']"
    assert analyze_model(model, background="first")[1].names == ("cat", "dog")
