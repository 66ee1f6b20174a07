"""Declaring an option. Its annotation holds its type and range, which msgspec checks."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import Field, field, fields
from typing import Any

from ..errors import PraeError

UNIT_INTERVAL = (0.0, 1.0)


def define_option[T](
    default: T, help: str, *, is_attribute: bool = True, affects_table: bool = True
) -> T:
    """A dataclass field that is also a command-line flag and a keyword argument.

    Args:
        default: The value at the `deploy` preset.
        help: The flag's help text.
        is_attribute: For `Settings`: whether CpCluster has an attribute of the same name and value.
        affects_table: For `Settings`: whether a table is valid only for the value of its fit.
    """
    metadata = {"help": help, "is_attribute": is_attribute, "affects_table": affects_table}
    return field(default=default, metadata=metadata)


def list_options(group: type) -> list[Field[Any]]:
    """The fields of the dataclass `group` that `define_option` declared."""
    return [entry for entry in fields(group) if "help" in entry.metadata]


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise `PraeError` unless the argument `name` has one of `choices` as its `value`."""
    if value not in choices:
        raise PraeError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_number[T: (int, float)](name: str, value: Any, limits: tuple[T, T]) -> T:
    """Return the argument `name` as a built-in number of the type of `limits`.

    Raises:
        PraeError: `value` has another type, or is outside `limits`.
    """
    low, high = limits
    is_integer = isinstance(low, int)
    is_number = isinstance(value, numbers.Integral if is_integer else numbers.Real)
    if not is_number or isinstance(value, bool) or not low <= value <= high:
        noun = "an integer" if is_integer else "a number"
        raise PraeError(f"{name} must be {noun} from {low:,} to {high:,}, not {value!r}")
    return type(low)(value)


def to_list(value: object) -> list[Any]:
    """The items of `value`, or a single value as a list of one."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
