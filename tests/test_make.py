"""Which Python the Makefile takes, on a PATH that has only what each test puts there."""

import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

PINNED_VERSION = (ROOT / ".python-version").read_text().strip()
# This interpreter, saying that it is too new.
TOO_NEW = f'exec {sys.executable} -c "import sys; sys.version_info = (3, 99)\n$2"'


@pytest.fixture
def find_python(tmp_path):
    def run_with_programs(**programs):
        for name in ("cat", "dirname"):
            (tmp_path / name).symlink_to(shutil.which(name))
        for name, script in ({"python3": TOO_NEW} | programs).items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        script = ROOT / "tools/find_python.sh"
        return subprocess.run(script, env={"PATH": tmp_path}, capture_output=True, text=True)

    return run_with_programs


def test_pinned_version_is_preferred_to_newer_default(find_python):
    process = find_python(**{f"python{PINNED_VERSION}": f'exec {sys.executable} "$@"'})
    assert process.stdout == f"{sys.executable}\n"


def test_uv_is_the_fallback(find_python):
    assert find_python(uv=f"echo {sys.executable}").stdout == f"{sys.executable}\n"


def test_missing_python_gives_one_line_error(find_python):
    process = find_python()
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert f"Python {PINNED_VERSION}" in process.stderr and "uv" in process.stderr
