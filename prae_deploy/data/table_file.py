"""Reading and writing a calibration table's JSON file."""

from pathlib import Path

from ..errors import PraeError
from ..spec.calibration import CalibrationTable
from ..spec.migration import TABLE_MIGRATIONS, TABLE_VERSION
from ..spec.serialization import convert_document, format_document, migrate_document, to_document
from .documents import read_json, wrap_parse_errors
from .files import CALIBRATION_TABLE, PathLike, write_atomic


def load_table(path: PathLike) -> CalibrationTable:
    """Read a table of any released format.

    Raises:
        PraeError: The file cannot be read, or is not a valid table.
    """
    document = read_json(Path(path))
    with wrap_parse_errors(path):
        if not isinstance(document, dict) or "knots" not in document:
            raise PraeError("this is not a calibration table; `prae-deploy calibrate` writes one")
        migrated = migrate_document(document, TABLE_MIGRATIONS, TABLE_VERSION)
        return convert_document(migrated, CalibrationTable)


def save_table(table: CalibrationTable, path: PathLike) -> None:
    """Write `table` atomically.

    Raises:
        PraeError: `path` cannot be written, or holds a file of another type.
    """
    write_atomic(path, CALIBRATION_TABLE, format_document(to_document(table, TABLE_VERSION)))
