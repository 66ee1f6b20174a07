"""The ways in which head analysis fails, and the errors that several modules raise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import PraeError
from ..spec.settings import HeadHints
from .families import ROWS_FAMILY, Family
from .formatting import format_count


@dataclass(frozen=True)
class Mismatch:
    """The result of a probe or recognizer that does not apply to a model."""

    reason: str
    """The failed condition, as a lower-case clause."""


class UnrecognizedHeadError(PraeError):
    """The values match no known head layout."""


class AmbiguousHeadError(PraeError):
    """Several head configurations match. `advice.add_advice` finds the options that select one.

    Args:
        cause: What the graph does not determine.
        advice: What to do about it.
        choices: The hints among which sample images can select.
        examples: For each flag that images cannot determine, hints with a valid value of it.
        advice_with_images: What to do if `--images` was given, unless the images suffice.
    """

    def __init__(
        self,
        cause: str,
        advice: str = "",
        choices: Sequence[HeadHints] = (),
        examples: Mapping[str, HeadHints] | None = None,
        advice_with_images: str = "",
    ) -> None:
        super().__init__(f"{cause}; {advice}" if advice else cause)
        self.cause, self.advice_with_images = cause, advice_with_images
        self.choices, self.examples = choices, examples or {}


def make_ambiguous_layout_error(families: Sequence[Family], hints: HeadHints) -> AmbiguousHeadError:
    """Return the error for outputs that match each of `families`."""
    names = dict.fromkeys(family.name for family in families)
    return AmbiguousHeadError(
        "the graph does not determine the head's layout",
        choices=[replace(hints, head=name) for name in names],
    )


def make_ambiguous_activation_error(hints: HeadHints) -> AmbiguousHeadError:
    """Return the error for logits without `hints.activation`."""
    return AmbiguousHeadError(
        "the model's scores are outside the range 0 to 1, so they are logits",
        choices=[replace(hints, activation="sigmoid"), replace(hints, activation="softmax")],
    )


def make_ambiguous_background_error(hints: HeadHints) -> AmbiguousHeadError:
    """Return the error for softmax scores without `hints.background`."""
    return AmbiguousHeadError(
        "the scores are a softmax, so one class may be the background",
        choices=[replace(hints, background=value) for value in ("first", "last", "none")],
    )


def make_final_outputs_error(hints: HeadHints) -> AmbiguousHeadError:
    """Return the error for a model that outputs detections in an unknown format."""
    return AmbiguousHeadError(
        "the model already outputs final detections, which are supported as [B,K,6] of "
        "x1, y1, x2, y2 in pixels, score and class, but its graph does not determine their format",
        choices=[replace(hints, head=ROWS_FAMILY.name)],
    )


def format_missing_anchors(value_count: int, hints: HeadHints) -> str:
    """Return the message for a head that requires `value_count` numbers in `hints.anchors`."""
    expected = f"{value_count} numbers (width,height in pixels, finest level first)"
    if hints.anchors:
        return f"--anchors has {format_count(len(hints.anchors), 'number')}, expected {expected}"
    return (
        "the head's boxes are not decoded and the model does not contain their anchors, "
        f"so it needs --anchors {expected}"
    )


def make_family_mismatch_error(head_name: str | None, families: Sequence[Family]) -> PraeError:
    """Return the error for a `--head` value that is none of the matching `families`."""
    names = ", ".join(family.name for family in families)
    return PraeError(
        f"--head {head_name} contradicts the model's outputs, whose layout matches {names}; "
        "correct the option or omit it"
    )
