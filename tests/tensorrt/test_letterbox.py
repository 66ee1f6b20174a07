"""The letterbox kernel: on a GPU where there is one, and over the shim everywhere."""

import numpy as np
import pytest
from cuda.bindings import nvrtc

from prae_deploy.runtime.backends.tensorrt import letterbox
from prae_deploy.runtime.preprocessing import preprocess_images
from prae_deploy.spec.metadata import Preprocessing


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({}, np.float32),
        ({"resize": "corner", "channel_order": "bgr", "std": (1.0,) * 3}, np.float16),
        (
            {"resize": "stretch", "mean": (120.0, 110.0, 100.0), "std": (58.0, 57.0, 56.0)},
            np.float32,
        ),
        ({"channels_last": True, "std": (1.0,) * 3}, np.uint8),
        ({"channels": 1}, np.float32),
    ],
)
def test_letterbox_matches_opencv_within_one_level(cupy, changes, dtype):
    preprocessing, random = Preprocessing((67, 90), **changes), np.random.default_rng(0)
    sizes = [(1, 1), (67, 90), (134, 180), (30, 17), (3, 5001), (801, 2), (333, 517)]
    images = [random.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
    images[-1] = images[-1][::-1, ::2]
    expected, transforms = preprocess_images(
        [image.copy() for image in images], preprocessing, dtype
    )
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        gpu_letterbox = letterbox.GpuLetterbox(preprocessing, expected.shape, dtype)
        gpu_letterbox.upload_images(images, transforms)
        gpu_letterbox.enqueue_kernel(len(images))
        stream.synchronize()
    levels = np.abs(gpu_letterbox.tensor.get() - expected.astype(float)) * min(preprocessing.std)
    assert levels.max() < 1.01 and levels.mean() < 0.15
    assert levels[1].max() < 1e-3 or preprocessing.channels == 1  # That image needs no resizing.


@pytest.mark.parametrize("architecture", [87, 90, 110])
def test_nvrtc_compiles_letterbox(architecture):
    _, program = nvrtc.nvrtcCreateProgram(letterbox.SOURCE.read_bytes(), b"letterbox.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{architecture}".encode()])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
