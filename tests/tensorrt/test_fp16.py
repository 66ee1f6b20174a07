"""The float16 form of a model, checked by ONNX's type inference and run in ONNX Runtime."""

import onnx
import onnx_ir as ir
import pytest

import prae_deploy
from prae_deploy import demo
from prae_deploy.graph import io
from prae_deploy.graph.passes.targets import lower_custom_ops, restore_custom_ops
from tests.tensorrt.fixtures import assert_same_objects, make_fused_demo
from tests.tensorrt.models import make_quantized_demo

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def convert_to_fp16(proto):
    model = io.load_model(proto)
    restore_custom_ops(model)
    lower_custom_ops(model, "any", fp16=True)
    typed = onnx.shape_inference.infer_shapes(ir.to_proto(model), check_type=True, strict_mode=True)
    onnx.checker.check_model(typed)
    return typed


def get_input_dtypes(proto, op_type):
    nodes = [node for node in io.load_model(proto).graph if node.op_type == op_type]
    return [{value.dtype for value in node.inputs} for node in nodes]


def assert_close(proto, half, images):
    assert_same_objects(
        *(prae_deploy.Detector(variant, threads=1)(images) for variant in (half, proto))
    )


def test_fused_head_is_fp16_with_one_cast():
    half = convert_to_fp16(make_fused_demo())
    assert all(types == {HALF} for types in get_input_dtypes(half, "Conv"))
    assert get_input_dtypes(half, "CpCluster") == [{HALF}]
    assert get_input_dtypes(half, "Cast") == [{FLOAT}]
    assert half.ByteSize() < 0.6 * make_fused_demo().ByteSize()
    assert_close(make_fused_demo(), half, [demo.scene(0)[0]])


def test_original_decoding_stays_fp32():
    half = convert_to_fp16(model := make_fused_demo(fuse_head=False))
    assert all(types == {HALF} for types in get_input_dtypes(half, "Conv"))
    assert get_input_dtypes(half, "CpCluster") == [{FLOAT}]
    assert all(HALF not in types for types in get_input_dtypes(half, "Pow"))
    assert_close(model, half, [demo.scene(0)[0]])


@pytest.mark.parametrize("target", ["any", "tensorrt", "portable"])
def test_append_fp16_converts_every_target(target):
    half = onnx.shape_inference.infer_shapes(
        make_fused_demo(target=target, fp16=True), strict_mode=True
    )
    assert all(types == {HALF} for types in get_input_dtypes(half, "Conv"))
    assert_close(make_fused_demo(), half, [demo.scene(0)[0]])


def test_conversion_is_idempotent():
    once = convert_to_fp16(make_fused_demo())
    assert [n.op_type for n in convert_to_fp16(once).graph.node] == [
        n.op_type for n in once.graph.node
    ]


def test_overflowing_weights_stay_fp32():
    model = io.load_model(make_fused_demo())
    weight = [node for node in model.graph if node.op_type == "Conv"][2].inputs[1]
    weight.const_value = ir.tensor(weight.const_value.numpy() * 1e7, name=weight.name)
    types = get_input_dtypes(convert_to_fp16(ir.to_proto(model)), "Conv")
    assert types[2] == {FLOAT} and types.count({FLOAT}) == 1


def test_quantized_convolutions_keep_qdq_pairs():
    model = prae_deploy.append(make_quantized_demo())

    def list_dequantized_consumers(proto):
        pairs = [node for node in io.load_model(proto).graph if node.op_type == "DequantizeLinear"]
        return [user.op_type for node in pairs for user in node.successors()]

    assert (
        list_dequantized_consumers(convert_to_fp16(model))
        == list_dequantized_consumers(model)
        == ["Conv"] * 26
    )


@pytest.mark.parametrize("name", ["yolo11n", "yolov8n-seg", "yolox_nano"])
def test_real_models_match_fp32(data, name):
    model = prae_deploy.append(data / "models" / f"{name}.onnx")
    half = convert_to_fp16(model)
    assert all(types == {HALF} for types in get_input_dtypes(half, "Conv"))
    assert len(get_input_dtypes(half, "Cast")) <= 3
    assert_close(model, half, sorted((data / "coco" / "images").iterdir())[1:2])
