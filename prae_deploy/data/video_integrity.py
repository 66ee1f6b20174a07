"""Detection of lost video data, from decoder errors and from what the container declares."""

import math

import av
from av.container import InputContainer
from av.stream import Stream

# Declared durations are rounded, and some containers omit the last packet's duration.
_DURATION_TOLERANCE_SECONDS, _DURATION_TOLERANCE_FRAMES = 0.2, 1.5
_TRANSPORT_PACKET_SIZES = 188, 192, 204
# Parsing and frame reordering delay a timestamp gap by up to this many packets after its cause.
_CONTINUITY_WINDOW_PACKETS = 5
# These demuxers skip damaged bytes without an error. Their packets are stored back to back.
_RESYNCHRONIZING_FORMATS, _MAX_PACKET_HEADER_BYTES = ("matroska,webm", "flv"), 256
_AVI_UNKNOWN_LENGTH = 1 << 30
# In progressive video, these codecs have exactly one frame in each packet.
_FRAME_PER_PACKET_CODECS = "h264", "hevc"


def allows_discontinuities(container: InputContainer) -> bool:
    """Whether timestamps may restart, as in concatenated MPEG transport streams."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


class IntegrityMonitor:
    """Accumulates evidence of loss while `stream` is decoded. Record every stream's packets."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, frame_rate: float):
        self._container, self._stream, self._frame_rate = container, stream, frame_rate
        self._allows_discontinuities = allows_discontinuities(container)
        self.frame_count = 0
        self._packet_count = self._displayable_packet_count = 0
        self._error_count = self._corrupt_frame_count = self._gap_count = 0
        self._first_keyframe_pts: float | None = None
        self._next_dts = self._last_corrupt_index = -math.inf
        self._end_seconds, self._next_position = 0.0, math.inf
        self._is_interlaced = self._has_partial_packet = False

    def record_packet(self, packet: "av.Packet[Stream]") -> None:
        if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end_seconds = float((timestamp + (packet.duration or 0)) * packet.time_base)
            self._end_seconds = max(self._end_seconds, end_seconds)
        self._has_partial_packet |= packet.is_corrupt and not self._allows_discontinuities
        if self._container.format.name in _RESYNCHRONIZING_FORMATS:
            self._check_position(packet)
        if packet.stream_index != self._stream.index:
            return
        self._packet_count += 1
        self._check_continuity(packet)
        if self._first_keyframe_pts is None and packet.is_keyframe:
            self._first_keyframe_pts = -math.inf if packet.pts is None else packet.pts
        # Packets outside the edit list, and leading B-frames of an open GOP, yield no frame.
        if self._first_keyframe_pts is not None and not packet.is_discard:
            is_leading = packet.pts is not None and packet.pts < self._first_keyframe_pts
            self._displayable_packet_count += not is_leading

    def _check_position(self, packet: "av.Packet[Stream]") -> None:
        """Treat bytes that belong to no packet like a corrupt packet."""
        if packet.pos is None or list(packet.iter_sidedata()):  # Its stored extent is unknown.
            self._next_position = math.inf
            return
        if packet.pos - self._next_position > _MAX_PACKET_HEADER_BYTES:
            self._last_corrupt_index = self._packet_count
        # Laced audio packets share one position.
        is_laced = packet.pos < self._next_position < math.inf
        self._next_position = (self._next_position if is_laced else packet.pos) + packet.size

    def _check_continuity(self, packet: "av.Packet[Stream]") -> None:
        """Concatenation also sets `is_corrupt`, so only a timestamp gap after it is a loss."""
        if packet.is_corrupt:
            self._last_corrupt_index = self._packet_count
        if packet.dts is None or not packet.duration:
            return
        if self._packet_count - self._last_corrupt_index <= _CONTINUITY_WINDOW_PACKETS:
            self._gap_count += packet.duration / 2 < packet.dts - self._next_dts < math.inf
        self._next_dts = packet.dts + packet.duration

    def record_frame(self, frame: av.VideoFrame) -> None:
        self.frame_count += 1
        self._corrupt_frame_count += frame.is_corrupt
        self._is_interlaced |= frame.interlaced_frame

    def record_error(self) -> None:
        """A stream joined between keyframes is undecodable up to the next, which is no damage."""
        self._error_count += self._first_keyframe_pts is not None or self.frame_count > 0

    def list_problems(self, is_live: bool) -> list[str]:
        """Describe each kind of loss. Call it after the decoder has been flushed."""
        skipped_count = self._error_count
        if self._stream.cctx.name in _FRAME_PER_PACKET_CODECS and not self._is_interlaced:
            skipped_count = max(skipped_count, self._displayable_packet_count - self.frame_count)
        counts = {
            "damaged packets skipped": skipped_count,
            "frames decoded with errors": self._corrupt_frame_count,
            "gaps from lost packets": self._gap_count,
        }
        problems = [f"{label}: {count:,}" for label, count in counts.items() if count]
        if not is_live and (truncation := self._describe_truncation()):
            problems.append(truncation)
        return problems or ([] if self.frame_count else ["it has no decodable frame"])

    def _describe_truncation(self) -> str | None:
        indexed_count = sum(entry.size > 0 for entry in self._stream.index_entries)
        if self._packet_count < indexed_count:
            return f"it has {self._packet_count:,} of the {indexed_count:,} packets in its index"
        declared_seconds = self._get_declared_duration()
        tolerance = max(_DURATION_TOLERANCE_SECONDS, _DURATION_TOLERANCE_FRAMES / self._frame_rate)
        start_seconds = min(self._container.start_time or 0, 0) / av.time_base
        if (seconds := self._end_seconds - start_seconds) < declared_seconds - tolerance:
            return f"it is truncated at {seconds:.2f} s of the declared {declared_seconds:.2f} s"
        size = self._container.size if self._container.format.name == "mpegts" else None
        if self._has_partial_packet or (size and all(size % n for n in _TRANSPORT_PACKET_SIZES)):
            return "it is truncated inside a packet"
        return None

    def _get_declared_duration(self) -> float:
        """Return the header's duration of the longest stream in seconds, or 0 if it has none."""
        container, stream = self._container, self._stream
        if container.format.name == "avi":  # FFmpeg scales its duration to the file's actual size.
            is_known = stream.frames < _AVI_UNKNOWN_LENGTH
            return float(stream.frames * stream.time_base) if is_known else 0.0
        # An MP4's index is exact, while its duration may include edits and tracks without packets.
        has_exact_index = "mp4" in container.format.name and stream.frames > 0
        is_declared = container.duration_estimation_method == "stream"
        if has_exact_index or self._allows_discontinuities or not is_declared:
            return 0.0
        return (container.duration or 0) / av.time_base
