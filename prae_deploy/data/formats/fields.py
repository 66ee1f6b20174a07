"""Values that several formats share."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

from ..image_matching import hash_file, split_path

_REMEDY = "give the directory that holds the images' subdirectories with --images"
_FLAGS = {"0": False, "0.0": False, "false": False, "none": False, "": False}
_FLAGS |= {"1": True, "1.0": True, "true": True}


def parse_finite(values: Iterable[str | float | None]) -> list[float]:
    numbers = [math.nan if value is None else float(value) for value in values]
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"{numbers[:8]} holds a number that is missing or not finite")
    return numbers


def parse_flag(name: str, value: object) -> bool:
    if (text := str(value).strip().lower()) not in _FLAGS:
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return _FLAGS[text]


def normalize_id(value: object) -> str:
    """One key for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def parse_size(height: str | float | None, width: str | float | None) -> tuple[int, int] | None:
    """Labelling tools that do not know an image's size leave it out, or write 0."""
    rows, columns = (round(float(side or 0)) for side in (height, width))
    return (rows, columns) if rows > 0 and columns > 0 else None


def assign_image_ids(stems: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Each image's stem or, where that repeats, its path below the images' common directory."""
    counts = Counter(stems)
    if len(counts) == len(stems):
        return list(stems)
    absolute_paths = [os.path.normpath(path.absolute()) for path in paths]
    root = os.path.commonpath([Path(path).parent for path in absolute_paths])
    return [
        stem if counts[stem] == 1 else os.path.relpath(path, root)
        for stem, path in zip(stems, absolute_paths, strict=True)
    ]


def locate_image(directory: Path, name: str) -> Path:
    """The longest suffix of `name` that is a file in `directory`, or else all of it.

    `name` may be a path on the machine that wrote the labels, in either Unicode normal form.
    """
    path = PureWindowsPath(name.strip())
    if not (parts := path.parts[bool(path.anchor) :]):
        raise ValueError(f"the image path {name!r} has no file name")
    suffixes = [name, *("/".join(parts[start:]) for start in range(len(parts)))]
    candidates = (
        directory / spelling
        for suffix in suffixes
        for spelling in dict.fromkeys([suffix, normalize("NFC", suffix), normalize("NFD", suffix)])
    )
    return next(filter(os.path.isfile, candidates), directory.joinpath(*parts))


def locate_images(directory: Path, names: Sequence[str]) -> list[Path]:
    """Apply `locate_image` to each name, and check that no name resolves to a different image.

    Raises:
        ValueError: Dropping the leading directories of a name made it ambiguous.
    """
    paths = [locate_image(directory, name) for name in names]
    check_distinct_images(
        zip((PureWindowsPath(name).as_posix() for name in names), paths, strict=True)
    )
    directory_name = Path(os.path.normpath(directory.absolute())).name
    # The innermost directory that was dropped from each name.
    dropped: dict[tuple[str, Path], str] = {}
    for name, path in zip(names, paths, strict=True):
        if path != directory / name and path.is_file() and path.is_relative_to(directory):
            prefix = split_path(name)[: -len(path.relative_to(directory).parts)]
            dropped |= {(name, path): prefix[-1]} if prefix else {}
    is_named = directory_name in dropped.values()
    for (name, path), parent in dropped.items():
        sibling = directory / ".." / parent / path.relative_to(directory)
        if parent != directory_name and (
            hash_file(sibling) != hash_file(path) if os.path.isfile(sibling) else is_named  # noqa: PTH113
        ):
            raise ValueError(f"{name} is in a directory {parent}, unlike {path}; {_REMEDY}")
    return paths


def check_distinct_images(images: Iterable[tuple[object, Path]]) -> None:
    """Refuse labels of different names that resolve to one image."""
    first: dict[Path, object] = {}
    for name, image in images:
        if first.setdefault(image, name) != name and image.is_file():
            raise ValueError(f"both {first[image]} and {name} resolve to {image}; {_REMEDY}")
