"""The Triton bundle's configuration, parsed with Triton's own schema."""

import importlib.util
import json
import runpy
import shlex
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from google.protobuf import text_format

from prae_deploy import Detector, append, demo
from prae_deploy.deploy.bundles.writer import write_bundle
from prae_deploy.runtime.preprocessing import preprocess_images
from prae_deploy.spec.metadata import parse_metadata
from tests.tensorrt.fixtures import make_fused_demo
from tests.tensorrt.models import set_fixed_batch

ODD_NAMES = ('say "hi"', "back\\slash", "two\nlines } input {", "café 🙂", "\x00\x7f")


@pytest.fixture(scope="module")
def schema():
    """Run by path, since its package would import gRPC."""
    package = Path(importlib.util.find_spec("tritonclient").origin).parent
    return runpy.run_path(package / "grpc" / "model_config_pb2.py")


def write_config(schema, bundle, model, **options):
    write_bundle("triton", model, bundle, self_test=False, **options)
    text = (bundle / "models" / "detector" / "config.pbtxt").read_text(encoding="utf-8")
    return text_format.Parse(text, schema["ModelConfig"]())


def describe_tensors(schema, entries):
    return {
        tensor.name: (schema["DataType"].Name(tensor.data_type), tensor.dims) for tensor in entries
    }


def test_dynamic_model_is_batched_and_class_names_are_escaped(schema, tmp_path):
    config = write_config(
        schema,
        tmp_path,
        make_fused_demo(target="portable", names=ODD_NAMES),
        max_batch=16,
    )
    assert config.max_batch_size == 16 and config.HasField("dynamic_batching")
    assert describe_tensors(schema, config.input) == {"images": ("TYPE_FP32", [3, 320, 320])}
    assert describe_tensors(schema, config.output) == {
        "num_dets": ("TYPE_INT32", [1]),
        "det_boxes": ("TYPE_FP32", [300, 4]),
        "det_scores": ("TYPE_FP32", [300]),
        "det_classes": ("TYPE_INT32", [300]),
        "num_candidates": ("TYPE_INT32", [1]),
    }
    assert parse_metadata(config.parameters["prae_deploy"].string_value, "").names == ODD_NAMES


@pytest.mark.parametrize("batch", [2, -1])
def test_unbatchable_model_keeps_its_batch_dimension(schema, tmp_path, caplog, batch):
    model = make_fused_demo(target="portable", runtime_thresholds=batch < 0)
    config = write_config(schema, tmp_path, model if batch < 0 else set_fixed_batch(model, batch))
    assert config.max_batch_size == 0 and not config.HasField("dynamic_batching")
    assert config.input[0].dims == [batch, 3, 320, 320] and config.output[0].dims == [batch, 1]
    assert "No dynamic batching" in caplog.text


def test_prototypes_of_a_dynamic_export_get_fixed_dimensions(data, schema, tmp_path):
    model = append(data / "models" / "yolov8n-seg.onnx", target="tensorrt")
    prototypes = next(value for value in model.graph.output if value.name == "prototypes")
    for dimension in prototypes.type.tensor_type.shape.dim[2:]:
        dimension.dim_param = "side"
    outputs = describe_tensors(
        schema, write_config(schema, tmp_path, model, plugin="required").output
    )
    assert outputs["prototypes"][1][-3:] == [32, 160, 160]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("tritonserver"), reason="no Triton")
def test_triton_serves_the_bundle(tmp_path):
    write_bundle("triton", make_fused_demo(), tmp_path)
    command = shlex.split(
        subprocess.check_output([tmp_path / "build.sh"], text=True).splitlines()[-1]
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    only_http = [
        "--allow-grpc=0",
        "--allow-metrics=0",
        "--http-address=127.0.0.1",
        f"--http-port={port}",
    ]
    detector, (image, _, _) = Detector(make_fused_demo(rect=False)), demo.scene(6)
    batch, _ = preprocess_images([image], detector.card.preprocessing)
    tensor = {
        "name": "images",
        "datatype": "FP32",
        "shape": batch.shape,
        "data": batch.ravel().tolist(),
    }
    url, body = (
        f"http://127.0.0.1:{port}/v2/models/detector/infer",
        json.dumps({"inputs": [tensor]}),
    )
    response, opener = None, urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*command, *only_http]) as server:
        for _ in range(120):
            with suppress(OSError):
                response = response or json.load(opener.open(url, body.encode(), timeout=30))
            time.sleep(0 if response or server.poll() is not None else 1)
        server.terminate()
    outputs = {output["name"]: output["data"] for output in response["outputs"]}
    expected = detector(image)[0].scores
    assert outputs["det_scores"][: outputs["num_dets"][0]] == pytest.approx(expected, abs=0.02)
