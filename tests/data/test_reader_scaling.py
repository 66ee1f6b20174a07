"""The readers' work grows linearly with their input. Work is counted in function calls."""

import cProfile

import pytest

from prae_deploy.data.formats import read_dataset
from prae_deploy.data.formats.results import read_results
from tests.evaluation.scenes import write_json

VOC = (
    "<annotation><object><name>cat</name><bndbox><xmin>1</xmin><ymin>1</ymin>"
    "<xmax>5</xmax><ymax>5</ymax></bndbox></object></annotation>"
)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def prepare_results(directory, file_names, class_names, prefix):
    """Image i has one detection of each class, at x = i. The labels list the classes reversed."""
    document = {
        "images": [{"id": id, "file_name": name} for id, name in enumerate(file_names)],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": [0, 0, 1, 1]}],
        "categories": [{"id": id, "name": name} for id, name in enumerate(class_names[::-1])],
    }
    entries = [
        {
            "image": f"{prefix}/{file_name}",
            "detections": [
                {"box": [x, 0, x + 1, 1], "score": 0.5, "class": index, "name": name}
                for index, name in enumerate(class_names)
            ],
        }
        for x, file_name in enumerate(file_names)
    ]
    labels, path = (
        write_json(directory / "labels.json", document),
        write_json(directory / "r.json", entries),
    )

    def read():
        results = read_results(path, read_dataset(labels))
        for id in range(len(file_names)):
            assert results.get_detections(id).boxes[0, 0] == id
            assert (
                results.get_detections(id).classes.tolist() == list(range(len(class_names)))[::-1]
            )

    return read


def prepare_many_classes(directory, count):
    return prepare_results(directory, ["a.jpg"], [f"class {n}" for n in range(count)], directory)


def prepare_repeated_names(directory, count):
    return prepare_results(directory, [f"{n}/rgb.jpg" for n in range(count)], ["cat"], "/another")


def prepare_labels(directory, count, image, label, text, annotations):
    write_text(directory / "data.yaml", "val: images\nnames: [cat]")
    for index in range(count):
        write_text(directory / image.format(index), "")
        write_text(directory / label.format(index), text)

    def read():
        samples = read_dataset(directory / annotations, directory / "images").samples
        assert [len(sample.ground_truth) for sample in samples] == [1] * count

    return read


def prepare_voc(directory, count):
    return prepare_labels(directory, count, "images/{}/rgb.jpg", "xml/{}/rgb.xml", VOC, "xml")


def prepare_yolo_in_a_large_directory(directory, count):
    for index in range(count):
        write_text(directory / f"{index}.log", "")
    line = "0 0.5 0.5 0.1 0.1"
    return prepare_labels(directory, count, "images/{}/a.jpg", "labels/{}/a.txt", line, "data.yaml")


@pytest.mark.parametrize(
    "prepare",
    [prepare_many_classes, prepare_repeated_names, prepare_voc, prepare_yolo_in_a_large_directory],
)
def test_call_count_is_linear(tmp_path, prepare):
    call_counts = []
    for count in (40, 200):
        (directory := tmp_path / str(count)).mkdir()
        profile = cProfile.Profile()
        profile.runcall(prepare(directory, count))
        call_counts.append(sum(entry.callcount for entry in profile.getstats()))
    assert call_counts[1] < 6 * call_counts[0]
