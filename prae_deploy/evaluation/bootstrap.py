"""Paired bootstrap confidence intervals for the difference between two methods."""

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 400


def resample_images(image_count: int) -> NDArray[np.int32]:
    """[resamples, images]: how often each image is drawn. Seeded, so resamples are paired."""
    probabilities = np.full(image_count, 1 / image_count)
    return (
        np.random.default_rng(0).multinomial(image_count, probabilities, RESAMPLES).astype(np.int32)
    )


def compute_confidence_interval(differences: NDArray[np.floating]) -> list[float]:
    """The 2.5th and 97.5th percentiles of `differences` [resamples], ignoring NaN."""
    return np.nanpercentile(differences, [2.5, 97.5]).tolist()
