"""Random labelled scenes with imperfect detections, in COCO's formats."""

import copy
import json

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

NAMES = ("cat", "dog", "red kite")
CATEGORY_IDS = (3, 17, 90)
HEIGHT, WIDTH = 240, 320


def make_annotations(images=30, seed=0, crowds=0.08):
    rng = np.random.default_rng(seed)
    objects = []
    for image in range(images):
        for _ in range(rng.integers(0, 14)):
            size = rng.uniform(8, 150, 2).round()
            corner = (rng.uniform(0, 1, 2) * ((WIDTH, HEIGHT) - size)).round()
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": image + 1,
                    "category_id": int(rng.choice(CATEGORY_IDS, p=[0.7, 0.2, 0.1])),
                    "bbox": [*corner, *size],
                    "area": size.prod(),
                    "iscrowd": int(rng.random() < crowds),
                }
            )
    return {
        "images": [
            {"id": image + 1, "file_name": f"{image + 1}.png", "height": HEIGHT, "width": WIDTH}
            for image in range(images)
        ],
        "annotations": objects,
        "categories": [{"id": id, "name": n} for id, n in zip(CATEGORY_IDS, NAMES, strict=True)],
    }


def make_results(truth, seed=1, noise=1.0, clutter=10, decimals=4):
    """Closer boxes tend to score higher. Few `decimals` give ties."""
    rng = np.random.default_rng(seed)
    rows = []

    def add(image_id, category_id, bbox, score):
        bbox = (np.round(np.multiply(bbox, 4)) / 4).tolist()  # Exact in float32.
        score = round(float(np.clip(score, 0.1**decimals, 1)), decimals)
        rows.append(
            {"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": score}
        )

    for label in truth["annotations"]:
        for repeat in range(rng.integers(0, 4)):
            box, error = np.array(label["bbox"]), noise * rng.uniform(0, 0.2)
            box = np.abs(box + rng.normal(0, error, 4) * np.tile(box[2:], 2))
            score = (1 - 3 * error) * rng.uniform(0.5, 1) / (1 + repeat)
            add(label["image_id"], label["category_id"], box, score)
    for image in truth["images"]:
        for _ in range(clutter):
            category = int(rng.choice(CATEGORY_IDS, p=[0.8, 0.1, 0.1]))
            add(image["id"], category, rng.uniform(4, 150, 4), rng.random() ** 4 / 2)
    return rows


def compute_coco_stats(truth, rows, kind="bbox"):
    labels = COCO(copy.deepcopy(truth))
    evaluation = COCOeval_faster(labels, labels.loadRes(copy.deepcopy(rows)), kind)
    evaluation.run()
    return evaluation.stats


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path
