"""The command line: help, `append` and `detect`, their error messages and their outputs."""

import json
import re
import resource
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import cv2
import onnx
import pytest
import typer
from typer.testing import CliRunner

from prae_deploy import Detector, demo
from prae_deploy.cli.app import COMMANDS, make_app
from prae_deploy.cli.help import EXAMPLES
from prae_deploy.spec.options import list_options
from prae_deploy.spec.settings import APPEND_OPTION_GROUPS
from tests.commands import run_cli
from tests.conftest import ROOT


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(demo.MODEL, "unfused.onnx")
    for seed, name in enumerate(["images/a.jpg", "images/day/a.jpg", "images/é [red]x.JPG"]):
        Path(name).parent.mkdir(exist_ok=True)
        cv2.imwrite(name, demo.scene(seed)[0])
    assert run_cli("append", "unfused.onnx", "-o", "fused.onnx").code == 0


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_detect_prints_draws_and_writes():
    result = run_cli(
        "detect", "fused.onnx", "images", "--draw", "out/drawings", "--json", "results.json"
    )
    assert (result.code, result.err) == (0, "") and "é [red]x.JPG: " in result.out
    records = json.loads(Path("results.json").read_text())
    assert len(records) == 3
    for record in records:
        (detections,) = Detector("fused.onnx")(record["image"])
        assert [detection["box"] for detection in record["detections"]] == detections.boxes.tolist()
        assert record["detections"][0]["name"] == demo.NAMES[detections.classes[0]]
        assert cv2.imread(record["image"].replace("images", "out/drawings")).shape == (480, 640, 3)


def test_append_flags_are_stored_in_metadata():
    flags = "--preset paper --alphas 0.5,1 --no-multi-label --classes 1,2 --class-thresholds 2=0.4"
    assert (
        run_cli(
            "append", "unfused.onnx", "-o", "x.onnx", *flags.split(), "--image-size", "64,96"
        ).code
        == 0
    )
    metadata = Detector("x.onnx").card
    settings = metadata.settings
    assert (settings.iou_step, settings.alphas, settings.multi_label) == (0.2, (0.5, 1), False)
    assert (settings.classes, settings.class_thresholds) == ((1, 2), ((2, 0.4),))
    assert metadata.preprocessing.size == (64, 96)


def test_unreadable_image_does_not_affect_other_results():
    Path("images/0.png").write_text("no")
    Path("images/._a.jpg").write_text("AppleDouble metadata")
    result = run_cli("detect", "fused.onnx", "images", "--json", "results.json")
    assert result.code == 1 and "0.png" in result.err and "1 of 4" in result.err
    records = json.loads(Path("results.json").read_text())
    assert ["error" in record for record in records] == [True, False, False, False]


@pytest.mark.parametrize("target", ["any", "portable"])
def test_candidate_truncation_is_reported(target):
    run_cli("append", "unfused.onnx", "-o", "x.onnx", "--max-candidates", "10", "--target", target)
    assert (
        "3 of the images, there were more than 10 candidates"
        in run_cli("detect", "x.onnx", "images").err
    )


@pytest.mark.parametrize(
    ("is_explicit", "is_engine", "exit_code"),
    [(True, False, 0), (False, False, 1), (True, True, 1)],
)
def test_truncated_image_is_marked(is_explicit, is_engine, exit_code, monkeypatch):
    def run_with_limit(self, *arguments, original=Detector.iter_detections):
        for detections, _ in original(self, *arguments):
            yield detections, next(limits)

    limits = iter([[], ["max_detections"], []])
    run_cli("append", "unfused.onnx", "-o", "x.onnx", *["--max-detections", 200] * is_explicit)
    monkeypatch.setattr(Detector, "iter_detections", run_with_limit)
    monkeypatch.setattr("prae_deploy.cli.detect.command.is_engine", lambda _: is_engine)
    result = run_cli("detect", "x.onnx", "images", "--json", "out.json")
    marks = [entry.get("truncated") for entry in json.loads(Path("out.json").read_text())]
    assert marks == [None, ["max_detections"], None]
    assert result.code == exit_code and "--max-detections" in result.err


