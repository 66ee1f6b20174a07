"""Every format, as people save it, gives the same objects or an error with the location."""

import json
import re
from unicodedata import normalize

import cv2
import numpy as np
import pytest

from prae_deploy import PraeError
from prae_deploy.data.classes import UNMATCHED, match_names, read_names
from prae_deploy.data.formats import read_dataset
from prae_deploy.data.formats.results import read_results, write_results
from prae_deploy.data.labelled_images import LabelledImages
from tests.evaluation.scenes import write_json

SIZE = (100, 200)
EXPECTED = {"café 1": [("cat", 20, 10, 60, 50), ("no", 100, 50, 200, 100)], "0042": []}

LABELS = "0 0.2 0.3 0.2 0.4\n1 0.75 0.75 0.5 0.5\n"
DATA_YAML = "path: /elsewhere\nval: images/val\nnames:\n  1: no\n  0: cat\n"
OBJECT = (
    "<object><name>{}</name><difficult>0</difficult>"
    "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>\n"
)


def make_coco():
    return {
        "images": [
            {"id": 1, "file_name": "café 1.PNG", "height": 100, "width": 200},
            {"id": "0042", "file_name": "C:\\pictures\\0042.PNG"},
        ],
        "categories": [{"id": 90, "name": "no"}, {"id": 7, "name": "cat"}],
        "annotations": [
            {"image_id": "1", "category_id": 7, "bbox": [20, 10, 40, 40]},
            {"image_id": 1, "category_id": "90", "bbox": [100, 50, 100, 50], "iscrowd": "0"},
        ],
    }


def make_voc(stem):
    objects = "".join(
        OBJECT.format(name, x + 1, y + 1, *bottom_right)
        for name, x, y, *bottom_right in EXPECTED[stem]
    )
    return f"<annotation>\n<filename>old name.jpg</filename>\n{objects}</annotation>\n"


@pytest.fixture
def root(tmp_path):
    for directory in ("images/val", "labels/val", "xml"):
        (tmp_path / directory).mkdir(parents=True)
    for stem in EXPECTED:
        _, encoded = cv2.imencode(".png", np.zeros(SIZE, np.uint8))
        encoded.tofile(tmp_path / "images/val" / f"{stem}.PNG")
    return tmp_path


def list_objects(dataset):
    objects_by_stem = {}
    for sample in dataset.samples:
        assert sample.path.is_file()
        objects = sample.get_ground_truth(SIZE)
        pairs = zip(objects.classes, objects.boxes.round(6).tolist(), strict=True)
        objects_by_stem[sample.path.stem] = [(dataset.names[index], *box) for index, box in pairs]
    return objects_by_stem


