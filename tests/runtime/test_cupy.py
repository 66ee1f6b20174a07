"""The functions on GPU arrays give the CPU's results: over the shim, and on a real GPU."""

import ctypes
import importlib
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

import prae_deploy
from benchmarks import gpu, workloads
from prae_deploy import Detections, PraeError, _native
from prae_deploy.libraries import sources_dir
from prae_deploy.runtime.arrays import backends
from prae_deploy.runtime.arrays import cupy as kernels
from prae_deploy.runtime.arrays.nodes import get_cluster_node
from tests.conftest import ROOT
from tests.native.builds import run_process
from tests.runtime.inputs import make_labelled_boxes, make_v5_output, make_v8_output

FIELDS = "boxes", "scores", "classes", "indices"


@pytest.fixture(params=["mock_cupy", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "real":
        return importlib.import_module("cupy")
    return request.getfixturevalue("mock_cupy")


def assert_same(detections, expected, array_type, fetch=lambda array: array.get()):
    assert len(expected) > 0
    for name in FIELDS + ("extras",) * (expected.extras is not None):
        assert isinstance(getattr(detections, name), array_type)
        np.testing.assert_array_equal(fetch(getattr(detections, name)), getattr(expected, name))
    assert detections.candidates == expected.candidates


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("head", "make", "options"),
    [
        ("yolov5", make_v5_output, {}),
        ("yolov8", make_v8_output, {"preset": "eval"}),
        ("yolov8", make_v8_output, {"num_classes": 3, "class_thresholds": {1: 0.6}}),
    ],
)
def test_postprocess(cupy, head, make, options, dtype):
    output = make(batch=2).astype(dtype)
    on_gpu = prae_deploy.postprocess(cupy.asarray(output), head, **options)
    for pair in zip(on_gpu, prae_deploy.postprocess(output, head, **options), strict=True):
        assert_same(*pair, cupy.ndarray)


def test_cp_cluster_and_p_nms(cupy):
    arrays = make_labelled_boxes(301)
    detections = prae_deploy.cp_cluster(*map(cupy.asarray, arrays))
    assert_same(detections, prae_deploy.cp_cluster(*arrays), cupy.ndarray)

    members = [[array[start::2] for array in arrays] for start in (0, 1)]
    merged = prae_deploy.p_nms([Detections(*map(cupy.asarray, member)) for member in members])
    assert_same(
        merged, prae_deploy.p_nms([Detections(*member) for member in members]), cupy.ndarray
    )


def test_no_boxes_and_no_images(cupy):
    assert len(prae_deploy.cp_cluster(*map(cupy.asarray, make_labelled_boxes(0)))) == 0
    assert prae_deploy.postprocess(cupy.asarray(make_v8_output()[:0]), "yolov8") == []


def test_faults_found_on_the_device_are_raised(cupy):
    boxes, scores, classes = map(cupy.asarray, make_labelled_boxes(50))
    with pytest.raises(PraeError, match="logits"):
        prae_deploy.cp_cluster(boxes, scores * 9, classes)
    with pytest.raises(PraeError, match="32 bits"):
        prae_deploy.cp_cluster(boxes, scores, classes + 2**40)
    with pytest.raises(PraeError, match="different devices"):
        prae_deploy.cp_cluster(boxes, scores.get(), classes)


@pytest.mark.parametrize(
    ("options", "launches"), [({}, 5), ({"max_candidates": 256}, 2), ({"preset": "eval"}, 5)]
)
def test_number_of_launches(options, launches):
    node = get_cluster_node(
        "yolov8", (shape := (1, 84, 8400),), **{"preset": "deploy"} | options
    ).native
    specs = [(_native.DataType.FLOAT, shape, None, _native.Layout.LINEAR)]
    assert len(node.Plan(node, specs, False, False, _native.Tuning()).launches) == launches


def make_alternating_outputs():
    """Sparse, sparse, dense, dense, sparse and sparse, all of one shape."""
    sparse, dense = (
        workloads.make_dense_crowd(people, 6, 400).samples[0].tensors[0] for people in (5, 50)
    )
    return [sparse, sparse, dense, dense, sparse, sparse]


def test_results_do_not_depend_on_the_density_of_earlier_images(cupy):
    for output in make_alternating_outputs():
        (detections,) = prae_deploy.postprocess(cupy.asarray(output), "yolov8")
        assert_same(detections, prae_deploy.postprocess(output, "yolov8")[0], cupy.ndarray)


def test_postprocess_skips_multi_block_kernels_for_sparse_images(mock_cupy):
    launch_counts = []
    for output in make_alternating_outputs():
        mock_cupy.launched_kernels.clear()
        prae_deploy.postprocess(mock_cupy.asarray(output), "yolov8")
        launch_counts.append(len(mock_cupy.launched_kernels))
    assert launch_counts == [2, 2, 5, 5, 5, 2]


def test_postprocess_runs_on_thread_without_cuda_context(cupy):
    output = make_v8_output()
    on_gpu, (expected,) = cupy.asarray(output), prae_deploy.postprocess(output, "yolov8")
    for _ in range(2):  # The second thread finds everything cached.
        with ThreadPoolExecutor(1) as executor:
            (detections,) = executor.submit(prae_deploy.postprocess, on_gpu, "yolov8").result()
        assert_same(detections, expected, cupy.ndarray)


def test_driver_error_message_has_error_name(mock_cupy):
    with mock_cupy.cuda.Stream(non_blocking=True) as stream:
        output = mock_cupy.asarray(make_v8_output())
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="cuStreamSynchronize: CUDA_ERROR_STREAM_CAPTURE"):
            prae_deploy.postprocess(output, "yolov8")
        with pytest.raises(mock_cupy.CUDARuntimeError):
            stream.end_capture()


