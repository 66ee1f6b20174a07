"""Attribution of TensorRT's logged errors to the calls that caused them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier
from types import SimpleNamespace

import pytest

from prae_deploy import PraeError
from prae_deploy.deploy import progress
from prae_deploy.runtime.backends.tensorrt.api import call_checked, get_logger
from tests.mocks import tensorrt

log_error = partial(get_logger(tensorrt).log, tensorrt.ILogger.ERROR)


def log_error_on_other_thread(message):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(log_error, message).result()


def get_error_message(call):
    with pytest.raises(PraeError) as error:
        call_checked(call, "failed")
    return str(error.value)


def test_concurrent_calls_report_their_own_errors():
    barrier = Barrier(3, timeout=30)

    def fail_call(message):
        barrier.wait()
        log_error(message)
        barrier.wait()

    with ThreadPoolExecutor(3) as pool:
        messages = list(pool.map(get_error_message, [partial(fail_call, x) for x in "abc"]))
    assert messages == ["failed: a", "failed: b", "failed: c"]


def test_calling_thread_error_takes_precedence_over_background_error():
    def fail_call():
        log_error_on_other_thread("background")
        log_error("foreground")

    assert get_error_message(fail_call) == "failed: foreground"


def test_earlier_error_is_logged_and_not_reported_as_cause(caplog):
    log_error("earlier")
    assert get_error_message(lambda: False) == "failed: TensorRT logged no error"
    assert caplog.messages == ["TensorRT: earlier"]


@pytest.mark.parametrize("log", [log_error, log_error_on_other_thread])
def test_builder_error_reaches_calling_thread(monkeypatch, log):
    monkeypatch.setattr(
        progress, "import_tensorrt", lambda: SimpleNamespace(IProgressMonitor=object)
    )
    builder = SimpleNamespace(build_serialized_network=lambda *_: log("no tactic"))
    with pytest.raises(PraeError, match="cannot build the engine: no tactic"):
        progress.run_builder(builder, None, SimpleNamespace(), None)
