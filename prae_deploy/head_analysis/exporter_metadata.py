"""Parses an exporter's metadata. It is optional and may be wrong, so it only breaks ties."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec

from ..spec.metadata import Preprocessing

_RF_DETR_KEY = "rfdetr_inference"
_MAX_NUMBER = 16_384
_MAX_TEXT_LENGTH = 1 << 22


type _PerChannel[T] = Annotated[list[T], msgspec.Meta(min_length=3, max_length=3)]


class _RfDetrMetadata(msgspec.Struct):
    """The keys that are used. `means` and `stds` apply to pixels of 0 to 1."""

    means: _PerChannel[Annotated[float, msgspec.Meta(ge=-10, le=10)]]
    stds: _PerChannel[Annotated[float, msgspec.Meta(ge=1e-6, le=10)]]
    class_names: list[str] = []
    class_id_to_name: dict[int, str] = {}


@dataclass(frozen=True)
class ExporterMetadata:
    """The values of Ultralytics' keys `names`, `task`, `kpt_shape` and `imgsz`, and RF-DETR's."""

    names: tuple[str, ...] = ()
    task: str | None = None
    keypoint_shape: tuple[int, int] | None = None
    image_size: tuple[int, int] | None = None
    preprocessing: Preprocessing | None = None
    activation: Literal["sigmoid"] | None = None
    names_by_index: Mapping[int, str] | None = None
    """Replaces `names` if some class indices have no name, as with COCO's 91 ids."""

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> "ExporterMetadata":
        """Parse a model's `metadata_props`, ignoring malformed values."""
        names, shape, size = (
            _parse_literal(properties.get(key)) for key in ("names", "kpt_shape", "imgsz")
        )
        size = [size, size] if isinstance(size, int) else size
        metadata = cls(
            _parse_names(names), properties.get("task"), _parse_pair(shape), _parse_pair(size)
        )
        try:
            rf_detr = msgspec.json.decode(properties.get(_RF_DETR_KEY, ""), type=_RfDetrMetadata)
        except (msgspec.DecodeError, RecursionError):
            return metadata
        mean, std = (tuple(round(255 * x, 4) for x in xs) for xs in (rf_detr.means, rf_detr.stds))
        return replace(
            metadata,
            preprocessing=Preprocessing(resize="stretch", mean=mean, std=std),
            activation="sigmoid",
            names_by_index=rf_detr.class_id_to_name or dict(enumerate(rf_detr.class_names)),
        )


def _parse_literal(text: str | None) -> object:
    if text is None or len(text) > _MAX_TEXT_LENGTH:
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return None


def _parse_names(value: object) -> tuple[str, ...]:
    if isinstance(value, dict):
        value = [value.get(n, value.get(str(n))) for n in range(len(value))]
    if not isinstance(value, list | tuple) or not all(type(name) in (str, int) for name in value):
        return ()
    # An escape can produce a lone surrogate, which UTF-8 cannot encode.
    return tuple(str(name).encode(errors="replace").decode() for name in value)


def _parse_pair(value: object) -> tuple[int, int] | None:
    match value:
        case [int(first), int(second)] if 0 < first <= _MAX_NUMBER and 0 < second <= _MAX_NUMBER:
            return first, second
    return None
