"""Seeded inputs of CpCluster for every back end, and the comparison with the reference.

A case is a node's attributes and inputs. `CASES` maps names to functions that build one, so
that collecting the tests costs nothing.
"""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from prae_deploy.spec.head import AngleCoding, BoxCoding, Field, Head, Level
from prae_deploy.spec.postprocess import MemberSpec, PostprocessSpec
from prae_deploy.spec.settings import Options, Settings
from tests import reference

f32 = np.float32
NON_FINITE = (np.nan, np.inf, -np.inf)


class Case(NamedTuple):
    attributes: dict
    inputs: list


def assert_same_rows(actual, expected):
    """Assert that integer fields are equal, and float fields are equal up to rounding."""
    tolerances = {"scores": (1e-5, 2e-6), "boxes": (1e-5, 1e-3), "extras": (1e-5, 1e-4)}
    for name in ("candidates", "count", "indices", "classes", "scores", "boxes", "extras"):
        if (expected_values := getattr(expected, name)) is None:
            continue
        actual_values = np.asarray(getattr(actual, name))
        assert (actual_values.dtype, actual_values.shape) == (
            expected_values.dtype,
            expected_values.shape,
        ), (
            f"{name} is {actual_values.dtype}{actual_values.shape}, "
            f"expected {expected_values.dtype}{expected_values.shape}"
        )
        mismatches = np.argwhere(
            ~np.isclose(actual_values, expected_values, *tolerances.get(name, (0, 0)), True)
        )
        if len(mismatches):
            index = tuple(mismatches[0].tolist())
            raise AssertionError(
                f"{name}{list(index)} is {actual_values[index]}, expected {expected_values[index]} "
                f"({len(mismatches)} of {actual_values.size} differ)"
            )


# Building CpCluster's cases


def make_cluster_case(head, tensors, preset="deploy", thresholds=None, described=False, **options):
    """With `thresholds` as an input, the attributes keep other values, which must be ignored."""
    parsed = Options.from_keywords(options, Settings, preset=preset)
    (node,) = PostprocessSpec.from_options(parsed, [MemberSpec(head)]).cluster_nodes
    node = replace(node, describes_clusters=described)
    optional = [f32(array) for array in (thresholds, node.class_thresholds) if array is not None]
    attributes = node.get_attributes(has_runtime_thresholds=thresholds is not None)
    return Case(attributes, [*tensors, *optional])


def make_xyxy_case(boxes, scores, dtype=f32, **options):
    """From xyxy boxes [A,4] and scores [A,C], or from a batch of them."""
    tensors = [np.array(array, dtype, ndmin=3) for array in (boxes, scores)]
    level = Level(boxes=Field(0, 0), scores=Field(1, 0))
    head = Head((level,), (True, True), tensors[1].shape[2], BoxCoding.XYXY)
    return make_cluster_case(head, tensors, **options)


def make_crowd(rng, size, objects=None, extent=600):
    """Return xyxy boxes that are clustered around a few objects."""
    objects = objects or size // 12 + 1
    centres, sides = rng.uniform(0, extent, (objects, 2)), rng.uniform(20, 160, (objects, 2))
    object_indices = rng.integers(objects, size=size)
    corners = np.hstack([centres - sides / 2, centres + sides / 2])[object_indices]
    return corners + rng.normal(0, 0.07, (size, 4)) * np.tile(sides[object_indices], 2)


def make_oriented_case(boxes, scores, dtype=f32, **options):
    """From oriented boxes [A,5] and scores [A,C], or from a batch of them."""
    tensors = [np.array(array, dtype, ndmin=3) for array in (boxes, scores)]
    level = Level(boxes=Field(0, 0), scores=Field(1, 0), extras=Field(0, 4))
    head = Head((level,), (True, True), tensors[1].shape[2], BoxCoding.CXCYWH, **ORIENTED)
    return make_cluster_case(head, tensors, **options)


