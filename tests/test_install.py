"""Installs as users make them: into a clean environment, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.install


def run_command(*command, cwd=None, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0 or not check, process.stdout[-2000:] + process.stderr[-2000:]
    return process.stdout + process.stderr


def find_python(version):
    """That Python from the PATH or pyenv, or else from conda-forge."""
    pyenv = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python3"))
    for program in filter(None, [*pyenv, shutil.which(f"python{version}")]):
        if run_command(program, "--version", check=False).startswith(f"Python {version}."):
            return program
    prefix = ROOT / ".cache" / f"python{version}"
    if not prefix.exists():
        arguments = "-yq", "-p", prefix, "-c", "conda-forge", f"python={version}"
        run_command("micromamba", "create", *arguments)
    return prefix / "bin/python"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it is now, committed elsewhere."""
    directory = tmp_path_factory.mktemp("repository")
    for name in run_command("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run_command(*git, *arguments, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel(repository):
    """`build` makes it from the source distribution, which tests that too."""
    one_architecture = "-Ccmake.define.CMAKE_CUDA_ARCHITECTURES=87"
    run_command(sys.executable, "-m", "build", "--no-isolation", one_architecture, cwd=repository)
    (path,) = (repository / "dist").glob("*.whl")
    return path


def install_and_append(interpreter, source, directory, *options):
    """Returns the environment's bin directory, and the pip command that installs into it."""
    programs = directory / "venv/bin"
    run_command(interpreter, "-m", "venv", "--without-pip", programs.parent)
    pip = sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile"
    run_command(*pip, *options, source)
    script = "import prae_deploy.demo as d; print(d.MODEL)"
    model = run_command(programs / "python", "-c", script, cwd=directory).strip()
    assert model.startswith(str(directory))
    output = run_command(programs / "prae-deploy", "append", model, "-o", "a.onnx", cwd=directory)
    assert "Wrote" in output
    return programs, pip


def test_wheel_is_abi3_and_needs_only_manylinux_libraries(wheel):
    assert "-cp312-abi3-" in wheel.name
    shipped = {name.removeprefix("prae_deploy/") for name in zipfile.ZipFile(wheel).namelist()}
    assert shipped >= {
        "_native.abi3.so",
        "py.typed",
        "demo/detector.onnx",
        "sources/CMakeLists.txt",
        "sources/plugins/cuda/kernels.cuh",
        "sources/plugins/tensorrt/library.cpp",
    }
    report = " ".join(run_command(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert 'consistent with the following platform tag: "manylinux_' in report


@pytest.mark.parametrize("version", ["3.12", "3.14"])
def test_wheel_works_outside_the_checkout(repository, wheel, tmp_path, version):
    programs, pip = install_and_append(find_python(version), wheel, tmp_path)

    def run_program(*arguments, check=True):
        return run_command(programs / "prae-deploy", *arguments, cwd=tmp_path, check=check)

    assert "prae-deploy[cpu]" in run_program("demo", check=False)
    run_command(*pip, "prae-deploy[cpu]")  # The installed copy satisfies it, and gains the extra.
    run_program("demo")
    run_program("detect", "a.onnx", "demo/detections.jpg", "--json", "out.json")
    assert json.loads((tmp_path / "out.json").read_text())[0]["detections"]
    for host in "tensorrt", "triton", "deepstream":
        run_program("deploy", host, "a.onnx", "-o", host)
        assert os.access(tmp_path / host / "build.sh", os.X_OK)
        assert list((tmp_path / host).rglob("kernels.cuh"))

    script = "import prae_deploy; print(prae_deploy.__file__, prae_deploy.ort_library())"
    source, library = run_command(programs / "python", "-c", script, cwd=repository).split()
    assert source.startswith(str(repository)) and Path(library).is_file()
    shutil.rmtree(programs.parent)


def test_git_url_installs_without_nvcc_on_python_without_onnx_runtime(repository, tmp_path):
    source = f"prae-deploy[cpu] @ git+{repository.as_uri()}"
    options = "-Ccmake.define.PRAE_CUDA=OFF", "-Ccmake.build-type=Debug"  # Debug compiles faster.
    programs, _ = install_and_append(find_python("3.15"), source, tmp_path, *options)
    output = run_command(programs / "prae-deploy", "demo", cwd=tmp_path, check=False)
    assert "no build for Python 3.15" in output and "3.14" in output
