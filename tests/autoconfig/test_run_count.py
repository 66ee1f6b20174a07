"""`--images` takes as long as its runs of the network, so it makes none that cannot matter."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from prae_deploy import PraeError, demo
from prae_deploy.autoconfig.paired import PairedComparison
from prae_deploy.autoconfig.search import ConfigurationSearch
from prae_deploy.graph import io
from prae_deploy.head_analysis.resizing import resize_network
from prae_deploy.runtime.backends.onnxruntime import Session
from prae_deploy.spec.settings import Options
from tests.autoconfig.test_preprocessing_search import make_trial, write_images
from tests.graph.models import make_static_demo


@pytest.fixture
def batches(monkeypatch):
    """The image input of each run, by its shape and a hash of its values."""
    counts, run_feeds = Counter(), Session.run_feeds

    def record_run(session, feeds):
        batch = feeds[session.metadata.input]
        counts[batch.shape, hash(batch.tobytes())] += 1
        return run_feeds(session, feeds)

    monkeypatch.setattr(Session, "run_feeds", record_run)
    return counts


def test_search_runs_each_input_once_and_without_batch_padding(tmp_path, batches):
    model = io.load_model(make_static_demo())
    resize_network(model, (320, 320), batch=4)
    images = write_images(tmp_path / "images", [demo.scene(seed)[0] for seed in range(8)])
    search = ConfigurationSearch(ir.to_proto(model), [images], Options())
    assert search.infer_options().image.std == (255,) * 3
    assert set(batches.values()) == {1}
    assert {shape for shape, _ in batches} == {(1, 3, 320, 320)}
    (unscaled,) = (trial for trial in search.trials if trial.preprocessing.std == (1,) * 3)
    assert len(unscaled.views) == 4


def test_images_without_objects_are_not_flipped(tmp_path, batches):
    images = [np.full((320, 320, 3), 100 + n, np.uint8) for n in range(8)]
    search = ConfigurationSearch(demo.MODEL, [write_images(tmp_path / "images", images)], Options())
    with pytest.raises(PraeError, match="flip-consistency"):
        search.infer_options()
    # A wrong pixel scale may detect something, and then has two views of each image.
    assert batches.total() < 1.5 * len(search.trials) * len(images)


@pytest.mark.parametrize("image_count", [4, 8, 32])
def test_max_ratio_bounds_the_true_ratio(image_count):
    rng, true_ratio, bounds = np.random.default_rng(0), 1.2, []
    for _ in range(100):
        margins = rng.uniform(0.1, 0.4, image_count)
        gains = rng.normal(true_ratio, 0.2, image_count)
        trials = make_trial(0.3 + margins), make_trial(0.3 + margins * gains)
        bounds.append(PairedComparison(*trials, image_count).max_ratio)
    assert np.mean(np.array(bounds) > true_ratio) >= 0.95
    assert np.median(bounds) < true_ratio + 1 / image_count**0.5
