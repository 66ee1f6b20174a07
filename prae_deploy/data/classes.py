"""Class names: reading lists of them, and matching two lists by name."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import PraeError
from ..spec.settings import MAX_CLASSES
from .documents import read_json, read_lines, read_yaml, wrap_parse_errors
from .files import PathLike

YAML_SUFFIXES = (".yaml", ".yml")
UNMATCHED = -1

# Pascal VOC and Darknet spell four of COCO's classes their own way.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def read_names(path: PathLike) -> tuple[str, ...]:
    """Read class names from a data.yaml, a JSON list or mapping, or a text file of one per line.

    Raises:
        PraeError: The file cannot be read, or its names are invalid.
    """
    path = Path(path)
    if path.suffix.lower() in YAML_SUFFIXES:
        document = read_yaml(path)
    elif path.suffix.lower() == ".json":
        document = read_json(path)
    else:
        document = [line for _, line in read_lines(path)]
    with wrap_parse_errors(path):
        if isinstance(document, dict) and "names" in document:
            return parse_document_names(document)
        return parse_names(document)


def parse_document_names(document: Mapping[str, object]) -> tuple[str, ...]:
    """The `names` of a data.yaml, checked against `nc`: a lost name shifts all later classes."""
    names = parse_names(document["names"])
    if (class_count := document.get("nc")) and float(str(class_count)) != len(names):
        raise ValueError(f"nc is {class_count}, but names has {len(names)} entries")
    return names


def parse_names(entries: object) -> tuple[str, ...]:
    """Names from a list, or from a mapping of class index to name."""
    if isinstance(entries, dict) and all(key.isdecimal() for key in entries):
        by_index = {int(key): name for key, name in entries.items()}
        if missing := set(range(len(entries))) - set(by_index):
            raise ValueError(
                f"class {min(missing)} has no name; number the names from 0, with no gap"
            )
        entries = [by_index[index] for index in range(len(entries))]
    if not isinstance(entries, list) or not entries:
        raise ValueError("expected class names, as a list or as a mapping from index to name")
    if len(entries) > MAX_CLASSES:
        raise ValueError(f"{len(entries):,} names are more than the limit of {MAX_CLASSES:,}")
    for index, name in enumerate(entries):
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"the name of class {index} is empty, or is not text")
    return tuple(" ".join(name.split()) for name in entries)


def match_names(names: Sequence[str], targets: Sequence[str]) -> list[int]:
    """For each name, its index in `targets`, or UNMATCHED.

    An exact match takes precedence over one that ignores case, spaces, hyphens and underscores.
    """
    if tuple(names) == tuple(targets):  # Also where a name repeats.
        return list(range(len(names)))
    reversed_targets = list(enumerate(targets))[::-1]
    exact = {name: index for index, name in reversed_targets}
    normalized = {_normalize_class_name(name): index for index, name in reversed_targets}
    return [
        exact.get(name, normalized.get(_normalize_class_name(name), UNMATCHED)) for name in names
    ]


def _normalize_class_name(name: str) -> str:
    key = re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
    return _SYNONYMS.get(key, key)


def format_truncated_list(names: Sequence[object], max_count: int = 5) -> str:
    """Format the first `max_count` items and the count of the rest, for a message."""
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(str, names[:max_count])) + remainder


def infer_class_names(
    num_classes: int, name_lists: Sequence[Sequence[str]], owner: str
) -> tuple[str, ...]:
    """Select names for a model that has none: the first list with `num_classes` entries.

    Args:
        num_classes: The model's class count.
        name_lists: The candidates, of which the last is the labels'.
        owner: The model's name, for the error message.

    Raises:
        PraeError: No list has that length.
    """
    for names in name_lists:
        if len(names) == num_classes:
            return tuple(names)
    raise PraeError(
        f"{owner} has {num_classes} classes without names, and the labels have "
        f"{len(name_lists[-1])}; name them with `prae-deploy append --names FILE`"
    )
