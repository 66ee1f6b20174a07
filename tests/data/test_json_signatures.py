"""Which existing JSON files an output may replace."""

import json
import tracemalloc
from pathlib import Path

import pytest

from prae_deploy import PraeError
from prae_deploy.data import files, json_signatures

STORED = Path(__file__).parents[1] / "stored"
JSON_TYPES = {"CALIBRATION_TABLE", "ENGINE_METADATA", "REPORT", "RESULTS"}
DETECTION = {"box": [1, 2.5, 3, 4], "score": 0.9, "class": 0, "name": "猫 ]},"}
ENTRY = {"image": "a.jpg", "detections": [DETECTION]}
COCO_ROW = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.9}
EVALUATION = {"model": "a.onnx", "annotations": "a.json", "ap": None, "f1": 0.0, "notes": []}


def read_stored(name):
    return json.loads((STORED / name).read_bytes())


def get_replacing_types(path):
    """The names of the JSON file types whose outputs may replace `path`."""
    names = set()
    for name in JSON_TYPES:
        try:
            files.check_output(path, getattr(files, name))
            names.add(name)
        except PraeError as error:
            assert "would replace" in str(error)
    return names


@pytest.mark.parametrize(
    ("encoding", "style"),
    [
        ("utf-8", {}),
        ("utf-8", {"sort_keys": True, "separators": (",", ":")}),
        ("utf-8-sig", {"sort_keys": True, "indent": "\t", "ensure_ascii": False}),
    ],
)
@pytest.mark.parametrize(
    ("type_name", "document"),
    [
        ("CALIBRATION_TABLE", read_stored("table-1.json")),
        ("CALIBRATION_TABLE", read_stored("table-2.json")),
        ("ENGINE_METADATA", read_stored("ensemble-card-1.json")),
        ("ENGINE_METADATA", read_stored("ensemble-card-1.json") | {"format_version": 2}),
        ("REPORT", read_stored("detections-1.json")),
        ("REPORT", read_stored("detections-2.json")),
        ("REPORT", [{"image": "b.jpg", "error": "unreadable"}, ENTRY | {"frame": 3, "time": 0.1}]),
        ("REPORT", EVALUATION | {"unreadable": [], "ece": float("nan")}),
        ("REPORT", {"machine": {"CPU": "x86"}, "tables": [{"title": "a", "rows": []}]}),
    ],
)
def test_reformatted_output_is_recognized(type_name, document, encoding, style, tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(document, **style), encoding=encoding)
    assert get_replacing_types(path) == {type_name}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([COCO_ROW]),
        json.dumps([ENTRY, COCO_ROW]),
        json.dumps([ENTRY, {"image": "b.jpg"}]),
        json.dumps([ENTRY | {"verified_by": "me"}]),
        json.dumps([{"image": "a.jpg", "detections": []}]),
        json.dumps([ENTRY])[:-1],
        json.dumps([ENTRY])[:-1] + ",]",
        json.dumps([ENTRY]) + "]",
        json.dumps([ENTRY]) * 2,
        json.dumps(EVALUATION),
        json.dumps({"table": read_stored("table-1.json")}),
        json.dumps(read_stored("table-1.json")) + "\nmy notes",
        "[" * 100_000,
        "null",
        "\xff\xfe\x00",
    ],
    ids=lambda text: str(len(text)),
)
def test_other_content_is_never_replaced(text, tmp_path):
    (path := tmp_path / "a.json").write_text(text, encoding="latin-1")
    assert not get_replacing_types(path)


@pytest.mark.parametrize(
    ("type_name", "entry"),
    [("RESULTS", COCO_ROW), ("REPORT", {"image": "a.jpg", "detections": []})],
)
def test_written_list_is_recognized(type_name, entry, tmp_path):
    with files.open_json_list(tmp_path / "a.json", getattr(files, type_name)) as append_entry:
        append_entry(entry)
        append_entry(entry)
    assert get_replacing_types(tmp_path / "a.json") == {type_name}


@pytest.mark.parametrize("chunk_bytes", range(1, 12))
def test_chunk_boundaries_do_not_change_the_result(chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(json_signatures, "_CHUNK_BYTES", chunk_bytes)
    text = f" {json.dumps([ENTRY] * 3, indent=1, ensure_ascii=False)}{' ' * 500}"
    for suffix, expected in ("", {"REPORT"}), ("x", set()):
        (tmp_path / "a.json").write_text(text + suffix, encoding="utf-8-sig")
        assert get_replacing_types(tmp_path / "a.json") == expected


def test_large_detect_report_is_parsed_in_bounded_memory(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([ENTRY] * 30_000, indent=4))
    tracemalloc.start()
    try:
        files.check_output(path, files.REPORT)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 10
