"""Finding and reading images."""

import logging
import os
import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..errors import PraeError
from .files import DRAWN_IMAGE, DRAWN_IMAGE_MARKER, PathLike, write_atomic

log = logging.getLogger(__name__)

Image = NDArray[np.uint8]
"""[height, width, 3], in BGR order."""

# Also those that OpenCV cannot read, so that they are reported instead of skipped.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".pjpeg", ".mpo", ".png", ".apng", ".gif", ".webp"),
    *(".bmp", ".dib", ".tif", ".tiff", ".jp2", ".j2k", ".avif", ".pbm", ".pgm", ".ppm", ".pnm"),
    *(".heic", ".heif", ".hif", ".jxl", ".exr", ".tga", ".psd", ".dcm"),
    *(".dng", ".arw", ".cr2", ".cr3", ".nef", ".orf", ".raf", ".rw2"),
}
# The ISOBMFF boxes that rotate or mirror an AVIF image. OpenCV ignores them.
_TRANSFORMED_AVIF = re.compile(rb"(?s)....ftypavi(?:(?!mdat).)*?\0\0\0\x09(?:irot[\1-\3]|imir)")


def walk_files(directory: Path, _ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the non-hidden files recursively, sorted by name, following symbolic links.

    A directory that cannot be listed is yielded as if it were a file, so that reading it fails.
    """
    if (resolved := directory.resolve()) in _ancestors:
        return
    try:
        entries = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except OSError:
        yield directory
        return
    for path in entries:
        yield from walk_files(path, _ancestors | {resolved}) if os.path.isdir(path) else [path]  # noqa: PTH112


def is_image(path: Path) -> bool:
    """By suffix, or else by content. An inaccessible path counts, so that it is reported."""
    if path.suffix.lower() in SUFFIXES or not os.path.isfile(path):  # noqa: PTH113
        return not (os.access(path, os.F_OK) and (path.is_fifo() or path.is_socket()))
    return os.access(path, os.R_OK) and cv2.haveImageReader(os.fsencode(path))  # type: ignore[arg-type]


def find_images(paths: Iterable[PathLike]) -> list[Path]:
    """The files among `paths`, and the images under its directories.

    Raises:
        PraeError: A path does not exist, or a directory has no images.
    """
    image_paths = []
    for path in map(Path, paths):
        if not path.exists():
            raise PraeError(f"{path} does not exist")
        files = list(filter(is_image, walk_files(path))) if path.is_dir() else [path]
        if not files:
            raise PraeError(f"the directory {path} has no images")
        image_paths += files
    return image_paths


def read_image(path: PathLike) -> Image:
    """Decode a file to 8-bit BGR, with its EXIF orientation. An animation gives its first frame.

    Raises:
        PraeError: The file cannot be read or decoded, or is a rotated AVIF image.
    """
    try:
        content = Path(path).read_bytes()
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    except OSError as error:
        raise PraeError(f"cannot read {path}: {error.strerror}") from error
    except cv2.error:  # Empty, or past OpenCV's limit of 2³⁰ pixels.
        image = None
    if image is None:
        raise PraeError(
            f"cannot read {path}: it is damaged, too large or not an image that OpenCV reads"
        )
    if _TRANSFORMED_AVIF.match(content):
        raise PraeError(
            f"cannot read {path}: OpenCV ignores the rotation of an AVIF image; convert it"
        )
    return np.asarray(image, np.uint8)


def sample_images(paths: Iterable[PathLike], count: int) -> Iterator[tuple[Path, Image]]:
    """Yield a seeded random sample of `count` images under `paths`, logging unreadable ones.

    Raises:
        PraeError: `find_images` fails, or no image can be read.
    """
    files, read_count = find_images(paths), 0
    for index in np.random.default_rng(0).permutation(len(files)):
        try:
            yield files[index], read_image(files[index])
        except PraeError as error:
            log.warning("%s; it is skipped.", error)
            continue
        if (read_count := read_count + 1) == count:
            return
    if not read_count:
        raise PraeError("none of the images can be read")


def to_image(source: Any) -> Image:
    """Convert a path, a PIL image or a gray, BGR or BGRA array, applying any EXIF orientation.

    Raises:
        PraeError: `source` is unreadable or empty, or has an unsupported type, dtype or shape.
    """
    if hasattr(source, "getbands"):
        from PIL.ImageOps import exif_transpose

        source = exif_transpose(source)
        if source.mode in ("I", "F"):
            raise PraeError(f"a PIL image of mode {source.mode} has no fixed range; convert it")
        is_16_bit = source.mode.startswith("I;16")  # PIL's own conversion would clip it.
        source = (
            (np.asarray(source) >> 8).astype(np.uint8)
            if is_16_bit
            else np.asarray(source.convert("RGB"))[..., ::-1]
        )
    if not isinstance(source, np.ndarray):
        if not isinstance(source, str) and not hasattr(source, "__fspath__"):
            raise PraeError(
                f"an image is a path, a PIL image or an array, not {type(source).__name__}"
            )
        return read_image(source)
    image = np.atleast_3d(source)
    if source.dtype != np.uint8 or source.ndim not in (2, 3) or image.shape[2] not in (1, 3, 4):
        raise PraeError(
            "an image array is uint8 [height, width, 3] in BGR order, "
            f"not {source.dtype} {list(source.shape)}"
        )
    if not image.size:
        raise PraeError(f"the image array is empty: {list(source.shape)}")
    return np.ascontiguousarray(image.repeat(3, 2) if image.shape[2] == 1 else image[..., :3])


def encode_image(image: Image, suffix: str) -> bytes | None:
    """Encode `image` in the format of the file suffix; None if OpenCV cannot."""
    suffix = ".jpg" if suffix.lower() == ".jfif" else suffix
    if not suffix.isascii() or not cv2.haveImageWriter(f"image{suffix}"):
        return None
    is_encoded, encoded = cv2.imencode(suffix, image)
    return encoded.tobytes() if is_encoded else None


def write_image(path: Path, image: Image, reserved_paths: Container[Path] = ()) -> None:
    """Write `image` atomically. If the format of `path` cannot store it, .png is appended.

    Raises:
        PraeError: The file cannot be written, or the PNG's path is in `reserved_paths`.
    """
    if (encoded := encode_image(image, path.suffix)) is None:
        path, encoded = path.with_name(f"{path.name}.png"), encode_image(image, ".png")
        if encoded is None or path.resolve() in reserved_paths:
            raise PraeError(f"cannot write {path.with_suffix('')} in its format, nor as a PNG")
    # Decoders ignore the marker and editors drop it, so an edited image is never replaced.
    write_atomic(path, DRAWN_IMAGE, encoded + DRAWN_IMAGE_MARKER)
