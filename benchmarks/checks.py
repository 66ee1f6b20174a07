"""Comparisons with other implementations, which each section makes before it times a method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch

from benchmarks.node_graphs import make_cluster_runner, unpad_detections
from benchmarks.workloads import Workload
from prae_deploy import Detections, Detector, PraeError
from prae_deploy.benchmark.agreement import check_agreement
from prae_deploy.benchmark.torch_nms import TorchPipeline, copy_to_host
from prae_deploy.data.images import Image
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.runtime.backends.onnxruntime import Session
from prae_deploy.spec.letterbox import LetterboxTransform
from prae_deploy.spec.settings import HeadHints, Options, RuntimeOptions, Settings

_SCORE_TOLERANCE = 1e-4
_CHECKED_IMAGE_COUNT = 3
# Above `deploy`'s threshold, since in-graph resizing can move a borderline score below that.
_BASELINE_THRESHOLD = 0.35


def check_mutual_agreement(
    method_names: str, expected: Sequence[Detections], actual: Sequence[Detections]
) -> None:
    """Run `check_agreement` in both directions."""
    check_agreement(method_names, expected, actual)
    check_agreement(method_names, actual, expected)


def check_equivalence(
    method_names: str, expected: Sequence[Detections], actual: Sequence[Detections]
) -> None:
    """Compare two implementations of one algorithm, image by image.

    Raises:
        PraeError: The detection counts, any score, or the top boxes differ.
    """
    for index, (first, second) in enumerate(zip(expected, actual, strict=True)):
        if len(first) != len(second):
            difference = f"{len(first)} and {len(second)} detections"
        elif not (error := np.abs(first.scores - second.scores).max(initial=0)) <= _SCORE_TOLERANCE:
            difference = f"score difference {error:.3g}, tolerance {_SCORE_TOLERANCE:g}"
        else:
            continue
        raise PraeError(f"{method_names} disagree in image {index}: {difference}")
    check_mutual_agreement(method_names, expected, actual)


def check_against_decomposition(workload: Workload, preset: str, actual: Detections) -> None:
    """Run `check_equivalence` on the first image of `workload`, whose C++ result is `actual`."""
    tensors = [tensor[:1] for tensor in workload.samples[0].tensors]
    expected = unpad_detections(make_cluster_runner(workload.head, tensors, preset, "any")(tensors))
    check_equivalence(f"the decomposition and postprocess on {workload.name}", expected, [actual])


def check_against_torchvision(
    unfused_path: Path, fused_models: Mapping[str, onnx.ModelProto], images: Sequence[Image]
) -> None:
    """Require that each fused model finds the top detections of torchvision's NMS.

    Args:
        unfused_path: The model that `fused_models` were made from. It runs with its own decoding.
        fused_models: The models to check, by name.
        images: The first few are used.

    Raises:
        PraeError: A model fails `check_agreement`.
    """
    model = open_model(unfused_path, Options(hints=HeadHints(fuse_head=False)))
    session = Session(ir.to_proto(model.network), RuntimeOptions(threads=1), model.metadata)
    pipeline = TorchPipeline(model.head, Settings.from_preset("deploy"))
    images, expected = list(images[:_CHECKED_IMAGE_COUNT]), []
    for image in images:
        tensors = [*map(torch.from_numpy, session.run_images([image]).values())]
        detections = copy_to_host(pipeline(tensors))[0]
        transform = LetterboxTransform.from_preprocessing(image.shape, model.metadata.preprocessing)
        detections = replace(detections, boxes=transform.map_boxes_to_image(detections.boxes))
        expected.append(detections[detections.scores > _BASELINE_THRESHOLD])
    for name, fused in fused_models.items():
        check_agreement(f"torchvision and {name}", expected, Detector(fused, threads=1)(images))
