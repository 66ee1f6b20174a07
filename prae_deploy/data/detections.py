"""The result for one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..errors import import_optional
from .oriented_boxes import compute_corners

if TYPE_CHECKING:
    import supervision

    from .masks import LazyMasks

Array = Any  # A NumPy, CuPy or torch array.
_PER_IMAGE_FIELDS = "candidates", "names", "row_count"


@dataclass(slots=True, eq=False)
class Detections:
    """The detections of one image, in order of descending score.

    The arrays are NumPy, CuPy or torch arrays with one row for each detection. A field that the
    model or the function does not produce is None. `len` returns the number of detections.
    """

    boxes: Array
    """[N, 4] float32: x1, y1, x2, y2. For an oriented box, its upright hull."""
    scores: Array
    """[N] float32."""
    classes: Array
    """[N] int32."""
    indices: Array | None = None
    """[N] int32: the anchor, or the row of the input, that each detection came from."""
    candidates: int | None = None
    """The number of candidates before truncation to `max_candidates`."""
    extras: Array | None = None
    """[N, E] float32: the head's channels after its classes, such as mask coefficients."""
    keypoints: Array | None = None
    """[N, P, 2 or 3] float32: x, y and, where the model has it, visibility."""
    masks: Array | None = None
    """[N, height, width] bool."""
    names: Sequence[str] = ()
    """The model's name for each class index, if it has names."""
    lazy_masks: "LazyMasks | None" = field(default=None, repr=False)
    """In place of `masks`, in results that are not returned to the user."""
    oriented_boxes: Array | None = None
    """[N, 5] float32: cx, cy, w, h and the angle in radians, from the x axis to the y axis."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: int | slice | Array) -> Self:
        """Select detections.

        Args:
            rows: An index, a slice, a list of indices, or a mask such as `detections.scores > 0.5`.

        Returns:
            A `Detections` with those rows of every array. An index gives one of length 1.

        Raises:
            IndexError: An index is out of range.
        """
        if isinstance(rows, Integral):
            rows = [range(len(self))[int(rows)]]
        names = (x.name for x in fields(self) if x.name not in _PER_IMAGE_FIELDS)
        arrays = {name: getattr(self, name) for name in names}
        return replace(self, **{name: x[rows] for name, x in arrays.items() if x is not None})

    @property
    def class_names(self) -> list[str]:
        """Each detection's class name, or its class index as text if the model has no names."""
        return [self.names[n] if self.names else str(n) for n in self.classes.tolist()]

    def to_supervision(self) -> "supervision.Detections":
        """Convert to the `supervision` package's format, in host memory.

        Returns:
            A `supervision.Detections` with `class_name` and any `keypoints` in its `data`, and the
            corners of oriented boxes as `xyxyxyxy`.

        Raises:
            PraeError: `supervision` is not installed.
        """

        def to_numpy(array: Array) -> Array:
            return array if array is None else np.from_dlpack(array, device="cpu")

        data = {"class_name": np.array(self.class_names, str)}
        data |= {} if self.keypoints is None else {"keypoints": to_numpy(self.keypoints)}
        if self.oriented_boxes is not None:
            data["xyxyxyxy"] = compute_corners(to_numpy(self.oriented_boxes))
        return import_optional("supervision", "to_supervision").Detections(
            xyxy=to_numpy(self.boxes).copy(),
            mask=to_numpy(self.masks),
            confidence=to_numpy(self.scores),
            class_id=to_numpy(self.classes).astype(int),
            data=data,
        )
