"""Model metadata stored as the engine's name, the only free text that TensorRT keeps in a plan.

A header or a trailer would stop trtexec, Triton and DeepStream from loading the file. Metadata that
exceeds `MAX_NAME_LENGTH` goes into a sidecar file, and the name holds that file's digest.
"""

import base64
import hashlib
import zlib
from pathlib import Path

from ....errors import PraeError
from ....spec.metadata import ModelMetadata, parse_metadata, serialize_metadata

MAX_NAME_LENGTH = 4095
_INLINE_PREFIX, _SIDECAR_PREFIX = "prae_deploy card ", "prae_deploy sha256 "


def get_sidecar_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def encode_engine_name(metadata: ModelMetadata) -> tuple[str, bytes | None]:
    """Return the engine's name, and the contents of its sidecar if it needs one."""
    text = serialize_metadata(metadata).encode()
    name = _INLINE_PREFIX + base64.b64encode(zlib.compress(text, 9)).decode()
    return (name, None) if len(name) <= MAX_NAME_LENGTH else (_make_digest_name(text), text)


def read_engine_metadata(name: str, engine: Path) -> ModelMetadata:
    """Return the metadata that `name` encodes, for the engine at the path `engine`.

    Raises:
        PraeError: The metadata is absent or damaged, or the sidecar is missing or modified.
    """
    if name.startswith(_INLINE_PREFIX):
        try:
            text = zlib.decompress(base64.b64decode(name.removeprefix(_INLINE_PREFIX)))
        except (ValueError, zlib.error) as error:
            raise PraeError(f"the prae_deploy metadata of {engine} is damaged: {error}") from error
    elif name.startswith(_SIDECAR_PREFIX):
        sidecar = get_sidecar_path(engine)
        if not sidecar.is_file() or _make_digest_name(text := sidecar.read_bytes()) != name:
            raise PraeError(
                f"{engine} needs the {sidecar.name} that was built with it, in the same directory"
            )
    else:
        raise PraeError(
            f"{engine} has no prae_deploy metadata; build it with `prae-deploy build`, "
            "or pass the fused model that it was built from as --card"
        )
    return parse_metadata(text.decode(errors="replace"), engine)


def _make_digest_name(text: bytes) -> str:
    return _SIDECAR_PREFIX + hashlib.sha256(text).hexdigest()
