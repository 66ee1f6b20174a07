"""The checkpoint script, the C++ runner and the demo's training script."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from prae_deploy import Detector, append, demo
from prae_deploy.deploy.engine_build import build_engine
from prae_deploy.graph import io
from prae_deploy.runtime.preprocessing import preprocess_images
from tests.conftest import ROOT
from tests.native.builds import run_process
from tests.tensorrt.fixtures import get_cached_path, get_lean_library, make_fused_demo, run_python

# Random weights: nothing is fetched.
CHECKPOINT = "import sys, ultralytics; ultralytics.YOLO('yolov8n.yaml').save(sys.argv[1])"
# YOLOv5's exporter is a script in its repository. This one only checks how it is called.
YOLOV5 = f"""
import shutil, sys
assert sys.argv[1:2] + sys.argv[3:] == ["--weights", "--include", "onnx", "--dynamic"]
shutil.copy({str(demo.MODEL)!r}, sys.argv[2].removesuffix(".pt") + ".onnx")
"""


@pytest.mark.parametrize("family", ["yolov8", "yolov5"])
@pytest.mark.tensorrt
def test_checkpoint_script_writes_an_engine(tmp_path, family):
    checkpoint = tmp_path / "my model.pt"
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PRAE_DEPLOY_PLUGIN_DIR": str(tmp_path),
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "0",
        "YOLO_CONFIG_DIR": str(tmp_path),
    }
    if family == "yolov5":
        (tmp_path / "export.py").write_text(YOLOV5)
        variables["YOLOV5"] = str(tmp_path)
    else:
        run_python("-c", CHECKPOINT, checkpoint, **variables)
    command = [ROOT / "export" / "checkpoint_to_engine.sh", checkpoint, "--max-candidates", "300"]
    variables["PYTHONPATH"] = f"{ROOT}{os.pathsep}{get_cached_path('rtx')}"
    environment = os.environ | variables
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    metadata = Detector(tmp_path / "my model.fused.onnx").card
    assert (metadata.family, metadata.settings.max_candidates) == (family, 300)
    assert (tmp_path / "my model.engine").stat().st_size


def compile_runner(directory, *options):
    run_process(
        "cmake",
        "-S",
        ROOT / "export" / "cpp",
        "-B",
        directory,
        "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror",
        *options,
    )
    run_process("cmake", "--build", directory)
    return directory / "run_engine"


@pytest.mark.tensorrt
def test_runner_links_to_tensorrt_and_checks_its_arguments(tmp_path):
    root = f"-DTENSORRT_ROOT={get_cached_path('include').parent}"
    program = compile_runner(tmp_path, root, f"-DTENSORRT_LIBRARY={get_lean_library(10)}")
    for arguments, message in [
        (["absent", program], "cannot read absent"),
        ([program, program, "absent.so"], "cannot load the plugin"),
    ]:
        process = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert process.returncode == 1 and f"error: {message}" in process.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("trtexec"), reason="no full TensorRT")
def test_runner_and_trtexec_run_our_engine(tmp_path):
    result = build_engine(make_fused_demo(), engine := tmp_path / "a.engine", plugin="required")
    image, _, _ = demo.scene(6)
    batch, (transform,) = preprocess_images([image], result.metadata.preprocessing)
    batch.tofile(tmp_path / "input")
    printed = subprocess.check_output(
        [compile_runner(tmp_path), engine, tmp_path / "input", result.plugin]
    )
    boxes = transform.map_boxes_to_image(np.loadtxt(printed.splitlines())[:, :4])
    expected = Detector(make_fused_demo(rect=False))(image)[0].boxes
    np.testing.assert_allclose(np.sort(boxes, axis=0), np.sort(expected, axis=0), atol=2)
    assert "PASSED" in run_process(
        "trtexec", f"--loadEngine={engine}", f"--dynamicPlugins={result.plugin}"
    )


def test_training_script_writes_the_shipped_architecture(tmp_path):
    run_python("-m", "export.train_demo", tmp_path / "new.onnx", "--scenes", 4, "--steps", 3)

    def describe_model(path):
        model = onnx.load(path)
        return [
            (weight.name, weight.dims) for weight in model.graph.initializer
        ], model.metadata_props

    assert describe_model(tmp_path / "new.onnx") == describe_model(demo.MODEL)
    assert io.read_metadata(append(tmp_path / "new.onnx"), "new").family == "yolov5"