def make_oriented_crowd(rng, size, objects=None, aspect=3.0, angles=(-0.8, 2.4), extent=600):
    """Return oriented boxes around a few objects, each described with random quarter turns."""
    objects = objects or size // 12 + 1
    lengths = rng.uniform(20, 160, objects)
    x, y, width, height, angle = np.c_[
        rng.uniform(0, extent, (objects, 2)),
        lengths,
        lengths / aspect,
        rng.uniform(*angles, objects),
    ][rng.integers(objects, size=size)].T
    noise = rng.normal(0, 0.07, (5, size))
    offset = (noise[0] * width + 1j * noise[1] * height) * np.exp(1j * angle)
    sides, turns = np.c_[width, height] * np.exp(noise[2:4].T), rng.integers(-2, 3, size)
    sides = np.where(turns[:, None] % 2, sides[:, ::-1], sides)
    angle = angle + noise[4] * 2 / aspect + turns * np.pi / 2
    return np.c_[x + offset.real, y + offset.imag, sides, angle]


def make_raw_boxes(rng, coding, shape, bins):
    """Box channels whose neighbours overlap by every amount."""
    noise = rng.normal(size=(*shape, 4 * bins))
    if coding.is_grid_based:
        mean, spread = {
            BoxCoding.ANCHOR: (0, [1, 1, 0.2, 0.2]),
            BoxCoding.DISTRIBUTION: (0, 1) if bins > 1 else (4, 0.5),
            BoxCoding.YOLOX: ([0.5, 0.5, 2, 2], [0.5, 0.5, 0.15, 0.15]),
            BoxCoding.CENTERNET: ([8, 9, 0.5, 0.5], [1, 1, 0.3, 0.3]),
        }[coding]
        return noise * spread + mean
    boxes = np.stack([make_crowd(rng, np.prod(shape[1:])) for _ in noise]).reshape(noise.shape)
    if coding == BoxCoding.CXCYWH:
        low, high = boxes[..., :2], boxes[..., 2:]
        return np.concatenate([(low + high) / 2, high - low], axis=-1)
    return boxes


def make_raw_scores(rng, shape, logits, mean_logit):
    # On a lattice, two products of sigmoids are either exactly equal or well apart.
    values = np.floor(rng.normal(mean_logit, 2.5, shape).clip(-9, 6) * 4) / 4 + 1 / 8
    return values if logits else reference.sigmoid(values + rng.uniform(0, 0.25, shape))


def generate_head(
    rng,
    coding,
    grids=None,
    anchors=1,
    batch=1,
    channels_last=(False,),
    split=False,
    objectness=False,
    dtype=f32,
    non_finite_fraction=0.0,
    num_classes=3,
    **scalars,
):
    """A head and its tensors.

    Each grid has one tensor, or with `split` one for each field. `channels_last` repeats over the
    tensors, and `non_finite_fraction` is the fraction of values that are not finite.
    """
    template = Head((), (), num_classes, coding, **scalars)
    grids = grids or ([(7, 9), (4, 5)] if coding.is_grid_based else [(157,)])
    levels, blocks = [], []
    for depth, grid in enumerate(grids):
        shape, first = (batch, *grid), len(blocks)
        per_class = [num_classes] * template.per_class_boxes
        for anchor in range(anchors):
            fields = {"boxes": make_raw_boxes(rng, coding, (*shape, *per_class), template.bins)}
            if objectness:
                fields["objectness"] = make_raw_scores(rng, (*shape, 1), template.logits, 0)
            mean_logit = -1 - np.log(num_classes)
            fields["scores"] = make_raw_scores(
                rng, (*shape, num_classes), template.logits, mean_logit
            )
            if template.num_extras:
                fields["extras"] = rng.normal(size=(*shape, template.num_extras))
            locations = {}
            for position, (name, values) in enumerate(fields.items()):
                if (index := first + position * split) == len(blocks):
                    blocks.append(np.empty((*shape, 0)))
                locations[name] = Field(index, blocks[index].shape[-1])
                blocks[index] = np.concatenate([blocks[index], values.reshape(*shape, -1)], -1)
            stride = 8.0 * 2**depth if coding.is_grid_based else 1.0
            size = (stride * (6 + anchor), stride * 7) if coding == BoxCoding.ANCHOR else (0, 0)
            levels.append(Level(**locations, stride=stride, anchor=size))
    flags = tuple(channels_last[n % len(channels_last)] for n in range(len(blocks)))
    tensors = [
        np.ascontiguousarray(block if last else np.moveaxis(block, -1, 1), dtype)
        for block, last in zip(
            (inject_non_finite(rng, values, non_finite_fraction) for values in blocks),
            flags,
            strict=True,
        )
    ]
    return Head(tuple(levels), flags, num_classes, coding, **scalars), tensors


