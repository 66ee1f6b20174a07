"""CpCluster and PNms as standard ONNX ops, for runtimes without the op library.

Each is written once, and traced in a `DecompositionMode`.
"""

from .cp_cluster import decompose_cp_cluster
from .loops import DecompositionMode
from .p_nms import decompose_p_nms

__all__ = ["DecompositionMode", "decompose_cp_cluster", "decompose_p_nms"]