@pytest.mark.tensorrt
def test_driver_declarations_match_the_cuda_header(tmp_path):
    source = ROOT / "tests/native/cuda_driver_check.cpp"
    run_process("nvcc", "-std=c++17", f"-I{ROOT}/plugins", "-c", source, "-o", tmp_path / "check.o")


@pytest.mark.filterwarnings("ignore::prae_deploy.TruncationWarning")
def test_spatial_index_limits_pair_tests(mock_cupy):
    (crowd,) = workloads.make_dense_crowd().samples[0].tensors
    tests = ctypes.c_longlong.in_dll(
        mock_cupy.load_library("emulated_kernels"), "prae_shim_pair_tests"
    )
    tests.value = 0
    (detections,) = prae_deploy.postprocess(mock_cupy.asarray(crowd), "yolov8")
    assert_same(detections, prae_deploy.postprocess(crowd, "yolov8")[0], mock_cupy.ndarray)
    assert detections.candidates**2 * 3 / 30 > tests.value > detections.candidates * 2 * 10


@pytest.mark.parametrize("options", [{}, {"num_classes": 3, "class_thresholds": {1: 0.6}}])
def test_cupy_graph_captures_postprocess_padded(cupy, options):
    first, second = make_v8_output(batch=2), make_v8_output(batch=2)[::-1] * np.float32(0.9)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = cupy.asarray(first)
        warm_up = prae_deploy.postprocess_padded(inputs, "yolov8", **options)
        stream.begin_capture()
        rows = prae_deploy.postprocess_padded(inputs, "yolov8", **options)
        graph = stream.end_capture()
        assert warm_up.count.get().all()
        inputs[...] = cupy.asarray(second)
        graph.launch()
        expected = prae_deploy.postprocess_padded(second, "yolov8", **options)
        for actual, expected_array in zip(rows, expected, strict=True):
            np.testing.assert_array_equal(
                actual if actual is None else actual.get(), expected_array
            )
    detections = prae_deploy.postprocess(second, "yolov8", **options)[1]
    assert expected.count[1] == len(detections) and not expected.boxes[1, len(detections) :].any()
    np.testing.assert_array_equal(expected.boxes[1, : len(detections)], detections.boxes)


@pytest.mark.parametrize("copied", ["float64", "cropped"])
def test_cupy_capture_rejects_input_copy(cupy, copied):
    grids = [np.full((1, depth, 8, 10), 0.1, np.float32) for depth in (3, 4)]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = [
            array[..., :8].astype(float) if copied == "float64" else array[..., :8]
            for array in map(cupy.asarray, grids)
        ]
        prae_deploy.postprocess_padded(inputs, "centernet", image_size=(32, 32))
        stream.begin_capture()
        with pytest.raises(PraeError, match="cannot capture"):
            prae_deploy.postprocess_padded(inputs, "centernet", image_size=(32, 32))
        stream.end_capture()


def test_mock_pool_retains_freed_block(mock_cupy):
    block = weakref.ref(mock_cupy.cuda.alloc(64).memory)
    assert block() is not None
    mock_cupy.reset_state()
    assert block() is None


@pytest.fixture(params=["mock_cupy", pytest.param("real", marks=pytest.mark.gpu)])
def torch_device(request, monkeypatch):
    """Without a GPU, tensors in host memory take the GPU's path, over the shim."""
    if request.param == "real":
        return "cuda"
    request.getfixturevalue("mock_cupy")
    array_type = backends.TorchGpuBackend(0, torch)
    array_type.device = torch.device("cpu")
    monkeypatch.setattr(
        backends,
        "_create_backend",
        cache(lambda _, used: array_type if used else backends.NUMPY_BACKEND),
    )
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    return "cpu"


