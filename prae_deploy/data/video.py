"""Reading video files, cameras and streams, with decoding in a background thread."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from threading import Condition, Thread
from typing import NamedTuple, Self

from ..errors import PraeError
from .files import PathLike
from .images import Image
from .video_sources import check_source_exists, redact_source

TIMEOUT_SECONDS = 15.0
_PREFETCH_FRAMES = 2


class Frame(NamedTuple):
    image: Image
    """Upright and with square pixels."""
    number: int
    """The index among the decoded frames, including dropped ones."""
    time: float
    """Seconds since the start: the timestamp in a recording, the arrival time in a live source."""
    dropped: int
    """The number of stale frames dropped so far."""


class VideoReader:
    """A context manager whose frames can be iterated once.

    Args:
        source: A file path, a camera's index or device path, or a URL.

    Raises:
        PraeError: On entry, if the source cannot be opened. After the last decodable frame, if
            the source is damaged or truncated, or its connection timed out or was lost.
    """

    frame_rate: float
    """The nominal frames per second. Set on entry, like the next two."""
    frame_count: int
    """The estimated frame count, or 0 if it is unknown."""
    is_live: bool

    def __init__(self, source: PathLike | int) -> None:
        self._source, self.name = str(source), redact_source(source)
        check_source_exists(self._source)
        self._queue: deque[tuple[Image, int, float]] = deque()
        self._condition = Condition()
        self._is_open = self._is_finished = False
        self._error: Exception | None = None
        # The thread also opens the source, so that a blocking connect cannot delay Ctrl-C.
        self._reader = Thread(target=self._run_reader, daemon=True)

    def __enter__(self) -> Self:
        self._reader.start()
        with self._condition:
            self._condition.wait_for(lambda: self._is_open or self._is_finished)
        if self._error and not self._is_open:
            raise self._error
        return self

    def __exit__(self, *_: object) -> None:
        self._mark_finished()
        self._reader.join(1)  # It may be blocked in a read until the timeout.

    def __length_hint__(self) -> int:
        return self.frame_count

    def __iter__(self) -> Iterator[Frame]:
        yielded_count = 0
        while item := self._pop_frame():
            image, number, seconds = item
            yield Frame(image, number, seconds, number - yielded_count)
            yielded_count += 1
        if self._error:
            raise self._error

    def _pop_frame(self) -> tuple[Image, int, float] | None:
        # FFmpeg's timeout covers neither camera reads nor a stream that sends only audio.
        timeout = 2 * TIMEOUT_SECONDS if self.is_live else None
        with self._condition:
            if not self._condition.wait_for(lambda: self._queue or self._is_finished, timeout):
                raise PraeError(f"{self.name} timed out: no frame arrived for {timeout:g} s")
            self._condition.notify_all()
            return self._queue.popleft() if self._queue else None

    def _run_reader(self) -> None:
        try:
            from .video_decoder import VideoDecoder

            with closing(VideoDecoder(self._source, TIMEOUT_SECONDS)) as decoder:
                self.is_live = decoder.detect_liveness()
                self.frame_rate, self.frame_count = (
                    decoder.frame_rate,
                    decoder.estimate_frame_count(),
                )
                with self._condition:
                    self._is_open = True
                    self._condition.notify_all()
                self._enqueue_frames(decoder.decode_frames())
        except Exception as error:  # Raised again in the consumer's thread.
            self._error = error
        finally:
            self._mark_finished()

    def _enqueue_frames(self, frames: Iterator[tuple[Image, float]]) -> None:
        start_time = time.monotonic()
        for number, (image, seconds) in enumerate(frames):
            with self._condition:
                if self.is_live:
                    self._queue.clear()
                    seconds = time.monotonic() - start_time
                self._condition.wait_for(
                    lambda: self._is_finished or len(self._queue) < _PREFETCH_FRAMES
                )
                if self._is_finished:
                    return
                self._queue.append((image, number, seconds))
                self._condition.notify_all()

    def _mark_finished(self) -> None:
        with self._condition:
            self._is_finished = True
            self._condition.notify_all()