def test_class_names_are_escaped():
    Path("names.txt").write_text("".join(f"[bold]{n}\x1b[2J:cat:\n" for n in range(5)))
    run_cli("append", "unfused.onnx", "-o", "x.onnx", "--names", "names.txt")
    result = run_cli("detect", "x.onnx", "images", "--draw", "out")
    assert result.code == 0 and "\\x1b[2J:cat:" in result.out and "[bold]" in result.out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("append missing.onnx -o x.onnx", "No such file"),
        ("append images -o x.onnx", "directory"),
        ("append images/a.jpg -o x.onnx", "not an ONNX model"),
        ("append empty.onnx -o x.onnx", "not an ONNX model"),
        ("append short.onnx -o x.onnx", "cut short"),
        ("append best.pt -o x.onnx", "export it to ONNX"),
        ("append fused.onnx -o x.onnx", "already"),
        ("append unfused.onnx -o unfused.onnx", "also an input"),
        ("append unfused.onnx -o link.onnx", "also an input"),
        ("append outer.onnx -o weights.bin", "also an input"),
        ("append unfused.onnx -o nowhere/x.onnx", "does not exist"),
        ("append unfused.onnx -o images", "is a directory"),
        ("append unfused.onnx -o fused.onnx --score-threshold 25", "from 0.0 to 1.0"),
        ("append unfused.onnx -o x.onnx --alphas one", "takes numbers"),
        ("append unfused.onnx -o x.onnx --class-thresholds 0.5", "CLASS=NUMBER"),
        ("append unfused.onnx -o x.onnx --head yolov8", "yolov5"),
        ("append unfused.onnx -o x.onnx --preset fast", "deploy"),
        ("append unfused.onnx -o x.onnx --treshold 1", "--treshold"),
        ("detect fused.onnx images --json x.json --draw out --tile", "on a fused model"),
        ("detect fused.onnx nowhere", "does not exist"),
        ("detect fused.onnx images --draw images", "would replace"),
        ("detect fused.onnx images --draw unfused.onnx", "is a file"),
        ("detect fused.onnx images --json fused.onnx", "also an input"),
        ("detect fused.onnx images --json x.json --score-threshold 0.1", "--runtime-thresholds"),
    ],
)
def test_invalid_command_prints_one_error_line_and_modifies_no_file(command, cause):
    Path("empty.onnx").touch()
    Path("short.onnx").write_bytes(demo.MODEL.read_bytes()[:9999])
    Path("link.onnx").symlink_to("unfused.onnx")
    onnx.save(
        onnx.load(demo.MODEL), "outer.onnx", save_as_external_data=True, location="weights.bin"
    )
    before, result = read_all_files(), run_cli(*command.split())
    *usage, error = result.err.splitlines()
    assert result.code and error.startswith("Error: ") and cause in error
    assert not usage or usage[0].startswith("Usage: ")
    assert read_all_files() == before


def test_external_weights_outside_model_directory_are_rejected():
    model = onnx.load(demo.MODEL)
    onnx.save(model, "images/m.onnx", save_as_external_data=True, location="w.bin")
    Path("images/w.bin").rename("w.bin")
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entry.value.replace("w.bin", "../w.bin")
    Path("images/m.onnx").write_bytes(model.SerializeToString())
    assert "external weights" in run_cli("append", "images/m.onnx", "-o", "x.onnx").err


def test_full_disk_preserves_existing_output():
    before = read_all_files()
    result = subprocess.run(
        [sys.executable, "-B", "-m", "prae_deploy", "append", "unfused.onnx", "-o", "fused.onnx"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
    )
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1) and read_all_files() == before


def test_keyboard_interrupt_leaves_no_partial_file(monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    before = read_all_files()
    monkeypatch.setattr(Detector, "iter_detections", raise_interrupt)
    assert run_cli("detect", "fused.onnx", "images", "--json", "x.json").code == 130
    assert read_all_files() == before and not list(Path().glob(".prae-*"))


def list_imported_modules(*arguments):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    command = [sys.executable, "-c", f"{script}; import prae_deploy.__main__", *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


def test_top_level_help_imports_no_command():
    modules = list_imported_modules("--help")
    assert "typer" in modules
    assert not {"numpy", "onnx", "cv2", "msgspec", "prae_deploy.cli.append"} & modules


def test_command_help_imports_only_that_command():
    modules = list_imported_modules("detect", "--help")
    assert "prae_deploy.cli.detect" in modules
    assert not {"numpy", "onnx", "cv2", "prae_deploy.cli.append"} & modules


@pytest.mark.parametrize("name", COMMANDS)
def test_lazily_loaded_command_has_all_its_options(name):
    expected = CliRunner().invoke(make_app(), [name, "--help"]).output
    actual = run_cli(name, "--help").out
    assert re.findall(r"^  -\S+", actual, re.M) == re.findall(r"^  -\S+", expected, re.M) != []
    assert f"\n  {name} " in run_cli("--help").out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_examples_parse(name):
    examples = re.findall(rf"^  prae-deploy {name} ?(.*)", run_cli(name, "--help").out, re.M)
    command = typer.main.get_command(make_app([name])).commands[name]
    assert examples == EXAMPLES[name]
    for example in examples:
        assert command.make_context(name, example.split()).args == []


def test_help_lists_common_options_first_and_each_option_once():
    text = run_cli("append", "--help").out
    sections = dict(re.findall(r"^([A-Z][^:\n]+):\n((?: .*\n)+)", text, re.M))
    flags = {title: re.findall(r"^  (?:-o, )?--(\S+)", x, re.M) for title, x in sections.items()}
    assert list(sections)[:3] == ["Examples", "Arguments", "Common options"]
    assert {"output", "conf", "images"} < set(flags["Common options"])
    assert "iou-step" in flags["Clustering"] and max(map(len, flags.values())) <= 10
    names = [
        x.name.replace("_", "-") for group in APPEND_OPTION_GROUPS for x in list_options(group)
    ]
    assert [sum(section.count(name) for section in flags.values()) for name in names] == [1] * len(
        names
    )


def test_misspelled_command_gets_suggestion():
    result = run_cli("apend")
    assert result.code == 2 and "'append'" in result.err


def test_version_matches_pyproject():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run_cli("--version") == (0, f"prae-deploy {declared}\n", "")
