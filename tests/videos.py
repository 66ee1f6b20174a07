"""Generated video files, and a loopback HTTP server that delivers them with or without faults."""

import os
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import cv2
import numpy as np

from prae_deploy import demo

SCENE = cv2.resize(demo.scene(0)[0], (160, 120), interpolation=cv2.INTER_AREA)
FRAME_COUNT = 80


def write_video(
    path,
    images=None,
    *,
    codec="libx264",
    container_format=None,
    container_options=None,
    rate=10,
    milliseconds=None,
    audio_seconds=0,
    configure_stream=None,
):
    """By default, FRAME_COUNT frames that pan over SCENE, with a keyframe every 20."""
    images = images or [np.roll(SCENE, index, axis=1) for index in range(FRAME_COUNT)]
    with av.open(str(path), "w", container_format, container_options=container_options) as output:
        stream = output.add_stream(codec, rate)
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.pix_fmt, stream.cctx.gop_size = "yuv420p", 20
        time_base = Fraction(1, 1000) if milliseconds else 1 / Fraction(rate)
        stream.cctx.time_base = time_base
        if configure_stream:
            configure_stream(stream)
        audio = output.add_stream("aac", 8000) if audio_seconds else None
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, time_base
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
        if audio:
            silence = np.zeros((2, 8000 * audio_seconds), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "stereo")
            frame.sample_rate, frame.pts = 8000, 0
            output.mux(audio.encode(frame) + audio.encode())
    return Path(path)


def list_packet_ranges(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def read_with_opencv(path):
    capture, images = cv2.VideoCapture(str(path)), []
    while (image := capture.read()[1]) is not None:
        images.append(image)
    return images


def read_timestamps(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]


@contextmanager
def run_server(handle_request):
    """Yield a URL with credentials, whose GET requests go to `handle_request(handler, stop)`."""
    stop = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                handle_request(self, stop)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://admin:hunter2@127.0.0.1:{server.server_port}"
        finally:
            stop.set()
            server.shutdown()


def serve_file(content, framing="length", fault=None, byte_count=None):
    """Send `content[:byte_count]`, then "stall", "reset" or close the connection.

    `framing` is "length" for Content-Length, "chunked", or "none".
    """

    def handle_request(handler, stop):
        handler.send_response(200)
        body = content[:byte_count]
        if framing == "length":
            handler.send_header("Content-Length", len(content))
        elif framing == "chunked":
            handler.send_header("Transfer-Encoding", "chunked")
            body = b"%x\r\n%b\r\n" % (len(body), body) + b"0\r\n\r\n" * (fault is None)
        handler.end_headers()
        handler.wfile.write(body)
        if fault == "stall":
            stop.wait()
        elif fault == "reset":
            linger = struct.pack("ii", 1, 0)
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            os.close(handler.connection.detach())

    return run_server(handle_request)


def serve_camera(frame_count=10**9):
    """Motion JPEG at any path that contains "live", and status 404 elsewhere."""
    jpeg = cv2.imencode(".jpg", SCENE)[1].tobytes()
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"

    def handle_request(handler, stop):
        is_found = "live" in handler.path
        handler.send_response(200 if is_found else 404)
        handler.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        handler.end_headers()
        for _ in range(frame_count * is_found):
            handler.wfile.write(part % (len(jpeg), jpeg))
            if stop.wait(0.002):
                return

    return run_server(handle_request)


def serve_in_real_time(path, rate, backlog_count):
    """Send `backlog_count` frames of a transport stream at once, and the others at `rate`."""
    content, positions = path.read_bytes(), [start for start, _ in list_packet_ranges(path)]

    def handle_request(handler, stop):
        handler.send_response(200)
        handler.end_headers()
        start_time, sent = time.monotonic(), 0
        for index, position in enumerate(positions[backlog_count:]):
            stop.wait(start_time + index / rate - time.monotonic())
            handler.wfile.write(content[sent:position])
            sent = position

    return run_server(handle_request)
