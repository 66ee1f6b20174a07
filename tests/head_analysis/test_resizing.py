"""A resized static network equals the same network built at the new dimensions."""

import numpy as np
import onnx_ir as ir
import pytest

from prae_deploy.graph.builder import FLOAT, GraphBuilder
from prae_deploy.head_analysis.resizing import ResizeError, resize_network
from tests.graph.models import make_empty_model, make_session

STRIDE, CHANNELS = 8, 8
SIZE = (64, 64)  # Square, with as many rows as channels, so that lengths do not identify axes.


def build_network(block, batch=1, size=SIZE):
    """`block` between two convolutions, with every shape a constant, as a static export has."""
    model, random = make_empty_model(17), np.random.default_rng(0)
    model.ir_version = 8
    builder = GraphBuilder(model.graph)
    image = builder.add_input("images", FLOAT, [batch, 3, *size])
    weight = random.normal(0, 0.2, (CHANNELS, 3, STRIDE, STRIDE))
    features = builder.Conv(image, weight, strides=[STRIDE] * 2)
    features = block(builder, features, batch, size[0] // STRIDE, size[1] // STRIDE)
    output = builder.Conv(features, random.normal(0, 1, (4, CHANNELS, 1, 1))).value
    output.dtype = FLOAT
    model.graph.outputs.append(output)
    return model


def attend(builder, tokens):
    weights = builder.Softmax(builder.MatMul(tokens, builder.Transpose(tokens, perm=[0, 2, 1])))
    return builder.MatMul(weights, tokens)


def add_attention(builder, x, batch, height, width, areas=1):
    tokens = builder.Transpose(x.reshape(batch, CHANNELS, height * width), perm=[0, 2, 1])
    tokens = attend(builder, tokens.reshape(batch * areas, height * width // areas, CHANNELS))
    return builder.Transpose(tokens.reshape(batch, height, width, CHANNELS), perm=[0, 3, 1, 2])


def add_area_attention(*arguments):
    return add_attention(*arguments, areas=2)


def add_column_major_attention(builder, x, batch, height, width):
    transposed = builder.Transpose(x, perm=[0, 1, 3, 2])
    attended = add_attention(builder, transposed, batch, width, height)
    return builder.Transpose(attended, perm=[0, 1, 3, 2])


def add_row_attention(builder, x, batch, height, width):
    rows = builder.Transpose(x, perm=[0, 2, 3, 1]).reshape(batch * height, width, CHANNELS)
    cells = attend(builder, rows).reshape(batch, height, width, CHANNELS)
    return builder.Transpose(cells, perm=[0, 3, 1, 2])


def add_channel_shuffle(builder, x, batch, height, width):
    halves = builder.Transpose(x.reshape(batch * CHANNELS // 2, 2, height * width), perm=[1, 0, 2])
    halves = halves.reshape(2, -1, CHANNELS // 2, height, width)
    return builder.Concat(builder.Gather(halves, 0), builder.Gather(halves, 1), axis=1)


def add_squeeze_excitation(builder, x, batch, height, width):
    pooled = builder.GlobalAveragePool(x).reshape(batch, CHANNELS)
    gate = builder.Gemm(pooled, np.eye(CHANNELS)[::-1].copy()).reshape(batch, CHANNELS, 1, 1)
    return x * builder.Expand(builder.Sigmoid(gate), [batch, CHANNELS, height, width])


def add_upsampling(builder, x, batch, height, width):
    return builder.resize(x, [batch, CHANNELS, 2 * height, 2 * width])


def add_explicit_slice(builder, x, batch, height, width):
    return builder.Slice(x, [0, 0, 0], [batch, height, width], [0, 2, 3])


def describe_graph(model):
    return str(model.graph.inputs[0].shape), [(node, *node.inputs) for node in model.graph]


def run_network(model, images):
    return make_session(ir.to_proto(model)).run(None, {"images": images})[0]


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("exported", [(1, SIZE), (3, (48, 80))], ids=str)
@pytest.mark.parametrize(
    "block",
    [
        add_attention,
        add_row_attention,
        add_channel_shuffle,
        add_squeeze_excitation,
        add_upsampling,
        add_explicit_slice,
    ],
)
def test_resized_network_equals_network_built_at_new_dimensions(block, exported, is_dynamic):
    model, size = build_network(block, *exported), (96, 48)
    batch, new_size = ("dynamic", "dynamic") if is_dynamic else (2, size)
    stride = resize_network(model, exported[1], batch=batch, new_size=new_size, verify=True)
    assert stride == STRIDE
    images = np.random.default_rng(1).random((2, 3, *size), np.float32)
    reference = build_network(block, 1, size)
    expected = np.concatenate([run_network(reference, image[None]) for image in images])
    np.testing.assert_allclose(run_network(model, images), expected, atol=1e-4)


@pytest.mark.parametrize("batch", [None, 2])
def test_area_attention_keeps_its_number_of_areas(batch):
    model, size = build_network(add_area_attention), (96, 48)
    resize_network(model, SIZE, batch=batch, new_size=size)
    images = np.random.default_rng(1).random((batch or 1, 3, *size), np.float32)
    expected = run_network(build_network(add_area_attention, batch or 1, size), images)
    np.testing.assert_allclose(run_network(model, images), expected, atol=1e-4)
    # One cell cannot be split into two areas.
    with pytest.raises(ResizeError, match="the Reshape node"):
        resize_network(build_network(add_area_attention), SIZE, new_size="dynamic")


def add_position_embedding(builder, x, batch, height, width):
    return x + np.ones((CHANNELS, height, width))


def add_gemm_over_cells(builder, x, batch, height, width):
    weight = np.ones((CHANNELS * height * width, CHANNELS))
    return x * builder.Gemm(builder.Flatten(x), weight).reshape(batch, CHANNELS, 1, 1)


def add_mean_by_constant_count(builder, x, batch, height, width):
    return x - builder.ReduceSum(x, axes=[2, 3]) / float(height * width)


def add_crop(builder, x, batch, height, width):
    return x.slice(2, 0, height - 1)


def add_batch_maximum(builder, x, *_):
    return x / builder.ReduceMax(x)


def add_batch_softmax(builder, x, *_):
    return builder.Softmax(x, axis=0)


@pytest.mark.parametrize(
    ("block", "change", "op_type"),
    [
        (add_position_embedding, {"new_size": (96, 48)}, "Add"),
        (add_gemm_over_cells, {"new_size": (96, 48)}, "Gemm"),
        (add_mean_by_constant_count, {"new_size": (96, 48)}, "ReduceSum"),
        (add_column_major_attention, {"new_size": (96, 48)}, "Reshape"),
        (add_crop, {"new_size": (96, 48)}, "Slice"),
        (add_batch_maximum, {"batch": 2}, "ReduceMax"),
        (add_batch_softmax, {"batch": "dynamic"}, "Softmax"),
    ],
)
def test_refusal_names_the_node_and_leaves_the_model_unchanged(block, change, op_type):
    model = build_network(block)
    before = describe_graph(model)
    with pytest.raises(ResizeError, match=f"the {op_type} node 'prae/{op_type}_"):
        resize_network(model, SIZE, **change)
    assert describe_graph(model) == before


@pytest.mark.parametrize("block", [add_position_embedding, add_gemm_over_cells])
def test_network_with_fixed_size_still_takes_a_batch(block):
    model = build_network(block)
    resize_network(model, SIZE, batch=2)
    images = np.random.default_rng(1).random((2, 3, *SIZE), np.float32)
    expected = run_network(build_network(block, 2), images)
    np.testing.assert_allclose(run_network(model, images), expected, rtol=1e-4)


def test_size_must_be_a_multiple_of_the_stride():
    with pytest.raises(ResizeError, match="multiples of the stride 8"):
        resize_network(build_network(add_attention), SIZE, new_size=(60, 64))


def test_numerical_verification_detects_what_shapes_do_not_show():
    def add_batch_cumsum(builder, x, *_):
        return builder.CumSum(x, 0)

    with pytest.raises(ResizeError, match="has another output after the rewrite"):
        resize_network(build_network(add_batch_cumsum), SIZE, batch=2, verify=True)
