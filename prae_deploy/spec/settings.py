"""Every option, with its default, its range and its help, and the presets.

The command-line flags and the keyword arguments are both derived from these classes. Values are
validated by `Options.from_keywords`, not on construction.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta

from ..errors import PraeError
from .head import Head
from .options import define_option, list_options
from .serialization import UnitFloat, convert_document, format_suggestion

Preset = Literal["deploy", "eval", "paper"]
Target = Literal["any", "tensorrt", "portable"]
CalibrationMethod = Literal["monotone", "context", "paper"]
MergeMethod = Literal["weighted", "paper"]

MAX_CLASSES = 65_536
MAX_CANDIDATES = 1_048_576
MAX_ITERATIONS = 8
# The largest K of TensorRT's TopK layer.
MAX_PORTABLE_TOP_K = 3840
# The cost of the static decomposition is quadratic in `max_candidates`.
PORTABLE_DEPLOY_CANDIDATES = 512
# It selects them from this many, local maxima first. The rest of TopK is for non-finite anchors.
PORTABLE_DEPLOY_POOL_SIZE = 3328
LIMIT_OPTIONS = "max_detections", "max_candidates"

PRESETS: dict[str, dict[str, Any]] = {
    "deploy": {},
    "eval": {
        "score_threshold": 0.001,
        "candidate_threshold": 0.001,
        "multi_label": True,
        "raise_scores": True,
    },
}
PRESETS["paper"] = PRESETS["eval"] | {"iou_threshold": 0.6, "iou_step": 0.2, "vote": False}

# ProbIoU is higher than the IoU of the same boxes. An aerial image of 1024×1024 pixels can have
# hundreds of objects, and 4,500 candidates above 0.25.
ORIENTED_SETTINGS: dict[str, Any] = {
    "vote_threshold": 0.8,
    "max_detections": 2000,
    "max_candidates": 16_384,
}
ORIENTED_PORTABLE_DEPLOY_CANDIDATES = 2048

# Overlapping views multiply an object's confident duplicates, which a rising θ would let pass.
TILED_DEPLOY_SETTINGS: dict[str, Any] = {"iou_step": 0.0}

# The paper's P-NMS averages a group's scores, so the weak duplicates that CP-Cluster leaves above a
# low threshold would lower every group's score. Eight suppressions remove them, as NMS does.
NMS_LIKE_SETTINGS: dict[str, Any] = {
    "iou_threshold": 0.65,
    "iou_step": 0.0,
    "iterations": 8,
    "max_suppressions": 8,
    "friend_threshold": 1.0,
}

_RowCount = Annotated[int, Meta(ge=1, le=MAX_CANDIDATES)]
_ClassKey = Annotated[int, Meta(ge=0, le=MAX_CLASSES - 1)] | str
_ImageSide = Annotated[int, Meta(ge=1, le=16_384)]
_BatchSize = Annotated[int, Meta(ge=1, le=4096)]
Batch = _BatchSize | Literal["dynamic"]
_NOT_EMPTY = Meta(min_length=1)
# Lower thresholds are for measuring AP, where the weakest boxes are always cut. There, only boxes
# above the usual threshold count.
MIN_DEPLOYMENT_THRESHOLD = 0.05


@dataclass(frozen=True)
class Settings:
    """How CP-Cluster selects, clusters and outputs. The defaults are the `deploy` preset."""

    preset: Preset = define_option(
        "deploy",
        "deploy for use, eval for AP, paper for the paper's settings.",
        is_attribute=False,
        affects_table=False,
    )
    conf: UnitFloat | None = define_option(
        None,
        "The confidence threshold, as in other tools: 0.25. "
        "It sets --score-threshold and --candidate-threshold.",
        is_attribute=False,
        affects_table=False,
    )
    score_threshold: UnitFloat = define_option(
        0.25, "Keep detections whose final score is above this.", affects_table=False
    )
    candidate_threshold: UnitFloat = define_option(
        0.25, "Cluster only boxes whose detector score is above this."
    )
    iou_threshold: UnitFloat = define_option(0.5, "IoU above which a box suppresses a weaker one.")
    iou_step: UnitFloat = define_option(0.1, "Added to that IoU after each iteration.")
    friend_threshold: UnitFloat = define_option(
        0.8, "IoU above which a weaker box supports a stronger one."
    )
    iterations: Annotated[int, Meta(ge=1, le=MAX_ITERATIONS)] = define_option(
        2, "Iterations of message passing.", is_attribute=False
    )
    alphas: Annotated[tuple[UnitFloat, ...], _NOT_EMPTY] = define_option(
        (1.0, 0.0), "For each iteration: 1 picks the suppressor by score, 0 by IoU."
    )
    max_suppressions: Annotated[int, Meta(ge=1, le=1000)] = define_option(
        2, "How often one box may suppress another."
    )
    vote: bool = define_option(
        True, "Average each box with the weaker ones that overlap it.", is_attribute=False
    )
    vote_threshold: Annotated[float, Meta(ge=0.1, le=1.0)] = define_option(
        0.7, "IoU above which a box joins that average; for oriented boxes, 0.8."
    )
    raise_scores: bool = define_option(
        False,
        "Let clustering raise a score above the detector's own. A table always reads that score.",
        affects_table=False,
    )
    multi_label: bool = define_option(False, "Select every class of an anchor, not only its best.")
    class_agnostic: bool = define_option(
        False, "Let boxes of different classes suppress each other."
    )
    max_detections: _RowCount = define_option(
        300, "Rows in the output; for oriented boxes, 2000.", affects_table=False
    )
    max_candidates: _RowCount = define_option(
        3840, "Cluster only this many boxes; if oriented, 16384.", affects_table=False
    )
    classes: Annotated[tuple[_ClassKey, ...], _NOT_EMPTY] | None = define_option(
        None, "Keep only these classes, by index or name.", is_attribute=False, affects_table=False
    )
    class_thresholds: tuple[tuple[_ClassKey, UnitFloat], ...] = define_option(
        (),
        "Score thresholds for single classes: person=0.5,2=0.1.",
        is_attribute=False,
        affects_table=False,
    )

    @classmethod
    def from_preset(cls, preset: str, **overrides: Any) -> Self:
        """The settings of `preset` with `overrides`, which are neither validated nor resolved."""
        values: dict[str, Any] = {"preset": preset} | PRESETS[preset] | overrides
        return cls(**values)

    @property
    def alphas_by_iteration(self) -> list[float]:
        """`alphas`, cut or extended with its last value to one for each iteration."""
        return [*self.alphas, *[self.alphas[-1]] * self.iterations][: self.iterations]

    def get_preset_overrides(self) -> dict[str, Any]:
        """The options whose values differ from those of the preset."""
        defaults = asdict(self.from_preset(self.preset))
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def disable_clustering(self) -> Self:
        """A copy that only selects and sorts: no IoU is above 1, so no box gets a message."""
        return replace(self, iou_threshold=1.0, friend_threshold=1.0, vote=False, iterations=1)


@dataclass(frozen=True)
class MergeSettings:
    """How P-NMS merges the detections of an ensemble's members."""

    merge: MergeMethod = define_option("weighted", "The form of P-NMS.")
    merge_threshold: UnitFloat | None = define_option(
        None, "The IoU above which boxes merge: 0.65, or 0.7 for paper."
    )


