"""Test cases for an engine: stored inputs, and what the CPU detects in them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..data.boxes import compute_iou
from ..data.files import PathLike
from ..data.images import Image, sample_images
from ..demo import scene
from ..errors import import_optional
from ..graph.attachment import AttachedHead
from ..graph.passes.engine_shapes import BatchProfile, get_dimensions, list_inputs
from ..graph.passes.prune import prune_to_outputs
from ..graph.passes.targets import find_custom_nodes, restore_custom_ops
from ..runtime.backends.onnxruntime import Session, open_session
from ..runtime.backends.protocol import Tensors
from ..runtime.detector import make_auxiliary_inputs
from ..spec import nodes
from ..spec.head import Field
from .engine_model import EngineModel
from .expectation import Expectation, Tolerance, read_detection_rows

log = logging.getLogger(__name__)

# The network may run in float16 or TF32, and is compared with float32.
NETWORK_TOLERANCE = Tolerance(score=0.03, box_pixels=1.0, box_fraction=0.02, mismatch_fraction=0.1)
# Both sides read the same head tensors, and compute in float32.
POSTPROCESSING_TOLERANCE = Tolerance(0.005, 0.25, 0.002, 0.0)

_SAMPLE_COUNT = 4
_PERTURBATION_COUNT = 4
_HEAD_NOISE = 1e-4
_PLANTED_OBJECT_COUNT = 24
_ANCHORS_PER_OBJECT = 4


@dataclass(frozen=True)
class SelfTestCase:
    inputs: Tensors
    """For one image. They are repeated to fill a batch."""
    expectation: Expectation | None = None
    """Without one, the case only shows that the engine runs, and its latency."""


@dataclass(frozen=True)
class SelfTest:
    model_case: SelfTestCase
    postprocessing: tuple[EngineModel, SelfTestCase] | None = None
    """If `model_case` has no expectation: the model from its head tensors on, and its case."""


def create_self_test(
    model: EngineModel, images: Sequence[PathLike] | None = None, fp16: bool = False
) -> SelfTest:
    """Run `model` on the CPU, and record what its engine must reproduce.

    Args:
        model: It is not modified.
        images: Images or directories. Of a few of them, the one with the most stable detections is
            used. If there is none, the post-processing is tested alone on synthetic head tensors.
        fp16: Whether the engine's head tensors will be float16.

    Raises:
        PraeError: ONNX Runtime is missing or cannot run the model, or no image can be read.
    """
    import_optional("onnxruntime", "the self-test, unless --no-self-test is given,")
    session = Session(model.lower_network("tensorrt"))
    if images:
        samples = sample_images(images, _SAMPLE_COUNT)
        cases = [_record_image(model, session, image) for _, image in samples]
        inputs, expectation = max(cases, key=lambda case: case[1].required_count)
        if expectation.required_count:
            return SelfTest(SelfTestCase(inputs, expectation))
        log.warning("The sampled images have no stable detection, so the network is not tested.")
    feeds = _make_feeds(session, scene(0)[0])
    inputs = _take_first_entry(feeds, model.batch.minimum)
    if model.metadata.spec.tiles:  # Its post-processing cannot be cut from the frame input.
        log.warning("The self-test of a tiled model compares detections only with --images.")
        return SelfTest(SelfTestCase(inputs))
    return SelfTest(SelfTestCase(inputs), _record_postprocessing(model, feeds, fp16))


def _make_feeds(session: Session, image: Image) -> Tensors:
    if session.metadata.outputs.pixels:
        image = np.asarray(cv2.resize(image, session.metadata.input_format.size[::-1]), np.uint8)
    return session.make_feeds([image], (), make_auxiliary_inputs(session.metadata, [image]))


def _take_first_entry(feeds: Tensors, batch: int) -> Tensors:
    """The threshold inputs have one value for the whole batch."""
    return {name: array[: max(len(array) // batch, 1)] for name, array in feeds.items()}


def _derive_expectation(
    model: EngineModel, outputs: Sequence[Tensors], tolerance: Tolerance
) -> Expectation:
    runs, settings = [read_detection_rows(x)[0] for x in outputs], model.metadata.settings
    return Expectation.from_runs(runs, tolerance, settings.score_threshold, settings.max_detections)


def _record_image(
    model: EngineModel, session: Session, image: Image
) -> tuple[Tensors, Expectation]:
    """The perturbation is noise of one gray level, which moves scores more than float16 does."""
    feeds, name = _make_feeds(session, image), model.metadata.input
    random, pixels = np.random.default_rng(0), feeds[name]
    gray_level = 1 / max(model.metadata.input_format.std)
    outputs = [session.run_feeds(feeds)]
    for _ in range(_PERTURBATION_COUNT):
        noisy = pixels + gray_level * random.integers(-1, 2, pixels.shape[1:], np.int8)
        noisy = noisy.clip(pixels.min(), pixels.max()).astype(pixels.dtype)
        outputs.append(session.run_feeds({**feeds, name: noisy}))
    expectation = _derive_expectation(model, outputs, NETWORK_TOLERANCE)
    return _take_first_entry(feeds, model.batch.minimum), expectation


def _record_postprocessing(
    model: EngineModel, feeds: Tensors, fp16: bool
) -> tuple[EngineModel, SelfTestCase]:
    network, batch = model.lower_network("tensorrt", fp16), model.batch.minimum
    restore_custom_ops(network)
    clusters = [node for node in find_custom_nodes(network) if node.op_type == nodes.CP_CLUSTER]
    heads = [AttachedHead.from_node(node) for node in clusters]
    values = list(dict.fromkeys(value for attached in heads for value in attached.tensors))
    arrays = dict(zip(values, _compute_values(network, values, feeds), strict=True))
    random, spec = np.random.default_rng(0), model.metadata.spec
    for attached, member in zip(heads, spec.members, strict=True):
        classes = spec.get_member_classes(member) or range(attached.head.num_classes)
        _plant_objects(attached, [arrays[x] for x in attached.tensors], classes, random)
    head_feeds = {f"head_{index}": array for index, array in enumerate(arrays.values())}
    new_inputs = dict(zip(head_feeds, values, strict=True))
    feeds = _cut_network(network, new_inputs, {**feeds, **head_feeds}, batch)

    metadata = model.metadata
    if metadata.input not in feeds:
        outputs = replace(metadata.outputs, pixels=None, frame_size=None)
        metadata = replace(metadata, outputs=outputs)
    postprocessing = EngineModel(network, metadata, BatchProfile(batch, batch, batch))
    session = open_session(postprocessing.lower_network("tensorrt"))
    names, runs = [value.name for value in session.get_outputs()], []
    for noise in 0, *[_HEAD_NOISE] * _PERTURBATION_COUNT:
        noisy = {
            name: (array * random.uniform(1 - noise, 1 + noise, array.shape)).astype(array.dtype)
            for name, array in head_feeds.items()
        }
        runs.append(dict(zip(names, session.run(None, {**feeds, **noisy}), strict=True)))
    expectation = _derive_expectation(model, runs, POSTPROCESSING_TOLERANCE)
    return postprocessing, SelfTestCase(_take_first_entry(feeds, batch), expectation)


def _compute_values(
    network: ir.Model, values: Sequence[ir.Value], feeds: Tensors
) -> list[NDArray[np.floating]]:
    copy = network.clone()
    by_name = ir.convenience.create_value_mapping(copy.graph)
    prune_to_outputs(copy, [by_name[value.name or ""] for value in values])
    return open_session(copy).run(None, feeds)


def _plant_objects(
    attached: AttachedHead,
    arrays: Sequence[NDArray[np.floating]],
    classes: Sequence[int],
    random: np.random.Generator,
) -> None:
    """Raise the scores of groups of anchors whose boxes overlap. Mutates `arrays`."""
    head = attached.head

    def get_channel(field: Field, offset: int = 0) -> NDArray[np.floating]:
        """A [batch, anchors] view."""
        array, channel = arrays[field.tensor], field.channel + offset
        if head.channels_last[field.tensor]:
            return array.reshape(len(array), -1, array.shape[-1])[:, :, channel]
        return array.reshape(*array.shape[:2], -1)[:, channel]

    def draw_score(minimum: float) -> float:
        score = random.uniform(minimum, 0.999)
        return math.log(score / (1 - score)) if head.logits else score

    cells = [(x, cell) for x in head.levels for cell in range(get_channel(x.scores).shape[1])]
    decoded = attached.decode_arrays(arrays)[0]
    for class_index in random.choice(classes, _PLANTED_OBJECT_COUNT):
        boxes = decoded[:, class_index] if head.per_class_boxes else decoded
        overlaps = compute_iou(boxes[random.integers(len(boxes)), None], boxes)[0]
        for anchor in np.argsort(-overlaps, kind="stable")[:_ANCHORS_PER_OBJECT]:
            level, cell = cells[anchor]
            get_channel(level.scores, class_index)[:, cell] = draw_score(0.5)
            if head.has_objectness:
                get_channel(level.objectness)[:, cell] = draw_score(0.9)


def _cut_network(
    network: ir.Model, new_inputs: dict[str, ir.Value], feeds: Tensors, batch: int
) -> Tensors:
    """Replace values by inputs, and keep only what computes the detections. Mutates `network`.

    Returns:
        Those of `feeds` that `network` still takes. They set its input shapes.
    """
    graph = network.graph
    for name, value in new_inputs.items():
        dtype = ir.DataType.from_numpy(feeds[name].dtype)
        graph.inputs.append(ir.Value(name=name, type=ir.TensorType(dtype)))
        value.replace_all_uses_with(graph.inputs[-1])
    compared = nodes.PACKED, nodes.COUNT, *nodes.DETECTIONS, nodes.ORIENTED_BOXES
    prune_to_outputs(network, [value for value in graph.outputs if value.name in compared])
    for value in graph.outputs:
        value.shape = ir.Shape([batch, *get_dimensions(value)[1:]])
    for value in list_inputs(network):
        value.shape = ir.Shape(feeds[value.name or ""].shape)
        if not value.uses():
            graph.inputs.remove(value)
    input_names = {value.name for value in list_inputs(network)}
    return {name: array for name, array in feeds.items() if name in input_names}
