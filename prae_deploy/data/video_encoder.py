"""Writing H.264 MP4 files with PyAV. Import this module on use: PyAV is slow to load."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from ..errors import PraeError
from .files import DRAWN_IMAGE, DRAWN_IMAGE_MARKER, open_atomic
from .images import Image

_TIME_BASE = Fraction(1, 90_000)
# Without B-frames, the MP4's duration is also correct at a variable frame rate.
_X264_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}


class VideoEncoder:
    """Encodes images at their own timestamps, as 8-bit 4:2:0 H.264, which browsers play."""

    def __init__(self, container: OutputContainer, frame_rate: float, size: tuple[int, int]):
        self._container, self._reformatter = container, VideoReformatter()
        rate = Fraction(frame_rate).limit_denominator(100_000)
        self._stream = container.add_stream("libx264", rate, _X264_OPTIONS)
        self._size = size
        codec = self._stream.cctx
        # Chroma subsampling requires even dimensions.
        codec.height, codec.width = (side + side % 2 for side in size)
        codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        self._frame_duration, self._last_pts = round(1 / (rate * _TIME_BASE)), -1

    def write_frame(self, image: Image, seconds: float) -> None:
        """Append a BGR image. One of another size is scaled and centred, keeping its shape."""
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(self._letterbox_image(image), "bgr24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        # MP4 requires strictly increasing timestamps.
        frame.pts = self._last_pts = max(round(seconds / _TIME_BASE), self._last_pts + 1)
        frame.time_base = _TIME_BASE
        self.encode_frame(frame)

    def encode_frame(self, frame: av.VideoFrame | None) -> None:
        """Mux the packets that `frame` releases. None flushes the encoder."""
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_duration  # The muxer uses it only for the last frame.
            self._container.mux(packet)

    def _letterbox_image(self, image: Image) -> Image:
        if image.shape[:2] != self._size:
            scale = min(np.divide(self._size, image.shape[:2]))
            height, width = (max(round(side * scale), 1) for side in image.shape[:2])
            resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
            image = np.asarray(resized, np.uint8)
        codec = self._stream.cctx
        margins = codec.height - image.shape[0], codec.width - image.shape[1], 0
        return np.pad(image, [(n // 2, n - n // 2) for n in margins]) if any(margins) else image


@contextmanager
def open_video_encoder(
    path: Path, frame_rate: float, size: tuple[int, int]
) -> Iterator[VideoEncoder]:
    """Yield an encoder whose output becomes `path` only if the block and the final write succeed.

    Args:
        path: The MP4 file to create or replace.
        frame_rate: The nominal frames per second, which sets the duration of the last frame.
        size: The video's (height, width). An odd dimension is padded by one pixel.

    Raises:
        PraeError: Encoding or writing failed, for example because the disk is full.
    """
    try:
        with open_atomic(path, DRAWN_IMAGE) as file:
            container = av.open(file.name, "w", "mp4", container_options={"movflags": "faststart"})
            try:
                yield (encoder := VideoEncoder(container, frame_rate, size))
                encoder.encode_frame(None)
            except BaseException:
                with suppress(av.FFmpegError):
                    container.close()
                raise
            container.close()
            file.seek(0, os.SEEK_END)  # Players skip a box of type `free`.
            file.write((8 + len(DRAWN_IMAGE_MARKER)).to_bytes(4) + b"free" + DRAWN_IMAGE_MARKER)
    except (av.FFmpegError, OSError) as error:
        raise PraeError(f"cannot write {path}: {error.strerror}") from error
