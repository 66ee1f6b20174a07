"""TensorRT's Python package, and its logged errors as exceptions."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from threading import get_ident
from types import ModuleType
from typing import TYPE_CHECKING

from ....errors import PraeError, import_optional

if TYPE_CHECKING:
    import tensorrt

_RTX_MODULE = "tensorrt_rtx"


@dataclass(eq=False)
class ErrorLog:
    """The errors that TensorRT logged during one `capture_errors` block."""

    thread_id: int = field(default_factory=get_ident)
    messages: list[str] = field(default_factory=list)
    """Logged on the block's thread."""
    background_messages: list[str] = field(default_factory=list)
    """Logged on threads that have no block, such as TensorRT's workers. The call that caused one
    is unknown, so every active block receives it."""

    def format_cause(self) -> str:
        """Return the first error on one line, preferring those of the block's thread."""
        messages = self.messages or self.background_messages
        return " ".join(messages[0].split()) if messages else "TensorRT logged no error"


# TensorRT allows one logger in a process, so the logger finds a call's log by thread.
_active_logs: list[ErrorLog] = []


def import_tensorrt() -> ModuleType:
    """Return the `tensorrt` module, or `tensorrt_rtx` if only that is installed.

    Raises:
        PraeError: Both are missing, or TensorRT is older than 10.3.
    """
    try:
        trt = import_optional("tensorrt", "an engine")
    except PraeError as error:
        with suppress(ImportError):
            return import_module(_RTX_MODULE)
        if Path("/etc/nv_tegra_release").exists():  # PyPI has no TensorRT for a Jetson.
            raise PraeError(
                "an engine needs JetPack's TensorRT; install it with `sudo apt install tensorrt`, "
                "and create the virtual environment with --system-site-packages"
            ) from error
        raise
    if not hasattr(trt, "IPluginV3OneBuildV2"):  # New in 10.3.
        raise PraeError(
            f"TensorRT {trt.__version__} is older than 10.3; "
            "use `prae-deploy deploy tensorrt`, whose bundle builds on 8.5 and later"
        )
    return trt


def is_rtx(trt: ModuleType) -> bool:
    """Return whether `trt`, a result of `import_tensorrt`, is TensorRT-RTX."""
    return trt.__name__ == _RTX_MODULE


def check_plugin_support(trt: ModuleType) -> None:
    """Raise `PraeError` for TensorRT-RTX, whose parser aborts the process on a plugin layer."""
    if is_rtx(trt):
        raise PraeError("TensorRT-RTX does not run plugins")


def register_nvidia_plugins(trt: ModuleType) -> None:
    """Register the plugins that implement ONNX operators such as RoiAlign. Idempotent.

    The parser and the runtime only look them up. The lean runtime has no such function.
    """
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(get_logger(trt), "")


@cache
def get_logger(trt: ModuleType) -> "tensorrt.ILogger":
    """Return the process's single logger.

    Errors go to the active `capture_errors` blocks. Other errors, and warnings, go to `logging`.
    """

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: "tensorrt.ILogger.Severity", message: str) -> None:
            is_error = severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR)
            if (is_error and not _record_error(message)) or severity == trt.ILogger.WARNING:
                logging.getLogger(__name__).warning("TensorRT: %s", message)

    return Logger()


def _record_error(message: str) -> bool:
    """Add `message` to the blocks that may have caused it, and return whether there are any."""
    active_logs, thread_id = _active_logs.copy(), get_ident()
    thread_logs = [log for log in active_logs if log.thread_id == thread_id]
    if thread_logs:
        thread_logs[-1].messages.append(message)
    else:
        for log in active_logs:
            log.background_messages.append(message)
    return bool(active_logs)


@contextmanager
def capture_errors() -> Iterator[ErrorLog]:
    """Collect the errors that TensorRT logs for the calls that this thread makes in the block."""
    _active_logs.append(log := ErrorLog())
    try:
        yield log
    finally:
        _active_logs.remove(log)


def call_checked[T](call: Callable[[], T | None], failure: str, advice: str = "") -> T:
    """Return the result of `call`, a TensorRT call that reports failure by None or False.

    Raises:
        PraeError: It failed. The message is `failure`, the first logged error, and `advice`.
    """
    with capture_errors() as log:
        result = call()
    if result is None or result is False:
        raise PraeError(f"{failure}: {log.format_cause()}" + (f"; {advice}" if advice else ""))
    return result


def create_with_logger[T](factory: Callable[["tensorrt.ILogger"], T]) -> T:
    """Register NVIDIA's plugins, and create a `Builder` or a `Runtime`.

    Raises:
        PraeError: TensorRT cannot start. The message has the logged cause.
    """
    register_nvidia_plugins(import_tensorrt())

    def create_instance() -> T | None:
        try:
            return factory(get_logger(import_tensorrt()))
        except TypeError:  # How the bindings report a null pointer.
            return None

    return call_checked(
        create_instance, "TensorRT cannot start", "`prae-deploy doctor` checks the GPU"
    )
