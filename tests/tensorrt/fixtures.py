"""The parts of TensorRT that run without a GPU. `fetch.py` installs them."""

import os
import subprocess
import sys
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
import pytest

import prae_deploy
from prae_deploy import demo
from prae_deploy.runtime.backends.tensorrt import library
from tests.conftest import ROOT
from tests.native.builds import build_target, run_process
from tests.tensorrt.fetch import CACHE


def get_cached_path(name):
    if not (CACHE / name).exists():
        pytest.skip(f"no {name}: run python tests/tensorrt/fetch.py")
    return CACHE / name


def get_lean_library(major):
    return get_cached_path(f"lean{major}") / "tensorrt_lean_libs" / f"libnvinfer_lean.so.{major}"


def list_registered_plugins(library):
    """What TensorRT 10's registry holds once a host has opened `library`."""
    return run_process(
        build_target("plain", "registry_host"), get_lean_library(10), library
    ).split()


@cache
def make_fused_demo(**options):
    return prae_deploy.append(demo.MODEL, **options)


def assert_same_objects(actual, expected):
    """Other arithmetic in the network moves weak detections, but not the best half."""
    for result, reference in zip(actual, expected, strict=True):
        best = slice(len(reference) // 2 + 1)
        distances = np.abs(reference.boxes[best, None] - result.boxes).max(axis=2)
        distances[reference.classes[best, None] != result.classes] = np.inf
        assert distances.min(axis=1).max() < 4 and abs(len(result) - len(reference)) <= 2


def run_python(*arguments, tensorrt=None, check=True, **variables):
    """Run Python in a fresh process, where `import tensorrt` gives the named part."""
    paths = [ROOT, *([get_cached_path(tensorrt)] if tensorrt else [])]
    variables["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.fixture
def plugins(tmp_path_factory):
    """The directory that `build-plugin` fills, for Orin."""
    return _build_plugins(tmp_path_factory.getbasetemp())


@cache  # Two conftest files import the fixture, and a session scope would hold for each alone.
def _build_plugins(base_directory):
    root, directory = get_cached_path("include").parent, base_directory / "built plugins"
    command = ["-m", "prae_deploy", "build-plugin", "--tensorrt-root", root, "--architectures", 87]
    run_python(*command, PRAE_DEPLOY_PLUGIN_DIR=directory)
    return directory


@pytest.fixture
def no_plugin(monkeypatch, tmp_path):
    monkeypatch.setenv("PRAE_DEPLOY_PLUGIN_DIR", str(tmp_path / "no plugins"))
    monkeypatch.setattr(library, "get_native_directory", lambda: tmp_path / "no plugins")


@pytest.fixture
def rtx(monkeypatch, no_plugin):
    """TensorRT-RTX as this process's `tensorrt`: the real parser and builder, without plugins."""
    monkeypatch.syspath_prepend(get_cached_path("rtx"))
    monkeypatch.setitem(sys.modules, "tensorrt", import_module("tensorrt_rtx_bindings"))
    return sys.modules["tensorrt"]


@pytest.fixture
def rtx_only(monkeypatch, rtx):
    """TensorRT-RTX as pip installs it: the module `tensorrt_rtx`, and no `tensorrt`."""
    module = ModuleType("tensorrt_rtx")
    vars(module).update({name: x for name, x in vars(rtx).items() if name != "__name__"})
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", module)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    return module
