"""Choosing a font that has a label's characters."""

import logging
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import cv2
import numpy as np

log = logging.getLogger(__name__)

BUILT_IN_FONT = "sans"


@cache
def load_font(name: str) -> cv2.FontFace:
    """Return OpenCV's built-in font `name`, or the font in the file `name`."""
    return cv2.FontFace(name)


@lru_cache(65_536)
def find_font(text: str) -> str | None:
    """Return the argument of `load_font` for a font that has all characters of `text`, or None.

    OpenCV's wheels have no CJK font, so the installed fonts are searched for such text.
    """
    if all(map(_has_built_in_glyph, text)):
        return BUILT_IN_FONT
    code_points = set(map(ord, text))
    for path in _list_installed_fonts():
        if code_points <= _read_code_points(path):
            return path
    _warn_of_missing_font()
    return None


@cache
def _has_built_in_glyph(character: str) -> bool:
    """OpenCV draws a question mark for a character that it lacks."""

    def render(text: str) -> bytes:
        canvas = np.zeros((32, 32), np.uint8)
        cv2.putText(canvas, text, (4, 24), (255,), load_font(BUILT_IN_FONT), 16)
        return canvas.tobytes()

    return character.isascii() or render(character) != render("?")


@cache
def _list_installed_fonts() -> list[str]:
    """Regular sans-serif fonts come first. Last-resort fonts have only placeholder glyphs."""
    from matplotlib.font_manager import findSystemFonts

    names = {path: Path(path).name.lower() for path in findSystemFonts()}
    return sorted(
        (path for path, name in names.items() if "lastresort" not in name),
        key=lambda path: ("sans" not in names[path], "bold" in names[path], names[path]),
    )


@cache
def _read_code_points(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # Such as a bitmap font.
        return frozenset(FT2Font(path).get_charmap())
    return frozenset()


@cache
def _warn_of_missing_font() -> None:
    log.warning(
        "No installed font has the characters of some class names, so their indices are drawn. "
        "For Chinese, Japanese and Korean, install fonts-noto-cjk."
    )
