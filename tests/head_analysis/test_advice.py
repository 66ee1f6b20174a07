"""Each command that a refusal suggests is accepted, and repeats no flag that was given."""

import re
from functools import partial

import cv2
import onnx_ir as ir
import pytest

from prae_deploy import PraeError, append, demo
from tests.commands import run_cli
from tests.head_analysis import graphs, test_edited, test_errors, test_transformers
from tests.head_analysis.checks import analyze_model, parse_advice


def make_top_k_rows(column_count):
    net = graphs.DetectorBuilder()
    rows = net.add_branch(column_count)
    return net.build_model(net.ops.add_node("TopK", rows, [9], axis=1, outputs=2)[0])


def make_final_rows():
    return graphs.make_constant([[[1, 2, 30, 40, 0.5, 2]] * 9])


def make_separate_labels():
    return graphs.make_constant([[[1.0, 2, 30, 40]] * 9], [[0.5] * 9], [[2] * 9])


CASES = {
    name: (build, hints)
    for name, (build, hints, _) in (test_errors.ERROR_CASES | test_edited.ERROR_CASES).items()
}
CASES |= {
    "no image input": (partial(test_edited.make_identity_model, (1, 8400, 85), "no image"), {}),
    "unknown scale": (graphs.make_generic, {}),
    "unknown scale of a custom operator": (CASES["ambiguous"][0], {"head": "xyxy"}),
    "logits with a scale": (partial(graphs.make_generic, scores="logits"), {"std": 255}),
    "rows": (make_final_rows, {}),
    "rows without a class count": (make_final_rows, {"head": "rows"}),
    "logits before a TopK": (partial(make_top_k_rows, 7), {}),
    "separate labels": (make_separate_labels, {}),
    "query logits": (test_transformers.make_detr, {}),
    "frozen TensorFlow graph": (partial(test_transformers.make_tensorflow, is_frozen=True), {}),
}


def format_flags(options):
    for name, value in options.items():
        flag, text = name.replace("_", "-"), re.sub("[( )]", "", str(value))
        yield f"--no-{flag}" if value is False else f"--{flag}={text}"


@pytest.mark.parametrize("name", CASES)
def test_suggested_commands_are_accepted(tmp_path, name):
    build, options = CASES[name]
    ir.save(build(), path := tmp_path / "model.onnx")
    cv2.imwrite(image := tmp_path / "image.png", demo.scene(0)[0])
    command = "append", path, "-o", tmp_path / "fused.onnx", *format_flags(options)
    refusal = run_cli(*command)
    assert refusal.code == 1
    for flags in parse_advice(refusal.err, [image], graphs.ANCHORS):
        assert not {*flags} & {f"--{option.replace('_', '-')}" for option in options}
        result = run_cli(*command, *flags)
        # With random weights, only the images' content can still be refused.
        has_images = f"--images={image}" in flags
        assert result.code == 0 or (has_images and "flip-consistency" in result.err), result.err
        assert "--images" not in result.err


def test_images_are_not_suggested_again(tmp_path):
    cv2.imwrite(tmp_path / "image.png", demo.scene(0)[0])
    with pytest.raises(PraeError, match=r"; pass `--anchors W,H,\.\.\.`$"):
        append(ir.to_proto(graphs.make_yolov7_without_grid()), images=tmp_path)


def test_rejected_options_are_listed_with_their_reasons():
    with pytest.raises(PraeError, match=r"Options tried: --head rows \(.* shape \[B,K,6\]"):
        analyze_model(make_separate_labels())
