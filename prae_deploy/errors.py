"""The errors that users see, and the import of optional packages."""

import sys
from importlib import import_module
from typing import Any

# For each optional package, the extras that provide it.
_EXTRAS = {
    "cupy": ("cuda12", "cuda13"),
    "ensemble_boxes": ("compare",),
    "onnxruntime": ("cpu", "gpu"),
    "supervision": ("supervision",),
    "tensorrt": ("tensorrt-cu12", "tensorrt-cu13"),
    "torch": ("torch",),
    "torchvision": ("torch",),
}
_NOT_ON_PYTHON_3_15 = ("onnxruntime", "tensorrt")


class PraeError(ValueError):
    """A file, array or option that cannot be used. The message is one sentence with the cause."""


class MissingExtraError(PraeError, ImportError):
    """An optional package is not installed."""


def get_install_command(package: str) -> str:
    """The pip command, or the alternatives, that install the optional `package`."""
    return " or ".join(f'pip install "prae-deploy[{extra}]"' for extra in _EXTRAS[package])


def import_optional(package: str, purpose: str) -> Any:
    """Import an optional package.

    Args:
        package: The module's name.
        purpose: The feature that needs it, as the subject of the error message.

    Raises:
        MissingExtraError: The import failed. The message has the install command.
    """
    try:
        return import_module(package)
    except ImportError as error:
        if package in _NOT_ON_PYTHON_3_15 and sys.version_info >= (3, 15):
            raise MissingExtraError(
                f"{purpose} needs {package}, which has no build for Python 3.15 or later; "
                f"use Python 3.12 to 3.14, and there {get_install_command(package)}"
            ) from error
        raise MissingExtraError(
            f"{purpose} needs {package} ({error}); install it with {get_install_command(package)}"
        ) from error
