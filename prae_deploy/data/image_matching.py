"""Matching the image paths of a run or a result file with the paths of labelled images.

Either side may come from another machine or working directory, and file names may repeat in
several directories. Paths are therefore compared by their longest common suffix.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import file_digest
from pathlib import Path, PureWindowsPath

from ..errors import PraeError
from .files import PathLike

type Parts = tuple[str, ...]


def match_images(paths: Sequence[PathLike], labelled_paths: Sequence[Path]) -> dict[int, int]:
    """Match each labelled image with at most one of `paths`, in linear time.

    Two paths match if neither shares a longer suffix with a third one. A match is rejected if the
    files differ in content, or if it contradicts the directory mapping of a longer match: once
    `/a/val/0.jpg` is `/b/val/0.jpg`, `/a/train/1.jpg` is not `/b/val/1.jpg`.

    Args:
        paths: POSIX or Windows paths, which need not exist.
        labelled_paths: The paths of the labelled images, which need not exist.

    Returns:
        A mapping from an index in `paths` to an index in `labelled_paths`.

    Raises:
        PraeError: A match is ambiguous, or all images of the same name are different files.
    """
    labelled = _PathSet([os.path.normpath(path.absolute()) for path in labelled_paths])
    queries = _PathSet(_localize_paths(paths, labelled.paths))
    query_groups, labelled_groups = (
        queries.group_by_suffix(labelled),
        labelled.group_by_suffix(queries),
    )
    matches: dict[int, int] = {}
    suffixes = sorted(
        (key for key in query_groups if key in labelled_groups), key=len, reverse=True
    )
    for suffix in suffixes:
        query_indices = queries.filter_consistent(query_groups[suffix], len(suffix))
        labelled_indices = labelled.filter_consistent(labelled_groups[suffix], len(suffix))
        if not query_indices or not labelled_indices:
            continue
        for query, target in _match_group(
            {index: queries.paths[index] for index in query_indices},
            {index: labelled.paths[index] for index in labelled_indices},
            len(suffix),
        ):
            matches[query] = target
            queries.add_root(query, len(suffix))
            labelled.add_root(target, len(suffix))
    if suffixes and not matches:
        raise PraeError(
            f"no image is a labelled one: {paths[query_groups[suffixes[0]][0]]} has the name of "
            f"{labelled_paths[labelled_groups[suffixes[0]][0]]}, but is a different file"
        )
    return matches


def normalize_name(name: str) -> str:
    """Compose accents, which macOS writes decomposed in file names."""
    return unicodedata.normalize("NFC", name)


def split_path(path: PathLike) -> Parts:
    """The components of a POSIX or Windows path."""
    return PureWindowsPath(path).parts


def hash_file(path: PathLike) -> bytes | None:
    """A digest of the content, or None if `path` is not a readable regular file."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113
        return None
    with Path(path).open("rb") as stream:
        return file_digest(stream, "blake2b").digest()


@dataclass
class _PathSet:
    """One side of the comparison."""

    paths: Sequence[str]
    _roots: dict[Parts, int] = field(default_factory=dict)
    """The prefixes of the matched paths, each with the length of its longest matched suffix."""

    def __post_init__(self) -> None:
        self._parts = [split_path(normalize_name(path)) for path in self.paths]
        self._suffixes = {suffix for parts in self._parts for suffix in _list_suffixes(parts)}

    def group_by_suffix(self, other: "_PathSet") -> dict[Parts, list[int]]:
        """Indices by the longest suffix that their path shares with any path of `other`."""
        groups = defaultdict(list)
        for index, parts in enumerate(self._parts):
            if suffix := next(filter(other._suffixes.__contains__, _list_suffixes(parts)), None):
                groups[suffix].append(index)
        return groups

    def add_root(self, index: int, suffix_length: int) -> None:
        self._roots.setdefault(self._parts[index][:-suffix_length], suffix_length)

    def filter_consistent(self, indices: Sequence[int], suffix_length: int) -> list[int]:
        """Drop the paths whose prefix lies strictly inside the root of a longer match."""
        return [
            index
            for index in indices
            for prefix in [self._parts[index][:-suffix_length]]
            if all(self._roots.get(prefix[:end], 0) <= suffix_length for end in range(len(prefix)))
        ]


def _list_suffixes(parts: Parts) -> Iterator[Parts]:
    """Longest first."""
    return (parts[start:] for start in range(len(parts)))


def _localize_paths(paths: Sequence[PathLike], labelled_paths: Sequence[str]) -> list[str]:
    """Make the paths of this machine absolute, and replace an alias with the labelled path."""
    labelled = set(map(normalize_name, labelled_paths))
    absolute_paths = [os.path.normpath(Path(path).absolute()) for path in paths]
    unclaimed = set(labelled_paths).difference(absolute_paths)
    aliases = {os.path.realpath(path): path for path in sorted(filter(os.path.isfile, unclaimed))}
    localized = []
    for path, absolute in zip(paths, absolute_paths, strict=True):
        if normalize_name(absolute) in labelled:
            localized.append(absolute)
        elif os.path.isfile(path):  # noqa: PTH113
            localized.append(aliases.pop(os.path.realpath(path), absolute))
        else:
            localized.append(os.fspath(path))
    return localized


def _match_group(
    queries: dict[int, str], labelled: dict[int, str], suffix_length: int
) -> Iterator[tuple[int, int]]:
    """Match paths that all share one suffix. Only the files' content can tell them apart."""
    (query_index, query), (labelled_index, target) = (
        next(iter(side.items())) for side in (queries, labelled)
    )
    is_same_path = normalize_name(query) == normalize_name(target)
    query_groups = {} if is_same_path else _group_by_content(queries, target, suffix_length)
    labelled_groups = _group_by_content(labelled, query, suffix_length) if query_groups else {}
    if is_same_path or None in query_groups or None in labelled_groups:
        _require_single(list(queries.values()), list(labelled.values()))
        yield query_index, labelled_index
        return
    for digest, (index, *_) in query_groups.items():  # One of several identical copies suffices.
        if targets := labelled_groups.get(digest):
            _require_single([queries[index]], [labelled[target] for target in targets])
            yield index, targets[0]


def _group_by_content(
    paths: dict[int, str], counterpart: str, suffix_length: int
) -> dict[bytes | None, list[int]]:
    """Indices by digest. A missing `train/0.jpg` is also looked up beside `val/0.jpg`."""
    groups, ancestors = defaultdict(list), Path(counterpart).parents
    for index, path in paths.items():
        digest, parts = hash_file(path), split_path(path)
        if digest is None and suffix_length < min(len(ancestors), len(parts)):
            digest = hash_file(ancestors[suffix_length].joinpath(*parts[-suffix_length - 1 :]))
        groups[digest].append(index)
    return groups


def _require_single(queries: Sequence[str], labelled: Sequence[str]) -> None:
    if len(queries) > 1:
        raise PraeError(
            f"both {queries[0]} and {queries[1]} match the labelled image {labelled[0]}; "
            "detect only in the labelled directory, or give it to `evaluate` with --images"
        )
    if len(labelled) > 1:
        raise PraeError(
            f"{queries[0]} matches both of the labelled images {labelled[0]} and {labelled[1]}; "
            "detect in paths that include the directories that tell them apart"
        )