def inject_non_finite(rng, values, fraction):
    return np.where(
        rng.random(values.shape) < fraction, rng.choice(NON_FINITE, values.shape), values
    )


def generate_case(layout, seed=0, **options):
    """Return the first sample whose result is insensitive to rounding in sigmoid and exp."""
    for attempt in range(1000):
        head, tensors = generate_head(np.random.default_rng([seed, attempt]), **layout)
        variants = [tensors]
        if head.logits or head.bins > 1 or head.box_coding in (BoxCoding.ANCHOR, BoxCoding.YOLOX):
            variants += [
                [perturb_values(tensor, step) for tensor in tensors] for step in (2e-5, -2e-5)
            ]
        cases = [make_cluster_case(head, variant, **options) for variant in variants]
        if len(cases) == 1 or len({get_discrete_outputs(case) for case in cases}) == 1:
            return cases[0]
    raise AssertionError(f"every draw of {layout} is sensitive to rounding")


@reference.ignoring_nan
def perturb_values(values, step):
    """Add noise of magnitude `step`. Equal values stay equal."""
    values = values.astype(f32)
    return values + f32(step) * np.nan_to_num(np.sin(values * 1234))


def get_discrete_outputs(case):
    rows = reference.cp_cluster(*case)
    return rows.candidates.tobytes(), rows.indices.tobytes(), rows.classes.tobytes()


