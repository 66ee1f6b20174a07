"""Demuxing and decoding with PyAV. Import this module on use: PyAV is slow to load."""

import errno
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.stream import Stream
from av.video.reformatter import VideoReformatter

from ..errors import PraeError
from .images import Image
from .video_integrity import IntegrityMonitor, allows_discontinuities
from .video_sources import get_camera_device, is_url, redact_source

_DEFAULT_FRAME_RATE, _MAX_FRAME_RATE = 30.0, 1000
_MAX_CONSECUTIVE_DEMUX_ERRORS = 100
_MAX_TIMESTAMP_JUMP_SECONDS = 3600
# FFmpeg renders text files and still images as video streams.
_NON_VIDEO_FORMATS = {"tty", "bin", "xbin", "adf", "idf", "image2"}
# Without a duration, these have no regular end: the end of their data is a lost connection.
_ENDLESS_FORMATS = {"rtsp", "rtp", "sdp", "mpjpeg", "video4linux2,v4l2"}
_PLAYLIST_FORMATS = {"hls", "dash"}
# These protocols carry both recordings and live streams, and need not declare a size.
_BYTE_STREAM_SCHEMES = ("http:", "https:", "tcp:")
_PROBE_SECONDS, _PROBE_BYTES, _MAX_LIVE_SPEED = 1.0, 32 << 20, 2.0


def contains_video(path: str) -> bool:
    """Whether FFmpeg finds a video stream, other than a still image, in a file."""
    try:
        with closing(VideoDecoder(path, timeout=None)) as decoder:
            return not decoder.format_name.endswith("_pipe")
    except PraeError:
        return False


class VideoDecoder:
    """Decodes the main video stream of a source, and skips its damaged packets.

    PyAV's exceptions contain the full URL, so they are never chained or formatted.

    Args:
        source: A file path, a camera's index or device path, or a URL.
        timeout: The limit in seconds for connecting to a URL, and for each read from it.

    Raises:
        PraeError: The source cannot be opened, or has no decodable video stream.
    """

    def __init__(self, source: str, timeout: float | None) -> None:
        self._source, self._name = source, redact_source(source)
        self._container = _open_container(source, timeout)
        self.format_name = self._container.format.name
        stream = self._container.streams.best("video")
        if (
            not isinstance(stream, av.VideoStream)
            or not stream.cctx
            or self.format_name in _NON_VIDEO_FORMATS
        ):
            self.close()
            raise PraeError(f"cannot open {self._name}: it has no decodable video stream")
        self._stream = stream
        rate = float(stream.guessed_rate or stream.average_rate or 0)
        self.frame_rate = rate if 0 < rate <= _MAX_FRAME_RATE else _DEFAULT_FRAME_RATE
        self._monitor = IntegrityMonitor(self._container, stream, self.frame_rate)
        self._packets = self._demux_packets()
        self._probed_packets: deque[av.Packet[Stream]] = deque()
        self._read_error: av.FFmpegError | None = None
        self._is_live = False

    def close(self) -> None:
        self._container.close()

    def estimate_frame_count(self) -> int:
        """Return 0 if the container declares neither a frame count nor a duration."""
        seconds = (self._container.duration or 0) / av.time_base
        return self._stream.frames or max(round(seconds * self.frame_rate), 0)

    def detect_liveness(self) -> bool:
        """Whether the source produces frames in real time. Call it before `decode_frames`."""
        if not is_url(self._source):
            self._is_live = get_camera_device(self._source) is not None
        elif self._container.duration:
            self._is_live = False
        elif self.format_name in _ENDLESS_FORMATS | _PLAYLIST_FORMATS:
            self._is_live = True
        elif self._container.size:
            self._is_live = False
        else:
            is_byte_stream = self._source.lower().startswith(_BYTE_STREAM_SCHEMES)
            self._is_live = not is_byte_stream or self._is_real_time()
        return self._is_live

    def _is_real_time(self) -> bool:
        """Buffer packets for two probe intervals, and measure the arrival speed in the second.

        The first interval absorbs the backlog that live servers send on connection.
        """
        start_time, byte_count = time.monotonic(), 0
        media_seconds = 0.0
        for packet in self._packets:
            self._probed_packets.append(packet)
            if (byte_count := byte_count + packet.size) > _PROBE_BYTES:
                return False
            elapsed = time.monotonic() - start_time
            if elapsed > 2 * _PROBE_SECONDS:
                # A raw stream's packet durations are FFmpeg's default, not the sender's.
                is_raw = self._container.format.flags & av.format.Flags.no_timestamps.value
                return bool(is_raw) or media_seconds < _MAX_LIVE_SPEED * _PROBE_SECONDS
            if elapsed > _PROBE_SECONDS and packet.stream_index == self._stream.index:
                media_seconds += self._get_duration(packet.duration)
        return False

    def decode_frames(self) -> Iterator[tuple[Image, float]]:
        """Yield each decodable frame, as it is displayed, with its time in seconds.

        Raises:
            PraeError: After the last frame, if any part of the source was lost.
        """
        converter = _FrameConverter(self._stream)
        start = self._stream.start_time
        offset = None if start is None else -float(start * self._stream.time_base)
        can_jump = allows_discontinuities(self._container)
        previous_seconds, expected_seconds = -1.0, 0.0
        for frame in self._decode_packets():
            seconds = expected_seconds
            if frame.best_effort_timestamp is not None:
                timestamp = float(frame.best_effort_timestamp * self._stream.time_base)
                if offset is None or (
                    can_jump
                    and not 0 < timestamp + offset - previous_seconds < _MAX_TIMESTAMP_JUMP_SECONDS
                ):
                    offset = expected_seconds - timestamp
                seconds = max(timestamp + offset, 0.0)
            previous_seconds = seconds
            expected_seconds = seconds + self._get_duration(frame.duration)
            yield converter.convert_frame(frame), seconds
        if problems := self._list_problems():
            raise PraeError(
                f"{self._name} is incomplete ({self._monitor.frame_count:,} frames decoded): "
                + "; ".join(problems)
            )

    def _get_duration(self, ticks: int | None) -> float:
        return float(ticks * self._stream.time_base) if ticks else 1 / self.frame_rate

    def _demux_packets(self) -> Iterator["av.Packet[Stream]"]:
        """Yield the packets of all streams. A fatal error is stored in `_read_error`."""
        error_count = 0
        while True:
            try:
                for packet in self._container.demux():
                    if packet.size:  # An empty packet would flush the decoder.
                        error_count = 0
                        yield packet
                return
            except av.FFmpegError as error:
                error_count += 1
                is_recoverable = isinstance(error, av.InvalidDataError)
                if not is_recoverable or error_count > _MAX_CONSECUTIVE_DEMUX_ERRORS:
                    self._read_error = error
                    return
                self._monitor.record_error()

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        # Frame threading stays off, as by default: it discards intact frames after an error.
        while packet := (
            self._probed_packets.popleft() if self._probed_packets else next(self._packets, None)
        ):
            self._monitor.record_packet(packet)
            if packet.stream_index == self._stream.index:
                yield from self._decode_packet(packet)
        yield from self._decode_packet(None)

    def _decode_packet(self, packet: "av.Packet[Stream] | None") -> Iterator[av.VideoFrame]:
        try:
            frames = self._stream.decode(packet)
        except av.FFmpegError:
            self._monitor.record_error()
            return
        for frame in frames:
            self._monitor.record_frame(frame)
            yield frame

    def _list_problems(self) -> list[str]:
        problems = self._monitor.list_problems(self._is_live)
        error = self._read_error
        if error and not (error.errno == errno.EIO and is_url(self._source)):
            return [f"reading failed: {error.strerror}", *problems]
        # FFmpeg reports a closed HTTP connection as EIO, even where that is the regular end of a
        # response without Content-Length.
        if (error and (self._is_live or self._container.size)) or (
            self._is_live and self.format_name in _ENDLESS_FORMATS
        ):
            return ["the connection closed early", *problems]
        return problems


