"""Small detectors with Ultralytics' oriented heads."""

from functools import cache
from itertools import chain

import numpy as np
import onnx_ir as ir

from tests.head_analysis.graphs import STRIDES, DetectorBuilder


@cache
def make_oriented_model(bins=16, classes=3, form="decoded", task=None):
    """YOLOv8's oriented head, or with one bin YOLO26's."""
    net = DetectorBuilder(classes, batch=1)
    ops, (cells, strides) = net.ops, net.make_grid()
    metadata = {"task": task} if task else None
    widths = 4 * bins, classes, 1
    maps = [[net.add_conv(stride, width) for stride in STRIDES] for width in widths]
    if form == "maps":
        return ir.to_proto(net.build_model(*chain(*maps), metadata=metadata))
    sides, logits, angle = map(net.flatten_levels, maps, widths)
    if bins > 1:
        sides = ops.MatMul(ops.Softmax(sides.reshape(0, 0, 4, bins), axis=3), np.arange(bins) * 1.0)
        angle = (ops.Sigmoid(angle) - 0.25) * np.pi
    left, top, right, bottom = (sides.slice(2, n, n + 1) for n in range(4))
    x, y, cos, sin = (right - left) * 0.5, (bottom - top) * 0.5, ops.Cos(angle), ops.Sin(angle)
    center = net.concat_channels(x * cos - y * sin, x * sin + y * cos) + (cells + 0.5)
    boxes = net.concat_channels(center, left + right, top + bottom) * strides
    rows = net.concat_channels(boxes, ops.Sigmoid(logits), angle)
    return ir.to_proto(net.build_model(net.swap_axes(rows), metadata=metadata))