ENCODERS = {
    "plain": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
FORMATS = {
    "coco.JSON": {"coco.JSON": json.dumps(make_coco(), indent=1, ensure_ascii=False)},
    "data.YML": {"data.YML": DATA_YAML, "labels/val/café 1.TXT": LABELS},
    "labels/val": {"labels/val/classes.txt": "cat\nno\n", "labels/val/café 1.TXT": LABELS},
    "xml": {f"xml/{stem}.XML": make_voc(stem) for stem in EXPECTED},
}


def write_files(root, files, encoder="plain"):
    for name, text in files.items():
        (root / name).write_bytes(ENCODERS[encoder](text))


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("annotations", FORMATS)
def test_formats_agree(root, annotations, encoder):
    write_files(root, FORMATS[annotations], encoder)
    assert list_objects(read_dataset(root / annotations, root / "images/val")) == EXPECTED


@pytest.mark.parametrize("val", ["images/val", "../images/val", "[images/val]", "val.txt"])
def test_data_yaml_finds_its_images(root, val):
    listing = "./images/val/café 1.PNG\nimages/val/0042.PNG\n"
    changed = {"data.YML": DATA_YAML.replace("images/val", val), "val.txt": listing}
    write_files(root, FORMATS["data.YML"] | changed)
    dataset = read_dataset(root / "data.YML")
    assert list_objects(dataset) == EXPECTED
    assert "0042.PNG" in dataset.notes[0]


@pytest.mark.parametrize("annotations", FORMATS)
def test_decomposed_accents_in_labels_match_composed_file_names(root, annotations):
    files = FORMATS[annotations]
    write_files(
        root, {normalize("NFD", name): normalize("NFD", text) for name, text in files.items()}
    )
    assert list_objects(read_dataset(root / annotations, root / "images/val")) == EXPECTED


def test_an_invalid_image_path_is_reported_and_skipped(root):
    document = make_coco()
    document["images"][1]["file_name"] = "0042.PNG\0"
    images = LabelledImages(
        read_dataset(write_json(root / "coco.json", document), root / "images/val")
    )
    assert len(list(images.iter_images())) == 1 and "null byte" in images.failures[0]


def test_an_empty_image_list_is_refused(root):
    write_files(root, {"data.YML": DATA_YAML.replace("images/val", "val.txt"), "val.txt": "\n"})
    with pytest.raises(PraeError, match=r"val.txt: the list has no image paths"):
        read_dataset(root / "data.YML")


def read_yolo_objects(root, line, keypoint_shape=None):
    write_files(root, {"labels/val/0042.txt": line})
    dataset = read_dataset(root / "labels/val", root / "images/val", keypoint_shape)
    return dataset.samples[0].get_ground_truth(SIZE)


def test_yolo_polygons_and_poses(root):
    polygon = read_yolo_objects(root, "0 0.1 0.1 0.3 0.1 0.2 0.5")
    np.testing.assert_allclose(polygon.boxes, [(20, 10, 60, 50)])
    np.testing.assert_allclose(polygon.segmentations[0], [[20, 10, 60, 10, 40, 50]])
    pose = read_yolo_objects(root, "0 0.2 0.3 0.2 0.4 0.1 0.2 2 0 0 0", (2, 3))
    np.testing.assert_allclose(pose.boxes, [(20, 10, 60, 50)])
    np.testing.assert_allclose(pose.keypoints[0], [(20, 20, 2), (0, 0, 0)])


@pytest.mark.parametrize(
    ("annotations", "old", "new", "message"),
    [
        ("coco.JSON", '"category_id": 7', '"category_id": 8', r"annotations\[0\]: category_id 8"),
        ("coco.JSON", '"image_id": 1', '"image_id": 2', r"annotations\[1\]: image_id 2"),
        ("coco.JSON", '"bbox"', '"box"', r"annotations\[0\]: 'bbox' is missing"),
        ("coco.JSON", "40,", "NaN,", r"annotations\[0\]: .* not finite"),
        ("coco.JSON", '"id": 90', '"id": 7', r"categories\[1\] repeats the id 7"),
        ("coco.JSON", "}", "", r"coco.JSON is not valid JSON: .* line \d+"),
        ("data.YML", "1: no", "2: no", "data.YML: class 1 has no name"),
        ("data.YML", "names:", "names: [", "data.YML: .* line 3"),
        ("data.YML", "names:", "nc: 3\nnames:", "data.YML: nc is 3, but names has 2"),
        ("data.YML", "names:", "kpt_shape: [17, 4]\nnames:", "data.YML: kpt_shape must be"),
        ("coco.JSON", '"café 1.PNG"', "null", "image 1: file_name must be a string"),
        ("coco.JSON", "café 1.PNG", "", "coco.JSON: the image path '' has no file name"),
        ("data.YML", "1 0.75", "2 0.75", "1.TXT, line 2: the class must be from 0 to 1"),
        ("labels/val", "0.2 0.3 0.2 0.4", "40 30 40 40", "1.TXT, line 1: .* not normalized"),
        ("labels/val", "0.4\n", "0.4 0.9\n", "1.TXT, line 1: 5 numbers"),
        ("labels/val", "0.3", "0,3", "1.TXT, line 1: .*'0,3'"),
        ("xml", "<xmax>200</xmax>", "", "1.XML, object 2: 'bndbox/xmax' is missing"),
        ("xml", "<xmax>60", "<xmax>6", "1.XML, object 1: .* ends before it starts"),
        ("xml", "</name>", "", "1.XML: .* line 3"),
    ],
)
def test_errors_name_their_location(root, annotations, old, new, message):
    write_files(root, {name: text.replace(old, new) for name, text in FORMATS[annotations].items()})
    with pytest.raises(PraeError, match=message):
        read_dataset(root / annotations, root / "images/val")


def test_flags_are_read(root):
    write_files(root, {"xml/café 1.xml": make_voc("café 1").replace(">0<", ">1<", 1)})
    (sample,) = read_dataset(root / "xml", root / "images/val").samples
    assert sample.ground_truth.difficult.tolist() == [True, False]
    document = make_coco()
    document["annotations"][1]["iscrowd"] = 1
    sample, _ = read_dataset(write_json(root / "coco.json", document)).samples
    assert sample.ground_truth.crowd.tolist() == [False, True]
    with pytest.raises(PraeError, match="100×200 pixels, but was labelled at 200×100"):
        sample.get_ground_truth((200, 100))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufeffno\r\n\r\n crème brûlée \r\n"),
        ("data.yaml", "nc: 2\nnames: [no, crème brûlée]"),
        ("names.json", '{"1": "crème brûlée", "0": "no"}'),
    ],
)
def test_read_names(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_names(tmp_path / name) == ("no", "crème brûlée")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_names_in_another_encoding_are_refused(tmp_path, encoding):
    (tmp_path / "names.txt").write_text("café\n", encoding)
    with pytest.raises(PraeError, match=r"names.txt: .* save it as UTF-8"):
        read_names(tmp_path / "names.txt")


def test_names_match_across_spellings():
    names = ["Traffic_Light", "tvmonitor", "cafe\u0301", "a", "yeti"]
    assert match_names(names, ["A", "a", "café", "tv", "traffic light"]) == [4, 3, 2, 1, UNMATCHED]


def test_labels_take_the_models_class_indices(root):
    dataset = read_dataset(write_json(root / "coco.json", make_coco()))
    aligned = dataset.map_to_model_classes(("bird", "No"), 2)
    assert aligned.category_ids == (None, 90)
    assert aligned.samples[0].ground_truth.classes.tolist() == [1]
    assert re.search("does not know them: cat.*no labels: bird", " ".join(aligned.notes))
    assert dataset.map_to_model_classes((), 2).category_ids == (7, 90)
    assert dataset.map_to_model_classes((), 2).filter_classes([0]).category_ids == (7, None)
    with pytest.raises(PraeError, match="3 classes without names"):
        dataset.map_to_model_classes((), 3)
    with pytest.raises(PraeError, match="no class of"):
        dataset.map_to_model_classes(("class0", "class1"), 2)


ROW = {"image_id": 42, "category_id": 90, "bbox": [1.0, 2.0, 3.0, 4.0], "score": 0.5}


def test_results_round_trip(root):
    dataset = read_dataset(write_json(root / "coco.json", make_coco()))
    rows = [ROW, ROW | {"image_id": "unlabelled"}, ROW | {"image_id": "0042", "score": 0.75}]
    results = read_results(write_json(root / "in.json", rows), dataset)
    assert results.get_detections("0042").boxes.tolist() == [[1, 2, 4, 6]] * 2
    assert len(results.get_detections(1)) == 0
    write_results(root / "out.json", results.detections_by_image.items(), dataset)
    written = json.loads((root / "out.json").read_text())
    assert written == [rows[2], ROW | {"image_id": "0042"}, rows[1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": 87}, "detection 1: score must be from 0 to 1, not 87"),
        ({"score": None}, "detection 1: score"),
        ({"bbox": [1, 2, 3]}, "detection 1: bbox"),
        ({"image_id": [1]}, "detection 1: image_id"),
        ({"category_id": 0}, r"category_id 0, .* its ids \(7, 90\)"),
    ],
)
def test_invalid_results_name_the_row(root, change, message):
    dataset = read_dataset(write_json(root / "coco.json", make_coco()))
    with pytest.raises(PraeError, match=message):
        read_results(write_json(root / "in.json", [ROW, ROW | change]), dataset)
