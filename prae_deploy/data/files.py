"""Atomic file output, which every command uses.

An output replaces only a file of its own type, never an input, and keeps that file's owner and
permissions. A pipe or a device is written directly.
"""

import json
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, repeat
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..errors import PraeError
from .json_signatures import (
    has_head_file_schema,
    is_calibration_table,
    is_coco_results,
    is_engine_metadata,
    is_report,
)

type PathLike = str | os.PathLike[str]

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
DRAWN_IMAGE_MARKER = b"\nDrawn by prae-deploy\n"
PLOT_MARKER = "Plotted by prae-deploy"


class FileType(NamedTuple):
    """A type of output file. An output replaces only an existing file of its own type."""

    name: str
    signature: bytes | Callable[[mmap.mmap], bool]
    """A regular expression that such a file contains, or a predicate on its content."""


# An ONNX model starts with its ir_version. Then the metadata entry, as protobuf stores it.
FUSED_MODEL = FileType("a fused model", rb"(?s)\A\x08.*\n\x0bprae_deploy\x12")
ENGINE = FileType("a TensorRT engine", rb"\A[a-z]trt")
ENGINE_METADATA = FileType("an engine's metadata", is_engine_metadata)
CALIBRATION_TABLE = FileType("a calibration table that prae-deploy wrote", is_calibration_table)
HEAD_FILE = FileType("a head file", has_head_file_schema)
RESULTS = FileType("a COCO result file that prae-deploy wrote", is_coco_results)
REPORT = FileType("a report from detect, evaluate or benchmark", is_report)
DRAWN_IMAGE = FileType("an image that prae-deploy drew", DRAWN_IMAGE_MARKER + rb"\Z")
PLOT = FileType(
    "a plot that prae-deploy drew", rb"(?s)\A(\x89PNG|%PDF|<\?xml).*" + PLOT_MARKER.encode()
)
ANY_FILE = FileType("a file", b"")
"""Matches any file. For callers that do their own check."""


def check_output(
    path: PathLike,
    file_type: FileType,
    inputs: Iterable[PathLike] = (),
    creates_directories: bool = False,
) -> Path:
    """Check that an output can be written without data loss. Call it before any long computation.

    Args:
        path: The output.
        file_type: The only type of existing file that it may replace.
        inputs: The command's input files, which are never replaced.
        creates_directories: Whether the caller creates missing parent directories.

    Returns:
        `path` as a Path.

    Raises:
        PraeError: `path` is a directory, an input, a file of another type, or not writable.
    """
    path = Path(path)
    if path.is_dir():
        raise PraeError(f"the output {path} is a directory; give a file name")
    if path.is_file() and any(
        Path(input_path).exists() and path.samefile(input_path) for input_path in inputs
    ):
        raise PraeError(f"the output {path} is also an input; choose another name")
    if _get_file_descriptor(path) is not None:
        return path
    if path.exists() and not os.access(path, os.W_OK):
        raise PraeError(f"cannot write {path}: it is read-only")
    if path.is_file() and not has_file_type(path, file_type):
        raise PraeError(
            f"the output would replace {path}, which is not {file_type.name}; "
            "choose another name, or delete that file"
        )
    if not is_stream(path):
        _check_creatable(path, creates_directories)
    return path


@contextmanager
def open_atomic(path: PathLike, file_type: FileType) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path` only if the block succeeds.

    Raises:
        PraeError: `check_output` rejects `path`.
    """
    path = check_output(path, file_type)
    if is_stream(path):
        descriptor = _get_file_descriptor(path)
        # Opening /dev/stdout again would truncate the file that it is redirected to.
        with (
            path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as stream
        ):
            yield stream
        return
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".prae-") as directory:
        temporary_path = Path(directory, target.name)
        with temporary_path.open("wb") as stream:
            yield stream
        if target.exists():
            with suppress(PermissionError):  # Changing the owner requires root.
                os.chown(temporary_path, target.stat().st_uid, target.stat().st_gid)
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def write_atomic(path: PathLike, file_type: FileType, content: bytes) -> None:
    """Write `content` through `open_atomic`, with the same errors."""
    with open_atomic(path, file_type) as stream:
        stream.write(content)


@contextmanager
def open_json_list(
    path: PathLike, file_type: FileType
) -> Iterator[Callable[[Mapping[str, object]], None]]:
    """Like `open_atomic`, but yield a function that appends an entry to a JSON list, one per line.

    Raises:
        PraeError: `path` must not be replaced, or writing it failed.
    """
    separators = chain([""], repeat(","))

    def append_entry(entry: Mapping[str, object]) -> None:
        line = json.dumps(entry)
        stream.write(f"{next(separators)}{line}\n".encode())

    try:
        with open_atomic(path, file_type) as stream:
            stream.write(b"[")
            yield append_entry
            stream.write(b"]\n")
    except OSError as error:
        raise PraeError(f"cannot write {path}: {error.strerror}") from error


def is_engine(model: object) -> bool:
    """Whether `model` is a path with the suffix of a TensorRT engine."""
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in ENGINE_SUFFIXES


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or an open file descriptor."""
    return _get_file_descriptor(path) is not None or (path.exists() and not path.is_file())


def is_standard_output(path: Path) -> bool:
    return _get_file_descriptor(path) == 1


def _get_file_descriptor(path: Path) -> int | None:
    """The descriptor that a path such as /dev/stdout or /dev/fd/3 refers to, or None."""
    while path.is_symlink() and path.exists():
        if path.parent.resolve() == Path("/proc/self/fd").resolve():
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def has_file_type(path: Path, file_type: FileType) -> bool:
    """Whether the file has the signature of `file_type`. An empty file has every type."""
    if not path.stat().st_size:
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if callable(file_type.signature):
            return file_type.signature(content)
        return re.search(file_type.signature, content) is not None


def _check_creatable(path: Path, creates_directories: bool) -> None:
    """Create a temporary file, which detects read-only mounts, permissions and long names."""
    target = path.resolve()
    directory = next(parent for parent in target.parents if parent.exists())
    if directory != target.parent and not creates_directories:
        raise PraeError(f"cannot write {path}: the directory {target.parent} does not exist")
    try:
        with tempfile.TemporaryDirectory(dir=directory, prefix=".prae-") as temporary_path:
            Path(temporary_path, target.name).touch()
    except OSError as error:
        raise PraeError(f"cannot write {path}: {error.strerror}") from error
