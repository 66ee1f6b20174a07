"""Train the demo detector on generated scenes, and export it as YOLOv5 exports its models.

python -m export.train_demo prae_deploy/demo/detector.onnx
"""

import io
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
import typer
from rich.progress import track
from torch import Tensor

from prae_deploy.data.files import FileType, check_output, write_atomic
from prae_deploy.demo import NAMES, scene
from prae_deploy.spec.metadata import PAD_VALUE

from .demo_network import STRIDES, Network, compute_level_loss

IMAGE_SIZE = 320
# The network sees a 640 × 480 scene at half size. Smaller scenes at that scale train faster.
TRAINING_SIZE = 192
# Lower seeds are reserved for tests and the demo, which need held-out scenes.
FIRST_SEED = 1_000_000
BATCH_SIZE = 16


def make_example(seed: int) -> tuple[Tensor, Tensor]:
    """Return a letterboxed scene, and its label rows of class, x1, y1, x2, y2."""
    padding = (0, 0, 8, 24)[seed % 4]
    image, boxes, classes = scene(seed, (2 * (TRAINING_SIZE - 2 * padding), 2 * TRAINING_SIZE))
    halved = cv2.resize(image, None, fx=0.5, fy=0.5)
    image = np.pad(halved, [(padding, padding), (0, 0), (0, 0)], constant_values=PAD_VALUE)
    labels = np.column_stack([classes, boxes / 2 + (0, padding, 0, padding)])
    return torch.from_numpy(image), torch.from_numpy(labels).float()


def sample_batch(examples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return augmented images [B,3,H,W], and label rows of image index, class and xyxy box."""
    batch = [examples[index] for index in torch.randint(len(examples), [BATCH_SIZE])]
    images = torch.stack([image for image, _ in batch])
    labels = [
        torch.nn.functional.pad(rows, (1, 0), value=index) for index, (_, rows) in enumerate(batch)
    ]
    boxes = torch.cat(labels)
    if torch.rand(()) < 0.5:
        images = images.flip(2)
        boxes[:, [2, 4]] = TRAINING_SIZE - boxes[:, [4, 2]]
    # Colour is independent of class, so permuting the channels is a valid augmentation.
    return images[..., torch.randperm(3)].permute(0, 3, 1, 2) / 255, boxes


def train_network(scenes: int, steps: int) -> Network:
    """Train on `scenes` generated images for `steps` batches, and return it in eval mode."""
    torch.manual_seed(0)
    examples = [make_example(FIRST_SEED + index) for index in track(range(scenes), "Drawing")]
    network = Network(len(NAMES)).to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.03)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, steps, pct_start=0.1)
    for _ in track(range(steps), "Training"):
        images, labels = sample_batch(examples)
        losses = [
            compute_level_loss(logits, index, labels)
            for index, logits in enumerate(network(images))
        ]
        optimiser.zero_grad()
        torch.stack(losses).sum().backward()
        optimiser.step()
        schedule.step()
    return network.to(memory_format=torch.contiguous_format).eval()


def to_onnx(network: Network) -> onnx.ModelProto:
    """Export `network` with dynamic batch and image size, and YOLOv5's metadata."""
    exported = io.BytesIO()
    torch.onnx.export(
        network,
        (torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE),),
        exported,
        dynamo=False,
        opset_version=12,
        input_names=["images"],
        output_names=["output0"],
        dynamic_axes={
            "images": {0: "batch", 2: "height", 3: "width"},
            "output0": {0: "batch", 1: "anchors"},
        },
    )
    model = onnx.load_from_string(exported.getvalue())
    metadata = {"stride": max(STRIDES), "imgsz": [IMAGE_SIZE] * 2, "names": dict(enumerate(NAMES))}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model


def main(output: Path, scenes: int = 4000, steps: int = 6000) -> None:
    """Train the demo detector and write it to OUTPUT."""
    file_type = FileType("the demo detector", rb"'triangle', 3: 'star'")  # From its class names.
    check_output(output, file_type)
    write_atomic(output, file_type, to_onnx(train_network(scenes, steps)).SerializeToString())


if __name__ == "__main__":
    typer.run(main)