@dataclass(frozen=True)
class HeadHints:
    """What the user knows about a head that its graph may not show."""

    head: str | None = define_option(
        None, "The head's layout, where several match, or a head file."
    )
    fuse_head: bool = define_option(True, "Cut the graph at the head's last convolutions.")
    num_classes: Annotated[int, Meta(ge=1, le=MAX_CLASSES)] | None = define_option(
        None, "Channels after this many classes are output as extras."
    )
    anchors: tuple[Annotated[float, Meta(ge=0.0, le=1e5)], ...] | None = define_option(
        None, "Width,height pairs in pixels, finest level first, if the file has none."
    )
    activation: Literal["sigmoid", "softmax"] | None = define_option(
        None, "The function that turns scores into probabilities, if the model outputs logits."
    )
    background: Literal["first", "last", "none"] | None = define_option(
        None, "Which class of a softmax head is the background."
    )
    decoding: Any = None
    """A `Decoding`, from a head file or from sample images."""


@dataclass(frozen=True)
class InputOptions:
    """How images are preprocessed, where that differs from the family's default."""

    PREPROCESSING_FIELDS: ClassVar = "resize", "channel_order", "mean", "std"

    image_size: tuple[_ImageSide, ...] | None = define_option(
        None, "Height,width to run the network at. A static export is resized."
    )
    resize: Literal["letterbox", "corner", "stretch"] | None = define_option(
        None, "Pad on both sides, pad right and below, or do not keep the aspect ratio."
    )
    channel_order: Literal["rgb", "bgr"] | None = define_option(
        None, "The order of the input's channels."
    )
    mean: tuple[Annotated[float, Meta(ge=-1e4, le=1e4)], ...] | None = define_option(
        None, "Subtracted from pixels of 0 to 255: one value or three."
    )
    std: tuple[Annotated[float, Meta(ge=1e-6, le=1e4)], ...] | None = define_option(
        None, "Pixels are then divided by this: 255 gives 0 to 1."
    )
    rect: bool | None = define_option(
        None, "Pad each image only up to a multiple of the stride. [default: on at deploy]"
    )

    def __post_init__(self) -> None:
        for name, length in (("image_size", 2), ("mean", 3), ("std", 3)):
            if (value := getattr(self, name)) is not None and len(value) not in (1, length):
                raise PraeError(f"{name} must have 1 or {length} values, not {len(value)}")
        if self.std and max(self.std) < 1:
            raise PraeError(
                f"std is {list(self.std)}, but mean and std are for pixels of 0 to 255, "
                "so multiply both by 255"
            )

    @property
    def has_scale(self) -> bool:
        return bool(self.mean or self.std)

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.image_size[0], self.image_size[-1]) if self.image_size else None


