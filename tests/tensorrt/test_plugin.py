"""The plugin in TensorRT's real registries, and built and run on the CUDA shim or a GPU."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from prae_deploy import PraeError
from prae_deploy.runtime.backends.tensorrt import library
from prae_deploy.runtime.backends.tensorrt.library import PLUGIN, REGISTRAR
from tests import cases, merge_cases, reference
from tests.conftest import ROOT
from tests.native.builds import build_target
from tests.native.harness import Driver
from tests.tensorrt.fixtures import (
    get_cached_path,
    get_lean_library,
    list_registered_plugins,
    make_fused_demo,
    run_python,
)

pytestmark = pytest.mark.tensorrt

CASES = cases.CASES | {f"merge-{name}": make for name, make in merge_cases.MERGE_CASES.items()}


def start_compiled_driver(variant, *tensorrt):
    get_cached_path("include")
    programs = (
        build_target(variant, name) for name in ("emulated_plugin_driver", "emulated_plugin")
    )
    return Driver(*programs, *tensorrt)


def start_python_driver(empty_directory):
    build_target("plain", "emulated_kernels")
    command = sys.executable, "-m", "tests.tensorrt.python_driver"
    paths = {
        "PYTHONPATH": f"{ROOT}:{get_cached_path('rtx')}",
        "PRAE_DEPLOY_PLUGIN_DIR": str(empty_directory),
    }
    return Driver(*command, build_target("plain", "python_plugin_driver"), **paths)


@pytest.fixture(
    scope="module", params=["lean10", "python", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def driver(request, tmp_path_factory):
    if request.param == "lean10":
        process = start_compiled_driver("plain", get_lean_library(10))
    elif request.param == "python":
        process = start_python_driver(tmp_path_factory.mktemp("no plugins"))
    else:
        directory, root = tmp_path_factory.mktemp("plugins"), get_cached_path("include").parent
        run_python(
            "-m",
            "prae_deploy",
            "build-plugin",
            "--tensorrt-root",
            root,
            PRAE_DEPLOY_PLUGIN_DIR=directory,
        )
        process = Driver(build_target("plain", "gpu_plugin_driver"), directory / PLUGIN)
    with process:
        yield process


@pytest.fixture(scope="module")
def sanitized():
    with start_compiled_driver("address") as process:
        yield process


def check_case(driver, name, **options):
    case = CASES[name]()
    expected = reference.p_nms if "weighted" in case.attributes else reference.cp_cluster
    cases.assert_same_rows(driver(*case, **options), expected(*case))


@pytest.mark.parametrize("name", CASES)
def test_plugin_matches_reference(driver, name):
    check_case(driver, name)


def test_channels_last_formats_match_linear_format(driver):
    for case, layout in cases.iter_feature_map_cases():
        for actual, expected in zip(driver(*case, layout=layout), driver(*case), strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("spare_batch", [0, 3])
@pytest.mark.parametrize("name", ["keypoints", "runtime_and_class_thresholds", "merge-paper_batch"])
def test_plugin_stays_within_profile_workspace(sanitized, name, spare_batch):
    check_case(sanitized, name, spare_batch=spare_batch)


@pytest.mark.parametrize("name", ["v5_raw", "merge-weighted_usual"])
def test_damaged_fields_raise(sanitized, name):
    for seed in range(300):
        with pytest.raises(PraeError, match=r"deserialising failed: \w+: the attribute"):
            sanitized(*CASES[name](), damage=seed)


@pytest.mark.parametrize(
    ("changes", "change_inputs", "message"),
    [
        ({"num_classes": 0}, list, "createPlugin failed: CpCluster: num_classes must be from 1"),
        ({"alphas": []}, list, "createPlugin failed: CpCluster: the attribute alphas"),
        ({"has_thresholds": 1}, list, "getOutputDataTypes failed: CpCluster: expected 3 inputs"),
        ({"num_classes": 9}, list, "configurePlugin failed: CpCluster: the tensor .* is too small"),
        ({}, lambda x: [x[0], x[1].astype(np.float16)], "supportsFormatCombination"),
        ({}, lambda x: [array.astype(np.int32) for array in x], "supportsFormatCombination"),
        (
            {},
            lambda x: [array[None, None] for array in x],
            "configurePlugin failed: .* 5 dimensions",
        ),
    ],
)
def test_invalid_node_fails_build_with_cause(sanitized, changes, change_inputs, message):
    attributes, inputs = CASES["xyxy"]()
    with pytest.raises(PraeError, match=message):
        sanitized(attributes | changes, change_inputs(inputs))


def test_python_plugin_rejects_damaged_engine_and_invalid_node(tmp_path, capfd):
    attributes, inputs = CASES["xyxy"]()
    with start_python_driver(tmp_path) as driver:
        for seed in range(4, 10):
            with pytest.raises(PraeError, match="deserialising failed"):
                driver(attributes, inputs, flip=seed)
        with pytest.raises(PraeError, match="configurePlugin failed"):
            driver(attributes | {"num_classes": 9}, inputs)
    stderr = capfd.readouterr().err
    assert "stored in the engine are damaged" in stderr and "is too small" in stderr


@pytest.mark.parametrize("name", ["v5_raw", "merge-weighted_usual"])
def test_python_and_compiled_plugins_serialize_identically(tmp_path, name):
    with start_python_driver(tmp_path) as python_form, start_compiled_driver("plain") as compiled:
        plans = []
        for driver in python_form, compiled:
            with pytest.raises(PraeError, match=r"workspace \d+.* checksum") as error:
                driver(*CASES[name](), describe=1)
            plans.append(str(error.value))
    assert plans[0] == plans[1]


LOAD = """
import numpy as np, tensorrt as trt
from prae_deploy.runtime.backends.tensorrt.library import load_plugin
from tests.merge_cases import MERGE_CASES

