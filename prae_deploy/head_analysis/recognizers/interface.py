"""The interface that every recognizer implements."""

from collections.abc import Callable
from dataclasses import dataclass

from ...spec.settings import HeadHints
from ..adapters import HeadAdapter
from ..analysis import HeadAnalysis
from ..errors import Mismatch
from ..exporter_metadata import ExporterMetadata
from ..probing.decode_subgraph import DecodeSubgraph


@dataclass(frozen=True)
class RecognitionContext:
    """The inputs of a recognizer."""

    subgraph: DecodeSubgraph
    adapter: HeadAdapter
    hints: HeadHints
    metadata: ExporterMetadata


type Recognizer = Callable[[RecognitionContext], HeadAnalysis | Mismatch]
"""Returns the head, or a `Mismatch` if the model is of another kind, and the next one is tried.

It raises `PraeError` if the model is of its kind but is unsupported, is ambiguous or contradicts
the hints. It may append nodes to the graph, but must not change existing nodes or the outputs.
"""
