"""Graphs from the real exporters, with random weights. Their licences keep them out of the tree."""

import io
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

import onnx
import torch
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

from export.torchvision_detector import export_detector

SIZE = (64, 96)
_TEMP_DIRECTORY = tempfile.TemporaryDirectory(prefix="prae-exports-")


@cache
def export_ultralytics(config, classes=3, size=SIZE, **options):
    """Export the model of a YAML file that the package holds. Nothing is fetched or installed."""
    os.environ.update(
        YOLO_OFFLINE="1",
        YOLO_AUTOINSTALL="0",
        YOLO_VERBOSE="0",
        YOLO_CONFIG_DIR=_TEMP_DIRECTORY.name,
    )
    from ultralytics import RTDETR, YOLO
    from ultralytics.nn.tasks import RTDETRDetectionModel

    model_class = RTDETR if "rtdetr" in config else YOLO
    model = model_class(f"{config}.yaml")
    torch.manual_seed(0)
    network = type(model.model)(f"{config}.yaml", nc=classes, verbose=False)
    network.args, network.task = model.model.args, model.task
    network.pt_path = str(Path(_TEMP_DIRECTORY.name, "model.pt"))
    model.model = (
        network if isinstance(network, RTDETRDetectionModel) else _fit_batch_norms(network)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = {"imgsz": list(size), "device": "cpu", "simplify": False} | options
        return onnx.load(model.export(format="onnx", **settings))


def _fit_batch_norms(network):
    """With default statistics, activations vanish and every anchor gets the same logits."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.rand(4, 3, 128, 128))
    return network.eval()


class _Backbone(torch.nn.Module):
    out_channels = 32

    def __init__(self):
        super().__init__()
        self.levels = torch.nn.ModuleList(torch.nn.Conv2d(3, 32, n, n) for n in (8, 16))

    def forward(self, images):
        return {str(n): level(images) for n, level in enumerate(self.levels)}


@cache
def make_torchvision_detector(name, classes=5):
    return _create_torchvision_detector(name, classes).eval()


def _create_torchvision_detector(name, classes):
    torch.manual_seed(0)
    sizes = {"min_size": SIZE[0], "max_size": SIZE[1]}
    if name == "ssd":
        anchors = DefaultBoxGenerator([[2], [2]])
        head = detection.ssd.SSDHead([32, 32], anchors.num_anchors_per_location(), classes)
        no_normalization = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        return detection.ssd.SSD(
            _Backbone(), anchors, SIZE[::-1], classes, head=head, **no_normalization
        )
    if name == "fcos":
        anchors = AnchorGenerator(((8,), (16,)), ((1.0,),) * 2)
        return detection.FCOS(
            _Backbone(), classes, anchor_generator=anchors, score_thresh=0, **sizes
        )
    anchors = AnchorGenerator(((16, 24), (32, 48)), ((0.5, 1.0, 2.0),) * 2)
    if name == "fasterrcnn":
        pool = MultiScaleRoIAlign(["0", "1"], 3, 2)
        return detection.FasterRCNN(
            _Backbone(), classes, rpn_anchor_generator=anchors, box_roi_pool=pool, **sizes
        )
    return detection.RetinaNet(
        _Backbone(), classes, anchor_generator=anchors, score_thresh=0, **sizes
    )


@cache
def export_torchvision(name, classes=5, whole=False, size=SIZE):
    """Export with `export_detector`, or if `whole`, including the model's own NMS."""
    network, file = make_torchvision_detector(name, classes), io.BytesIO()
    if not whole:
        return export_detector(network, size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (torch.rand(1, 3, *size),), file, dynamo=False, opset_version=17)
    return onnx.load_from_string(file.getvalue())