def make_random_case(seed, oriented=False):
    rng = np.random.default_rng(seed)

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    coding, classes = choose(*BoxCoding), choose(1, 2, 3, 7, 17, 35)
    coding = choose(BoxCoding.CXCYWH, BoxCoding.DISTRIBUTION) if oriented else coding
    sizes = [(1, 12), (1, 12)] if coding.is_grid_based else [(1, 200)]
    points = choose(0, 0, 2, 3) if coding.is_grid_based else 0
    layout = {
        "coding": coding,
        "grids": [[int(rng.integers(*size)) for size in sizes] for _ in range(choose(1, 2, 3))],
        "anchors": choose(1, 3) if coding == BoxCoding.ANCHOR else 1,
        "batch": choose(1, 1, 2, 3),
        "channels_last": choose((False,), (True,), (True, False, False)),
        "split": choose(False, True),
        "objectness": choose(False, True),
        "dtype": choose(f32, f32, np.float16),
        "non_finite_fraction": choose(0, 0, 0.01),
        "num_classes": classes,
        "logits": choose(False, True),
        "bins": choose(1, 5, 16) if coding == BoxCoding.DISTRIBUTION else 1,
        "per_class_boxes": not coding.is_grid_based and choose(False, False, True),
        "num_extras": 2 * points or choose(0, 0, 5),
        "keypoint_size": points,
    }
    if oriented:
        layout |= {"per_class_boxes": False, "num_extras": 1, "keypoint_size": 0}
        layout["angle_coding"] = choose(AngleCoding.RADIANS, AngleCoding.SIGMOID)
    choices = {
        "score_threshold": (0.0, 0.05, 0.4),
        "candidate_threshold": (0.02, 0.3),
        "iou_threshold": (0.0, 0.2, 0.45, 0.7),
        "iou_step": (0.0, 0.05, 0.3),
        "friend_threshold": (0.3, 0.6, 1.0),
        "iterations": (1, 3, 4),
        "alphas": ((0.0,), (1.0,), (0.5,), (0.0, 0.3, 1.0)),
        "max_suppressions": (1, 3),
        "vote_threshold": (0.3, 0.55, 0.9),
        "multi_label": (False, True),
        "class_agnostic": (True,),
        "raise_scores": (False, True),
        "max_detections": (1, 7, 33),
        "classes": ((0,), (classes - 1, classes // 2)),
        "class_thresholds": ({0: 0.6}, {classes - 1: 0.1}),
        "thresholds": ((0.1, 0.2, 0.4), (0.3, 0.05, 0.65)),
    }
    options = {name: choose(*values) for name, values in choices.items() if rng.random() < 0.25}
    options |= {"preset": choose("deploy", "eval", "paper"), "max_candidates": choose(5, 130, 601)}
    return generate_case(layout, seed, described=seed % 4 == 3, **options)


# CpCluster's named cases

RAW = {"logits": True, "objectness": True}
LAYOUTS = {
    "xyxy": {"coding": BoxCoding.XYXY, "split": True, "channels_last": (True, False)},
    "yxyx": {"coding": BoxCoding.YXYX, "split": True, "channels_last": (True,), "logits": True},
    "v5": {"coding": BoxCoding.CXCYWH, "objectness": True, "channels_last": (True,)},
    "v8": {"coding": BoxCoding.CXCYWH, "num_classes": 19},
    "v5_raw": RAW | {"coding": BoxCoding.ANCHOR, "anchors": 3},
    "v5_raw_nhwc": RAW | {"coding": BoxCoding.ANCHOR, "anchors": 3, "channels_last": (True,)},
    "v8_raw": {"coding": BoxCoding.DISTRIBUTION, "bins": 16, "logits": True, "split": True},
    "distances": {"coding": BoxCoding.DISTRIBUTION, "logits": True, "num_classes": 1},
    "from_corners": {"coding": BoxCoding.DISTRIBUTION, "logits": True, "cell_offset": 0.0},
    "yolox": RAW | {"coding": BoxCoding.YOLOX, "split": True},
    "centernet": {"coding": BoxCoding.CENTERNET, "split": True, "grids": [(11, 13)]},
    "per_class_boxes": {"coding": BoxCoding.XYXY, "per_class_boxes": True, "split": True},
}
LAYOUTS["masks"] = LAYOUTS["v5"] | {"num_extras": 32}
LAYOUTS["keypoints"] = LAYOUTS["v8_raw"] | {"num_extras": 15, "keypoint_size": 3}
LAYOUTS["flat_keypoints"] = LAYOUTS["v5_raw"] | {"num_extras": 4, "keypoint_size": 2}
LAYOUTS["flat_keypoints"] |= {"keypoint_gain": 1.0, "keypoint_offset": -0.5}

ORIENTED = {"num_extras": 1, "angle_coding": AngleCoding.RADIANS}
ORIENTED_LAYOUTS = {
    "oriented_decoded": LAYOUTS["v8"] | ORIENTED,
    "oriented_rows": LAYOUTS["v5"] | ORIENTED,
    "oriented_v8_raw": LAYOUTS["v8_raw"] | ORIENTED | {"angle_coding": AngleCoding.SIGMOID},
    "oriented_26_raw": LAYOUTS["distances"] | ORIENTED | {"channels_last": (True,)},
}

OPTIONS = {
    "paper": {"preset": "paper"},
    "raised_scores": {"raise_scores": True},
    "capped_scores": {"preset": "eval", "raise_scores": False, "max_detections": 20},
    "one_iteration": {"iterations": 1},
    "eight_iterations": {"preset": "eval", "iterations": 8, "iou_step": 0.02},
    "mixed_alphas": {"preset": "eval", "iterations": 3, "alphas": (0.5, 0.25)},
    "one_suppression": {"preset": "eval", "iterations": 3, "max_suppressions": 1},
    "low_iou_thresholds": {"iou_threshold": 0.05, "friend_threshold": 0.2, "vote_threshold": 0.1},
    "zero_thresholds": {"score_threshold": 0.0, "iou_threshold": 0.0, "friend_threshold": 0.0},
    "no_suppression": {"iou_threshold": 1.0},
    "high_score_threshold": {"score_threshold": 0.6},
    "described": {"described": True, "iou_threshold": 0.7},
    "described_without_vote": {"described": True, "preset": "paper"},
    "class_agnostic": {"class_agnostic": True},
    "class_agnostic_multi_label": {"preset": "eval", "class_agnostic": True},
    "few_detections": {"preset": "eval", "max_detections": 5},
    "few_candidates": {"preset": "eval", "max_candidates": 37},
    "few_best_class_candidates": {"max_candidates": 9},
    "one_candidate": {"max_candidates": 1, "max_detections": 1},
    "some_classes": {"classes": (0, 2)},
    "some_classes_few_candidates": {"preset": "eval", "classes": (1,), "max_candidates": 11},
    "class_thresholds": {"class_thresholds": {0: 0.6, 1: 0.05}},
    "runtime_thresholds": {"thresholds": (0.1, 0.3, 0.4)},
    "runtime_and_class_thresholds": {"thresholds": (0.1, 0.2, 0.6), "class_thresholds": {2: 0.5}},
}


def make_scene_case(size, classes=2, *, boxes=None, scores=None, objects=None, **options):
    """Return a random crowd. `boxes` and `scores` are functions that transform its arrays."""
    rng = np.random.default_rng(size)
    samples = make_crowd(rng, size, objects), rng.random((size, classes)) ** 2
    changes = zip((boxes, scores), samples, strict=True)
    return make_xyxy_case(
        *(change(value) if change else value for change, value in changes), **options
    )


def make_degenerate(boxes):
    boxes[0::7, 2] = boxes[0::7, 0]
    boxes[1::7] = boxes[1::7, [2, 1, 0, 3]]
    boxes[2::7] = boxes[2::7, [2, 3, 0, 1]]  # Inverted both ways, so its area is positive.
    boxes[3::7] -= 5000
    boxes[4::21] = 0
    return boxes


def make_high_class_case():
    rng = np.random.default_rng(0)
    scores = np.zeros((9, 24, 5000))
    scores[..., -3:] = rng.random((9, 24, 3))
    return make_xyxy_case(
        [make_crowd(rng, 24) for _ in scores], scores, np.float16, max_candidates=64
    )


def make_uneven_batch_case():
    rng = np.random.default_rng(0)
    scores = rng.random((5, 90, 2)) * np.reshape([1, 0, 0.27, 1, 0], (5, 1, 1))
    return make_xyxy_case([make_crowd(rng, 90) for _ in scores], scores, max_candidates=64)


def invalidate_top_boxes(boxes):
    boxes[:40, 1] = np.nan
    return boxes


BOX = [10, 20, 110, 220]
SAME = partial(np.full_like, fill_value=0.5)
EDGE_CASES = {
    "one_anchor": partial(make_xyxy_case, [BOX], [[0.9]]),
    "two_classes_pass": partial(make_xyxy_case, [BOX], [[0.6, 0.1, 0.7]], multi_label=True),
    "two_classes_tie": partial(make_xyxy_case, [BOX], [[0.1, 0.7, 0.7]]),
    "score_at_threshold": partial(make_xyxy_case, [BOX, BOX], [[0.25], [0.2501]]),
    "iou_at_threshold": partial(make_xyxy_case, [[0, 0, 8, 8], [0, 0, 8, 4]], [[0.9], [0.8]]),
    "no_candidates": partial(make_scene_case, 50, scores=np.zeros_like),
    "tied_scores": partial(make_scene_case, 211, scores=lambda s: s.round(1), preset="eval"),
    "tied_overlaps": partial(
        make_scene_case, 223, boxes=lambda b: (b / 16).round() * 16, scores=lambda s: s.round(1)
    ),
    "duplicates": partial(
        make_scene_case, 120, boxes=lambda b: b[np.arange(120) % 17], preset="eval"
    ),
    "identical_boxes": partial(make_scene_case, 700, 1, boxes=lambda b: b * 0 + BOX, scores=SAME),
    "same_score": partial(make_scene_case, 1000, 3, scores=SAME, max_candidates=257),
    "same_score_multi_label": partial(
        make_scene_case, 999, scores=SAME, preset="eval", max_candidates=301
    ),
    "dense_crowd": partial(make_scene_case, 1500, 1, objects=3, preset="eval"),
    "past_max_candidates": partial(make_scene_case, 1201, 5, preset="eval"),
    "degenerate_boxes": partial(
        make_scene_case, 210, boxes=make_degenerate, objects=2, preset="eval"
    ),
    "overflowing_areas": partial(make_scene_case, 60, boxes=lambda b: b * 3e17),
    "half_areas": partial(make_scene_case, 100, boxes=lambda b: b * 8, dtype=np.float16),
    "scores_past_the_unit_range": partial(make_scene_case, 130, scores=lambda s: s * 4 - 2),
    "lost_boxes_at_the_cut": partial(
        make_scene_case,
        300,
        boxes=invalidate_top_boxes,
        scores=lambda s: -np.sort(-s, 0),
        max_candidates=16,
    ),
    "high_class_ids": make_high_class_case,
    "ordered_crowd": partial(make_scene_case, 1500, 1, objects=150),
    "ordered_degenerate_boxes": partial(make_scene_case, 700, 300, boxes=make_degenerate),
    "ordered_at_any_overlap": partial(make_scene_case, 600, iou_threshold=0.0, objects=200),
    "ordered_far_from_the_origin": partial(make_scene_case, 700, boxes=lambda boxes: boxes + 2**20),
    "ordered_at_one_point": partial(
        make_scene_case, 300, boxes=lambda boxes: boxes[:, 2:3] * f32([-1, -1, 1, 1])
    ),
    "uneven_batch": make_uneven_batch_case,
}


def make_oriented_scene_case(size, classes=2, *, boxes=None, crowd=None, **options):
    """As `make_scene_case`. `crowd` has arguments of `make_oriented_crowd`."""
    rng = np.random.default_rng(size)
    samples = make_oriented_crowd(rng, size, **crowd or {})
    scores = rng.random((size, classes)) ** 2
    return make_oriented_case(boxes(samples) if boxes else samples, scores, **options)


def make_oriented_degenerate(boxes):
    boxes[0::9, 2] = 0
    boxes[1::9, 3] *= -1
    boxes[2::9, 2:4] *= -1  # Its area is positive.
    boxes[3::9, 2:4] *= 1e-12
    boxes[4::27, 2:4] *= 1e20
    boxes[5::27, :2] *= 1e30
    return boxes


ORIENTED_SCENES = {
    "squares": {"crowd": {"aspect": 1}},
    "slivers": {"crowd": {"aspect": 40, "extent": 60}},
    "angle_wrap": {"crowd": {"angles": (3 * np.pi / 4 - 0.01, 3 * np.pi / 4 + 0.01)}},
    "degenerate": {"boxes": make_oriented_degenerate, "crowd": {"objects": 3}},
    "duplicates": {"boxes": lambda boxes: boxes[np.arange(len(boxes)) % 17]},
    "described": {"described": True, "iou_threshold": 0.7, "class_agnostic": True},
    "any_overlap": {"iou_threshold": 0.0, "vote_threshold": 0.1},
}


def iter_oriented_cases():
    for name, layout in ORIENTED_LAYOUTS.items():
        yield f"{name}_non_finite", partial(generate_case, layout | {"non_finite_fraction": 0.01})
    for size, (name, options) in enumerate(ORIENTED_SCENES.items(), 140):
        yield f"oriented_{name}", partial(make_oriented_scene_case, size, **options)
        yield f"oriented_ordered_{name}", partial(make_oriented_scene_case, 4 * size, **options)
    for seed in range(8):
        yield f"oriented_random_{seed}", partial(make_random_case, seed, oriented=True)


def iter_named_cases():
    for name, layout in (LAYOUTS | ORIENTED_LAYOUTS).items():
        yield name, partial(generate_case, layout)
        changed = layout | {"dtype": np.float16, "batch": 2}
        yield (
            f"{name}_half_eval",
            partial(generate_case, changed, preset="eval", max_candidates=400),
        )
    for name in ("v5", "v8", "v5_raw", "keypoints", "yolox", "per_class_boxes"):
        changed = LAYOUTS[name] | {"non_finite_fraction": 0.03}
        yield f"{name}_non_finite", partial(generate_case, changed)
        yield (
            f"{name}_non_finite_cut",
            partial(generate_case, changed, 1, **OPTIONS["few_candidates"]),
        )
    for name, options in OPTIONS.items():
        yield name, partial(generate_case, LAYOUTS["v5"], **options)
    yield "described_keypoints", partial(generate_case, LAYOUTS["keypoints"], described=True)
    yield "described_crowd", partial(make_scene_case, 1500, described=True)
    yield from EDGE_CASES.items()
    yield from iter_oriented_cases()


CASES = {name: cache(build) for name, build in iter_named_cases()}


def iter_feature_map_cases():
    """Heads as convolutions write them, each with kHWC (1), kHWC8 or kHWC16 for its type."""
    for n, name in enumerate(("v5_raw", "v8_raw", "yolox", "keypoints")):
        for layout, dtype in ((1, f32), (8, np.float16), (16, np.float16)):
            for classes in (3, 16, 21):
                head = LAYOUTS[name] | {"dtype": dtype, "num_classes": classes, "batch": 2}
                preset = ("deploy", "eval")[(n + classes) % 2]
                yield generate_case(head, preset=preset, max_candidates=700), layout
