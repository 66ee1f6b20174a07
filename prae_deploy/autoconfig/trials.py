"""Candidate head configurations, and their trials on sample images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from sys import maxsize

import cv2
import numpy as np
from numpy.typing import NDArray

from ..data.detections import Detections
from ..data.files import PathLike
from ..data.images import Image, sample_images
from ..errors import PraeError
from ..graph import io
from ..head_analysis.advice import format_added_flags
from ..head_analysis.analysis import HeadAnalysis
from ..head_analysis.errors import AmbiguousHeadError
from ..head_analysis.loader import open_model
from ..head_analysis.lowering import lower_arrays
from ..head_analysis.resizing import ResizeError, get_declared_dimensions, resize_network
from ..runtime.backends.onnxruntime import Session
from ..runtime.backends.protocol import Tensors
from ..spec.head import Head
from ..spec.metadata import Preprocessing
from ..spec.settings import HeadHints, Options, OutputOptions
from .flip_consistency import FlipConsistency, measure_consistency, run_view, select_top_boxes
from .limits import RowCounts, count_rows

DECISIVE_SCORE_RATIO = 1.25
"""The ratio of consistency scores at which a configuration eliminates another."""
# The ratio that suffices if the gain exceeds several standard errors.
_SIGNIFICANT_SCORE_RATIO, _MIN_STANDARD_ERRORS = 1.08, 4
BATCH_SIZE = 8
SCREENING_SIZE = 4
"""The images after which an alternative that is far behind stops, before its first batch ends."""
_SCREENING_SCORE_RATIO = 4
SAMPLE_SIZE = 40
"""The most images that rank head configurations and pixel scales."""
_MAX_IMAGE_SIDE = 2048
# Bounds the cost of counting under a wrong configuration, where every anchor may pass.
_MAX_RECORDED_ROWS = 1024


@dataclass(frozen=True, eq=False)
class HeadCandidate:
    """One interpretation of the model's outputs."""

    hints: HeadHints
    analysis: HeadAnalysis
    """The candidates of a model that stops before its decoding share one, and one session."""
    session: Session
    default_preprocessing: Preprocessing
    options: Options

    @property
    def has_float_input(self) -> bool:
        return self.session.dtype.kind == "f"

    @property
    def has_keypoints(self) -> bool:
        return bool((self.hints.decoding or self.analysis.head).keypoint_size)

    def get_head_tensors(self, outputs: Tensors) -> tuple[Head, list[NDArray[np.floating]]]:
        if decoding := self.hints.decoding:
            lowering = lower_arrays(
                decoding, list(outputs.values()), self.default_preprocessing.size
            )
            return lowering.head, lowering.tensors
        return self.analysis.head, [outputs[value.name or ""] for value in self.analysis.tensors]

    def __str__(self) -> str:
        flags = {"head": self.analysis.family}
        flags |= {name: getattr(self.hints, name) for name in ("activation", "background")}
        arguments = " ".join(f"--{name} {value}" for name, value in flags.items() if value)
        return str(self.hints.decoding or self.analysis.decoding or arguments)


@dataclass(eq=False)
class Trial:
    """A head configuration and a preprocessing, with their results."""

    candidate: HeadCandidate
    preprocessing: Preprocessing
    views: list[list[Detections]] = field(default_factory=list)
    """The detections of both views, for each image run so far."""
    row_counts: dict[int, RowCounts] = field(default_factory=dict)
    """By image index, for the images of `views` that have few enough candidates."""

    def compute_consistency(self, image_count: int | None = None) -> FlipConsistency:
        return measure_consistency(self.views[:image_count], self.candidate.has_keypoints)

    def is_better_than(self, other: "Trial", factor: float | None = None) -> bool:
        """Whether the score exceeds `other`'s by `factor`, or by default decisively.

        Only the images that both trials have run are compared.
        """
        image_count = min(len(self.views), len(other.views))
        consistency, other_consistency = (
            self.compute_consistency(image_count),
            other.compute_consistency(image_count),
        )
        gains = consistency.scores - other_consistency.scores
        is_significant = (
            image_count >= BATCH_SIZE
            and gains.mean() > _MIN_STANDARD_ERRORS * gains.std(ddof=1) / image_count**0.5
        )
        return consistency.total > (
            factor or (_SIGNIFICANT_SCORE_RATIO if is_significant else DECISIVE_SCORE_RATIO)
        ) * max(other_consistency.total, 0)

    def __str__(self) -> str:
        return f"{self.candidate} on {self.preprocessing}"


class ImageSample:
    """A seeded sample of the images in `paths`. Each is decoded when it is first needed."""

    def __init__(self, paths: Sequence[PathLike]) -> None:
        self._remaining = (_limit_size(image) for _, image in sample_images(paths, maxsize))
        self._images: list[Image] = []

    def load_images(self, count: int) -> list[Image]:
        """Return the first `count` images, or all if there are fewer."""
        self._images += islice(self._remaining, max(count - len(self._images), 0))
        return self._images[:count]


