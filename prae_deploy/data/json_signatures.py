"""Recognizing the JSON files that prae-deploy writes, so that no other JSON file is replaced.

A file is parsed and checked against the keys that every release has written, so its key order and
whitespace do not matter. COCO result files are the exception: see `is_coco_results`.
"""

import codecs
import json
import re
from collections.abc import Iterator
from mmap import mmap

import msgspec
from msgspec import Struct

MAX_VALUE_BYTES = 1 << 26
"""The size limit of a JSON object, or of one entry of a list, that is parsed. It bounds memory."""

_CHUNK_BYTES = 1 << 16
_PARSE_ERRORS = (ValueError, RecursionError, msgspec.ValidationError)
_WHITESPACE = re.compile(r"[ \t\r\n]*")
# The layout of `open_json_list`, for an entry's first key. No serializer or formatter starts lines
# with commas. An empty list has no content to lose.
_LIST_LAYOUT = rb'(?:\s*\[\s*\]\s*|\[(?:\{"%(key)b": .*\}\n,)*+\{"%(key)b": .*\}\n\]\n)'


class _CalibrationTable(Struct):
    format_version: int
    method: str
    match_ious: list[float]
    operating_threshold: float
    knots: list[tuple[float, float]]
    fitted_on: dict[str, object]


class _EngineMetadata(Struct):
    format_version: int
    input: str
    family: str
    preprocessing: dict[str, object]


class _HeadFile(Struct):
    format_version: int
    head: str | None = None
    decoding: dict[str, object] | None = None
    image_size: list[int] | int | None = None

    def __post_init__(self) -> None:
        if (self.head, self.decoding, self.image_size) == (None, None, None):
            raise ValueError("expected head, decoding or image_size")


class _EvaluationReport(Struct):
    model: str
    annotations: str
    ap: float | None
    f1: float
    notes: list[str]
    unreadable: list[str]


class _TimingTable(Struct):
    title: str
    rows: list[dict[str, object]]


class _BenchmarkReport(Struct):
    machine: dict[str, object]
    tables: list[_TimingTable]


class _Detection(Struct):
    box: tuple[float, float, float, float]
    score: float
    class_index: int = msgspec.field(name="class")
    name: str


class _DetectEntry(Struct, forbid_unknown_fields=True):
    image: str
    detections: list[_Detection] | None = None
    error: str | None = None
    frame: int = 0
    time: float = 0.0
    truncated: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if (self.detections is None) == (self.error is None):
            raise ValueError("expected either detections or error")


def is_calibration_table(content: mmap) -> bool:
    """Whether `content` is a table that `calibrate` wrote, in any format version."""
    return _matches_schema(content, _CalibrationTable)


def is_engine_metadata(content: mmap) -> bool:
    """Whether `content` is an engine's metadata file, in any format version."""
    return _matches_schema(content, _EngineMetadata)


def has_head_file_schema(content: mmap) -> bool:
    """Whether `content` is a head file."""
    return _matches_schema(content, _HeadFile)


def is_report(content: mmap) -> bool:
    """Whether `content` is the `--json` output of `detect`, `evaluate` or `benchmark`."""
    return (
        _has_list_layout(content, b"image")
        or _has_detect_entries(content)
        or _matches_schema(content, _EvaluationReport, _BenchmarkReport)
    )


def is_coco_results(content: mmap) -> bool:
    """Whether `content` is a COCO result file that prae-deploy wrote.

    Every tool writes the same keys, so only the layout distinguishes it from a third party's.
    """
    return _has_list_layout(content, b"image_id")


def _has_list_layout(content: mmap, first_key: bytes) -> bool:
    return re.fullmatch(_LIST_LAYOUT % {b"key": first_key}, content) is not None


def _matches_schema(content: mmap, *schemas: type[Struct]) -> bool:
    if len(content) > MAX_VALUE_BYTES:
        return False
    for schema in schemas:
        try:
            # The json module also parses the NaN that it writes, which msgspec rejects.
            msgspec.convert(json.loads(content[:]), schema)
        except _PARSE_ERRORS:
            continue
        return True
    return False


def _has_detect_entries(content: mmap) -> bool:
    """Entries without any detection have too few keys to identify their writer."""
    try:
        entries = (msgspec.convert(entry, _DetectEntry) for entry in _iter_list_entries(content))
        return sum(len(entry.detections or ()) for entry in entries) > 0
    except _PARSE_ERRORS:
        return False


def _iter_list_entries(content: mmap) -> Iterator[object]:
    """Parse a JSON list of objects incrementally. Raises ValueError for any other content."""
    decoder, utf8 = json.JSONDecoder(), codecs.getincrementaldecoder("utf-8-sig")()
    text, index, offset, separator = "", 0, 0, "["

    def skip_whitespace(start: int) -> int:
        match = _WHITESPACE.match(text, start)
        assert match
        return match.end()

    while True:
        index = skip_whitespace(index)
        token = text[index : index + 1]
        if token == "]" and separator == ",":
            index, separator = index + 1, ""
            continue
        if token and token != separator:
            raise ValueError(f"expected {separator!r}, not {token!r}")
        if token:
            try:
                entry, index = decoder.raw_decode(text, skip_whitespace(index + 1))
            except json.JSONDecodeError:  # The entry may continue in the next chunk.
                pass
            else:
                separator = ","
                yield entry
                continue
        pending = text[index:]
        if offset >= len(content) and not separator:
            return
        if offset >= len(content) or len(pending) > MAX_VALUE_BYTES:
            raise ValueError("the list is incomplete, or an entry is invalid or too large")
        # Doubling the buffer keeps the total parsing time linear in the entry's size.
        chunk = content[offset : offset + max(_CHUNK_BYTES, len(pending))]
        offset += len(chunk)
        text, index = pending + utf8.decode(chunk, final=offset == len(content)), 0
