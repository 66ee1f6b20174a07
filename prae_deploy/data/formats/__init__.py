"""One reader for each format of labels, and COCO's format for results."""

from pathlib import Path

from ...errors import PraeError
from ..classes import YAML_SUFFIXES
from ..dataset import Dataset
from ..files import PathLike
from .coco import read_coco
from .voc import read_voc
from .yolo import find_subdirectory, list_files, read_data_yaml, read_label_directory

__all__ = ["read_dataset"]


def read_dataset(
    annotations: PathLike,
    images: PathLike | None = None,
    keypoint_shape: tuple[int, int] | None = None,
    split: str | None = None,
) -> Dataset:
    """Read a COCO file, a YOLO data.yaml, or a directory of YOLO text or Pascal VOC XML files.

    Args:
        annotations: The label file or directory.
        images: The image directory; by default, it is derived from `annotations`.
        keypoint_shape: The keypoint count, and the number of values of each, of the model. It
            distinguishes YOLO's pose labels from its polygons.
        split: The split of a data.yaml; by default, `val`.

    Returns:
        The labelled images, none of which has been opened.

    Raises:
        PraeError: The labels are missing, malformed, ambiguous or empty.
    """
    path, image_directory = Path(annotations), None if images is None else Path(images)
    if not path.exists():
        raise PraeError(f"the annotations {path} do not exist")
    if image_directory is not None and not image_directory.is_dir():
        raise PraeError(f"the images {image_directory} are not a directory")

    suffix = path.suffix.lower()
    if split is not None and (suffix not in YAML_SUFFIXES or image_directory):
        raise PraeError("split chooses the images of a data.yaml; give one, and no --images")
    if path.is_dir():
        dataset = _read_directory(path, image_directory, keypoint_shape)
    elif suffix == ".json":
        dataset = read_coco(path, image_directory or path.parent)
    elif suffix == ".xml":
        dataset = read_voc(path, [path], image_directory or path.parent)
    elif suffix in YAML_SUFFIXES:
        dataset = read_data_yaml(path, image_directory, keypoint_shape, split or "val")
    else:
        raise PraeError(
            f"cannot determine the format of {path}; give a COCO .json, a YOLO data.yaml, "
            "or a directory of YOLO .txt or Pascal VOC .xml files"
        )
    if not any(len(sample.ground_truth) for sample in dataset.samples):
        raise PraeError(f"{path} has no labelled objects")
    return dataset


def _read_directory(
    path: Path, images: Path | None, keypoint_shape: tuple[int, int] | None
) -> Dataset:
    if (labels := find_subdirectory(path, "labels")) and (
        sibling_images := find_subdirectory(path, "images")
    ):
        path, images = labels, images or sibling_images
    files = list_files(path)
    xml_files = [file for file in files if file.suffix.lower() == ".xml"]
    if not xml_files:
        return read_label_directory(path, images or path, keypoint_shape)
    directories, stems = (
        {file.parent for file in xml_files},
        {file.stem for file in xml_files} | {"classes"},
    )
    text_files = [
        file for file in files if file.suffix.lower() == ".txt" and file.parent in directories
    ]
    # One or two unpaired text files may be notes; more are YOLO labels.
    if len(unpaired := [file for file in text_files if file.stem not in stems]) > 2:
        raise PraeError(
            f"{path} mixes VOC labels such as {xml_files[0].name} with YOLO labels such as "
            f"{unpaired[0].name}; keep one format in it"
        )
    return read_voc(path, xml_files, images or path)
