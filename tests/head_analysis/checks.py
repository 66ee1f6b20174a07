"""Compares a head analysis with what ONNX Runtime computes from the same graph."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveUnusedNodesPass

from prae_deploy.graph import io
from prae_deploy.head_analysis.recognition import analyze_head
from prae_deploy.spec.settings import HeadHints
from tests import reference


def analyze_model(model, **hints):
    model = io.load_model(model) if isinstance(model, onnx.ModelProto) else model
    return model, analyze_head(model, HeadHints(**hints))


def parse_advice(message, images, anchors=None):
    """Return the arguments of each command that `message` suggests, with placeholders replaced."""
    values = {"S": "255", "N": "3", "W,H,...": ",".join(map(str, anchors or ()))}
    commands = []
    for text in re.findall("`(.*?)`", message):
        flags = text.removeprefix("append --images DIR")
        commands.append([values.get(word, word) for word in flags.split()])
        commands[-1] += [f"--images={path}" for path in images if flags != text]
    return commands


def evaluate_values(model, values, shape):
    """Return `values` for seeded images. Mutates `model`: they become its only outputs."""
    model.graph.outputs[:] = list(dict.fromkeys(values))
    RemoveUnusedNodesPass()(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    (image,) = session.get_inputs()
    dims = [
        declared if isinstance(declared, int) else dim
        for declared, dim in zip(image.shape, shape, strict=True)
    ]
    pixels = np.random.default_rng(2).random(dims).astype(model.graph.inputs[0].dtype.numpy())
    return session.run([value.name for value in values], {image.name: pixels})


def decode_analysis(model, analysis, extra_values=(), shape=(2, 3, 64, 96)):
    """Return the decoded boxes, scores and extras, and the arrays of `extra_values`."""
    arrays = evaluate_values(model, [*analysis.tensors, *extra_values], shape)
    count = len(analysis.tensors)
    assert len({array.dtype for array in arrays[:count]}) == 1
    return reference.decode_head(analysis.head, arrays[:count]), arrays[count:]


def assert_close(actual_arrays, expected_arrays, tolerance=1e-4):
    """Compare boxes, scores and, if they are expected, extras."""
    assert len(actual_arrays) >= len(expected_arrays) > 0
    for actual, expected in zip(actual_arrays, expected_arrays, strict=False):
        assert actual.shape == expected.shape
        scale = np.abs(expected).max(initial=0.01)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def assert_correct_analysis(model, analysis, tolerance=1e-4):
    """Compare with the true boxes and scores of a detector from `graphs`."""
    values = ir.convenience.create_value_mapping(model.graph)
    actual, ground_truth = decode_analysis(
        model, analysis, [values["true_boxes"], values["true_scores"]]
    )
    assert_close(actual, ground_truth, tolerance)
