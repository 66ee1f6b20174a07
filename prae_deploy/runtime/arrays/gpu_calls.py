"""A node on GPU arrays. The host's part of a call is as long as the GPU's, so it does little."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from itertools import accumulate
from typing import Any

import numpy as np

from ... import _native
from ...data.detections import Array, Detections
from ...spec.nodes import PaddedDetections
from .backends import GpuBackend
from .cupy import LaunchPlan, Node

_TYPES = {"f": _native.DataType.FLOAT, "e": _native.DataType.HALF, "i": _native.DataType.INT32}


class _Scratch(threading.local):
    """Memory for calls that wait for their result, and so are done with it when they return."""

    def __init__(self) -> None:
        self.workspaces: dict[GpuBackend, tuple[int, Any]] = {}
        self.counts, self.counts_address = np.zeros(0, np.int32).data, 0

    def get_workspace(self, backend: GpuBackend, size: int) -> int:
        if self.workspaces.get(backend, (0,))[0] < size:
            self.workspaces[backend] = size, backend.xp.cuda.alloc(size)
        return self.workspaces[backend][1].ptr

    def get_pinned_counts(self, size: int) -> int:
        """The kernels write the counts straight to the host, which avoids a copy."""
        if len(self.counts) < size:
            pinned = import_module("cupyx").zeros_pinned(max(size, 1024), np.int32)
            self.counts, self.counts_address = pinned.data, pinned.ctypes.data
        return self.counts_address


_scratch = _Scratch()


class GpuCall:
    """One node on arrays of one set of shapes. Each result is a view of one new block."""

    def __init__(
        self, backend: GpuBackend, node: Node, layouts: Any, labelled: bool, padded: bool
    ) -> None:
        linear, other = _native.Layout.LINEAR, _native.DataType.OTHER
        specs = [
            (_TYPES.get(t.char, other), shape, strides, linear) for t, shape, strides in layouts
        ]
        self._backend, self._plan = backend, LaunchPlan(node, specs, labelled, trimmed=not padded)
        self._is_cluster_node, outputs = isinstance(node, _native.CpCluster), node.outputs()
        self._extras_width = outputs[6][1][1] if len(outputs) > 6 else 0
        # Where the boxes, scores, classes, indices and extras start, and where they end.
        rows = self._plan.batch * self._plan.rows
        self._word_offsets = list(
            accumulate((rows * n for n in (4, 1, 1, 1, self._extras_width)), initial=0)
        )

    def run_trimmed(self, addresses: Sequence[int]) -> list[Detections]:
        """Waits for the stream, since only the device knows the arrays' lengths."""
        backend, plan, extras_width = self._backend, self._plan, self._extras_width
        _, scores, classes, indices, extras, end = self._word_offsets
        batch, is_cluster_node = plan.batch, self._is_cluster_node
        start, view_floats, view_ints = backend.allocate_block(end)
        counts = _scratch.get_pinned_counts(3 * batch)
        workspace = _scratch.get_workspace(backend, plan.workspace_bytes)
        outputs = self._get_output_addresses(start, counts, counts + 8 * batch)
        plan.launch_and_wait(addresses, outputs, workspace, backend.get_stream_handle())
        values, results = _scratch.counts, []
        for image in range(batch):
            count, row = values[image], image * plan.rows
            if is_cluster_node and (faults := values[2 * batch + image]):
                _native.check_faults(faults)
            detections = Detections(
                view_floats((count, 4), (4, 1), 4 * row),
                view_floats((count,), (1,), scores + row),
                view_ints((count,), (1,), classes + row),
                view_ints((count,), (1,), indices + row),
                values[batch + image] if is_cluster_node else None,
            )
            if extras_width:
                first_word = extras + row * extras_width
                detections.extras = view_floats(
                    (count, extras_width), (extras_width, 1), first_word
                )
            results.append(detections)
        return results

    def run_padded(self, addresses: Sequence[int]) -> PaddedDetections:
        """Does not wait. The workspace is part of the block, so it lives as long as the result."""
        backend, plan, extras_width = self._backend, self._plan, self._extras_width
        _, scores, classes, indices, extras, counts = self._word_offsets
        batch, rows = plan.batch, plan.rows
        workspace = counts + 2 * batch
        start, view_floats, view_ints = backend.allocate_block(
            workspace + plan.workspace_bytes // 4 + 1
        )
        outputs = self._get_output_addresses(start, start + 4 * counts, 0)
        plan.launch_kernels(addresses, outputs, start + 4 * workspace, backend.get_stream_handle())
        return PaddedDetections(
            view_ints((batch, 1), (1, 1), counts),
            view_floats((batch, rows, 4), (4 * rows, 4, 1), 0),
            view_floats((batch, rows), (rows, 1), scores),
            view_ints((batch, rows), (rows, 1), classes),
            view_ints((batch, rows), (rows, 1), indices),
            view_ints((batch, 1), (1, 1), counts + batch),
            view_floats((batch, rows, extras_width), (rows * extras_width, extras_width, 1), extras)
            if extras_width
            else None,
        )

    def _get_output_addresses(self, start: int, counts: int, faults: int) -> tuple[int, ...]:
        """In the order of the native `PaddedDetections`."""
        _, scores, classes, indices, extras, _ = self._word_offsets
        return (
            counts,
            start,
            start + 4 * scores,
            start + 4 * classes,
            start + 4 * indices,
            counts + 4 * self._plan.batch,
            start + 4 * extras,
            faults,
        )


_get_gpu_call = lru_cache(256)(GpuCall)


def run_on_gpu(
    backend: GpuBackend,
    node: Node,
    tensors: Sequence[Array],
    labels: Array = None,
    padded: bool = False,
) -> Any:
    layouts = tuple(
        [(backend.get_dtype(array), array.shape, backend.get_strides(array)) for array in tensors]
    )
    call = _get_gpu_call(backend, node, layouts, labels is not None, padded)
    addresses = list(map(backend.get_address, tensors if labels is None else (*tensors, labels)))
    return call.run_padded(addresses) if padded else call.run_trimmed(addresses)
