"""Completes an ambiguity error with the commands that resolve it, by analyzing each of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..errors import PraeError
from ..spec.options import list_options
from ..spec.settings import HeadHints
from .analysis import HeadAnalysis
from .errors import AmbiguousHeadError

type Analyzer = Callable[[HeadHints], HeadAnalysis]

_SCALE_FLAG = "--std S"
_SCALE_HELP = "S is 255 for pixels of 0 to 1, and 1 for 0 to 255; add any --mean"


@dataclass(frozen=True)
class _Completion:
    """The flags to add to the user's options, and the result of the analysis with them."""

    flags: tuple[str, ...] = ()
    required_flags: tuple[str, ...] = ()
    """Those of `flags` that images cannot determine."""
    needs_decoding: bool = False
    """Whether only images or a head file can select the decoding."""
    failure: str = ""


def add_advice(
    error: AmbiguousHeadError,
    hints: HeadHints,
    analyze: Analyzer,
    has_scale: bool,
    can_run_images: bool,
) -> PraeError:
    """Return `error` with each set of flags that the analysis accepts, or why none is accepted.

    Args:
        error: Raised by `analyze` for `hints`.
        hints: The user's head options.
        analyze: Analyzes the model with other hints.
        has_scale: Whether the user's options specify the pixel scale.
        can_run_images: Whether `--images` can run the model.
    """
    completions = list(_iter_completions(error, hints, analyze, has_scale, _Completion()))
    if not (accepted := [x for x in completions if not x.failure]):
        failures = "; ".join(f"{' '.join(x.flags)} ({x.failure})" for x in completions)
        return PraeError(f"{error.cause}, and no option resolves that. Options tried: {failures}")
    alternatives = []
    # Prefer the commands that need the fewest flags beside --images.
    flag_count = min(len(x.required_flags) for x in accepted)
    required = [x.required_flags for x in accepted if len(x.required_flags) == flag_count]
    needs_images = any(x.needs_decoding or x.flags != x.required_flags for x in accepted)
    if can_run_images and needs_images:
        commands = _format_alternatives([("append --images DIR", *flags) for flags in required])
        alternatives.append(f"run {commands} with sample images")
    if flag_sets := [x.flags for x in accepted if not x.needs_decoding]:
        scale_help = f" ({_SCALE_HELP})" * any(_SCALE_FLAG in flags for flags in flag_sets)
        alternatives.append(f"pass {_format_alternatives(flag_sets)}{scale_help}")
    else:
        alternatives.append("describe the head in a head file (docs/heads.md)")
    return AmbiguousHeadError(
        error.cause,
        ", or ".join(alternatives),
        error.choices,
        advice_with_images=f"pass {_format_alternatives(required)}" if flag_count else "",
    )


def make_unknown_scale_error(can_run_images: bool) -> AmbiguousHeadError:
    """Return the error for a recognized head whose pixel scale is not determined."""
    images_advice = "run `append --images DIR` with sample images, or " * can_run_images
    return AmbiguousHeadError(
        "the graph does not determine how its pixels are scaled",
        f"{images_advice}pass `{_SCALE_FLAG}` ({_SCALE_HELP})",
    )


def format_added_flags(hints: HeadHints, choice: HeadHints) -> str:
    """Return the flags that turn `hints` into `choice`, whose other values must be scalars."""
    return " ".join(
        f"--{option.name.replace('_', '-')} {value}"
        for option in list_options(HeadHints)
        if (value := getattr(choice, option.name)) != getattr(hints, option.name)
    )


def _iter_completions(
    error: AmbiguousHeadError,
    hints: HeadHints,
    analyze: Analyzer,
    has_scale: bool,
    base: _Completion,
) -> Iterator[_Completion]:
    """Try each choice and example of `error`. Each sets one more option, so the recursion ends."""
    if any(choice.decoding for choice in error.choices):
        yield replace(base, needs_decoding=True)
    choices = {format_added_flags(hints, x): x for x in error.choices if not x.decoding}
    for flag, choice in (choices | dict(error.examples)).items():
        required_flags = base.required_flags + (flag,) * (flag not in choices)
        completion = _Completion((*base.flags, flag), required_flags)
        if choice == hints:
            yield replace(completion, failure=error.cause)
            continue
        try:
            analysis = analyze(choice)
        except AmbiguousHeadError as next_error:
            yield from _iter_completions(next_error, choice, analyze, has_scale, completion)
        except PraeError as failure:  # Its advice would refer to a flag that was not given.
            yield replace(completion, failure=str(failure).partition("; ")[0])
        else:
            scale_flags = (_SCALE_FLAG,) * (not has_scale and not analysis.has_scale)
            yield replace(completion, flags=completion.flags + scale_flags)


def _format_alternatives(flag_sets: list[tuple[str, ...]]) -> str:
    return " or ".join(f"`{' '.join(flags)}`" for flags in dict.fromkeys(flag_sets))
