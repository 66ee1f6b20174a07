"""Reading the output of `detect --json`."""

import pytest

from prae_deploy import PraeError
from prae_deploy.data.formats import read_dataset
from prae_deploy.data.formats.results import read_results
from tests.evaluation.scenes import write_json

DETECTION = {"box": [1, 2, 3, 4], "score": 0.5, "class": 0, "name": "cat"}
IMAGE = {"image": "a.jpg", "detections": [DETECTION]}
FRAME = {"image": "clip.mp4", "frame": 0, "time": 0.0, "detections": [DETECTION]}


def read_entries(directory, entries, names=("dog", "cat")):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 0, "bbox": [1, 2, 2, 2]}],
        "categories": [{"id": id, "name": name} for id, name in enumerate(names)],
    }
    dataset = read_dataset(write_json(directory / "labels.json", document))
    return read_results(write_json(directory / "results.json", entries), dataset)


def test_video_entries_are_skipped_and_truncation_is_noted(tmp_path):
    failure = {"image": "clip.mp4", "error": "5 frames are damaged"}
    entries = [FRAME, FRAME | {"frame": 1}, failure, IMAGE | {"truncated": True}]
    results = read_entries(tmp_path, entries)
    assert list(results.detections_by_image) == [1] and results.get_detections(
        1
    ).boxes.tolist() == [[1, 2, 3, 4]]
    assert "2 video frames" in results.notes[0]
    assert "truncated the detections of a.jpg" in results.notes[1]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([FRAME, {"image": "clip.mp4", "error": "damaged"}], "only video frames"),
        ([IMAGE, IMAGE], "entry 1: a.jpg repeats entry 0"),
        ([IMAGE, {"image": None}], "entry 1: image must be a string"),
        ([IMAGE | {"detections": [DETECTION | {"class": -1}]}], "entry 0: class must be"),
        ([IMAGE | {"detections": [DETECTION | {"box": [3, 4, 1, 2]}]}], "entry 0: box must be"),
    ],
)
def test_invalid_entries_are_refused(tmp_path, entries, message):
    with pytest.raises(PraeError, match=message):
        read_entries(tmp_path, entries)


@pytest.mark.parametrize(
    ("model_names", "label_names", "expected"),
    [
        (["0", "1"], ["dog", "cat"], [0, 1]),
        (["0", "1"], ["1", "2"], [0, 1]),
        (["0", "1"], ["digits", "0", "1"], [1, 2]),
        (["0", "A"], ["A", "0"], [1, 0]),
    ],
)
def test_numeric_class_names(tmp_path, model_names, label_names, expected):
    detections = [DETECTION | {"class": n, "name": name} for n, name in enumerate(model_names)]
    results = read_entries(tmp_path, [IMAGE | {"detections": detections}], label_names)
    assert results.get_detections(1).classes.tolist() == expected
