"""Parsing users' text, JSON, YAML and XML files, with errors that name the file and location."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from ..errors import PraeError


@contextmanager
def wrap_parse_errors(path: object, where: str = "") -> Iterator[None]:
    """Convert a read or parse error to a PraeError that names `path` and the location `where`."""
    prefix = f"{path}, {where}" if where else str(path)
    try:
        yield
    except OSError as error:
        raise PraeError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise PraeError(f"{prefix}: byte {error.start} is not UTF-8; save it as UTF-8") from error
    except json.JSONDecodeError as error:
        raise PraeError(f"{path} is not valid JSON: {error}") from error
    except KeyError as error:
        raise PraeError(f"{prefix}: {error} is missing") from error
    except (
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        ElementTree.ParseError,
        yaml.YAMLError,
    ) as error:
        raise PraeError(f"{prefix}: {' '.join(str(error).split())}") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its line number."""
    with wrap_parse_errors(path):
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("this is not UTF-8 text; save it as UTF-8")
    return [
        (number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]


def read_json(path: Path) -> Any:
    with wrap_parse_errors(path):
        return json.loads(path.read_bytes())


def read_yaml(path: Path) -> Any:
    """Every scalar is a string, so that classes named `no` or `1` keep their names."""
    with wrap_parse_errors(path):
        return yaml.load(path.read_bytes(), yaml.BaseLoader)


def read_xml(path: Path) -> ElementTree.Element:
    with wrap_parse_errors(path):
        return ElementTree.fromstring(path.read_bytes())
