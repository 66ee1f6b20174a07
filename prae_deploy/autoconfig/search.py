"""Selecting the head configuration and the preprocessing that sample images support."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from ..data.files import PathLike
from ..errors import PraeError
from ..graph import io
from ..head_analysis.head_file import apply_head_file
from ..spec.metadata import Preprocessing
from ..spec.settings import (
    HeadHints,
    InputOptions,
    Options,
)
from .commands import AppendCommand, TiedConfigurationsError
from .limits import RowCounts, count_rows, raise_limits
from .paired import SIGNIFICANT_Z, compare_paired
from .preprocessing import OVERRIDE_RATIO, PreprocessingSearch, make_contradiction_error
from .priors import IMAGENET, SYMMETRIC_RANGE, UNIT_RANGE, UNSCALED
from .trials import SAMPLE_SIZE, HeadCandidate, ImageSample, Trial, iter_candidates, rank_trials

log = logging.getLogger(__name__)

_SCALES = UNSCALED, UNIT_RANGE, SYMMETRIC_RANGE, IMAGENET
_MAX_COUNTED_ROWS = 1 << 16


class ConfigurationSearch:
    """Infers the options that the graph of `source` leaves open, from unlabelled `images`."""

    def __init__(
        self, source: io.ModelSource, images: Sequence[PathLike], options: Options
    ) -> None:
        self._source, self._options = source, apply_head_file(options)
        self._sample = ImageSample(images)
        self._images = self._sample.load_images(SAMPLE_SIZE)
        self._command = AppendCommand.from_options(source, images, options)
        self.trials: list[Trial] = []
        """Filled by `infer_options`, even if it raises. The best is first."""

    def infer_options(self) -> Options:
        """Return the options with the head, the preprocessing, and limits that fit the images.

        Raises:
            PraeError: No configuration is consistent, or the images contradict an explicit option.
            TiedConfigurationsError: Configurations with different detections are tied.
        """
        explicit, (best, *close) = self._options, self._rank_configurations()
        if best.compute_consistency().is_sufficient:
            best = self._select_preprocessing(best, close)
        self.trials.sort(key=lambda trial: trial is not best)
        fields = {
            name: getattr(best.preprocessing, name) for name in InputOptions.PREPROCESSING_FIELDS
        }
        inferred = replace(
            explicit, hints=best.candidate.hints, image=replace(explicit.image, **fields)
        )
        return raise_limits(inferred, best.candidate.analysis.head, self._iter_row_counts(best))

    def _select_preprocessing(self, best: Trial, close: Sequence[Trial]) -> Trial:
        self.trials.sort(key=lambda trial: trial is not best)
        search = PreprocessingSearch(self.trials, self._sample, self._options.image)
        search.update_best([trial.preprocessing for trial in close])
        if alternatives := search.tied_alternatives:
            tied = [Trial(best.candidate, alternative) for alternative in alternatives]
            raise self._make_tie_error(search.best, *tied)
        return search.best

    def _make_tie_error(self, *trials: Trial) -> PraeError:
        if len({trial.candidate.hints.decoding for trial in trials}) > 1:  # No flag selects one.
            return PraeError(
                f"the images are tied between the decodings ({trials[0]}) and ({trials[1]}); "
                "add more images, or describe the head in a head file (docs/heads.md)"
            )
        return TiedConfigurationsError(
            [self._command.add_configuration(x.candidate.hints, x.preprocessing) for x in trials]
        )

    def _make_inconsistency_error(self) -> PraeError:
        best_trials = {trial.candidate: trial for trial in reversed(self.trials)}.values()
        results = "; ".join(
            f"{trial} (mean IoU {trial.compute_consistency().mean_iou:.2f})"
            for trial in self.trials
            if trial in best_trials
        )
        return PraeError(
            "no head configuration passed the flip-consistency check "
            f"({self.trials[0].compute_consistency().format_summary()}); use images that contain "
            f"the model's classes, and check the other options. Tried: {results}"
        )

    def _rank_configurations(self) -> list[Trial]:
        """Return the best trial, then those close to it, which differ only in pixel scale."""
        candidates = list(iter_candidates(self._source, self._options))
        trials = [
            Trial(x, pixels)
            for x in (*candidates, *self._excluded_candidates)
            for pixels in self._iter_scales(x)
        ]
        allowed = [trial for trial in trials if trial.candidate in candidates]
        defaults = [
            trial
            for trial in allowed
            if trial.preprocessing == trial.candidate.default_preprocessing
        ]
        is_known = self._options.image.has_scale or candidates[0].analysis.has_scale
        expected = defaults if is_known else allowed
        self.trials = rank_trials(trials, self._images, expected)
        leader, best = self.trials[0], next(x for x in self.trials if x in expected)
        if not leader.compute_consistency().is_sufficient:
            is_explicit = self._options.image.has_scale or self._excluded_candidates
            if len(expected) == 1 and not is_explicit and best.compute_consistency().weights.any():
                log.warning("The images contain too few objects to verify the head analysis.")
                return [best]
            raise self._make_inconsistency_error()
        if leader.is_better_than(best, OVERRIDE_RATIO if leader in allowed else None):
            if leader not in allowed or self._options.image.has_scale:
                raise make_contradiction_error(best, leader)
            # With few objects, a wrong pixel scale can lead by chance.
            comparison = compare_paired(best, leader, self._sample, OVERRIDE_RATIO)
            if comparison.z_score >= SIGNIFICANT_Z and comparison.ratio >= OVERRIDE_RATIO:
                best, expected = leader, allowed
        close = [
            x for x in self.trials if x in expected and x is not best and not best.is_better_than(x)
        ]
        for other in close:
            if other.candidate is not best.candidate:
                raise self._make_tie_error(best, other)
        return [best, *close]

    @cached_property
    def _excluded_candidates(self) -> list[HeadCandidate]:
        """The head configurations that the user's flags exclude."""
        hints = self._options.hints
        if hints.head or hints.activation or hints.background or hints.decoding:
            levels = (
                zip(hints.decoding.strides, hints.decoding.anchors, strict=False)
                if hints.decoding
                else ()
            )
            sizes = tuple(n for _, level in sorted(levels) for pair in level for n in pair)
            base_hints = HeadHints(
                anchors=hints.anchors or sizes or None, num_classes=hints.num_classes
            )
            with suppress(PraeError):
                return list(iter_candidates(self._source, replace(self._options, hints=base_hints)))
        return []

    def _iter_scales(self, candidate: HeadCandidate) -> Iterator[Preprocessing]:
        default, explicit = candidate.default_preprocessing, self._options.image
        is_known = explicit.has_scale or candidate.analysis.has_scale
        yield from [default] * bool(is_known)
        for scale in _SCALES[: None if candidate.has_float_input else 1]:
            mean, std, order = scale.mean, scale.std, scale.channel_order
            has_order = explicit.channel_order or candidate.analysis.preprocessing
            if (target_order := default.channel_order if has_order else order) != order:
                mean, std = mean[::-1], std[::-1]
            if not is_known or (mean, std) != (default.mean, default.std):
                yield replace(default, mean=mean, std=std, channel_order=target_order)

    def _iter_row_counts(self, best: Trial) -> Iterator[RowCounts]:
        """Yield each image's counts. Only those that `best` has not recorded take a run."""
        session = best.candidate.session.replace_preprocessing(best.preprocessing)
        for index, image in enumerate(self._images):
            if counts := best.row_counts.get(index):
                yield counts
            else:
                head, tensors = best.candidate.get_head_tensors(session.run_images([image]))
                yield count_rows(head, tensors, self._options, _MAX_COUNTED_ROWS)
