"""The manual's `sh` and `python` blocks run as written, after `prae-deploy demo`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from prae_deploy.demo import scene
from prae_deploy.spec.options import list_options
from prae_deploy.spec.settings import HeadHints, InputOptions, OutputOptions, Settings
from tests.conftest import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def get_code_blocks(page, language):
    return "".join(re.findall(f"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S))


def run_checked(*command, cwd):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(cwd)}
    environment = os.environ | offline | {"PATH": path}
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    run_checked("prae-deploy", "demo", cwd=directory)
    return directory / "demo"


@pytest.mark.manual
@pytest.mark.parametrize("page", [name for name in PAGES if get_code_blocks(name, "(?:sh|python)")])
def test_examples_run(demo, tmp_path, page):
    shutil.copytree(demo, tmp_path / "demo")
    clip = cv2.VideoWriter(tmp_path / "clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 30, (640, 480))
    for shift in range(5):
        clip.write(np.roll(scene(0)[0], shift, axis=1))
    clip.release()
    run_checked("bash", "-ec", get_code_blocks(page, "sh"), cwd=tmp_path)
    run_checked(sys.executable, "-c", get_code_blocks(page, "python"), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]


def test_every_append_option_is_documented():
    manual = PAGES["options.md"].read_text() + PAGES["heads.md"].read_text()
    options = [*map(list_options, (Settings, HeadHints, InputOptions, OutputOptions))]
    names = [option.name.replace("_", "-") for group in options for option in group]
    assert [name for name in names if not re.search(f"--(no-)?{name}", manual)] == []
