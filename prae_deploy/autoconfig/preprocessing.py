"""Selecting the pixel scale, mean, channel order and resize mode among close alternatives."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..errors import PraeError
from ..spec.metadata import Preprocessing
from ..spec.settings import InputOptions
from .paired import DECISIVE_Z, SIGNIFICANT_Z, compare_paired
from .priors import CAFFE, UNSCALED, Prior, get_implied_scale, get_prior
from .trials import ImageSample, Trial

type Transform = Callable[[Preprocessing], Preprocessing]

OVERRIDE_RATIO = 1.5
"""The ratio of agreement at which the images override the family, or contradict a flag."""
# In a tie between equivalent alternatives, the default is right more often than a narrow leader.
_DEFAULT_MARGIN_Z = 0.5


class PreprocessingSearch:
    """Varies one field of the preprocessing at a time, for a fixed head configuration."""

    def __init__(self, trials: list[Trial], sample: ImageSample, explicit: InputOptions) -> None:
        """`trials[0]` is the starting point. Each new trial is inserted into `trials`."""
        self._trials, self._sample, self._explicit = trials, sample, explicit
        self.best = trials[0]
        self._ties: list[Transform] = []

    @property
    def tied_alternatives(self) -> list[Preprocessing]:
        """Those that are tied with `best` and give different detections."""
        return [transform(self.best.preprocessing) for transform in self._ties]

    def update_best(self, close_scales: Sequence[Preprocessing]) -> None:
        """Update `best`, starting with the pixel scales that agreement did not rule out.

        Raises:
            PraeError: If the images contradict an explicit option.
        """
        candidate, explicit = self.best.candidate, self._explicit
        implied = get_implied_scale(candidate)

        def is_implied(scale: Preprocessing) -> bool:
            return implied is not None and sorted(scale.std) == sorted(implied.std)

        for scale in close_scales:
            pair = sorted([self.best.preprocessing, scale], key=is_implied, reverse=True)
            self._select(*(partial(_set_scale, x) for x in pair), has_prior=is_implied(pair[0]))
        current = self.best.preprocessing
        prior = get_prior(candidate, current)
        select = partial(self._select, min_ratio=prior.min_ratio)

        if set(current.std) == {1} and candidate.has_float_input:
            scales = [CAFFE, UNSCALED] if prior.subtracts_mean else [UNSCALED, CAFFE]
            if explicit.has_scale:
                scales = [current, UNSCALED if any(current.mean) else CAFFE]
            select(
                *(partial(_set_scale, scale) for scale in scales),
                is_explicit=explicit.has_scale,
                has_prior=prior.subtracts_mean is not None,
            )
        if current.channels == 3:
            order = explicit.channel_order or prior.channel_order or current.channel_order
            select(
                *(partial(_set_order, x, not explicit.has_scale) for x in (order, order[::-1])),
                is_explicit=bool(explicit.channel_order),
                has_prior=bool(prior.channel_order),
            )
        resize = explicit.resize or prior.resize or current.resize
        select(
            partial(_set_resize, resize),
            partial(_set_resize, "letterbox" if resize == "stretch" else "stretch"),
            is_explicit=bool(explicit.resize),
            has_prior=bool(prior.resize),
        )

    def _select(
        self,
        default: Transform,
        alternative: Transform,
        *,
        is_explicit: bool = False,
        has_prior: bool = False,
        min_ratio: float = Prior.min_ratio,
    ) -> None:
        default_trial, alternative_trial = self._get_trial(default), self._get_trial(alternative)
        required_ratio = OVERRIDE_RATIO if is_explicit else min_ratio if has_prior else None
        result = compare_paired(default_trial, alternative_trial, self._sample, required_ratio)
        z_score = result.z_score
        if required_ratio is None:
            is_alternative_better = z_score > _DEFAULT_MARGIN_Z
            if abs(z_score) < SIGNIFICANT_Z and result.detections_differ:
                self._ties.append(default if is_alternative_better else alternative)
        else:
            is_alternative_better = z_score >= SIGNIFICANT_Z and alternative_trial.is_better_than(
                default_trial, OVERRIDE_RATIO
            )
            if is_alternative_better and is_explicit:
                raise make_contradiction_error(default_trial, alternative_trial)
            if not is_explicit and z_score >= DECISIVE_Z and result.ratio >= required_ratio:
                is_alternative_better = True
        self.best = alternative_trial if is_alternative_better else default_trial

    def _get_trial(self, transform: Transform) -> Trial:
        candidate, preprocessing = self.best.candidate, transform(self.best.preprocessing)
        for trial in self._trials:
            if trial.candidate is candidate and trial.preprocessing == preprocessing:
                return trial
        self._trials.insert(0, Trial(candidate, preprocessing))
        return self._trials[0]


def make_contradiction_error(explicit: Trial, better: Trial) -> PraeError:
    return PraeError(
        f"the images contradict the options: ({better}) fits them far better than ({explicit}); "
        "correct the options or drop them"
    )


def _set_scale(source: Preprocessing, target: Preprocessing) -> Preprocessing:
    source = _set_order(target.channel_order, True, source)
    return replace(target, mean=source.mean, std=source.std)


def _set_order(order: str, reorder_scale: bool, target: Preprocessing) -> Preprocessing:
    step = -1 if reorder_scale and order != target.channel_order else 1
    return replace(target, channel_order=order, mean=target.mean[::step], std=target.std[::step])


def _set_resize(resize: str, target: Preprocessing) -> Preprocessing:
    return replace(target, resize=resize)
