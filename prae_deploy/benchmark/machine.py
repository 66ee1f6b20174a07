"""The hardware and software that a benchmark runs on."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from ..runtime.gpu import find_gpus

_PACKAGES = re.compile(r"prae.deploy|numpy|torch|torchvision|onnxruntime(-gpu)?|tensorrt|cupy.*")


def describe_machine() -> dict[str, str]:
    """Return descriptions of the hardware, and the versions of the relevant packages, by name."""
    properties = {"CPU": f"{_describe_processor()}, {os.cpu_count()} cores"}
    if gpus := find_gpus():
        properties["GPU"] = ", ".join(gpu.name for gpu in gpus)
    properties |= {"System": f"{platform.system()} {platform.machine()}"}
    properties |= {"Python": platform.python_version()}
    versions = {package.name: package.version for package in metadata.distributions()}
    return properties | {
        name: versions[name] for name in sorted(filter(_PACKAGES.fullmatch, versions))
    }


def _describe_processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name_match = re.search(r"model name\s*: (.+)", text)
    simd_flags = re.findall(r"\b(avx2|avx512f|asimd)\b", text)
    name = name_match[1] if name_match else platform.machine()
    return f"{name} ({max(simd_flags)})" if simd_flags else name
