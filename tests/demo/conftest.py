from tests.tensorrt.fixtures import no_plugin, plugins, rtx  # noqa: F401
