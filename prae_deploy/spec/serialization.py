"""Converting documents to and from typed dataclasses, with errors that name the key and the value.

msgspec does the validation. This module prepares its input and rewrites its messages.
"""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, inspect

from ..errors import PraeError

type Document = dict[str, Any]
"""A parsed JSON object."""
type Migrations = Mapping[int, Callable[[Document], Document]]
"""For each format version but the current one, the function that converts it to the next."""

UnitFloat = Annotated[float, Meta(ge=0.0, le=1.0)]

_get_type_info: Callable[[type], inspect.Type] = cache(inspect.type_info)


def convert_document[T](
    document: object, cls: type[T], *, forbid_unknown_keys: bool = False, strict: bool = True
) -> T:
    """Validate `document` and convert it to `cls`.

    Args:
        document: Parsed JSON or keyword arguments. NumPy values are accepted, and a single value
            stands for a sequence of one.
        cls: A dataclass, or any other type that msgspec supports.
        forbid_unknown_keys: Whether a key that `cls` lacks is an error.
        strict: If false, 0 and 1 are accepted as booleans.

    Raises:
        PraeError: A key is missing or unknown, or a value has the wrong type or range.
    """
    normalizer = _Normalizer(forbid_unknown_keys)
    normalized = normalizer.normalize(document, _get_type_info(cls), "")
    try:
        return msgspec.convert(normalized, cls, strict=strict)
    except msgspec.ValidationError as error:
        reason, _, location = str(error).partition(" - at `$")
        path = location.rstrip("`").lstrip(".")
        if missing := re.fullmatch("Object missing required field `(.+)`", reason):
            raise PraeError(f"the key {_join_path(path, missing[1])} is missing") from error
        if isinstance(error.__cause__, PraeError) or path not in normalizer.visited:
            raise PraeError(f"{path}: {reason}" if path else reason) from error
        value, info = normalizer.visited[path]
        name = path or "the document"
        raise PraeError(f"{name} must be {_describe_type(info)}, not {value!r:.80}") from error


def migrate_document(document: object, migrations: Migrations, current_version: int) -> Document:
    """Return `document` in the format `current_version`, without its `format_version` key.

    Raises:
        PraeError: `format_version` is missing, invalid or above `current_version`.
    """
    version = convert_document(document, _Versioned).format_version
    if version > current_version:
        raise PraeError(
            f"format_version {version} needs a newer prae-deploy; "
            f"this release reads up to {current_version}"
        )
    assert isinstance(document, dict)
    migrated = {key: value for key, value in document.items() if key != "format_version"}
    for source_version in range(version, current_version):
        migrated = migrations[source_version](migrated)
    return migrated


def to_document(value: Any, format_version: int) -> Document:
    """Convert a dataclass to JSON types, with `format_version` as the first key."""
    # msgspec alone omits the fields that were parsed as defaults, and defaults may change.
    fields = msgspec.to_builtins(asdict(value), enc_hook=lambda numpy_value: numpy_value.tolist())
    return {"format_version": format_version, **fields}


def format_document(document: Document) -> bytes:
    """Indented JSON for a file that users read and edit. Each list of numbers is on one line."""
    text = json.dumps(document, indent=2, ensure_ascii=False)
    text = re.sub(r"\[\n[-+.,\de\s]+\]", lambda match: json.dumps(json.loads(match[0])), text)
    return f"{text}\n".encode()


def format_suggestion(word: str, candidates: Iterable[str], template: str = "{}") -> str:
    """The suffix of an error message about an unknown `word`; empty if no candidate is close."""
    matches = difflib.get_close_matches(word, candidates, n=1)
    return f"; try {template.format(matches[0])}" if matches else ""


class _Versioned(msgspec.Struct):
    format_version: Annotated[int, Meta(ge=1, le=999)]


class _Normalizer:
    """Converts a document to built-in types, and records the expected type at each path."""

    def __init__(self, forbid_unknown_keys: bool) -> None:
        self._forbid_unknown_keys = forbid_unknown_keys
        self.visited: dict[str, tuple[object, inspect.Type]] = {}

    def normalize(self, value: Any, info: inspect.Type, path: str) -> object:
        if hasattr(value, "tolist"):
            value = value.tolist()
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        info = _remove_none(info)
        self.visited[path] = value, info
        is_sequence = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        match info:
            case inspect.DataclassType() | inspect.StructType() if isinstance(value, Mapping):
                return self._normalize_fields(value, info.fields, path)
            case inspect.VarTupleType() if value is not None and not isinstance(value, Mapping):
                return [
                    self.normalize(item, info.item_type, f"{path}[{index}]")
                    for index, item in enumerate(value if is_sequence else [value])
                ]
            case inspect.TupleType() if is_sequence and len(value) == len(info.item_types):
                return [
                    self.normalize(item, item_type, f"{path}[{index}]")
                    for index, (item, item_type) in enumerate(
                        zip(value, info.item_types, strict=True)
                    )
                ]
        return value

    def _normalize_fields(
        self, values: Mapping[str, object], fields: Sequence[inspect.Field], path: str
    ) -> Document:
        types = {field.name: field.type for field in fields}
        for key in values.keys() - types.keys() if self._forbid_unknown_keys else ():
            suggestion = format_suggestion(key, types)
            raise PraeError(f"there is no key {_join_path(path, key)}{suggestion}")
        # None means "not set", except for a required field whose type includes it.
        nullable = {x.name for x in fields if x.required and _remove_none(x.type) is not x.type}
        return {
            key: self.normalize(value, types[key], _join_path(path, key))
            for key, value in values.items()
            if key in types and (value is not None or key in nullable)
        }


def _join_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _remove_none(info: inspect.Type) -> inspect.Type:
    """X for `X | None`."""
    if isinstance(info, inspect.UnionType) and info.includes_none and len(info.types) == 2:
        return next(member for member in info.types if not isinstance(member, inspect.NoneType))
    return info


def _describe_type(info: inspect.Type) -> str:
    match info:
        case inspect.IntType() | inspect.FloatType():
            noun = "an integer" if isinstance(info, inspect.IntType) else "a number"
            has_range = info.ge is not None and info.le is not None
            return f"{noun} from {info.ge:,} to {info.le:,}" if has_range else noun
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, info.values))}"
        case inspect.UnionType():
            return " or ".join(map(_describe_type, info.types))
        case inspect.TupleType():
            return f"a list of {len(info.item_types)} values"
        case inspect.VarTupleType(min_length=int() as low, max_length=int() as high):
            return (
                f"a list of {low:,} values"
                if low == high
                else f"a list of {low:,} to {high:,} values"
            )
        case inspect.VarTupleType(min_length=int()):
            return "a list that is not empty"
        case inspect.VarTupleType() | inspect.NamedTupleType():
            return "a list"
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "a string"
    return "a mapping"
