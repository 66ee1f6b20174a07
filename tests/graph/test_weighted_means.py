"""The vote of the standard layers under a GPU's arithmetic: TF32 and fused multiply-add."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from prae_deploy.graph.builder import FLOAT, GraphBuilder
from prae_deploy.graph.decompositions.geometry import compute_weighted_means


def make_operator(name, function):
    return type(name, (OpRun,), {"_run": lambda _, *x, **named: (function(*x, **named),)})


def round_to_tf32(values):
    return ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def make_gpu_operators(has_fma):
    """A fused product stays exact, in float64, until the addition that consumes it."""
    product_type = np.float64 if has_fma else np.float32
    functions = {
        "Mul": lambda a, b: (a.astype(float) * b).astype(product_type),
        "Add": lambda a, b: np.float32(a + b),
        "Sub": lambda a, b: np.float32(a - b),
        "Concat": lambda *x, axis: np.float32(np.concatenate(x, axis)),
        "MatMul": lambda a, b: round_to_tf32(a) @ round_to_tf32(b),
    }
    return [make_operator(name, function) for name, function in functions.items()]


@pytest.mark.parametrize("has_fma", [False, True])
def test_means_keep_float32_precision(has_fma):
    random = np.random.default_rng(0)
    feeds = {
        "members": np.float32(np.eye(64) + np.eye(64, k=1))[None],
        "weights": np.float32(random.uniform(0.001, 1, (1, 64))),
        "boxes": np.float32(random.uniform(0, 1280, (1, 64, 4))),
    }
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 13}, name="means")
    builder = GraphBuilder(graph)
    inputs = [builder.add_input(name, FLOAT, array.shape) for name, array in feeds.items()]
    graph.outputs.append(compute_weighted_means(*inputs).value)
    evaluator = ReferenceEvaluator(
        ir.to_proto(ir.Model(graph, ir_version=8)), new_ops=make_gpu_operators(has_fma)
    )
    weights = feeds["members"][0].astype(float) * feeds["weights"]
    expected = weights @ feeds["boxes"][0] / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(evaluator.run(None, feeds)[0][0], expected, atol=0.002, rtol=0)