def test_torch_tensors(torch_device):
    def tensors(*arrays):
        return [torch.tensor(array, device=torch_device) for array in arrays]

    def check(detections, expected):
        assert_same(detections, expected, torch.Tensor, lambda tensor: tensor.cpu().numpy())

    output, options = make_v8_output(batch=2), {"num_classes": 3, "class_thresholds": {1: 0.6}}
    (tensor,) = tensors(output.astype(float))
    expected = prae_deploy.postprocess(output, "yolov8", **options)
    check(prae_deploy.postprocess(tensor.requires_grad_(), "yolov8", **options)[1], expected[1])
    boxes, scores, classes = make_labelled_boxes(301)
    arrays = boxes, scores, classes.astype(np.int32)
    check(prae_deploy.cp_cluster(*tensors(*arrays)), prae_deploy.cp_cluster(*arrays))
    merged = prae_deploy.p_nms([Detections(*tensors(*arrays))] * 2, [2, 1])
    check(merged, prae_deploy.p_nms([Detections(*arrays)] * 2, [2, 1]))
    undecoded = np.random.default_rng(0).random((1, 84, 8), np.float32)
    detections = prae_deploy.postprocess(*tensors(undecoded), "yolox")
    check(*detections, *prae_deploy.postprocess(undecoded, "yolox"))


@pytest.mark.gpu
def test_torch_graph_captures_postprocess_padded():
    output = make_v8_output(batch=2)
    inputs, graph = torch.zeros(output.shape, device="cuda"), torch.cuda.CUDAGraph()
    prae_deploy.postprocess_padded(inputs, "yolov8")
    with torch.cuda.graph(graph):
        rows = prae_deploy.postprocess_padded(inputs, "yolov8")
    inputs.copy_(torch.from_numpy(output))
    graph.replay()
    for actual, expected_array in zip(
        rows[:6], prae_deploy.postprocess_padded(output, "yolov8"), strict=False
    ):
        np.testing.assert_array_equal(actual.cpu(), expected_array)


@pytest.mark.gpu
def test_torch_tensors_on_a_side_stream():
    output = make_v8_output(batch=3)
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros(output.shape, device="cuda")
        pinned = torch.from_numpy(output).pin_memory()
        torch.cuda._sleep(100_000_000)  # On any other stream, the kernels would see zeros.
        late.copy_(pinned, non_blocking=True)
        detections = prae_deploy.postprocess(late, "yolov8")
    for pair in zip(detections, prae_deploy.postprocess(output, "yolov8"), strict=True):
        assert_same(*pair, torch.Tensor, lambda tensor: tensor.cpu().numpy())


@pytest.mark.parametrize(
    ("architecture", "is_oriented"),
    [("sm_87", False), ("sm_90", False), ("sm_110", False), ("sm_90", True)],
)
def test_nvrtc_compiles_kernel_source(architecture, is_oriented):
    from cuda.bindings import nvrtc

    code, options = kernels.get_kernel_source(is_oriented)
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernels.cu", 0, [], [])
    # CuPy adds the last two.
    options = *options, f"-arch={architecture}", "-ftz=true", "--device-as-default-execution-space"
    (status,) = nvrtc.nvrtcCompileProgram(
        program, len(options), [option.encode() for option in options]
    )
    # NVRTC writes into it, and Python shares every `bytes` of length one.
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (int(status), log.strip(b" \0").decode()) == (0, "")
    binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, binary)
    compiled = [name for name in _native.KERNEL_NAMES if name.encode() in binary]
    assert compiled == [
        name for name in _native.KERNEL_NAMES if ("oriented" in name) == is_oriented
    ]


def test_header_edit_changes_cupy_cache_key(tmp_path, monkeypatch):
    shutil.copytree(sources_dir() / "plugins", tmp_path / "plugins")
    monkeypatch.setattr(kernels, "sources_dir", lambda: tmp_path)
    before = kernels.get_kernel_source()
    with (tmp_path / "plugins/core/messages.h").open("a") as header:
        header.write("// edited\n")
    assert kernels.get_kernel_source() != before


def test_gpu_benchmark_completes_on_mock(mock_cupy, monkeypatch):
    """Finds errors in the script without spending time on a real GPU."""
    monkeypatch.setattr(workloads, "IMAGE_COUNT", 1)
    monkeypatch.setattr(workloads.make_dense_crowd, "__defaults__", (3, 4, 64))
    monkeypatch.setattr(
        workloads, "make_batched", lambda source, _, real=workloads.make_batched: real(source, 2)
    )
    monkeypatch.setattr(gpu, "SWEEP", {"spread_blocks": [2]})
    bench, data = gpu.GpuBenchmark(seconds=0, rotation=1, replays=1), workloads.BenchmarkData(None)
    assert "Pipeline / kernels" in gpu.time_latency(bench, data, "cpu").to_markdown()
    assert "batch 2" in gpu.time_batches(bench, data, "cpu").to_markdown()
    assert "Speed-up" in gpu.time_boxes(bench, data, "cpu", [50]).to_markdown()
    assert [row.name for row in gpu.sweep_tuning(bench, data).rows] == [
        "default",
        "spread_blocks 2",
    ]
