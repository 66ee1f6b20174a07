"""Expansion of the sources of `detect` into images and videos."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...data.files import DRAWN_IMAGE, has_file_type
from ...data.images import is_image, walk_files
from ...data.video_sources import check_source_exists, has_video_suffix, is_url, is_video
from ...errors import PraeError

log = logging.getLogger(__name__)


class Sources(NamedTuple):
    """The expanded source arguments."""

    images: list[Path]
    videos: list[str]
    """File paths, camera indices and URLs."""
    roots: list[Path]
    """The files and directories that the user named."""
    has_explicit_video: bool
    """Whether an argument names a video, as opposed to a directory that contains one."""


def find_sources(
    arguments: Sequence[str], include_nested_videos: bool, draw_directory: Path | None
) -> Sources:
    """Classify `arguments` and list the directories among them, without duplicates.

    Args:
        arguments: Files, directories, camera indices and URLs.
        include_nested_videos: If false, videos inside directories are skipped with a note.
        draw_directory: Where it is inside a source directory, its earlier drawings are skipped.

    Raises:
        PraeError: An argument does not exist, or is a directory with nothing to process.
    """
    images: list[Path] = []
    videos: list[str] = []
    roots: list[Path] = []
    has_explicit_video = False
    for argument in arguments:
        check_source_exists(argument)
        path = Path(argument)
        if is_video(argument):
            has_explicit_video = True
            videos.append(argument)
            if not os.path.isfile(argument):  # noqa: PTH113
                continue
        elif path.is_dir():
            nested_images, nested_videos = _list_directory(
                path, include_nested_videos, draw_directory
            )
            images += nested_images
            videos += nested_videos
        else:
            images.append(path)
        roots.append(path)
    unique_videos: dict[str, str] = {}
    for video in videos:
        unique_videos.setdefault(video if is_url(video) else os.path.abspath(video), video)  # noqa: PTH100
    return Sources([*dict.fromkeys(images)], [*unique_videos.values()], roots, has_explicit_video)


def _is_earlier_drawing(path: Path, draw_directory: Path) -> bool:
    return (
        path.resolve().is_relative_to(draw_directory)
        and os.access(path, os.R_OK)
        and path.is_file()
        and has_file_type(path, DRAWN_IMAGE)
    )


def _list_directory(
    directory: Path, include_videos: bool, draw_directory: Path | None
) -> tuple[list[Path], list[str]]:
    images, videos = [], []
    paths = walk_files(directory)
    if draw_directory and not directory.resolve().is_relative_to(drawn := draw_directory.resolve()):
        paths = (path for path in paths if not _is_earlier_drawing(path, drawn))
    for path in paths:
        if has_video_suffix(path) and os.path.isfile(path):  # noqa: PTH113
            videos.append(str(path))
        elif is_image(path):
            images.append(path)
    if videos and not include_videos:
        log.warning("Videos such as %s are skipped: they need --json or --draw.", videos[0])
        videos = []
    if not images and not videos:
        raise PraeError(f"the directory {directory} has no images{' or videos' * include_videos}")
    return images, videos
