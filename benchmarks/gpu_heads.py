"""An upper bound on the gain of a sparse head on a GPU: the network without its box branches.

The ONNX graph runs as torch operators in half precision, replayed from a CUDA graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.nn import functional

from benchmarks.gpu_docs import BOX_BRANCHES_TITLE
from prae_deploy.benchmark.report import TimingRow, TimingTable
from prae_deploy.benchmark.timing import time_interleaved
from prae_deploy.head_analysis.loader import open_model
from prae_deploy.spec.settings import HeadHints, Options

# Each takes the node's attributes, then its inputs.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda _, left, right: left + right,
    "Concat": lambda attributes, *inputs: torch.cat(inputs, attributes["axis"]),
    "Conv": lambda attributes, *inputs: functional.conv2d(
        *inputs,
        stride=attributes["strides"],
        padding=attributes["pads"][:2],
        groups=attributes["group"],
    ),
    "MaxPool": lambda attributes, values: functional.max_pool2d(
        values, attributes["kernel_shape"], attributes["strides"], attributes["pads"][:2]
    ),
    "Resize": lambda _, values, __, scales: functional.interpolate(values, scale_factor=scales[2:]),
    "Split": lambda attributes, values, sizes=None: values.split(
        sizes or attributes["split"], attributes["axis"]
    ),
}


class TorchNetwork:
    """A YOLOv8 network up to its head's convolutions, at any batch size."""

    def __init__(self, model_path: Path, device: str, dtype: torch.dtype) -> None:
        model = open_model(model_path, Options(hints=HeadHints(fuse_head=True)))
        self.graph, self._device, self._dtype = model.network.graph, device, dtype
        self._constants: dict[ir.Value, Any] = {}
        self.outputs = list(self.graph.outputs)
        self.score_outputs = [self.outputs[level.scores.tensor] for level in model.head.levels]

    def compute_outputs(self, images: torch.Tensor, outputs: Sequence[ir.Value]) -> list[Any]:
        """Runs only the nodes that `outputs` depend on."""
        values: dict[ir.Value | None, Any] = {None: None, self.graph.inputs[0]: images}
        return [self._evaluate(output, values) for output in outputs]

    def _evaluate(self, value: Any, values: dict[ir.Value | None, Any]) -> Any:
        if value in values:
            return values[value]
        if (constant := self._get_constant(value)) is not None:
            return constant
        node = value.producer()
        if node.op_type == "Mul":  # x · sigmoid(x), as one kernel.
            results = functional.silu(self._evaluate(node.inputs[0], values))
        else:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            inputs = [self._evaluate(node_input, values) for node_input in node.inputs]
            results = _OPERATORS[node.op_type](attributes, *inputs)
        results = results if node.op_type == "Split" else [results]
        values.update(zip(node.outputs, results, strict=True))
        return values[value]

    def _get_constant(self, value: ir.Value) -> Any:
        """A tensor for a convolution's weights, a list for another constant, or else None."""
        if (
            value not in self._constants
            and (stored := ir.convenience.get_const_tensor(value)) is not None
        ):
            constant: Any = stored.numpy().tolist()
            if value.consumers()[0].op_type == "Conv":
                constant = torch.tensor(stored.numpy(), device=self._device, dtype=self._dtype)
                if constant.ndim == 4:
                    constant = constant.contiguous(memory_format=torch.channels_last)
            self._constants[value] = constant
        return self._constants.get(value)


def _capture_graph(run_network: Callable[[], object]) -> Callable[[object], None]:
    """Returns a function that replays `run_network` and waits for it."""
    run_network()  # cuDNN selects its algorithms.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_network()

    def replay_graph(_: object) -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay_graph


def time_box_branches(model_path: Path, seconds: float) -> TimingTable:
    """A sparse head pays off only if the ratio is well under 1, since it has a cost of its own."""
    torch.backends.cudnn.benchmark = True
    network, rows = TorchNetwork(model_path, "cuda", torch.float16), []
    variants = {"Whole network": network.outputs, "Without box branches": network.score_outputs}
    for batch_size in (1, 32):
        images = torch.rand(batch_size, 3, 640, 640, device="cuda", dtype=torch.float16)
        images = images.contiguous(memory_format=torch.channels_last)
        methods = {
            name: _capture_graph(partial(network.compute_outputs, images, outputs))
            for name, outputs in variants.items()
        }
        timings = time_interleaved(methods, [None], seconds)
        whole, reduced = timings.values()
        notes = {"Ratio": f"{reduced.compute_ratio(whole).median:.3f}"}
        rows.append(TimingRow(f"{model_path.stem}, batch {batch_size}", timings, notes))
    return TimingTable(BOX_BRANCHES_TITLE, "µs", rows)
