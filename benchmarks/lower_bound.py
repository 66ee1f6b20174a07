"""A lower bound on post-processing time: one pass over the scores that select candidates."""

from collections.abc import Sequence

from prae_deploy.data.detections import Array
from prae_deploy.spec.head import ABSENT, Head


def get_selection_scores(head: Head, tensors: Sequence[Array]) -> list[Array]:
    """Return a view of each level's objectness, or of its class scores if it has none."""
    views = []
    for level in head.levels:
        uses_class_scores = level.objectness == ABSENT
        (tensor, first), width = (
            (level.scores, head.num_classes) if uses_class_scores else (level.objectness, 1)
        )
        channels = slice(first, first + width) if uses_class_scores else first
        is_channels_last = head.channels_last[tensor]
        views.append(
            tensors[tensor][..., channels] if is_channels_last else tensors[tensor][:, channels]
        )
    return views


def scan_scores(views: Sequence[Array]) -> None:
    """Read every element of `views` once."""
    for view in views:
        view.max()
