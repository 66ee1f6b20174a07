"""The demo detector: a small feature pyramid under a YOLOv5-style head, and its loss."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert, complete_box_iou_loss

STRIDES = (8, 16, 32)
# Width and height in pixels, three for each level.
ANCHORS = (
    ((16, 17), (24, 22), (30, 33)),
    ((40, 37), (46, 51), (60, 56)),
    ((70, 76), (88, 82), (104, 106)),
)
# A box is assigned to the anchors whose sides are within this factor of its own.
MAX_ANCHOR_RATIO = 1.5


def make_conv_block(
    input_channels: int, output_channels: int, kernel: int = 3, stride: int = 1
) -> nn.Module:
    """Return a convolution with same padding, batch normalization and SiLU."""
    convolution = nn.Conv2d(
        input_channels, output_channels, kernel, stride, kernel // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.SiLU())


class Network(nn.Module):
    """Outputs each level's logits [B, 3, H, W, 5 + C] in training, else [B, anchors, 5 + C]."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.channels = 5 + num_classes
        stem = [make_conv_block(3, 16, stride=2), make_conv_block(16, 16, stride=2)]
        self.stages = nn.ModuleList(
            [
                nn.Sequential(*stem, make_conv_block(16, 32, stride=2), make_conv_block(32, 32)),
                nn.Sequential(make_conv_block(32, 48, stride=2), make_conv_block(48, 48)),
                nn.Sequential(make_conv_block(48, 48, stride=2)),
            ]
        )
        self.laterals = nn.ModuleList(
            make_conv_block(width, 32, kernel=1) for width in (32, 48, 48)
        )
        self.mixers = nn.ModuleList(make_conv_block(32, 32) for _ in STRIDES)
        self.heads = nn.ModuleList(nn.Conv2d(32, 3 * self.channels, 1) for _ in STRIDES)
        for head in self.heads:
            head.bias.data.view(3, -1)[:, 4] = -4  # Most cells are empty.
            head.bias.data.view(3, -1)[:, 5:] = -math.log(num_classes - 1)

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1]))
        levels: list[Tensor] = []
        upper_level = None
        for index in reversed(range(len(STRIDES))):
            mixed = self.laterals[index](features[index + 1])
            if upper_level is not None:
                mixed = mixed + functional.interpolate(upper_level, scale_factor=2.0)
            upper_level = self.mixers[index](mixed)
            batch, _, height, width = upper_level.shape
            logits = self.heads[index](upper_level).reshape(batch, 3, self.channels, height, width)
            levels.insert(0, logits.permute(0, 1, 3, 4, 2))
        if self.training:
            return levels
        rows = [decode_level(logits, level) for level, logits in enumerate(levels)]
        return torch.cat(
            [level.reshape(level.shape[0], -1, self.channels) for level in rows], dim=1
        )


def decode_level(logits: Tensor, level: int) -> Tensor:
    """Decode `logits` to pixel cx, cy, w, h, objectness and class scores, as YOLOv5 does."""
    _, _, height, width, channels = logits.shape
    rows, columns = torch.meshgrid(
        torch.arange(height, dtype=torch.float32),
        torch.arange(width, dtype=torch.float32),
        indexing="ij",
    )
    cells = torch.stack([columns, rows], dim=2).expand(1, 3, height, width, 2) - 0.5
    anchors = torch.tensor(ANCHORS[level], dtype=torch.float32).view(1, 3, 1, 1, 2)
    centres, sizes, scores = logits.sigmoid().split([2, 2, int(channels) - 4], dim=4)
    centres = (centres * 2 + cells) * float(STRIDES[level])
    sizes = (sizes * 2) ** 2 * anchors.expand(1, 3, height, width, 2)
    return torch.cat([centres, sizes, scores], dim=4)


def compute_level_loss(logits: Tensor, level: int, labels: Tensor) -> Tensor:
    """Return the sum of the box, objectness and class losses, divided by the label count.

    Args:
        logits: The level's output, [B, 3, H, W, 5 + C].
        level: The index into `STRIDES` and `ANCHORS`.
        labels: Rows of image index, class, x1, y1, x2, y2.
    """
    boxes = box_convert(labels[:, 2:], "xyxy", "cxcywh")
    ratios = boxes[:, None, 2:] / torch.tensor(ANCHORS[level])
    label, anchor = torch.nonzero(ratios.log().abs().amax(2) < math.log(MAX_ANCHOR_RATIO)).T

    # Assign the four cells nearest to each centre, so that an object has many candidates.
    corner = (boxes[label, :2] / STRIDES[level] - 0.5).floor().long()
    cells = (corner + torch.tensor([[[0, 0]], [[0, 1]], [[1, 0]], [[1, 1]]])).view(-1, 2)
    column, row = cells.clamp(0, logits.shape[2] - 1).T
    labels = labels[label.repeat(4)]
    assigned = labels[:, 0].long(), anchor.repeat(4), row, column

    predicted_boxes = box_convert(decode_level(logits, level)[assigned][:, :4], "cxcywh", "xyxy")
    box_losses = complete_box_iou_loss(predicted_boxes, labels[:, 2:])
    objectness = torch.zeros(logits.shape[:4])
    # Cubed, so that a poorly localized box scores below the default threshold.
    objectness[assigned] = (1 - box_losses.detach()).clamp(min=0) ** 3
    classes = functional.one_hot(labels[:, 1].long(), logits.shape[4] - 5).float()
    entropy = functional.binary_cross_entropy_with_logits
    total = (
        3 * box_losses.sum()
        + entropy(logits[..., 4], objectness, reduction="sum")
        + entropy(logits[assigned][:, 5:], classes, reduction="sum")
    )
    return total / len(boxes)