@dataclass(frozen=True)
class OutputOptions:
    """The fused model's optional inputs and outputs."""

    indices: bool = define_option(False, "Add det_indices: each detection's anchor.")
    candidate_count: bool = define_option(
        False, "Add num_candidates: the count before any truncation."
    )
    packed: bool = define_option(
        False, "Output rows of x1, y1, x2, y2, score and class, as Ultralytics loads them."
    )
    runtime_thresholds: bool = define_option(
        False, "Add the inputs score_threshold and iou_threshold."
    )
    original_coordinates: bool = define_option(
        False, "Add the input image_sizes, and output boxes in each image's own pixels."
    )
    pixels: Literal["bgr", "rgb"] | None = define_option(
        None, "Take uint8 [B,H,W,3] frames of any size, and output boxes in their pixels."
    )
    frame_size: tuple[_ImageSide, ...] | None = define_option(
        None, "Height,width of those frames, for a runtime that needs it fixed."
    )

    def __post_init__(self) -> None:
        if self.frame_size is not None and (len(self.frame_size) != 2 or not self.pixels):
            raise PraeError("frame_size is a height and a width, and requires pixels")
        if self.pixels and self.original_coordinates:
            raise PraeError("pixels already gives original coordinates; omit original_coordinates")


@dataclass(frozen=True)
class TileOptions:
    """How a large frame is divided into views."""

    tile: bool = define_option(
        False, "Take one large frame, as --pixels bgr does, and detect in overlapping tiles of it."
    )
    tile_overlap: Annotated[float, Meta(ge=0.0, le=0.75)] | None = define_option(
        None, "The minimum overlap of tiles, as a fraction of their size: 0.2."
    )

    def __post_init__(self) -> None:
        if self.tile_overlap is not None and not self.tile:
            raise PraeError("tile_overlap requires tile")

    @property
    def overlap(self) -> float:
        return 0.2 if self.tile_overlap is None else self.tile_overlap


@dataclass(frozen=True)
class BuildOptions:
    """How a TensorRT engine is built."""

    fp16: bool = define_option(
        False, "Run the network in half precision. Boxes and scores stay float32."
    )
    max_batch: _BatchSize | None = define_option(
        None, "The most images in a call, for a model with a dynamic batch: 8."
    )
    usual_batch: _BatchSize = define_option(1, "The batch size that the engine is tuned for.")
    plugin: Literal["auto", "required", "embedded", "none"] = define_option(
        "auto", "Use the plugin if it loads, require it, also store it in the engine, or omit it."
    )


@dataclass(frozen=True)
class TargetOptions:
    """The runtime that the fused model is written for."""

    target: Target = define_option(
        "any",
        "any: the custom node and a fallback; tensorrt: the node alone; portable: no node.",
    )
    fp16: bool = define_option(
        False, "Write the network in half precision, as `build --fp16` does."
    )
    sparse_head: bool = define_option(
        True, "For the target any: compute boxes only where scores pass."
    )
    batch: Batch | None = define_option(
        None, "The input's batch: a number, or dynamic. [default: the export's]"
    )


