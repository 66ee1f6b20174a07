"""Class names that OpenCV's built-in font cannot draw."""

from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest

from prae_deploy import Detections
from prae_deploy.runtime import fonts
from prae_deploy.runtime.drawing import draw_detections

# It has Georgian, which the built-in font lacks, and no Japanese.
DEJAVU = str(Path(mpl.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))


@pytest.fixture(autouse=True)
def installed_fonts(monkeypatch):
    monkeypatch.setattr(fonts, "_list_installed_fonts", lambda: [__file__, DEJAVU])
    yield
    fonts.find_font.cache_clear()
    fonts._warn_of_missing_font.cache_clear()


def draw_name(name):
    detections = Detections(
        np.float32([[5, 30, 90, 50]]), np.ones(1), np.zeros(1, int), names=[name]
    )
    return draw_detections(np.zeros((60, 200, 3), np.uint8), detections).tobytes()


@pytest.mark.parametrize(
    ("text", "expected"), [("car?", "sans"), ("vélo дом", "sans"), ("კატა", DEJAVU), ("人", None)]
)
def test_font_has_every_character(text, expected):
    assert fonts.find_font(text) == expected


def test_installed_font_draws_distinct_glyphs():
    assert len({draw_name(name) for name in ("კატა", "ძაღლ", "????", "class 0")}) == 4


def test_name_without_font_is_drawn_as_index_with_one_note(caplog):
    assert draw_name("自転車") == draw_name("人") == draw_name("class 0")
    assert caplog.text.count("fonts-noto-cjk") == 1
