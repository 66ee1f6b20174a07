"""Additional post-processing passes on a network's outputs: for AP, and at lower thresholds."""

from collections import Counter

from ..data.detections import Detections
from ..runtime.pipeline import NetworkOutputs
from ..runtime.truncation import format_truncation_notes
from ..spec.postprocess import PostprocessSpec
from ..spec.settings import MIN_DEPLOYMENT_THRESHOLD, NMS_LIKE_SETTINGS, PRESETS, Options
from . import comparison
from .accumulator import MethodDetections
from .runner import ImageResult

AP_THRESHOLD = PRESETS["eval"]["score_threshold"]


def list_lower_thresholds(threshold: float) -> list[float]:
    """The multiples of 0.02 below `threshold`, at which the best F1 is also searched."""
    return [step / 50 for step in range(1, 50) if step / 50 < threshold]


def get_output_threshold(spec: PostprocessSpec) -> float:
    """The highest of the thresholds in `spec`, below which the model outputs nothing."""
    settings = spec.settings
    return max(settings.score_threshold, spec.cluster_threshold, settings.candidate_threshold)


def get_ap_spec(spec: PostprocessSpec) -> PostprocessSpec | None:
    """The spec of a second pass for AP, if the threshold of `spec` is too high for AP.

    None if there is no such pass: only a monotone table is valid below the scores of its fit. One
    detector needs no table, since only the order matters.
    """
    usable_methods = {"monotone"} if spec.merge else {"monotone", "context"}
    if (
        get_output_threshold(spec) <= AP_THRESHOLD
        or {table.method for table in spec.tables} - usable_methods
    ):
        return None
    defaults = Options().resolve_settings(spec.members[0].head)
    max_candidates = max(spec.settings.max_candidates, defaults.max_candidates)
    spec = spec.replace_settings(
        **PRESETS["eval"], class_thresholds=(), max_candidates=max_candidates
    )
    if not spec.merge:
        return spec.replace_tables([None])
    nms_like_settings = NMS_LIKE_SETTINGS if spec.merge.node.method == "paper" else {}
    return spec.replace_settings(**nms_like_settings, score_threshold=0.0)


def filter_at_lower_thresholds(detections: Detections, threshold: float) -> dict[float, Detections]:
    """The detections above each of `list_lower_thresholds(threshold)`."""
    return {
        lower: detections[detections.scores > lower] for lower in list_lower_thresholds(threshold)
    }


class ThresholdPasses:
    """Post-processes each image at all thresholds that the metrics need, and counts truncations.

    Args:
        spec: The model's spec.
        has_heads: Whether the head tensors can be read. Otherwise there is no additional pass.
    """

    def __init__(self, spec: PostprocessSpec, has_heads: bool) -> None:
        self._spec, self._ap_spec = spec, get_ap_spec(spec) if has_heads else None
        # Candidates affect each other's scores, so filtering one low-threshold pass would differ.
        self._lower_specs = {
            threshold: spec.replace_thresholds(threshold)
            for threshold in list_lower_thresholds(spec.settings.score_threshold)
        }
        self._limit_counts, self._ap_limit_counts = Counter[str](), Counter[str]()
        self._rerun_count = 0
        self.ap_threshold = AP_THRESHOLD if self._ap_spec else get_output_threshold(spec)
        self.truncated_image_count = self.ap_truncated_image_count = 0
        """Images with more than `max_candidates`, in the model's output and in the pass for AP."""

    def postprocess_image(self, result: ImageResult) -> MethodDetections:
        """Run the additional passes on one image's result. Updates the truncation counts."""
        network, ranked, lower = result.network, result.detections, {}
        own_spec = network.scale_limits(self._spec) if network else self._spec
        is_truncated = "max_candidates" in result.limits or _has_lost_candidates(ranked, own_spec)
        self.truncated_image_count += is_truncated
        self._limit_counts.update(result.limits)
        self._rerun_count += result.is_rerun
        if network:
            for threshold, spec in self._lower_specs.items():
                detections, _ = network.postprocess_untruncated(spec)
                lower[threshold] = network.map_boxes_to_image(detections)
        if network and self._ap_spec:
            ranked, limits = network.postprocess_untruncated(self._ap_spec)
            ranked = network.map_to_image(ranked)
            is_truncated = _has_lost_candidates(ranked, network.scale_limits(self._ap_spec))
            self._ap_limit_counts.update(set(limits) - set(result.limits))
        self.ap_truncated_image_count += is_truncated
        return MethodDetections(result.detections, ranked, lower)

    def run_baselines(self, network: NetworkOutputs) -> dict[str, MethodDetections]:
        """Each baseline's detections by name, from the same candidates and with the same limits."""

        def run_pass(spec: PostprocessSpec) -> dict[str, Detections]:
            return comparison.run_baselines(network, network.raise_limits(spec))

        thresholded = run_pass(self._spec)
        ranked = run_pass(self._ap_spec) if self._ap_spec else thresholded
        lowest_spec = self._spec.replace_thresholds(min(self._lower_specs, default=1))
        lower = {}
        if lowest_spec.cluster_threshold < self._spec.cluster_threshold:
            lower = {
                name: filter_at_lower_thresholds(detections, self._spec.settings.score_threshold)
                for name, detections in run_pass(lowest_spec).items()
            }
        return {
            name: MethodDetections(thresholded[name], ranked[name], lower.get(name, {}))
            for name in thresholded
        }

    def get_method_notes(self) -> list[str]:
        """Notes on the thresholds at which AP and the best F1 are measured."""
        spec, notes = self._spec, []
        if spec.tables and spec.cluster_threshold > AP_THRESHOLD:
            notes.append(
                f"The calibration covers raw scores above {spec.cluster_threshold:.3g}, so Best F1 "
                "is searched only there. To go lower, fit it with a lower --conf."
            )
        if self._ap_spec:
            without = ", without the context network" * any(table.context for table in spec.tables)
            notes.append(
                "AP is measured as it is published: from the same run of the network, at threshold "
                f"{AP_THRESHOLD}, multi-label and with raised scores{without}. The other metrics "
                "use the model's settings."
            )
        return notes

    def get_truncation_notes(self) -> list[str]:
        """Notes on the limits that truncated the detections of the images so far."""
        notes = [*format_truncation_notes(self._limit_counts, self._spec.settings)]
        if self._rerun_count:
            notes.append(
                f"{self._rerun_count:,} of the images exceed the file's max_detections or "
                "max_candidates, and ran again with higher limits, as in `Detector`. An engine or "
                "another runtime would truncate them."
            )
        if self._ap_spec:
            ap_notes = format_truncation_notes(self._ap_limit_counts, self._ap_spec.settings)
            notes += [f"For AP: {note}" for note in ap_notes]
        return notes


def _has_lost_candidates(detections: Detections, spec: PostprocessSpec) -> bool:
    """Whether `max_candidates` was exceeded at a threshold for AP, where no limit is raised."""
    is_for_ap = spec.settings.candidate_threshold < MIN_DEPLOYMENT_THRESHOLD
    return is_for_ap and (detections.candidates or 0) > spec.settings.max_candidates
