"""Classification and display names of video sources: files, cameras and URLs."""

import re
from pathlib import Path

from ..errors import PraeError
from .files import PathLike
from .images import is_image

SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".f4v", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".divx"),
    *(".wmv", ".asf", ".flv", ".ogv", ".mxf", ".nut", ".ivf", ".dv", ".dav", ".rm", ".rmvb"),
    *(".mpg", ".mpeg", ".m1v", ".m2v", ".vob", ".ts", ".mts", ".m2t", ".m2ts", ".wtv"),
    *(".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".h266", ".266", ".vvc", ".obu"),
    *(".mjpeg", ".mjpg", ".y4m"),
}
_URL = re.compile(r"([a-zA-Z][\w+.-]+://)(?:[^/?#]*@)?([^/?#]*)(.*)", re.DOTALL)


def is_url(source: str) -> bool:
    return _URL.match(source) is not None


def get_camera_device(source: str) -> Path | None:
    """Return the device that a camera index or a device path names, or None for other sources."""
    if is_url(source):
        return None
    if source.isdecimal() and not Path(source).exists():
        return Path(f"/dev/video{int(source)}")
    return Path(source) if Path(source).is_char_device() else None


def has_video_suffix(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def is_video(source: str) -> bool:
    """Classify a source that the user named. A file with an unknown suffix is probed."""
    if is_url(source) or get_camera_device(source):
        return True
    if has_video_suffix(path := Path(source)):
        return not path.is_dir()
    if not path.is_file() or is_image(path):
        return False
    from .video_decoder import contains_video

    return contains_video(source)


def check_source_exists(source: str) -> None:
    """Raise PraeError if `source` names a file or a camera that does not exist."""
    if (device := get_camera_device(source)) and not device.exists():
        raise PraeError(f"cannot open the camera {source}: {device} does not exist")
    if not device and not is_url(source) and not Path(source).exists():
        raise PraeError(f"{source} does not exist")


def redact_source(source: PathLike | int) -> str:
    """Reduce a URL to its scheme and host, since every other part can hold credentials."""
    if not (url := _URL.match(str(source))):
        return str(source)
    # In `user:pass/word@host`, the text that parses as the host is part of the credentials.
    return url[1] + ("..." if "@" in url[3] else url[2])
