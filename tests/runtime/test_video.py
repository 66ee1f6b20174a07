"""Reading video files and streams: every decodable frame arrives, and every loss is reported."""

import os
import traceback
from fractions import Fraction
from pathlib import Path
from time import sleep

import av
import cv2
import numpy as np
import pytest

from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.data import video as video_module
from prae_deploy.data import video_decoder
from prae_deploy.data.video import VideoReader
from prae_deploy.data.video_sources import is_video, redact_source
from tests.videos import (
    FRAME_COUNT,
    SCENE,
    list_packet_ranges,
    read_with_opencv,
    serve_camera,
    serve_file,
    serve_in_real_time,
    write_video,
)

FORMATS = {
    "a.mp4": {"container_options": {"movflags": "faststart"}},
    "fragmented.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mkv": {},
    "a.flv": {},
    "a.ts": {},
    "a.avi": {"codec": "mpeg4"},
    "a.mxf": {"codec": "mpeg2video", "rate": 25},
    "a.vob": {"codec": "mpeg2video", "rate": 25, "container_format": "vob"},
    "a.264": {"container_format": "h264"},
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_frames(source, delay=0):
    """Return the frames, and the error with its traceback, or an empty string."""
    frames = []
    try:
        with VideoReader(source) as video:
            for frame in video:
                frames.append(frame)
                sleep(delay)
    except PraeError as error:
        return frames, "".join(traceback.format_exception(error))
    return frames, ""


def assert_images_close(actual, expected):
    assert actual.shape == expected.shape and cv2.absdiff(actual, expected).mean() < 6


def test_detector_yields_every_frame_with_its_detections():
    detector = Detector(append(demo.MODEL), threads=1)
    path = write_video("clip.mp4", [demo.scene(seed)[0] for seed in range(3)])
    results = list(detector.video(path))
    assert [frame[1:] for frame, _ in results] == [(index, index / 10, 0) for index in range(3)]
    for (frame, detections), expected in zip(results, read_with_opencv(path), strict=True):
        assert_images_close(frame.image, expected)
        assert len(detections) > 3
        np.testing.assert_array_equal(detections.boxes, detector(frame.image)[0].boxes)


@pytest.mark.parametrize("name", FORMATS)
def test_intact_file_has_no_error(name):
    frames, error = read_frames(write_video(name, **FORMATS[name]))
    expected = np.arange(FRAME_COUNT) / FORMATS[name].get("rate", 10)
    assert is_video(name) and error == ""
    np.testing.assert_allclose([frame.time for frame in frames], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv", "a.ts"])
def test_longer_audio_is_not_truncation(name):
    frames, error = read_frames(write_video(name, audio_seconds=12))
    assert (len(frames), error) == (FRAME_COUNT, "")


def test_edit_list_is_not_truncation():
    """Negative timestamps make the muxer write an edit list, as trimming without encoding does."""
    path = write_video("a.mp4", milliseconds=range(-700, 7300, 100))
    frames, error = read_frames(path)
    assert (len(frames), frames[0].time, error) == (FRAME_COUNT - 7, 0, "")


def test_capture_that_starts_between_keyframes_is_not_damaged():
    path = write_video("a.ts")
    path.write_bytes(path.read_bytes()[list_packet_ranges(path)[5][0] :])
    frames, error = read_frames(path)
    assert (len(frames), error) == (FRAME_COUNT - 20, "")


@pytest.mark.parametrize("index", [1, 30, FRAME_COUNT - 1])
def test_damaged_packet_is_skipped_and_reported(index):
    content = bytearray((path := write_video("a.mp4")).read_bytes())
    start, size = list_packet_ranges(path)[index]
    content[start : start + size] = b"\xff" * size
    path.write_bytes(content)
    frames, error = read_frames(path)
    assert len(frames) == FRAME_COUNT - 1 and "damaged packets skipped: 1" in error


def test_packets_missing_from_a_transport_stream_are_reported():
    content = (path := write_video("a.ts")).read_bytes()
    starts = [start for start, _ in list_packet_ranges(path)]
    path.write_bytes(content[: starts[17]] + content[starts[20] :])
    frames, error = read_frames(path)
    assert len(frames) == FRAME_COUNT - 3 and "gaps from lost packets" in error


@pytest.mark.parametrize("name", ["a.mkv", "a.flv"])
def test_bytes_that_the_demuxer_skips_are_reported(name):
    content = bytearray((path := write_video(name)).read_bytes())
    ranges = list_packet_ranges(path)
    start, end = ranges[21][0] - 3, ranges[39][0]
    content[start:end] = bytes(end - start)
    path.write_bytes(content)
    frames, error = read_frames(path)
    assert 40 <= len(frames) < FRAME_COUNT and "gaps from lost packets" in error


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv", "a.ts"])
def test_variable_frame_rate_is_not_a_loss(name):
    milliseconds = [100 * index + 700 * (index // 9) for index in range(FRAME_COUNT)]
    frames, error = read_frames(write_video(name, milliseconds=milliseconds, audio_seconds=9))
    assert [1000 * frame.time for frame in frames] == pytest.approx(milliseconds) and not error


@pytest.mark.parametrize("name", ["a.mp4", "fragmented.mp4", "a.mkv", "a.flv", "a.avi", "a.mxf"])
@pytest.mark.parametrize("offset", [0, 9])
def test_truncated_file_is_reported(name, offset):
    path = write_video(name, **FORMATS[name])
    os.truncate(path, list_packet_ranges(path)[FRAME_COUNT - 7][0] + offset)
    frames, error = read_frames(path)
    assert FRAME_COUNT - 8 <= len(frames) <= FRAME_COUNT - 6 and "is incomplete" in error


def test_truncated_transport_stream_is_reported():
    path = write_video("a.ts")
    os.truncate(path, list_packet_ranges(path)[60][0] + 9)
    frames, error = read_frames(path)
    assert len(frames) == 60 and "truncated inside a packet" in error


@pytest.mark.parametrize("content", [b"", b"not a video"])
def test_invalid_file_cannot_be_opened(content):
    Path("a.mp4").write_bytes(content)
    assert "cannot open a.mp4" in read_frames("a.mp4")[1]


@pytest.mark.parametrize("name", ["take:1 %d.mp4", os.fsdecode(b"caf\xe9.mp4")])
def test_unusual_file_name(name):
    write_video("a.mp4", [SCENE]).rename(name)
    assert [len(part) for part in read_frames(name)] == [1, 0]


def test_unknown_suffix_is_classified_by_content():
    write_video("a.mkv", [SCENE]).rename("video.bak")
    Path("image.bak").write_bytes(cv2.imencode(".png", SCENE)[1])
    Path("notes.txt").write_text("FFmpeg can render text as video.\n" * 100)
    assert list(filter(is_video, ["video.bak", "image.bak", "notes.txt"])) == ["video.bak"]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_and_aspect_ratio_are_applied(degrees, is_mirrored):
    def configure_stream(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    gradient = np.dstack([*np.mgrid[0:240:2, 0:160], np.full((120, 160), 90)]).astype(np.uint8)
    stored = np.ascontiguousarray(gradient[:, ::2])
    (frame,), _ = read_frames(write_video("a.mp4", [stored], configure_stream=configure_stream))
    expected = np.rot90(gradient, degrees // 90)
    assert_images_close(frame.image, expected[:, ::-1] if is_mirrored else expected)


def test_concatenated_streams_keep_their_own_geometry_and_increasing_times():
    def configure_stream(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)

    first = write_video("a.ts", [SCENE] * 9).read_bytes()
    second = write_video("b.ts", [SCENE[:64]] * 9, configure_stream=configure_stream).read_bytes()
    Path("joined.ts").write_bytes(first + second)
    frames, error = read_frames("joined.ts")
    assert [frame.image.shape[:2] for frame in frames] == [(120, 160)] * 9 + [(64, 320)] * 9
    assert [frame.time for frame in frames] == pytest.approx(np.arange(18) / 10) and not error


@pytest.mark.parametrize("framing", ["length", "chunked", "none"])
@pytest.mark.parametrize("name", ["a.ts", "a.mkv"])
def test_complete_file_over_http_drops_no_frame(name, framing):
    with serve_file(write_video(name).read_bytes(), framing) as url:
        frames, error = read_frames(f"{url}/{name}", delay=0.002)
    assert ([frame.number for frame in frames], error) == (list(range(FRAME_COUNT)), "")


@pytest.mark.parametrize(
    ("name", "framing", "fault", "expected"),
    [
        ("a.ts", "length", "stall", "timed out"),
        ("a.ts", "none", "stall", "timed out"),
        ("a.ts", "length", "reset", "reset"),
        ("a.ts", "chunked", "reset", "reset"),
        ("a.ts", "length", "close", "closed early"),
        ("a.mp4", "length", "close", "closed early"),
        ("a.mkv", "none", "close", "truncated"),
    ],
)
def test_connection_fault_is_reported(name, framing, fault, expected, monkeypatch):
    monkeypatch.setattr(video_module, "TIMEOUT_SECONDS", 1 if fault == "stall" else 15)
    path = write_video(name, **FORMATS[name])
    with serve_file(path.read_bytes(), framing, fault, list_packet_ranges(path)[70][0]) as url:
        frames, error = read_frames(f"{url}/{name}?key=hunter2")
    assert len(frames) == 70 and expected in error.splitlines()[-1] and "hunter2" not in error


def test_live_stream_drops_stale_frames_and_reports_its_end():
    with serve_camera(frame_count=150) as url:
        frames, error = read_frames(f"{url}/live", delay=0.05)
    assert frames[-1].number == 149 and frames[-1].dropped == 150 - len(frames) > 0
    assert "closed early" in error


def test_transport_stream_that_arrives_in_real_time_is_live(monkeypatch):
    monkeypatch.setattr(video_decoder, "_PROBE_SECONDS", 0.5)
    with (
        serve_in_real_time(write_video("a.ts"), 10, backlog_count=55) as url,
        VideoReader(url) as video,
    ):
        assert video.is_live


def test_camera_is_opened_with_v4l2(monkeypatch):
    def open_camera(device, mode, format, open_file=av.open):
        assert (device, format) == ("/dev/null", "v4l2")
        return open_file("a.mp4")

    write_video("a.mp4", [SCENE])
    monkeypatch.setattr(av, "open", open_camera)
    with VideoReader("/dev/null") as video:
        assert video.is_live
        assert_images_close(next(iter(video)).image, SCENE)
    with pytest.raises(PraeError, match="/dev/video987 does not exist"):
        VideoReader(987)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://a:b@cam:554/s", "rtsp://cam:554"),
        ("rtsp://a:b@c@cam/s", "rtsp://cam"),
        ("rtsp://a:b/c@cam/s", "rtsp://..."),
        ("rtmp://host/app/key", "rtmp://host"),
        ("clip@2.mp4", "clip@2.mp4"),
    ],
)
def test_url_is_redacted_to_its_host(url, expected):
    assert redact_source(url) == expected
