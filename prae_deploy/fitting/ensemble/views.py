"""An ensemble member's view: its input, computed from the shared input inside the graph."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from ...graph.builder import FLOAT, GraphBuilder, Tensor
from ...graph.colors import convert_colors, convert_to_input_layout, remove_normalization
from ...graph.resampling import ImageRegion, find_image_region, resample_region
from ...spec.letterbox import LetterboxTransform
from ...spec.metadata import PAD_VALUE, Preprocessing


class SharedInput:
    """The ensemble's input `image`, whose format is `preprocessing`."""

    def __init__(
        self, builder: GraphBuilder, image: ir.Value, preprocessing: Preprocessing
    ) -> None:
        self._builder, self._image, self._format = builder, image, preprocessing

    def add_view(
        self, transform: LetterboxTransform, target: Preprocessing, dtype: ir.DataType
    ) -> tuple[Tensor, Tensor | None]:
        """Build one member's input.

        Args:
            transform: The position of the whole shared input in the member's input.
            target: The member's format.
            dtype: The element type of the member's input.

        Returns:
            The input, and the per-image transform of its coordinates to those of the shared
            input. The latter is None where `transform` holds for every image.
        """
        builder, source, dynamic_transform = self._builder, self._format, None
        if (target, dtype, transform.size, transform.flip) == (
            (source, self._image.dtype, source.size, False)
        ):
            return builder.to_tensor(self._image), None
        if self._requires_unpadding(target):
            zoom = float(np.divide(transform.size, target.size).max())
            pixels, dynamic_transform = resample_region(
                self._pixels, self._region, source, target, zoom, transform.flip
            )
            pixels = convert_colors(pixels, source, target)
        else:
            pixels = self._apply_transform(transform, target)
        return convert_to_input_layout(pixels, target, dtype), dynamic_transform

    def _requires_unpadding(self, target: Preprocessing) -> bool:
        """A padded member with the input's aspect ratio would add the same amount of padding."""
        (height, width), (target_height, target_width) = self._format.size, target.size
        has_same_aspect = height * target_width == width * target_height
        is_padded = self._format.resize != "stretch"
        return is_padded and (target.resize == "stretch" or not has_same_aspect)

    def _apply_transform(self, transform: LetterboxTransform, target: Preprocessing) -> Tensor:
        builder, source, pixels = self._builder, self._format, self._pixels
        if transform.flip:
            pixels = builder.Slice(pixels, [-1], [-source.size[1] - 1], [3], [-1])
        if transform.size != source.size:
            shape = builder.Concat(builder.Shape(pixels).slice(0, 0, 2), transform.size, axis=0)
            pixels = builder.resize(pixels, shape)
        if transform.size != target.size:
            after = np.subtract(target.size, transform.size) - transform.offset
            pads = [0, 0, *transform.offset, 0, 0, *after.tolist()]
            unnormalized = remove_normalization(target)
            pixels = builder.Pad(
                convert_colors(pixels, source, unnormalized), pads, float(PAD_VALUE)
            )
            source = unnormalized
        return convert_colors(pixels, source, target)

    @cached_property
    def _pixels(self) -> Tensor:
        """The input as float32 NCHW."""
        pixels = self._builder.to_tensor(self._image).cast(FLOAT)
        if self._format.channels_last:
            return self._builder.Transpose(pixels, perm=[0, 3, 1, 2])
        return pixels

    @cached_property
    def _region(self) -> ImageRegion:
        return find_image_region(self._pixels, self._format)