def _limit_size(image: Image) -> Image:
    gain = min(_MAX_IMAGE_SIDE / max(image.shape), 1)
    size = [max(round(side * gain), 1) for side in image.shape[1::-1]]
    return np.asarray(cv2.resize(image, size), np.uint8)


def iter_candidates(source: io.ModelSource, options: Options) -> Iterator[HeadCandidate]:
    """Yield every head configuration that the graph and `options` allow.

    Raises:
        PraeError: The model is fused, or no configuration matches it.
    """
    try:
        keep_outputs = bool(options.hints.decoding)
        model = open_model(source, options, allow_unknown_scale=True, keep_outputs=keep_outputs)
    except AmbiguousHeadError as error:
        if error.advice_with_images:
            raise PraeError(f"{error.cause}; {error.advice_with_images}") from None
        yield from _iter_choices(source, options, error)
        return
    if not model.analysis:
        raise PraeError("--images requires an unfused model, and this model is fused")
    network = model.network
    # A fixed batch would be filled with copies of each view.
    with suppress(ResizeError):
        if get_declared_dimensions(network)[0] not in (None, 1):
            resize_network(network, model.metadata.preprocessing.size, batch=1, verify=True)
    # The network alone takes a tensor, even if the fused model is to take frames.
    session = Session(network, metadata=replace(model.metadata, outputs=OutputOptions()))
    yield HeadCandidate(
        options.hints, model.analysis, session, model.metadata.preprocessing, options
    )


def _iter_choices(
    source: io.ModelSource, options: Options, error: AmbiguousHeadError
) -> Iterator[HeadCandidate]:
    last, failures = None, []
    for hints in error.choices:
        if last and hints.decoding:
            yield replace(last, hints=hints)
            continue
        try:
            for last in iter_candidates(source, replace(options, hints=hints)):
                yield last
        except PraeError as failure:  # The graph rules this choice out.
            failures.append(
                f"{hints.decoding or format_added_flags(options.hints, hints)} ({failure})"
            )
    if last is None:
        raise PraeError(f"{error.cause}, and no configuration runs. Tried: {'; '.join(failures)}")


def rank_trials(
    trials: Sequence[Trial], images: Sequence[Image], expected: Sequence[Trial] = ()
) -> list[Trial]:
    """Extend `trials` in place, and return them with the best first.

    Close trials run on more of `images`, until one remains or the leader is the only remaining one
    in `expected`.
    """
    eliminated = _screen_trials(trials, images[:SCREENING_SIZE], expected)
    close = [trial for trial in trials if trial not in eliminated]
    for count in range(BATCH_SIZE, len(images) + BATCH_SIZE, BATCH_SIZE):
        if len(close) == 1 and close[0].compute_consistency().is_sufficient:
            break
        extend_trials(close, images[:count])
        close.sort(key=lambda trial: -trial.compute_consistency(count).total)
        if close[0].compute_consistency().is_sufficient:
            eliminated[:0] = [trial for trial in close if close[0].is_better_than(trial)]
            close = [trial for trial in close if trial not in eliminated]
            if [close[0]] == [trial for trial in close if trial in expected]:
                break
    return close + eliminated


def _screen_trials(
    trials: Sequence[Trial], images: Sequence[Image], expected: Sequence[Trial]
) -> list[Trial]:
    """Extend `trials` to `images`, and return those too far behind to win, the best first."""
    extend_trials(trials, images)
    leader, *others = sorted(trials, key=lambda trial: -trial.compute_consistency().total)
    if not leader.compute_consistency().is_sufficient:
        return []

    def get_required_ratio(trial: Trial) -> float:
        # To override an expected trial, another must not only catch up but lead by a margin.
        has_prior = leader in expected and trial not in expected
        return DECISIVE_SCORE_RATIO if has_prior else _SCREENING_SCORE_RATIO

    return [trial for trial in others if leader.is_better_than(trial, get_required_ratio(trial))]


def extend_trials(trials: Sequence[Trial], images: Sequence[Image]) -> None:
    """Run each trial on those of `images` that it has no views of yet."""
    for index, image in enumerate(images):
        _append_views(image, [trial for trial in trials if len(trial.views) == index])


def _append_views(image: Image, trials: Sequence[Trial]) -> None:
    run_once = cache(partial(run_view, image))
    for trial in trials:
        candidate = trial.candidate
        run = partial(run_once, candidate.session, trial.preprocessing)
        with np.errstate(all="ignore"):  # A wrong decoding may overflow.
            outputs, transform = run(is_flipped=False)
            head, tensors = candidate.get_head_tensors(outputs)
            first = second = select_top_boxes(head, tensors, transform)
            # A flipped view cannot raise the score of an image without detections. Its penalty
            # matters only to a trial that has detected something.
            if len(first) or any(len(views[0]) for views in trial.views):
                outputs, transform = run(is_flipped=True)
                second = select_top_boxes(*candidate.get_head_tensors(outputs), transform)
        with suppress(PraeError):  # The scores are not probabilities.
            counts = count_rows(head, tensors, candidate.options, _MAX_RECORDED_ROWS)
            if counts.max_candidates <= _MAX_RECORDED_ROWS:
                trial.row_counts[len(trial.views)] = counts
        trial.views.append([first, second])
