"""Cases from real networks: the demo detector's head tensors, and real detectors' if present."""

from functools import cache, partial

import onnx_ir as ir

from prae_deploy import demo
from prae_deploy.data.images import read_image
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.runtime.backends.onnxruntime import Session
from prae_deploy.spec.settings import HeadHints, Options, RuntimeOptions
from tests.cases import make_cluster_case
from tests.conftest import DATA


@cache
def compute_head_tensors(path, fuse_head):
    model = open_model(path, Options(hints=HeadHints(fuse_head=fuse_head)))
    is_demo = path == demo.MODEL
    image = demo.scene(3)[0] if is_demo else read_image(DATA / "coco/images/000000001000.jpg")
    outputs = Session(
        ir.to_proto(model.network), RuntimeOptions(threads=1), model.metadata
    ).run_images([image])
    return model.head, [outputs[value.name] for value in model.analysis.tensors]


def make_real_case(path, fuse_head, preset):
    return make_cluster_case(*compute_head_tensors(path, fuse_head), preset)


def list_real_cases():
    names = "yolov5n", "yolov8n", "yolox_nano", "yolo11n-pose"
    paths = [demo.MODEL, *(DATA / "models" / f"{name}.onnx" for name in names)]
    return {
        f"{path.stem}-{form}-{preset}": partial(make_real_case, path, form == "fused", preset)
        for path in paths
        if path.exists()
        for form in ("fused", "decoded")
        for preset in ("deploy", "eval")
    }
