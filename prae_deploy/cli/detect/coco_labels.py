"""The annotations that supply the image and category ids of `detect --coco`."""

from pathlib import Path

from ...data.dataset import Dataset
from ...data.formats import read_dataset
from ...errors import PraeError
from ...evaluation.class_order import align_to_model
from ...runtime.detector import Detector
from .sources import Sources


def read_source_labels(annotations: Path, sources: Sources, detector: Detector) -> Dataset:
    """Return the samples of `annotations` among `sources`, in the class indices of `detector`.

    Raises:
        PraeError: `annotations` is invalid, or a label file could belong to two images.
    """
    root = sources.roots[0]
    image_directory = root if annotations.is_dir() and root.is_dir() else None
    dataset = read_dataset(annotations, image_directory, detector.card.keypoint_shape)
    dataset = dataset.select_images(sources.images)
    stems = {sample.path.stem for sample in dataset.samples}
    for path in sources.images:
        if image_directory and path.stem in stems and not path.is_relative_to(image_directory):
            raise PraeError(
                f"the labels of {path.stem} in {annotations} match both {path} and an image in "
                f"{image_directory}; give one directory of images with the layout of the labels"
            )
    return align_to_model(
        dataset, detector.card, lambda image: next(detector.iter_detections(image))[0]
    )
