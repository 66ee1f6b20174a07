"""Running a network once for an image, so that its heads can be post-processed in several ways."""

from dataclasses import asdict, dataclass, replace

import onnx
import onnx_ir as ir

from ..data.dataset import Dataset
from ..data.detections import Detections
from ..data.files import PathLike, is_engine
from ..data.images import Image
from ..graph import io
from ..graph.passes.sparse import expose_dense_heads
from ..head_analysis.input_shape import resolve_rect
from ..head_analysis.loader import LoadedModel, open_model
from ..runtime.detector import Detector
from ..runtime.pipeline import NetworkOutputs
from ..runtime.results import find_output_limits, parse_detections
from ..runtime.tiles import ViewRunner
from ..spec.postprocess import PostprocessSpec
from ..spec.settings import Options
from .class_order import align_to_model


@dataclass(frozen=True)
class ImageResult:
    """A model's result for one image, as `Detector` returns it."""

    detections: Detections
    """In the image's pixels."""
    limits: list[str]
    """The options that truncated `detections`."""
    network: NetworkOutputs | None
    """None for an engine, whose heads cannot be read."""
    is_rerun: bool = False
    """Whether a fused model's own outputs were truncated, and replaced."""


class ModelRunner:
    """Runs an unfused model, a fused model or an engine.

    Args:
        source: A file, or a loaded model, whose network `rect` may mutate.
        options: The runtime options and, for an unfused model, the head and clustering options.

    Raises:
        PraeError: `source` cannot be opened, or `options` contradict its stored settings.
    """

    def __init__(self, source: PathLike | LoadedModel, options: Options = Options()) -> None:
        self.model: LoadedModel | None = None
        self._view_runner: ViewRunner | None = None
        if not isinstance(source, LoadedModel) and is_engine(source):
            self._detector = Detector(source, **asdict(options.runtime))
            options.reject_model_options(self._detector.card.settings)
        else:
            model = source if isinstance(source, LoadedModel) else open_model(source, options)
            if model.analysis:
                spec = PostprocessSpec.from_options(
                    options, model.metadata.spec.members, model.metadata.names
                )
                model = replace(model, metadata=replace(resolve_rect(model, options), spec=spec))
            self.model = model
            self._detector = Detector(
                _expose_heads(model), **asdict(options.runtime), card=model.metadata
            )
            if model.metadata.spec.tiles:
                self._view_runner = ViewRunner(model, options.runtime)
        self.metadata = self._detector.card

    def align_dataset(self, dataset: Dataset) -> Dataset:
        """Map the labels to this model's class indices, and drop the classes that it filters out.

        Raises:
            PraeError: The classes do not match; see `align_to_model`.
        """
        dataset = align_to_model(
            dataset, self.metadata, lambda image: self.detect_image(image).detections
        )
        notes = (*dataset.notes, *(self.model.notes if self.model else ()))
        return replace(dataset.filter_classes(self.metadata.spec.selected_classes), notes=notes)

    def run_network(self, image: Image) -> NetworkOutputs:
        """Return the head tensors of an ONNX model for `image`."""
        assert self.model, "an engine has no readable head"
        if self._view_runner:
            return self._view_runner.run_views(image, self.metadata.spec.widen_selection())
        ((_, tensors, transform),) = self._detector.iter_raw_outputs([image])
        return NetworkOutputs(self.model, tensors, transform)

    def detect_image(self, image: Image) -> ImageResult:
        """Return a fused model's outputs, or what an unfused model's would be."""
        spec = self.metadata.spec.scale_limits(image.shape)
        ((_, tensors, transform),) = self._detector.iter_raw_outputs([image])
        network = NetworkOutputs(self.model, tensors, transform) if self.model else None
        network = self.run_network(image) if self._view_runner else network
        if network is None or (self.model and self.model.fused):
            detections = parse_detections(tensors, transform, self.metadata)
            limits = find_output_limits(detections, tensors, spec)
            if network is None or not spec.raise_limits(limits):
                return ImageResult(detections, limits, network)
        detections, limits = network.postprocess_untruncated(spec)
        is_rerun = network.model.fused is not None
        return ImageResult(network.map_to_image(detections), limits, network, is_rerun)


def _expose_heads(model: LoadedModel) -> onnx.ModelProto:
    """The network. For a fused model, the file's own outputs and its dense head beside them."""
    if not model.fused:
        return ir.to_proto(model.network)
    if model.metadata.spec.tiles:  # Its head is inside a loop.
        return model.fused
    expose_dense_heads(fused := io.load_model(model.fused))
    proto = ir.to_proto(fused)
    existing = {value.name for value in proto.graph.output}
    for name in dict.fromkeys(value.name for value in model.network.graph.outputs):
        if name not in existing:
            proto.graph.output.add(name=name)
    return proto
