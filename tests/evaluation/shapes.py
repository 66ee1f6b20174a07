"""The demo detector's scenes as a labelled data set, and the commands run in this process."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

import prae_deploy
from prae_deploy import demo
from prae_deploy.data.images import write_image
from prae_deploy.graph import io
from tests import commands
from tests.evaluation.scenes import write_json

IMAGE_COUNT = 24


@dataclass
class ShapesDataset:
    directory: Path
    ground_truth: dict

    @property
    def paths(self):
        return [self.directory / image["file_name"] for image in self.ground_truth["images"]]

    @property
    def annotations(self):
        return self.directory / "annotations.json"

    def run_cli(self, *arguments, annotations=None, code=0):
        """Returns what the command printed."""
        command = [*arguments, "--annotations", annotations or self.annotations]
        command += ["--images", self.directory, "--threads", 1]
        outcome = commands.run_cli(*command)
        assert outcome.code == code, outcome.err
        return outcome.out + outcome.err

    def evaluate_model(self, model, *options, **keywords):
        self.run_cli(
            "evaluate", model, "--json", self.directory / "report.json", *options, **keywords
        )
        return json.loads((self.directory / "report.json").read_text())

    def detect_images(self, model):
        return prae_deploy.Detector(model, threads=1)(self.paths)

    def make_results(self, model):
        """The model's detections in COCO's format."""
        return [
            {"image_id": image_id, "category_id": 10 + index, "bbox": to_xywh(*box), "score": score}
            for image_id, detections in enumerate(self.detect_images(model), 1)
            for box, score, index in zip(
                detections.boxes.tolist(),
                detections.scores.tolist(),
                detections.classes.tolist(),
                strict=True,
            )
        ]


def to_xywh(x1, y1, x2, y2):
    return [x1, y1, x2 - x1, y2 - y1]


def write_fused_model(path, model=demo.MODEL, **options):
    io.save_model(prae_deploy.append(model, **options), path)
    return path


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    directory, images, objects = tmp_path_factory.mktemp("shapes"), [], []
    for image_id in range(1, IMAGE_COUNT + 1):
        image, boxes, classes = demo.scene(image_id, (320, 400))
        write_image(directory / f"{image_id}.bmp", image)
        images.append({"id": image_id, "file_name": f"{image_id}.bmp", "height": 320, "width": 400})
        for box, index in zip(boxes.tolist(), classes.tolist(), strict=True):
            bbox, ids = to_xywh(*box), {"id": len(objects) + 1, "image_id": image_id}
            sizes = {"bbox": bbox, "area": bbox[2] * bbox[3], "iscrowd": 0}
            objects.append(ids | sizes | {"category_id": 10 + index})
    categories = [{"id": 10 + index, "name": name} for index, name in enumerate(demo.NAMES)]
    truth = {"images": images, "annotations": objects, "categories": categories}
    write_json(directory / "annotations.json", truth)
    return ShapesDataset(directory, truth)