@dataclass(frozen=True)
class RuntimeOptions:
    """Where a model runs: the arguments of `Detector`."""

    device: Literal["cpu", "cuda", "tensorrt"] = define_option("cpu", "ONNX Runtime's provider.")
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = define_option(
        None, "CPU threads: all cores, or 1 in a benchmark."
    )
    allow_host_code: bool = define_option(False, "Trust an engine that embeds the plugin's code.")


@dataclass(frozen=True)
class TableOptions:
    """How tables are fitted."""

    method: CalibrationMethod = define_option(
        "monotone",
        "The type of table. context also raises AP; an ensemble uses it except at deploy.",
    )
    match_iou: Annotated[float, Meta(ge=0.1, le=1.0)] | None = define_option(
        None, "The IoU for a true positive. By default 0.5 to 0.95 in equal parts; paper: 0.5."
    )
    bin_width: Annotated[float, Meta(ge=0.005, le=1.0)] | None = define_option(
        None, "The width of the paper table's bins: 0.05."
    )
    exploration: Annotated[float, Meta(ge=0.0, le=100.0)] | None = define_option(
        None, "The paper table's bonus for bins with few detections: 1."
    )

    def __post_init__(self) -> None:
        if self.method != "paper" and (self.bin_width, self.exploration) != (None, None):
            raise PraeError(
                "bin_width and exploration apply only to the paper table; add --method paper"
            )


@dataclass(frozen=True)
class LabelOptions:
    """Which of the labelled images are used."""

    split: str | None = define_option(
        None, "The part of a data.yaml: train, val or test. [default: val]"
    )


@dataclass(frozen=True)
class ReportOptions:
    """What `evaluate` measures besides the model's own metrics."""

    compare: bool = define_option(False, "Also measure NMS and the other methods.")
    precision: Annotated[float, Meta(ge=0.01, le=1.0)] | None = define_option(
        None, "Find the thresholds that give this precision, such as 0.95."
    )


@dataclass(frozen=True)
class ViewOptions:
    """Test-time augmentation: each view of each model is a member."""

    flip: bool = define_option(False, "Also run each model on the mirrored image.")
    scales: tuple[Annotated[float, Meta(ge=0.1, le=4.0)], ...] = define_option(
        (1.0,), "Run each model at these scales."
    )

    def __post_init__(self) -> None:
        if len(set(self.scales)) < len(self.scales):
            raise PraeError(f"scales must be distinct, not {list(self.scales)}")


# The option groups of each command.
MODEL_OPTION_GROUPS = Settings, HeadHints, InputOptions
APPEND_OPTION_GROUPS = *MODEL_OPTION_GROUPS, TargetOptions, OutputOptions, TileOptions
EVALUATE_OPTION_GROUPS = ReportOptions, LabelOptions, *MODEL_OPTION_GROUPS, RuntimeOptions
CALIBRATE_OPTION_GROUPS = TableOptions, *EVALUATE_OPTION_GROUPS[1:]
_FITTING_OPTION_GROUPS = ViewOptions, TableOptions, MergeSettings, LabelOptions, RuntimeOptions
ENSEMBLE_OPTION_GROUPS = *_FITTING_OPTION_GROUPS, Settings, OutputOptions, TargetOptions


