"""A small shape detector and the generator of its training scenes, for use offline."""

from pathlib import Path

from .scenes import NAMES, scene

# A YOLOv5-style export with no post-processing, written by `export/train_demo.py`.
MODEL = Path(__file__).with_name("detector.onnx")

__all__ = ["MODEL", "NAMES", "scene"]
