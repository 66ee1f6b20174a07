"""Head files are validated, and `inspect --save-head` never discards a hand-written value."""

import json

import pytest

from prae_deploy import PraeError, append, demo
from tests.commands import run_cli


def save_head(path, *flags):
    return run_cli("inspect", demo.MODEL, "--save-head", path, *flags)


def test_an_unedited_file_is_replaced(tmp_path):
    path = tmp_path / "head.json"
    assert save_head(path).code == 0
    assert save_head(path, "--resize", "stretch").code == 0
    assert json.loads(path.read_text())["resize"] == "stretch"


def test_an_edit_is_replaced_only_by_a_file_that_keeps_it(tmp_path):
    path = tmp_path / "head.json"
    save_head(path)
    path.write_text(edited := path.read_text().replace('"rgb"', '"bgr"'))
    outcome = save_head(path)
    assert (outcome.code, path.read_text()) == (1, edited)
    assert "would change its channel_order" in outcome.err
    assert save_head(path, "--head", path).code == 0
    assert json.loads(path.read_text())["channel_order"] == "bgr"
    assert save_head(path).code == 1  # The value still exists nowhere else.


@pytest.mark.parametrize(
    "text",
    [
        '{"format_version": 1, "head": "yolov7"}',
        '{"format_version": 1, "head": "yolov5", "comment": "trained in May"}',
        '{"format_version": 1, "head": "yolov5", // unfinished',
        '{"resize": "corner"}',
    ],
)
def test_a_hand_written_file_is_kept(tmp_path, text):
    (path := tmp_path / "head.json").write_text(text)
    assert (save_head(path).code, path.read_text()) == (1, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1]", r"must be a JSON object, not \[1\]"),
        ('{"format_version": 2}', "format_version 2 needs a newer prae-deploy"),
        ('{"format_version": "1"}', "format_version must be an integer .* not '1'"),
        ('{"head": "other.json"}', "head must be a family name, not the file other.json"),
        ('{"resize": "crop"}', "resize must be one of .* not 'crop'"),
    ],
)
def test_invalid_head_file_error_names_key_and_value(tmp_path, text, message):
    (path := tmp_path / "head.json").write_text(text)
    with pytest.raises(PraeError, match=f"head.json: .*{message}"):
        append(demo.MODEL, head=path)
