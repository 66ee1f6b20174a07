"""The structure that docs/architecture.md describes."""

import ast
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.util import resolve_name

import pytest

from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.head_analysis.families import FAMILIES
from prae_deploy.spec import table_origin
from prae_deploy.spec.metadata import Preprocessing
from prae_deploy.spec.options import define_option
from prae_deploy.spec.settings import Settings
from tests.conftest import ROOT

LAYERS = "cli benchmark deploy demo fitting evaluation fusion autoconfig runtime "
LAYERS += "head_analysis graph data spec"


def test_imports_point_down():
    rank = {name: n for n, name in enumerate(LAYERS.split())}
    for path in (ROOT / "prae_deploy").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level and not parts[1].startswith("_"):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                imported = [*module.split("."), node.names[0].name][1]
                assert rank.get(imported, 99) >= rank.get(parts[1], 99), f"{path} imports {module}"


def test_only_tests_import_from_tests():
    for directory in ("prae_deploy", "benchmarks", "export"):
        for path in (ROOT / directory).rglob("*.py"):
            assert not re.search(r"^\s*(from|import) tests\b", path.read_text(), re.MULTILINE), path


@pytest.mark.parametrize(
    ("script", "forbidden_pattern"),
    [
        (
            "import prae_deploy.runtime.detector, prae_deploy.runtime.backends.tensorrt.engine",
            "onnx|sympy",
        ),
        (
            "import prae_deploy.demo as d, prae_deploy as p; p.append(d.MODEL, names=[*'abcde'])",
            r"\.evaluation",
        ),
    ],
)
def test_heavy_modules_are_not_imported(script, forbidden_pattern):
    command = [sys.executable, "-c", f"{script}; import sys; print(*sys.modules)"]
    assert re.findall(forbidden_pattern, subprocess.check_output(command, text=True)) == []


def test_new_family_needs_one_table_entry(monkeypatch):
    preprocessing = Preprocessing(resize="stretch", mean=(128.0,) * 3)
    monkeypatch.setitem(
        FAMILIES, "new", replace(FAMILIES["yolov5"], name="new", preprocessing=preprocessing)
    )
    metadata = Detector(append(demo.MODEL, head="new")).card
    assert (metadata.family, metadata.preprocessing) == (
        "new",
        replace(preprocessing, size=(320, 320)),
    )


def test_new_option_becomes_part_of_table_origin(monkeypatch):
    @dataclass(frozen=True)
    class Extended(Settings):
        decay: float = define_option(0.5, "")

    monkeypatch.setattr(table_origin, "Settings", Extended)
    metadata = Detector(append(demo.MODEL)).card
    metadata = replace(metadata, spec=replace(metadata.spec, settings=Extended()))
    assert table_origin.get_table_origin(metadata).settings["decay"] == 0.5


def test_append_raises_for_fused_model():
    with pytest.raises(PraeError, match="already has prae_deploy's"):
        append(append(demo.MODEL), preset="eval")
