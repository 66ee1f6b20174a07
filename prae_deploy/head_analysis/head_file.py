"""Reads and writes head files: JSON with head and input options, and an optional `Decoding`."""

import json
import zlib
from dataclasses import fields, replace
from pathlib import Path

from ..data.documents import read_json, wrap_parse_errors
from ..data.files import HEAD_FILE, is_stream, write_atomic
from ..errors import PraeError
from ..spec.serialization import Document, convert_document, format_document, migrate_document
from ..spec.settings import HeadHints, InputOptions, Options
from .decoding import Channels, Decoding

FORMAT_VERSION = 1
_CHECKSUM_KEY = "checksum"


def is_head_file(head: object) -> bool:
    """Whether a value of the `head` option is a path, and not a family name."""
    return isinstance(head, Path) or (isinstance(head, str) and head[-5:].lower() == ".json")


def apply_head_file(options: Options) -> Options:
    """Return `options` with the values of its head file, if any, for those that are not set.

    Raises:
        PraeError: The file is unreadable or invalid, or an option conflicts with its decoding.
    """
    if not is_head_file(options.hints.head):
        return options
    path = Path(options.hints.head or "")
    stored_hints, stored_image = _read_head_file(path)
    explicit_hints = _get_changed_fields(options.hints)
    del explicit_hints["head"]
    hints = replace(stored_hints, **explicit_hints)
    if hints.decoding:
        for name in _get_changed_fields(hints).keys() - {"head", "fuse_head", "decoding"}:
            raise PraeError(f"{name} conflicts with the decoding in {path}; change it there")
    image = replace(stored_image, **_get_changed_fields(options.image))
    return replace(options, hints=hints, image=image)


def save_head_file(path: Path, hints: HeadHints, image: InputOptions) -> None:
    """Write a head file, with a checksum of its values that detects later edits.

    Args:
        path: An existing file is replaced only if it is unedited, or the new one has its values.
        hints: The head's options.
        image: The preprocessing options.

    Raises:
        PraeError: A hand-written value would be lost, or `path` cannot be written.
    """
    document = {"format_version": FORMAT_VERSION} | _to_document(hints) | _to_document(image)
    hand_written = _read_hand_written_values(path)
    saved = json.loads(format_document(document))  # Tuples become lists.
    if lost_keys := [key for key, value in hand_written.items() if saved.get(key) != value]:
        raise PraeError(
            f"{path} may be hand-written or edited, and saving would change its "
            f"{', '.join(lost_keys)}; choose another name, or delete that file"
        )
    # Without a checksum, hand-written values stay protected from the next save.
    checksum = {} if hand_written else {_CHECKSUM_KEY: _compute_checksum(document)}
    write_atomic(path, HEAD_FILE, format_document(document | checksum))


def _read_head_file(path: Path) -> tuple[HeadHints, InputOptions]:
    document = read_json(path)
    with wrap_parse_errors(path):
        if not isinstance(document, dict):
            raise PraeError(f"a head file must be a JSON object, not {document!r:.80}")
        document = migrate_document({"format_version": 1} | document, {}, FORMAT_VERSION)
        document.pop(_CHECKSUM_KEY, None)
        decoding = document.pop("decoding", None)
        options = Options.from_keywords(document, HeadHints, InputOptions)
        if is_head_file(options.hints.head):
            raise PraeError(f"head must be a family name, not the file {options.hints.head}")
        if decoding is not None:
            decoding = convert_document(decoding, Decoding, forbid_unknown_keys=True)
    return replace(options.hints, decoding=decoding), options.image


def _read_hand_written_values(path: Path) -> Document:
    """Return the values of an existing file, unless its checksum shows that it is unedited."""
    if is_stream(path) or not path.is_file() or not path.stat().st_size:
        return {}
    with wrap_parse_errors(f"cannot replace {path}"):
        document = dict(read_json(path))
    return {} if document.pop(_CHECKSUM_KEY, None) == _compute_checksum(document) else document


def _compute_checksum(document: Document) -> str:
    return f"{zlib.crc32(json.dumps(document, sort_keys=True).encode()):08x}"


def _get_changed_fields(group: HeadHints | InputOptions | Decoding | Channels) -> Document:
    """Return the fields that differ from their defaults, and `coding`, which readers look for."""
    return {
        field.name: value
        for field in fields(group)
        if (value := getattr(group, field.name)) != field.default or field.name == "coding"
    }


def _to_document(group: HeadHints | InputOptions | Decoding | Channels) -> Document:
    return {
        name: _to_document(value) if isinstance(value, Decoding | Channels) else value
        for name, value in _get_changed_fields(group).items()
    }
