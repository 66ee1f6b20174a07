"""The option `tile`: checking that a model supports it, and preparing its network."""

from ..errors import PraeError
from ..spec.metadata import ModelMetadata
from ..spec.settings import LIMIT_OPTIONS, Options
from ..spec.tiles import MAX_TILED_ROWS, TileSpec
from .input_shape import set_batch
from .loader import LoadedModel
from .resizing import get_declared_dimensions


def resolve_tiles(model: LoadedModel, options: Options) -> TileSpec:
    """Return the tiles of an unfused model. Mutates `model.network`, whose batch becomes dynamic.

    A network that cannot take another batch keeps its batch of 1.

    Raises:
        PraeError: The model or another option does not support `tile`.
    """
    _check_options(model.metadata, options)
    try:
        set_batch(model, "dynamic")
    except PraeError as error:
        if (batch := get_declared_dimensions(model.network)[0]) != 1:
            raise PraeError(
                f"tile needs a batch of 1, and the model's is fixed at {batch}; export it again"
            ) from error
    preprocessing, settings = model.metadata.preprocessing, options.resolve_settings(model.head)
    return TileSpec(
        preprocessing.size,
        options.tiles.overlap,
        preprocessing.resize,
        {name: min(getattr(settings, name), MAX_TILED_ROWS) for name in LIMIT_OPTIONS},
        allows_batch=get_declared_dimensions(model.network)[0] is None,
    )


def _check_options(metadata: ModelMetadata, options: Options) -> None:
    if not metadata.input:
        raise PraeError("tile needs a model with an image input")
    if metadata.task == "segment":
        raise PraeError(
            "tile does not support masks, since each view has its own prototypes; "
            "use a detection or pose model"
        )
    if options.outputs.indices:
        raise PraeError("indices cannot be combined with tile: every view has the same anchors")
    if options.target_options.batch not in (None, 1):
        raise PraeError("batch cannot be combined with tile, which takes one frame in each call")
    if "rect" in options.explicit_names and options.image.rect:
        raise PraeError("rect cannot be combined with tile, whose views all have one size")
