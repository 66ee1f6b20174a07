"""Build a model with the plugin, and print what the ONNX parser hands to the creator.

TensorRT-RTX aborts once it is given a plugin, so the one that our creator makes is withheld.
"""

import json
import sys
from contextlib import suppress

import tensorrt as trt

from prae_deploy import PraeError
from prae_deploy.deploy.engine_build import build_engine
from prae_deploy.runtime.backends.tensorrt.api import create_with_logger
from prae_deploy.runtime.backends.tensorrt.library import get_library_path


class Spy(trt.IPluginCreatorV3One):
    def __init__(self, creator):
        super().__init__()
        self.creator, self.name, self.field_names = creator, creator.name, creator.field_names
        self.plugin_version, self.plugin_namespace = (
            creator.plugin_version,
            creator.plugin_namespace,
        )

    def create_plugin(self, name, fields, phase):
        plugin = self.creator.create_plugin(name, fields, phase)
        outputs = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD).num_outputs
        values = {field.name: field.data.tolist() for field in fields}
        missing = [field.name for field in self.field_names if field.name not in values]
        print(json.dumps({"fields": values, "outputs": outputs, "missing": missing}))


if __name__ == "__main__":
    # The parser does not look in a runtime's own registry.
    runtime = create_with_logger(trt.Runtime)
    runtime.get_plugin_registry().load_library(str(get_library_path()))
    spy = Spy(runtime.get_plugin_registry().get_creator("CpCluster", "1", ""))
    trt.get_plugin_registry().register_creator(spy, "")
    with suppress(PraeError):
        build_engine(sys.argv[1], f"{sys.argv[1]}.engine", plugin="required", fp16=True)
