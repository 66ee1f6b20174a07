"""`--target portable` at `deploy`, on scenes with more candidates than it clusters."""

import numpy as np
import pytest

from prae_deploy import append, demo
from prae_deploy.graph import io
from prae_deploy.runtime.preprocessing import preprocess_images
from tests import reference
from tests.graph.models import make_session

CROWD = np.vstack([np.hstack([demo.scene(4 * y + x)[0] for x in range(4)]) for y in range(3)])


def run_on_crowd(**options):
    model = append(demo.MODEL, image_size=(736, 1280), **options)
    metadata = io.read_metadata(model, "the model")
    outputs = make_session(model).run(
        None, {metadata.input: preprocess_images([CROWD], metadata.preprocessing)[0]}
    )
    return dict(zip((output.name for output in model.graph.output), outputs, strict=True))


@pytest.mark.parametrize("fuse_head", [True, False])
def test_portable_keeps_objects_of_a_crowd(fuse_head):
    expected = run_on_crowd(candidate_count=True, fuse_head=fuse_head)
    actual = run_on_crowd(target="portable", candidate_count=True, fuse_head=fuse_head)
    assert list(actual) == list(expected)
    assert actual["num_candidates"] == expected["num_candidates"] > 1500
    count = expected["num_dets"].item()
    iou = reference.compute_iou(expected["det_boxes"][0, :count], actual["det_boxes"][0])
    assert count >= 150 and (iou.max(axis=1) > 0.7).mean() >= 0.95
    assert actual["num_dets"] <= 1.02 * count
