import pytest

from prae_deploy.runtime import gpu
from tests.tensorrt.fixtures import no_plugin, plugins, rtx, rtx_only  # noqa: F401


@pytest.fixture(params=["mock_tensorrt", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "mock_tensorrt":
        request.getfixturevalue("mock_tensorrt")
    return gpu.import_cupy()
