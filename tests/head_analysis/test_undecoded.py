"""The decodings of PicoDet, YOLOv5's keypoint forks, BlazeFace and CenterFace, against NumPy."""

import numpy as np
import onnx_ir as ir
import pytest
from scipy.special import expit

from prae_deploy import postprocess
from prae_deploy.head_analysis.errors import AmbiguousHeadError
from prae_deploy.head_analysis.head_file import save_head_file
from prae_deploy.spec.settings import HeadHints, InputOptions
from tests.head_analysis import plain_decoders as plain
from tests.head_analysis.checks import analyze_model, assert_close, decode_analysis
from tests.head_analysis.graphs import ANCHORS, STRIDES, DetectorBuilder


def add_padded_conv(net, stride, channels):
    """Its grid is the input size divided by `stride`, rounded up."""
    weight = net.random.normal(0, 1, (channels, 3, 1, 1))
    return net.ops.Conv(net.image - 0.5, weight, strides=[stride] * 2)


def make_picodet(size):
    net, strides, outputs = DetectorBuilder(size=size, batch=1), (8, 16, 32, 64), []
    for stride in strides:
        scores, sides = (add_padded_conv(net, stride, width) for width in (3, 32))
        outputs += [
            net.flatten_levels([net.ops.Sigmoid(scores)], 3),
            net.flatten_levels([sides], 32),
        ]

    def decode(arrays):
        for stride, scores, sides in zip(strides, arrays[::2], arrays[1::2], strict=True):
            cells = plain.make_cells(*(-(-side // stride) for side in size))
            yield plain.offset_sides(cells + 0.5, plain.compute_expectation(sides)) * stride, scores

    return net.build_model(*outputs), {}, decode


def make_plate_detector(class_count):
    net, width = DetectorBuilder(size=(64, 64), batch=1), 13 + class_count
    maps = [net.add_conv(x, 3 * width).reshape(1, 3, width, 64 // x, 64 // x) for x in STRIDES]

    def decode(arrays):
        for stride, planes, anchors in zip(
            STRIDES, arrays, np.reshape(ANCHORS, (3, 3, 2)), strict=True
        ):
            for rows, anchor in zip(planes.reshape(3, -1, width), anchors, strict=True):
                boxes = plain.decode_anchor_boxes(expit(rows), 64 // stride, stride, anchor)
                corners = np.tile(plain.make_cells(64 // stride) * stride, 4)
                points = rows[:, 5:13] * np.tile(anchor, 4) + corners
                yield boxes, expit(rows[:, 4:5]) * expit(rows[:, 13:]), points

    outputs = [net.ops.Transpose(tensor, perm=[0, 1, 3, 4, 2]) for tensor in maps]
    return net.build_model(*outputs), {"anchors": ANCHORS}, decode


def make_blazeface(keypoint_count):
    net, levels = DetectorBuilder(batch=1), {8: 2, 16: 6}

    def add_rows(width):
        maps = [net.add_conv(stride, count * width) for stride, count in levels.items()]
        rows = [net.ops.Transpose(x, perm=[0, 2, 3, 1]).reshape(1, -1, width) for x in maps]
        return net.ops.Concat(*rows, axis=1)

    def decode(arrays):
        rows, logits = arrays
        centers = np.vstack([(net.make_cells(x).repeat(n, 0) + 0.5) * x for x, n in levels.items()])
        points = rows[:, 4:] + np.tile(centers, keypoint_count)
        yield plain.to_corners(centers + rows[:, :2], rows[:, 2:4]), expit(logits), points

    return net.build_model(add_rows(4 + 2 * keypoint_count), add_rows(1)), {}, decode


def make_centerface(keypoint_count):
    net = DetectorBuilder(batch=1)
    heat, *others = (net.add_conv(4, width) for width in (1, 2, 2, 2 * keypoint_count))

    def decode(arrays):
        scores, scales, offsets, landmarks = (x.reshape(len(x), -1).T for x in arrays)
        sizes = 4 * np.exp(scales[:, ::-1])
        boxes = plain.to_corners(4 * (net.make_cells(4) + offsets[:, ::-1] + 0.5), sizes)
        fractions = landmarks.reshape(-1, keypoint_count, 2)[..., ::-1]
        points = boxes[:, None, :2] + fractions * sizes[:, None]
        yield boxes, scores, points.reshape(len(points), -1)

    return net.build_model(net.ops.Sigmoid(heat), *others), {}, decode


@pytest.mark.parametrize(
    ("build", "argument"),
    [
        (make_picodet, (608, 800)),
        (make_picodet, (160, 160)),
        (make_plate_detector, 1),
        (make_plate_detector, 2),
        (make_blazeface, 6),
        (make_blazeface, 7),
        (make_centerface, 5),
    ],
)
def test_one_candidate_decoding_matches_reference(tmp_path, build, argument):
    model, hints, decode = build(argument)
    try:
        decodings = [analyze_model(model, **hints)[1].decoding]
    except AmbiguousHeadError as error:
        decodings = [choice.decoding for choice in error.choices]
    matches = []
    for decoding in decodings:
        model, analysis = analyze_model(build(argument)[0], decoding=decoding)
        actual, arrays = decode_analysis(model, analysis, list(model.graph.outputs))
        expected = [x[None] for x in plain.concat_levels(decode([x[0] for x in arrays]))]
        if decoding.anchor_order == "adjacent":  # The head numbers its anchors in planes.
            actual, expected = (
                [x[:, np.argsort(parts[1][0].sum(axis=1))] for x in parts]
                for parts in (actual, expected)
            )
        if all(
            x.shape == y.shape and np.allclose(x, y, 1e-3, 1e-2)
            for x, y in zip(actual, expected, strict=False)
        ):
            matches.append(decoding)
    assert len(matches) == 1

    save_head_file(
        path := tmp_path / "head.json",
        HeadHints(decoding=matches[0]),
        InputOptions(analysis.image_size),
    )
    (detections,) = postprocess(arrays, path, score_threshold=0.01)
    assert_close([detections.scores[:1]], [expected[1].max().reshape(1)])


def test_placeholder_input_size_becomes_dynamic():
    net = DetectorBuilder(size=(32, 32), batch=10)
    for _ in range(20):
        net.image = net.ops.Conv(net.image, np.eye(3).reshape(3, 3, 1, 1))
    maps = [net.ops.Conv(net.image, np.ones((n, 3, 4, 4)), strides=[4, 4]) for n in (3, 2, 2)]
    model, analysis = analyze_model(net.build_model(*maps), head="centernet")
    assert analysis.image_size == (640, 640)
    assert model.graph.inputs[0].shape[0] == ir.SymbolicDim("batch")
