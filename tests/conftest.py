"""Marks and fixtures for every test."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from prae_deploy.runtime import gpu
from prae_deploy.runtime.gpu import find_gpus

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
# Real detectors and labelled images, which their licences keep out of this repository.
DATA = Path(os.environ.get("PRAE_DEPLOY_DATA", ROOT.parent / "shared" / "data"))
LONGEST_FILES = "test_install.py", "test_back_ends.py", "test_decompositions.py"


def find_missing_resource(item):
    """The reason to skip a test that needs a GPU or the real data, or None."""
    if item.get_closest_marker("gpu") and not find_gpus():
        return "no GPU"
    if "data" in item.fixturenames and not DATA.is_dir():
        return "no real models and images; set PRAE_DEPLOY_DATA"
    return None


def pytest_runtest_setup(item):
    if reason := find_missing_resource(item):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a skip for any reason but a missing GPU or missing data is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI") and not find_missing_resource(item):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


def pytest_report_header():
    return f"real models and images: {DATA if DATA.is_dir() else 'absent (PRAE_DEPLOY_DATA)'}"


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if {"rtx", "plugins"} & set(item.fixturenames):
            item.add_marker("tensorrt")
        if "data" in item.fixturenames:
            item.add_marker("published")
    # The longest files start first, so that no worker idles at the end.
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session")
def data():
    return DATA


@pytest.fixture
def mock_cupy(monkeypatch):
    """Replaces CuPy with its mock."""
    from prae_deploy.runtime.arrays import backends, gpu_calls
    from prae_deploy.runtime.arrays import cupy as kernels
    from tests.mocks import cupy

    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupyx", cupy.cupyx)
    monkeypatch.setattr(gpu, "find_gpus", lambda: [gpu.Gpu("mock", "87")])
    yield cupy
    cupy.reset_state()
    for cached in (
        kernels._compile_kernel,
        kernels._create_stream_wrapper,
        backends._create_backend,
        gpu_calls._get_gpu_call,
    ):
        cached.cache_clear()
    gpu_calls._scratch.__init__()


@pytest.fixture
def mock_tensorrt(mock_cupy, monkeypatch, no_plugin):
    """Also replaces TensorRT with its mock."""
    from tests.mocks import tensorrt

    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
