"""Small detectors in the layouts that other exporters document.

Each also computes its true boxes and scores, which its analysis must reproduce.
"""

import numpy as np
import onnx_ir as ir

from prae_deploy.graph.builder import GraphBuilder

FLOAT = ir.DataType.FLOAT
STRIDES = (8, 16, 32)
ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)


class DetectorBuilder:
    def __init__(self, classes=3, size=(64, 96), opset=13, dynamic=False, batch=2):
        self.classes, self.size = classes, size
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="detector")
        self.ops = GraphBuilder(self.graph)
        shape = ["batch", 3, "height", "width"] if dynamic else [batch, 3, *size]
        self.image = self.ops.add_input("images", FLOAT, shape)
        self.random = np.random.default_rng(1)

    def add_conv(self, stride, channels):
        weight = self.random.normal(0, 1 / stride, (channels, 3, stride, stride))
        return self.ops.Conv(self.image - 0.5, weight, strides=[stride] * 2)

    def flatten_levels(self, maps, channels):
        """[B,anchors,channels] from one [B,channels,H,W] for each level."""
        flat = self.ops.Concat(*[tensor.reshape(0, channels, -1) for tensor in maps], axis=2)
        return self.swap_axes(flat)

    def add_branch(self, channels):
        return self.flatten_levels(
            [self.add_conv(stride, channels) for stride in STRIDES], channels
        )

    def make_cells(self, stride):
        """[cells,2] of column and row."""
        return np.indices([side // stride for side in self.size]).reshape(2, -1)[::-1].T * 1.0

    def make_grid(self):
        cells = [self.make_cells(stride) for stride in STRIDES]
        return np.concatenate(cells), np.repeat(STRIDES, list(map(len, cells)))[:, None] * 1.0

    def concat_channels(self, *parts):
        return self.ops.Concat(*parts, axis=2)

    def swap_axes(self, tensor):
        return self.ops.Transpose(tensor, perm=[0, 2, 1])

    def to_corners(self, center, size):
        return self.concat_channels(center - size * 0.5, center + size * 0.5)

    def to_center_size(self, corners):
        low, high = corners.slice(2, 0, 2), corners.slice(2, 2, 4)
        return self.concat_channels((low + high) * 0.5, high - low)

    def set_expected(self, boxes, scores):
        for name, tensor in {"true_boxes": boxes, "true_scores": scores}.items():
            self.ops.Identity(tensor).value.name = name

    def build_model(self, *outputs, metadata=None, **named):
        for name, tensor in (
            {f"output{n}": output for n, output in enumerate(outputs)} | named
        ).items():
            tensor.value.name = name
            self.graph.outputs.append(tensor.value)
        return ir.Model(self.graph, ir_version=8, metadata_props=metadata)

    def add_distribution_boxes(self, bins=17):
        """The xyxy boxes of YOLO-NAS and PP-YOLOE, which have one bin more than YOLOv8."""
        sides = self.ops.Softmax(self.add_branch(4 * bins).reshape(0, 0, 4, bins), axis=3)
        return self.add_distances_boxes(self.ops.MatMul(sides, np.arange(bins) * 1.0))

    def add_distances_boxes(self, sides=None):
        """The xyxy boxes of YOLO26, which regresses the distances to their sides directly."""
        sides = sides or self.add_branch(4)
        cells, strides = self.make_grid()
        low, high = (cells + 0.5) - sides.slice(2, 0, 2), (cells + 0.5) + sides.slice(2, 2, 4)
        return self.concat_channels(low, high) * strides

    def add_priors_boxes(self):
        """The xyxy boxes of SSD, with one prior for each cell."""
        deltas, (cells, strides) = self.add_branch(4), self.make_grid()
        center = deltas.slice(2, 0, 2) * (0.3 * strides) + (cells + 0.5) * strides
        return self.to_corners(center, self.ops.Exp(deltas.slice(2, 2, 4) * 0.2) * (3 * strides))

    def add_scores(self):
        return self.ops.Sigmoid(self.add_branch(self.classes))

    def add_anchor_levels(self, extras=0):
        """YOLOv5's and v7's logits as [B,3,H,W,5+C], and their decoding as [B,anchors,5+C]."""
        width, levels, decoded = 5 + self.classes + extras, [], []
        for stride, anchors in zip(STRIDES, np.reshape(ANCHORS, (3, 3, 2)), strict=True):
            grid = [side // stride for side in self.size]
            logits = self.add_conv(stride, 3 * width) * self.random.normal(
                1, 0.1, (1, 3 * width, 1, 1)
            )
            levels.append(
                self.ops.Transpose(logits.reshape(0, 3, width, *grid), perm=[0, 1, 3, 4, 2])
            )
            rows, cells = levels[-1].reshape(0, -1, width), self.make_cells(stride)
            activated = self.ops.Sigmoid(rows)
            center = (activated.slice(2, 0, 2) * 2.0 + (np.tile(cells, (3, 1)) - 0.5)) * float(
                stride
            )
            size = self.ops.Pow(activated.slice(2, 2, 4) * 2.0, 2.0) * (
                anchors.repeat(len(cells), 0) * 1.0
            )
            rest = [activated.slice(2, 4, width - extras), rows.slice(2, width - extras, width)]
            decoded.append(self.concat_channels(center, size, *rest[: 1 + bool(extras)]))
        return levels, self.ops.Concat(*decoded, axis=1)

    def split_rows(self, rows, objectness_alone=False):
        """The xyxy boxes and the scores of decoded rows with objectness."""
        objectness, classes = rows.slice(2, 4, 5), rows.slice(2, 5, 5 + self.classes)
        boxes = self.to_corners(rows.slice(2, 0, 2), rows.slice(2, 2, 4))
        return boxes, objectness if objectness_alone else objectness * classes


def make_yolov5(raw_levels=False, extras=0, objectness_alone=False, metadata=None, **options):
    net = DetectorBuilder(**options)
    levels, rows = net.add_anchor_levels(extras)
    net.set_expected(*net.split_rows(rows, objectness_alone))
    prototypes = [net.ops.Relu(net.add_conv(4, extras))] if extras else []
    return net.build_model(rows, *(levels if raw_levels else []), *prototypes, metadata=metadata)


def make_yolov7_without_grid(**options):
    net = DetectorBuilder(**options)
    levels, rows = net.add_anchor_levels()
    net.set_expected(*net.split_rows(rows, objectness_alone=net.classes == 1))
    return net.build_model(*levels)


def make_yolov7_end_to_end(**options):
    """Its NMS sees the best score only, and boxes shifted by class."""
    net = DetectorBuilder(**options)
    builder, rows = net.ops, net.add_anchor_levels()[1]
    to_corners = [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]
    boxes, scores = (
        builder.MatMul(rows.slice(2, 0, 4), to_corners),
        net.split_rows(rows, net.classes == 1)[1],
    )
    net.set_expected(boxes, scores)
    best, classes = builder.ReduceMax(scores, axes=[2]), builder.ArgMax(scores, axis=2).cast(FLOAT)
    kept = builder.NonMaxSuppression(
        boxes + classes * 640.0, net.swap_axes(best), [100], [0.45], [0.25]
    )
    indices = builder.Gather(kept, [0, 2], axis=1)
    return net.build_model(builder.GatherND(net.concat_channels(boxes, classes, best), indices))


def make_yolox(decoded=False, **options):
    net = DetectorBuilder(**options)
    builder, maps = net.ops, []
    for stride in STRIDES:
        scores = [builder.Sigmoid(net.add_conv(stride, width)) for width in (1, net.classes)]
        maps.append(builder.Concat(net.add_conv(stride, 4), *scores, axis=1))
    rows, (cells, strides) = net.flatten_levels(maps, 5 + net.classes), net.make_grid()
    center, size = (
        (rows.slice(2, 0, 2) + cells) * strides,
        builder.Exp(rows.slice(2, 2, 4)) * strides,
    )
    pixels = net.concat_channels(center, size, rows.slice(2, 4, 5 + net.classes))
    net.set_expected(*net.split_rows(pixels))
    return net.build_model(pixels if decoded else rows)


def make_yolov8(transposed=False, dual=False, ones=False, metadata=None, **options):
    """With `dual`, YOLOv9's two heads. With `ones`, YOLOv6's constant objectness."""
    net, outputs = DetectorBuilder(**options), []
    for _ in range(1 + dual):
        boxes, scores = net.add_distribution_boxes(16), net.add_scores()
        one = [scores.slice(2, 0, 1) * 0.0 + 1.0] if ones else []
        rows = net.concat_channels(net.to_center_size(boxes), *one, scores)
        outputs.append(rows if transposed or ones else net.swap_axes(rows))
    net.set_expected(boxes, scores)
    return net.build_model(*outputs, metadata=metadata)


def make_generic(
    boxes="priors", order="xyxy", normalized=False, scores="sigmoid", form="separate", **options
):
    """Boxes and scores in each of the forms that exporters give them."""
    net = DetectorBuilder(**options)
    builder, corners, logits = (
        net.ops,
        getattr(net, f"add_{boxes}_boxes")(),
        net.add_branch(net.classes),
    )
    softmax = scores.startswith("softmax")
    probabilities = builder.Softmax(logits, axis=2) if softmax else builder.Sigmoid(logits)
    net.set_expected(corners, probabilities.slice(2, int(softmax), net.classes))

    output_boxes = corners / (np.array(net.size[::-1] * 2) * 1.0) if normalized else corners
    if order != "xyxy":
        output_boxes = (
            net.to_center_size(output_boxes)
            if order == "cxcywh"
            else builder.Gather(output_boxes, [1, 0, 3, 2], axis=2)
        )
    output_scores = logits if scores.endswith("logits") else probabilities
    return net.build_model(*FORMS[form](net, output_boxes, output_scores))


def _add_nms(net, boxes, scores):
    kept = net.ops.NonMaxSuppression(boxes, net.swap_axes(scores), [100], [0.5], [0.25])
    return [net.ops.GatherND(boxes, net.ops.Gather(kept, [0, 2], axis=1)), kept]


def _add_efficient_nms(net, boxes, scores, **attributes):
    net.graph.opset_imports["TRT"] = 1
    return net.ops.add_node(
        "EfficientNMS_TRT", boxes, scores, outputs=4, domain="TRT", **attributes
    )


FORMS = {
    "separate": lambda net, boxes, scores: [boxes, scores],
    "scores first": lambda net, boxes, scores: [scores, boxes],
    "classes first": lambda net, boxes, scores: [boxes, net.swap_axes(scores)],
    "both transposed": lambda net, boxes, scores: [net.swap_axes(boxes), net.swap_axes(scores)],
    "one box for all": lambda net, boxes, scores: [boxes.unsqueeze(2), scores],
    "packed": lambda net, boxes, scores: [net.concat_channels(boxes, scores)],
    "half scores": lambda net, boxes, scores: [boxes, scores.cast(ir.DataType.FLOAT16)],
    "no batch": lambda net, *both: [net.ops.Squeeze(tensor, axes=[0]) for tensor in both],
    "nms": _add_nms,
    "efficient nms": _add_efficient_nms,
    "efficient nms with sigmoid": lambda *args: _add_efficient_nms(*args, score_activation=1),
    "efficient nms with background": lambda *args: _add_efficient_nms(*args, background_class=0),
}


def make_two_stage(**options):
    """Proposals from an NMS, then a box for each class and a softmax from a linear layer."""
    net = DetectorBuilder(batch=1, **options)
    builder, classes, priors = net.ops, net.classes, net.add_priors_boxes()
    kept = builder.NonMaxSuppression(
        priors, net.swap_axes(builder.Sigmoid(net.add_branch(1))), [20], [0.7]
    )
    proposals = builder.GatherND(priors, builder.Gather(kept, [0, 2], axis=1))
    features = builder.Sin(proposals)
    deltas = builder.Gemm(features, net.random.normal(size=(4, 4 * classes))).reshape(
        1, -1, classes, 4
    )
    logits = builder.Gemm(features, net.random.normal(size=(4, classes))).reshape(1, -1, classes)
    boxes, scores = proposals.reshape(1, -1, 1, 4) + deltas, builder.Softmax(logits, axis=2)
    net.set_expected(boxes.slice(2, 1, classes), scores.slice(2, 1, classes))
    boxes.value.shape = ir.Shape([1, "proposals", classes, 4])
    scores.value.shape = ir.Shape([1, "proposals", classes])
    return net.build_model(boxes, scores)


def make_centernet(names=("hm", "wh", "reg"), ending="logits", offsets_first=False, **options):
    net = DetectorBuilder(**options)
    builder, classes = net.ops, net.classes
    logits, *pair = (net.add_conv(4, width) for width in (classes, 2, 2))
    sizes, offsets = pair[::-1] if offsets_first else pair
    heat = builder.Sigmoid(logits)
    boxes = net.to_corners(
        net.flatten_levels([offsets], 2) + net.make_cells(4), net.flatten_levels([sizes], 2)
    )
    net.set_expected(boxes * 4.0, net.flatten_levels([heat], classes))
    peaks = heat * builder.Equal(
        builder.MaxPool(heat, kernel_shape=[3, 3], pads=[1] * 4), heat
    ).cast(FLOAT)
    if ending != "top-k":
        first = {"logits": logits, "sigmoid": heat, "peaks": peaks}[ending]
        return net.build_model(**dict(zip(names, (first, *pair), strict=True)))
    best, indices = builder.add_node("TopK", peaks.reshape(0, -1), [10], outputs=2)
    cell = builder.Expand(builder.Mod(indices, len(net.make_cells(4))).unsqueeze(2), [1, 1, 4])
    return net.build_model(
        net.concat_channels(builder.GatherElements(boxes, cell, axis=1), best.unsqueeze(2))
    )


def make_quantized(scale, boxes="distribution"):
    """A packed output that passes through 8 bits."""
    net = DetectorBuilder()
    corners, scores = getattr(net, f"add_{boxes}_boxes")(), net.add_scores()
    net.set_expected(corners, scores)
    rows, builder = net.swap_axes(net.concat_channels(net.to_center_size(corners), scores)), net.ops
    if np.ndim(scale):
        zero = np.zeros(len(scale), np.uint8)
        return net.build_model(
            builder.DequantizeLinear(builder.QuantizeLinear(rows, scale, zero), scale, zero)
        )
    return net.build_model(builder.DequantizeLinear(builder.QuantizeLinear(rows, scale), scale))


def make_opaque(*shapes, metadata=None, size=(640, 640)):
    """A model whose outputs come from a custom operator, which cannot be evaluated."""
    net = DetectorBuilder(size=size, batch=1)
    net.graph.opset_imports["vendor"] = 1
    outputs = net.ops.add_node("Network", net.image, outputs=len(shapes), domain="vendor")
    for output, shape in zip(outputs, shapes, strict=True):
        output.value.shape, output.value.dtype = ir.Shape(shape), FLOAT
    return net.build_model(*outputs, metadata=metadata)


def make_constant(*arrays, size=(64, 96)):
    net = DetectorBuilder(size=size, batch=1)
    return net.build_model(*(net.ops.Identity(array) for array in arrays))
