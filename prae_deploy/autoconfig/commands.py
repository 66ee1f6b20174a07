"""The error for configurations that the images cannot separate, with a command for each."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike as OsPathLike
from pathlib import Path

from ..data.files import PathLike
from ..errors import PraeError
from ..graph import io
from ..spec.metadata import Preprocessing
from ..spec.options import list_options
from ..spec.settings import HeadHints, InputOptions, Options


@dataclass(frozen=True)
class AppendCommand:
    """A `prae-deploy append` command line."""

    model: str
    images: Sequence[PathLike]
    flags: Mapping[str, object]
    """By option name. None is omitted."""

    @classmethod
    def from_options(
        cls, source: io.ModelSource, images: Sequence[PathLike], options: Options
    ) -> "AppendCommand":
        """Reconstruct the command from the options that the user set explicitly."""
        model = str(source) if isinstance(source, str | OsPathLike) else "model.onnx"
        groups = (
            options.settings,
            options.hints,
            options.image,
            options.target_options,
            options.outputs,
        )
        values = {
            x.name: getattr(group, x.name) for group in groups for x in list_options(type(group))
        }
        # Parsing expands conf into both thresholds, either of which may be overridden.
        is_overridden = "score_threshold" in options.explicit_names
        values["conf"] = values["candidate_threshold" if is_overridden else "score_threshold"]
        flags = {"output": f"{Path(model).stem}_fused.onnx"}
        return cls(
            model, images, flags | {name: values.get(name) for name in options.explicit_names}
        )

    def add_flags(self, **flags: object) -> "AppendCommand":
        return replace(self, flags={**self.flags, **flags})

    def add_configuration(self, hints: HeadHints, preprocessing: Preprocessing) -> "AppendCommand":
        """Add the flags that select a head configuration and its preprocessing."""
        names = "head", "activation", "background"
        flags = {x: getattr(hints, x) for x in names if getattr(hints, x) and not self.flags.get(x)}
        pixels = {name: getattr(preprocessing, name) for name in InputOptions.PREPROCESSING_FIELDS}
        return self.add_flags(**flags, **pixels)

    def __str__(self) -> str:
        arguments = ["prae-deploy", "append", self.model]
        for name, value in (*(("images", path) for path in self.images), *self.flags.items()):
            arguments += _format_flag(name.replace("_", "-"), value)
        return shlex.join(arguments)


class TiedConfigurationsError(PraeError):
    """The images are tied between configurations that give different detections."""

    def __init__(self, commands: Sequence[AppendCommand]) -> None:
        super().__init__(commands)
        self.commands = commands

    def add_flags(self, **flags: object) -> "TiedConfigurationsError":
        """Return the error with flags that only the caller knows, such as `output`."""
        return TiedConfigurationsError([command.add_flags(**flags) for command in self.commands])

    def __str__(self) -> str:
        return (
            "the images are tied between configurations that give different detections; add "
            "more images, or run the command that matches the model's training: "
            + " or ".join(f"`{command}`" for command in self.commands)
        )


def _format_flag(name: str, value: object) -> Iterator[str]:
    if isinstance(value, bool):
        yield f"--{name}" if value else f"--no-{name}"
    elif value not in (None, ()):
        yield f"--{name}"
        yield ",".join(map(_format_item, value)) if isinstance(value, tuple) else str(value)


def _format_item(item: object) -> str:
    if isinstance(item, tuple):
        return "=".join(map(str, item))
    return str(item).removesuffix(".0") if isinstance(item, float) else str(item)
