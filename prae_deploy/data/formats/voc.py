"""Pascal VOC: one XML file for each image."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ..dataset import Dataset, GroundTruth, Label, Sample
from ..documents import read_xml, wrap_parse_errors
from ..image_matching import normalize_name
from ..images import is_image, walk_files
from .fields import (
    assign_image_ids,
    check_distinct_images,
    locate_image,
    parse_finite,
    parse_flag,
    parse_size,
)


def read_voc(source: Path, files: Sequence[Path], images: Path) -> Dataset:
    classes: dict[str, int] = {}
    index = _ImageIndex(images)
    image_paths, ground_truths, sizes = [], [], []
    for path in files:
        root = read_xml(path)
        with wrap_parse_errors(path):
            if root.tag.rpartition("}")[2] != "annotation":
                raise ValueError(f"expected Pascal VOC's <annotation>, not <{root.tag}>")
            size = parse_size(
                _get_text(root, "size/{*}height", ""), _get_text(root, "size/{*}width", "")
            )
        labels = []
        for number, element in enumerate(root.findall("{*}object"), 1):
            with wrap_parse_errors(path, f"object {number}"):
                category = classes.setdefault(_get_text(element, "name"), len(classes))
                labels.append(_parse_label(element, category))

        with wrap_parse_errors(path):
            subdirectory = path.parent.relative_to(source) if source.is_dir() else Path()
            file_name = _get_text(root, "filename", path.stem)
            image_paths.append(index.find_image(subdirectory, normalize_name(path.stem), file_name))
        ground_truths.append(GroundTruth.from_labels(labels))
        sizes.append(size)

    with wrap_parse_errors(source):
        check_distinct_images(zip(files, image_paths, strict=True))
    # VOC has no class numbers; alphabetical order is the convention.
    names = tuple(sorted(classes))
    rank_by_name = {name: rank for rank, name in enumerate(names)}
    ranks = np.array([rank_by_name[name] for name in classes], np.int64)
    ids = assign_image_ids([path.stem for path in files], image_paths)
    samples = (
        Sample(id, image, objects.remap_classes(ranks), size)
        for id, image, objects, size in zip(ids, image_paths, ground_truths, sizes, strict=True)
    )
    return Dataset(
        source, tuple(samples), names, tuple(range(len(names))), is_class_order_assumed=True
    )


class _ImageIndex:
    """The images under a directory, by stem."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_stem: dict[str, set[Path]] = defaultdict(set)
        self._by_directory: dict[tuple[Path, str], set[Path]] = defaultdict(set)
        for image in filter(is_image, walk_files(root)):
            stem = normalize_name(image.stem)
            self._by_stem[stem].add(image)
            self._by_directory[image.parent, stem].add(image)
        self._directories = {directory for directory, _ in self._by_directory}

    def find_image(self, subdirectory: Path, stem: str, file_name: str) -> Path:
        """The image of the XML file `subdirectory/stem.xml`, whose <filename> is `file_name`.

        The stem takes precedence, because renaming both files leaves <filename> stale.
        """
        directory = self._root / subdirectory
        # Where the images have the same subdirectory, one of that name elsewhere is another image.
        is_mirrored = directory != self._root and directory in self._directories
        stated = locate_image(directory if is_mirrored else self._root, file_name)
        candidates = self._by_directory[directory, stem]
        if not candidates and not is_mirrored:
            candidates = self._by_stem[stem]
        if len(candidates) > 1 and stated not in candidates:
            first, second, *_ = sorted(candidates)
            raise ValueError(
                f"its image may be {first} or {second}; give both directories the same layout"
            )
        return next(iter(candidates)) if len(candidates) == 1 else stated


def _parse_label(element: Element, category: int) -> Label:
    corners = ("xmin", "ymin", "xmax", "ymax")
    box = parse_finite(_get_text(element, f"bndbox/{{*}}{corner}") for corner in corners)
    if box[2] < box[0] or box[3] < box[1]:
        raise ValueError(f"the box {box} ends before it starts")
    # Pixels count from 1, and both corners are inside the box. Some tools write 0 at the edge.
    box[:2] = (max(corner - 1, min(corner, 0)) for corner in box[:2])
    return Label(
        box, category, difficult=parse_flag("difficult", _get_text(element, "difficult", ""))
    )


def _get_text(element: Element, child: str, default: str | None = None) -> str:
    text = " ".join(element.findtext(f"{{*}}{child}", "").split()) or default
    if text is None:
        raise KeyError(child.replace("{*}", ""))
    return text