assert load_plugin(trt) == load_plugin(trt)
registry = trt.get_plugin_registry()
attributes, _ = MERGE_CASES["paper_usual"]()
values = {name: np.float32([value]) for name, value in attributes.items()}
fields = [trt.PluginField(*pair, trt.PluginFieldType.FLOAT32) for pair in values.items()]
creator = registry.get_creator("PNms", "1", "")
plugin = creator.create_plugin("node", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
core, builder = (plugin.get_capability_interface(trt.PluginCapabilityType(n)) for n in (0, 1))
print(trt.__version__[:2], core.plugin_name, builder.num_outputs)
print(registry.get_creator("CpCluster", "1", "").name)
"""


def test_plugin_built_for_10_loads_in_11(plugins):
    process = run_python("-c", LOAD, tensorrt="lean11", PRAE_DEPLOY_PLUGIN_DIR=plugins)
    assert process.stdout.split() == ["11", "PNms", "5", "CpCluster"]


def test_plugin_exports_two_symbols_and_links_no_nvidia_library(plugins):
    def get_output_tokens(*command):
        return subprocess.check_output([*command, plugins / PLUGIN], text=True).split()

    assert get_output_tokens("nm", "-D", "--defined-only")[2::3] == [
        "getCreators",
        "setLoggerFinder",
    ]
    assert not [
        word for word in get_output_tokens("readelf", "-d") if word.startswith(("[libnv", "[libcu"))
    ]


OPEN = """
import _ctypes, ctypes, sys, tensorrt as trt
for _ in range(2):
    _ctypes.dlclose(ctypes.CDLL(sys.argv[1])._handle)
print(*(creator.name for creator in trt.get_plugin_registry().all_creators))
"""


def test_dlopen_of_registrar_registers_plugins(plugins):
    assert list_registered_plugins(plugins / REGISTRAR) == ["CpCluster", "PNms"]


def test_registrar_does_not_crash_other_major_version(plugins):
    process = run_python("-c", OPEN, plugins / REGISTRAR, tensorrt="lean11")
    assert "built for TensorRT 10, which this host has not loaded" in process.stderr
    assert "CpCluster" not in process.stdout


# TensorRT-RTX builds no plugin layer, but it stores a library and loads it before any GPU work.
EMBED = """
import sys
from prae_deploy.deploy import engine_build, engine_model
lower = engine_model.lower_custom_ops
engine_model.lower_custom_ops = lambda model, *_: lower(model, "portable")
engine_build.build_engine(*sys.argv[1:], plugin="embedded")
"""
DESERIALISE = """
import pathlib, sys, tensorrt as trt
from prae_deploy.runtime.backends.tensorrt import api, engine
runtime = api.create_with_logger(trt.Runtime)
try:
    engine.deserialize_engine(runtime, pathlib.Path(sys.argv[1]), sys.argv[2] == "True")
except api.PraeError as error:
    print(error, file=sys.stderr)
print(*sorted(creator.name for creator in runtime.get_plugin_registry().all_creators or ()))
"""


def test_embedded_plugin_loads_only_if_allowed(plugins, tmp_path):
    onnx.save(make_fused_demo(target="portable"), model := tmp_path / "fused.onnx")
    engine = tmp_path / "a.engine"
    run_python("-c", EMBED, model, engine, tensorrt="rtx", PRAE_DEPLOY_PLUGIN_DIR=plugins)

    def load_engine(allowed, directory):
        return run_python(
            "-c", DESERIALISE, engine, allowed, tensorrt="rtx", PRAE_DEPLOY_PLUGIN_DIR=directory
        )

    refused = load_engine(False, tmp_path)
    assert not refused.stdout.split() and "--allow-host-code" in refused.stderr
    for directory in tmp_path, plugins:  # Without and with a copy of the machine's own.
        assert load_engine(True, directory).stdout.split() == ["CpCluster", "PNms"]


def test_rejected_library_raises(tmp_path):
    (tmp_path / PLUGIN).write_text("not a library")
    process = run_python(
        "-c", LOAD, tensorrt="lean11", check=False, PRAE_DEPLOY_PLUGIN_DIR=tmp_path
    )
    assert "PraeError: TensorRT 11.4.0.106 cannot load" in process.stderr


def test_compile_errors_name_missing_requirement(no_plugin, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "find_gpus", list)
    with pytest.raises(PraeError, match="--architectures 87"):
        library.compile_plugin()
    with pytest.raises(PraeError, match="does not exist"):
        library.compile_plugin(tmp_path / "absent", "87")
    with pytest.raises(PraeError, match=f"{REGISTRAR} has not been built.*build-plugin"):
        library.get_library_path(REGISTRAR)


def test_plugin_directory_depends_on_sources(monkeypatch, tmp_path):
    monkeypatch.delenv("PRAE_DEPLOY_PLUGIN_DIR", raising=False)
    monkeypatch.setattr(library, "sources_dir", lambda: tmp_path)
    (tmp_path / "plugins").mkdir()
    before = library.get_plugin_directory()
    (tmp_path / "plugins" / "box.h").write_text("changed")
    assert library.get_plugin_directory() != before
