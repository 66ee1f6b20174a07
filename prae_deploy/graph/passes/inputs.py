"""Adding the optional inputs of a fused model."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ...errors import PraeError
from ...spec.nodes import IOU_THRESHOLD_INPUT, SCORE_THRESHOLD_INPUT
from ...spec.settings import Settings
from ..builder import FLOAT, Dimension, GraphBuilder, Tensor


class ThresholdInputs(NamedTuple):
    """Each is float32 [1]."""

    score: Tensor
    iou: Tensor


def add_input(
    builder: GraphBuilder, name: str, dtype: ir.DataType, shape: list[Dimension]
) -> Tensor:
    """Append a graph input. Mutates the graph of `builder`.

    Raises:
        PraeError: The graph already has a value named `name`.
    """
    if name in ir.convenience.create_value_mapping(builder.graph):
        raise PraeError(f"cannot add the input {name}: the model already has such a value")
    return builder.add_input(name, dtype, shape)


def add_threshold_inputs(builder: GraphBuilder) -> ThresholdInputs:
    """Append the score and IoU threshold inputs. Mutates the graph of `builder`."""
    score, iou = (
        add_input(builder, name, FLOAT, [1])
        for name in (SCORE_THRESHOLD_INPUT, IOU_THRESHOLD_INPUT)
    )
    return ThresholdInputs(score, iou)


def merge_runtime_threshold(
    settings: Settings, per_class: NDArray[np.float32], runtime_threshold: Tensor
) -> Tensor:
    """Apply a run-time threshold to the classes that have no override in `settings`.

    Args:
        settings: Gives the overrides, and the classes that are filtered out.
        per_class: [..., C]: the static thresholds.
        runtime_threshold: [..., 1].

    Returns:
        The thresholds, [..., C].
    """
    classes = np.arange(per_class.shape[-1])
    has_override = np.isin(classes, list(dict(settings.class_thresholds)))
    if settings.classes is not None:
        has_override |= ~np.isin(classes, settings.classes)
    return runtime_threshold.builder.Where(has_override, per_class, runtime_threshold)