def _open_container(source: str, timeout: float | None) -> InputContainer:
    try:
        if device := get_camera_device(source):
            return av.open(str(device), "r", format="v4l2")
        if is_url(source):
            # RTSP over UDP loses packets under load.
            options = {"rtsp_flags": "prefer_tcp"} if source.lower().startswith("rtsp") else {}
            return av.open(source, "r", container_options=options, timeout=timeout)
        # FFmpeg would parse a relative path with a colon as a protocol.
        return av.open(str(Path(source).absolute()), "r")
    except av.FFmpegError as error:
        is_invalid = isinstance(error, av.InvalidDataError | EOFError)
        cause = "it is damaged, truncated or not a video" if is_invalid else error.strerror
        raise PraeError(f"cannot open {redact_source(source)}: {cause}") from None


class _FrameConverter:
    """Converts decoded frames to BGR, applying the sample aspect ratio and the display matrix."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._codec, self._reformatter = stream.cctx, VideoReformatter()
        self._aspect_ratio = stream.sample_aspect_ratio
        self._codec_aspect_ratio: av.AVRational | None = None

    def convert_frame(self, frame: av.VideoFrame) -> Image:
        self._update_aspect_ratio(frame)
        width = max(round(frame.width * float(self._aspect_ratio or 1)), 1)
        converted = self._reformatter.reformat(frame, width, frame.height, "bgr24", threads=1)
        image: cv2.typing.MatLike = converted.to_ndarray()
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            # A stored pixel (x, y) is displayed at (a·x + c·y, b·x + d·y).
            (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
            if abs(b) > abs(a):
                image, a, d = cv2.transpose(image), c, b
            if a < 0 or d < 0:
                image = cv2.flip(image, -1 if a < 0 and d < 0 else int(a < 0))
        return np.ascontiguousarray(image, np.uint8)

    def _update_aspect_ratio(self, frame: av.VideoFrame) -> None:
        """The container's ratio overrides the bitstream's, until the bitstream's changes."""
        if (frame.width, frame.height) != (self._codec.width, self._codec.height):
            return  # The decoder has already parsed the headers of the next resolution.
        ratio = self._codec.sample_aspect_ratio
        if self._codec_aspect_ratio is not None and ratio != self._codec_aspect_ratio:
            self._aspect_ratio = ratio
        self._codec_aspect_ratio = ratio
