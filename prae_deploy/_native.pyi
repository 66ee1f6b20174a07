"""The compiled module. `plugins/python/module.cpp` documents it."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

class Tuning:
    tile_anchors: int
    select_threads: int
    cluster_threads: int
    spread_threads: int
    spread_blocks: int
    few_candidates: int
    team_lanes: int
    unsorted_candidates: int
    dependent_launch: bool

KERNEL_NAMES: list[str]

class KernelLauncher:
    def __init__(
        self,
        get_symbol: Callable[[str], int],
        kernels: Sequence[int],
        device: int,
        supports_dependent_launch: bool,
    ) -> None: ...

DataType = Enum("DataType", "FLOAT HALF INT32 OTHER")
Layout = Enum("Layout", "LINEAR HWC HWC8 HWC16 OTHER")

class _Plan:
    rows: int
    workspace_bytes: int
    launches: list[tuple[str, int, int, int]]
    def __init__(
        self, node: Any, inputs: Sequence[Any], labelled: bool, trimmed: bool, tuning: Tuning
    ) -> None: ...
    def launch(
        self,
        launcher: KernelLauncher,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None: ...
    def run(
        self,
        launcher: KernelLauncher,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None: ...

class _Node:
    Plan: type[_Plan]
    def __init__(self, attributes: dict[str, Any]) -> None: ...
    @staticmethod
    def attributes() -> dict[str, bool]: ...
    def outputs(self) -> list[tuple[DataType, list[int]]]: ...
    def accepts(self, position: int, *own_and_first: DataType | Layout) -> bool: ...

class CpCluster(_Node):
    def run(
        self, inputs: Sequence[NDArray[Any]], labels: NDArray[Any] | None, threads: int
    ) -> list[tuple[Any, ...]]: ...

class PNms(_Node):
    def run(
        self, inputs: Sequence[NDArray[Any]], leaders: NDArray[Any] | None
    ) -> list[tuple[Any, ...]]: ...

def decode(
    head: dict[str, Any], tensors: Sequence[NDArray[Any]]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]: ...
def checksum(attributes: dict[str, Any]) -> int: ...
def check_faults(faults: int) -> None: ...
def instruction_set() -> str: ...
