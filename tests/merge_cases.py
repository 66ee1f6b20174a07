"""Seeded inputs of PNms. `MERGE_CASES` maps names to functions that build one."""

from dataclasses import replace
from functools import partial

import numpy as np

from prae_deploy.spec import nodes
from prae_deploy.spec.settings import MergeSettings
from tests.cases import Case, f32, inject_non_finite, make_crowd


def make_merge_case(
    seed=0,
    shape=(1, 3, 40),
    merge="weighted",
    classes=3,
    weight_rows=3,
    weight=0.6,
    scale=1.0,
    quantized=False,
    non_finite_fraction=0.0,
    used_fraction=0.8,
    merge_threshold=None,
    score_threshold=0.0,
    max_detections=300,
    threshold=None,
    weighs_boxes=False,
):
    """`quantized` makes ties. Scores and weights are short binary fractions, so sums are exact."""
    rng = np.random.default_rng(seed)
    batch, members, size = shape
    boxes = np.stack([make_crowd(rng, members * size) for _ in range(batch)]).reshape(*shape, 4)
    steps = 4 if quantized else 1024
    scores = (
        np.ceil(rng.random(shape) * scale * steps) / steps * (rng.random(shape) < used_fraction)
    )
    weights = np.ceil(rng.random((weight_rows, members)) * weight * 64) / 64
    inputs = [
        f32(
            inject_non_finite(
                rng, (boxes / 32).round() * 32 if quantized else boxes, non_finite_fraction
            )
        ),
        f32(inject_non_finite(rng, scores, non_finite_fraction)),
        rng.integers(-bool(non_finite_fraction), classes, shape, np.int32),
        f32(weights),
    ]
    node = nodes.MergeNodeSpec.from_options(MergeSettings(merge, merge_threshold))
    node, runtime = replace(node, weighs_boxes=weighs_boxes), threshold is not None
    attributes = node.get_attributes(score_threshold, max_detections, runtime)
    return Case(attributes, inputs + [f32([threshold])] * runtime)


MERGE_OPTIONS = {
    "usual": {},
    "batch": {"shape": (3, 2, 33)},
    "one_box": {"shape": (1, 1, 1), "used_fraction": 1},
    "one_member": {"shape": (1, 1, 50)},
    "many_boxes": {"shape": (1, 4, 300)},
    "no_boxes": {"used_fraction": 0},
    "ties": {"quantized": True, "classes": 1},
    "shared_weights": {"weight_rows": 1},
    "classes_without_weights": {"classes": 5},
    "sums_past_one": {"weight": 2, "classes": 1},
    "scores_past_one": {"scale": 2},
    "non_finite": {"non_finite_fraction": 0.05},
    "low_merge_threshold": {"merge_threshold": 0.0},
    "score_threshold": {"score_threshold": 0.3},
    "runtime_threshold": {"score_threshold": 0.9, "threshold": 0.2},
    "few_detections": {"max_detections": 7},
    "weighs_boxes": {"weighs_boxes": True, "classes": 4},
}
MERGE_CASES = {
    f"{merge}_{name}": partial(make_merge_case, merge=merge, **options)
    for merge in ("weighted", "paper")
    for name, options in MERGE_OPTIONS.items()
}


def make_random_merge_case(seed):
    rng = np.random.default_rng(seed)
    options = {}
    for changes in MERGE_OPTIONS.values():
        options |= changes if rng.random() < 0.2 and "used_fraction" not in changes else {}
    options["shape"] = tuple(rng.integers(1, [4, 6, 70]))
    return make_merge_case(seed, merge=("weighted", "paper")[seed % 2], **options)
