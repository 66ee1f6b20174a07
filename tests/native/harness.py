"""The Python end of `harness.h`."""

import os
import subprocess

import numpy as np

from prae_deploy.errors import PraeError
from prae_deploy.spec.head import ORIENTED_BOX_SIZE
from prae_deploy.spec.nodes import CP_CLUSTER, P_NMS, PaddedDetections

TYPES = {"float32": 0, "float16": 1, "int32": 2}


def format_attributes(attributes):
    lists = {name: np.atleast_1d(value).tolist() for name, value in attributes.items()}
    words = [word for name, values in lists.items() for word in (name, len(values), *values)]
    return " ".join(map(str, [len(lists), *words]))


class Driver:
    """A running driver. Call it as `reference.cp_cluster` or `reference.p_nms` is called."""

    def __init__(self, *command, **environment):
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        rest, _ = self.process.communicate()
        assert self.process.returncode == 0, f"the driver failed: {rest.decode(errors='replace')}"

    def __call__(self, attributes, inputs, **options):
        node = P_NMS if "weighted" in attributes else CP_CLUSTER
        send, receive = self.process.stdin, self.process.stdout
        send.write(
            (
                f"{node} {format_attributes(attributes)} "
                f"{format_attributes(options)} {len(inputs)}\n"
            ).encode()
        )
        for array in inputs:
            header = TYPES.get(array.dtype.name, 3), array.ndim, *array.shape, array.nbytes
            send.write(" ".join(map(str, header)).encode() + b"\n" + array.tobytes())
        send.flush()
        verdict, _, rest = receive.readline().decode().strip().partition(" ")
        if verdict == "refused":
            raise PraeError(rest)
        assert verdict == "rows", f"the driver stopped ({verdict} {rest}); see its error output"

        rows, extras = int(attributes["max_detections"]), int(attributes.get("num_extras", 0))
        extras = ORIENTED_BOX_SIZE if attributes.get("angle_coding") else extras
        extras += 3 * int(attributes.get("describes_clusters", 0))
        kinds = [("i4", 1), ("f4", rows, 4), ("f4", rows), ("i4", rows), ("i4", rows), ("i4", 1)]
        kinds.append(("f4", rows, extras))
        return PaddedDetections(
            *(
                np.frombuffer(receive.read(int(size)), dtype).reshape(-1, *shape)
                for size, (dtype, *shape) in zip(rest.split(), kinds, strict=False)
            )
        )
