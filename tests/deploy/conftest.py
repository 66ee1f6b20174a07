import pytest

from tests.deploy.device.installation import install_device
from tests.tensorrt.fixtures import no_plugin, rtx  # noqa: F401


@pytest.fixture(scope="session")
def device(tmp_path_factory):
    return install_device(tmp_path_factory.mktemp("device"))