@dataclass(frozen=True)
class Options:
    """The validated options of a command or a public function."""

    settings: Settings = Settings()
    """Unresolved: see `PostprocessSpec.from_options`."""
    hints: HeadHints = HeadHints()
    image: InputOptions = InputOptions()
    outputs: OutputOptions = OutputOptions()
    tiles: TileOptions = TileOptions()
    target_options: TargetOptions = TargetOptions()
    runtime: RuntimeOptions = RuntimeOptions()
    table: TableOptions = TableOptions()
    views: ViewOptions = ViewOptions()
    merge: MergeSettings = MergeSettings()
    build: BuildOptions = BuildOptions()
    labels: LabelOptions = LabelOptions()
    report: ReportOptions = ReportOptions()
    explicit_names: tuple[str, ...] = ()
    """The names of the options that the user set."""
    inherited_names: tuple[str, ...] = ()
    """The names in the `default_settings` of `from_keywords`."""

    @classmethod
    def from_keywords(
        cls,
        keywords: Mapping[str, object],
        *groups: type,
        default_settings: Mapping[str, object] | None = None,
        **named: object,
    ) -> Self:
        """Validate keyword arguments, and sort them into their groups.

        Args:
            keywords: The user's keyword arguments. None means that an option is not set.
            groups: The option groups that are accepted.
            default_settings: Values that take precedence over the preset's, but not the user's.
            named: Further options of `groups`.

        Raises:
            PraeError: An option is unknown, or its value is invalid.
        """
        owners = {option.name: group for group in groups for option in list_options(group)}
        for name in keywords.keys() - owners.keys():
            raise PraeError(f"there is no option {name}{format_suggestion(name, owners)}")
        explicit = {name: x for name, x in {**keywords, **named}.items() if x is not None}
        values: dict[Any, dict[str, object]] = {group: {} for group in (*groups, Settings)}
        for name, value in explicit.items():
            values[owners[name]][name] = value
        if explicit.get("tile"):
            values[OutputOptions].setdefault("pixels", "bgr")
        values[Settings] = _expand_preset(values[Settings], default_settings or {}, explicit)
        parsed = {group: convert_document(document, group) for group, document in values.items()}
        by_field = {field.name: parsed[field.type] for field in fields(cls) if field.type in parsed}
        return cls(
            **by_field,
            explicit_names=tuple(explicit),
            inherited_names=tuple(default_settings or ()),
        )

    def resolve_settings(self, head: Head | None) -> Settings:
        """Return `settings`, with the defaults for oriented boxes if `head` has those."""
        if head is None or not head.is_oriented:
            return self.settings
        defaults = dict(ORIENTED_SETTINGS)
        if self.target_options.target == "portable":
            is_deploy = self.settings.preset == "deploy"
            defaults["max_candidates"] = (
                ORIENTED_PORTABLE_DEPLOY_CANDIDATES if is_deploy else MAX_PORTABLE_TOP_K
            )
        for name in LIMIT_OPTIONS:  # Sample images may have raised them.
            defaults[name] = max(defaults[name], getattr(self.settings, name))
        fixed_names = {*self.explicit_names, *self.inherited_names}
        return replace(self.settings, **{k: v for k, v in defaults.items() if k not in fixed_names})

    def reject_options(self, reason: str, *groups: type, allowed: Sequence[str] = ()) -> None:
        """Raise `PraeError` with `reason` for an explicit option of `groups` not in `allowed`."""
        names = {option.name for group in groups for option in list_options(group)}
        for name in self.explicit_names:
            if name in names and name not in allowed:
                raise PraeError(f"{name} {reason}")

    def reject_model_options(self, stored: Settings) -> None:
        """Raise `PraeError` if the user set an option that a fused model has `stored`."""
        names = {option.name for group in MODEL_OPTION_GROUPS for option in list_options(group)}
        for name in filter(names.__contains__, self.explicit_names):
            value = getattr(stored, name, None)
            if name != "preset" or value != self.settings.preset:
                detail = "" if value is None else f" (stored value: {value})"
                raise PraeError(
                    f"{name} cannot be changed on a fused model{detail}; "
                    "omit it, or use the detector's original export"
                )


def _expand_preset(
    explicit: dict[str, object], defaults: Mapping[str, object], all_explicit: Mapping[str, object]
) -> dict[str, object]:
    shorthands = {name: explicit.pop(name) for name in ("preset", "conf") if name in explicit}
    parsed = convert_document({"preset": defaults.get("preset")} | shorthands, Settings)
    values = PRESETS[parsed.preset] | {**defaults, "preset": parsed.preset}
    if parsed.conf is not None:
        values |= {"candidate_threshold": parsed.conf, "score_threshold": parsed.conf}
    if all_explicit.get("tile") and parsed.preset == "deploy":
        values = TILED_DEPLOY_SETTINGS | values
    if all_explicit.get("target") == "portable" and parsed.preset == "deploy":
        values["max_candidates"] = PORTABLE_DEPLOY_CANDIDATES
    if not isinstance(thresholds := explicit.get("class_thresholds", {}), Mapping):
        raise PraeError(
            f"class_thresholds must be a mapping such as {{0: 0.5}}, not {thresholds!r}"
        )
    return values | explicit | {"class_thresholds": thresholds.items()}
