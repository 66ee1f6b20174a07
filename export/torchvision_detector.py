"""Exports a torchvision detector up to its boxes and scores, which is what `append` needs.

python -m export.torchvision_detector retinanet_resnet50_fpn_v2 -o retinanet.onnx
"""

import io
import warnings
from pathlib import Path
from typing import Annotated, Any

import onnx
import torch
import typer
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList

from export.recipe import run_main
from prae_deploy import PraeError
from prae_deploy.data.files import ANY_FILE, check_output, write_atomic


class BeforeNms(torch.nn.Module):
    """The detector's normalization, head, anchors and box coder, for one image scaled 0 to 1."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        detector = self.detector
        batch = ImageList(detector.transform.normalize(images), [tuple(images.shape[2:])])
        features = detector.backbone(batch.tensors)
        if isinstance(detector, detection.FasterRCNN):
            heads, (proposals, _) = detector.roi_heads, detector.rpn(batch, features)
            pooled = heads.box_roi_pool(features, proposals, batch.image_sizes)
            logits, deltas = heads.box_predictor(heads.box_head(pooled))
            boxes = heads.box_coder.decode(deltas, proposals)
            return boxes.reshape(1, -1, int(logits.shape[1]), 4), logits.softmax(-1)[None]
        levels = list(features.values())
        head, (anchors,) = detector.head(levels), detector.anchor_generator(batch, levels)
        deltas, logits = head["bbox_regression"][0], head["cls_logits"]
        if isinstance(detector, detection.FCOS):
            scores = (logits.sigmoid() * head["bbox_ctrness"].sigmoid()).sqrt()
            return detector.box_coder.decode(deltas, anchors)[None], scores
        boxes = detector.box_coder.decode_single(deltas, anchors)[None]
        is_ssd = isinstance(detector, detection.ssd.SSD)
        return boxes, logits.softmax(-1) if is_ssd else logits.sigmoid()


def export_detector(detector: Any, size: tuple[int, int]) -> onnx.ModelProto:
    """Export a torchvision `detector` without its NMS, for inputs of `size` (height, width)."""
    network, image, file = BeforeNms(detector).eval(), torch.rand(1, 3, *size), io.BytesIO()
    is_two_stage = isinstance(detector, detection.FasterRCNN)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # torchvision's ONNX forms of NMS and RoIAlign are for the TorchScript exporter.
        torch.onnx.export(
            network,
            (image,),
            file,
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_axes={"boxes": {1: "anchors"}, "scores": {1: "anchors"}}
            if is_two_stage
            else None,
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def get_append_options(detector: Any) -> dict[str, object]:
    """Return the keywords that `append` needs for the export of `detector`."""
    is_ssd = isinstance(detector, detection.ssd.SSD)
    options: dict[str, object] = {
        "head": "xyxy",
        "std": 255,
        "resize": "stretch" if is_ssd else "corner",
    }
    has_softmax = is_ssd or isinstance(detector, detection.FasterRCNN)
    return options | ({"background": "first"} if has_softmax else {})


def main(
    name: Annotated[str, typer.Argument(help="Such as fcos_resnet50_fpn or ssd300_vgg16.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new ONNX file.")],
    weights: Annotated[Path | None, typer.Option(help="A state dict. [default: COCO]")] = None,
    num_classes: Annotated[int, typer.Option(help="Of --weights, including background.")] = 91,
    size: Annotated[tuple[int, int], typer.Option(help="Height and width; ignored for an SSD.")] = (
        800,
        800,
    ),
) -> None:
    """Export the torchvision detector NAME up to its boxes and scores."""
    if name not in (model_names := models.list_models(detection, exclude=["mask*", "keypoint*"])):
        raise PraeError(f"NAME must be one of {', '.join(model_names)}, not {name!r}")
    if check_output(output, ANY_FILE).is_file():
        raise PraeError(f"{output} already exists; remove it or choose another name")
    if weights:
        state = torch.load(weights, "cpu")
        detector = models.get_model(name, weights_backbone=None, num_classes=num_classes)
        try:
            detector.load_state_dict(state)
        except RuntimeError as error:
            raise PraeError(
                f"{weights} does not match {name} with {num_classes} classes; "
                "check --num-classes, or build your model in "
                "Python and pass it to `export_detector`"
            ) from error
    else:
        detector = models.get_model(name, weights="DEFAULT")
    fixed_size = detector.transform.fixed_size
    write_atomic(
        output,
        ANY_FILE,
        export_detector(detector, fixed_size[::-1] if fixed_size else size).SerializeToString(),
    )
    flags = " ".join(f"--{flag} {value}" for flag, value in get_append_options(detector).items())
    typer.echo(f"Next: prae-deploy append {output} -o fused.onnx {flags}")


if __name__ == "__main__":
    run_main(main)
