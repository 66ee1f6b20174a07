"""Writing a bundle. `templates/build.sh` is the part that runs on the device."""

import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import onnx
import onnx_ir as ir

from ...data.files import PathLike
from ...errors import PraeError
from ...fusion import append
from ...graph import io
from ...graph.passes.engine_shapes import format_profile
from ...libraries import sources_dir
from ...spec.metadata import METADATA_KEY, ModelMetadata
from ...spec.options import check_choice, list_options
from ...spec.settings import BuildOptions, Options
from ..engine_model import EngineModel, prepare_engine_model
from ..self_test import SelfTest, SelfTestCase, create_self_test
from . import deepstream, triton
from .model_files import lower_to_standard_layers, name_half_layers, sanitize_input_name

Host = Literal["tensorrt", "triton", "deepstream"]

_TEMPLATES = Path(__file__).parents[1] / "templates"
_ENGINE_FILE, _LABEL_FILE = "model.engine", "labels.txt"
_PLUGIN_MODEL, _STANDARD_MODEL = "model.plugin.onnx", "model.standard.onnx"


def write_bundle(
    host: Host,
    source: io.ModelSource,
    output_directory: PathLike,
    *,
    images: Sequence[PathLike] | None = None,
    frame_size: Sequence[int] | None = None,
    name: str | None = None,
    self_test: bool = True,
    **keywords: object,
) -> EngineModel:
    """Write a directory whose `build.sh` builds and tests an engine on the device.

    Args:
        host: The program that will run the engine.
        source: A fused model, or a detector, which is then fused as by `append`.
        output_directory: It must be absent or empty, and is unchanged after an error.
        images: Sample images for the self-test, and for `append`.
        frame_size: The height and width of the frames that the engine will get.
        name: The model's name in Triton.
        self_test: Whether to store the test cases, which needs ONNX Runtime.
        **keywords: The fields of `BuildOptions`, and for a detector the arguments of `append`.

    Returns:
        The model in the bundle.

    Raises:
        PraeError: An option is invalid or conflicts with a fused model, `host` cannot run the
            model, or `output_directory` is not empty.
    """
    check_choice("host", host, get_args(Host))
    if name is not None and host != "triton":
        raise PraeError(f"name applies only to triton, not to {host}")
    triton_directory = triton.get_model_directory(name or triton.DEFAULT_MODEL_NAME)
    build_keywords = {x.name: keywords.pop(x.name, None) for x in list_options(BuildOptions)}
    options = _parse_build_options(host, build_keywords)

    with _create_directory_atomic(Path(output_directory)) as directory:
        fused = _fuse_model(source, images, keywords)
        model = sanitize_input_name(prepare_engine_model(fused, options, frame_size))
        files, engine_file = {_LABEL_FILE: format_labels(model.metadata)}, _ENGINE_FILE
        if host == "triton":
            files[f"{triton_directory}/config.pbtxt"] = triton.format_config(model)
            engine_file = f"{triton_directory}/1/model.plan"
        elif host == "deepstream":
            deepstream.check_metadata(model.metadata)
            deepstream.convert_input_to_float(model.network, model.metadata.input)
            files["config_infer.txt"] = deepstream.format_config(
                model.metadata, model.batch.maximum, engine_file, _LABEL_FILE
            )
        settings = {"host": host, "engine_file": engine_file}
        settings |= _write_models(directory, model, options)
        files["settings.sh"] = _format_settings(settings, model)
        for path, text in files.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_text(text, encoding="utf-8")
        if self_test:
            cases = create_self_test(model, images, options.fp16)
            _write_self_test(directory / "self_test", cases, options)
        _copy_sources(directory, host, options.plugin != "none")
    return model


def format_labels(metadata: ModelMetadata) -> str:
    """One line for each class. DeepStream splits a label at a semicolon, and skips empty lines."""
    names = map(metadata.name_of, range(metadata.num_classes))
    labels = (re.sub(r"[;\x00-\x1f]", " ", name).strip() for name in names)
    return "".join(f"{label or index}\n" for index, label in enumerate(labels))


def _parse_build_options(host: Host, keywords: dict[str, object]) -> BuildOptions:
    options = Options.from_keywords(keywords, BuildOptions).build
    if options.plugin == "embedded":
        raise PraeError("plugin cannot be embedded in a bundle; use auto, required or none")
    if host == "deepstream" and options.max_batch and keywords["usual_batch"] is None:
        return replace(options, usual_batch=options.max_batch)  # One frame of each stream.
    return options


def _fuse_model(
    source: io.ModelSource,
    images: Sequence[PathLike] | None,
    keywords: dict[str, Any],
) -> onnx.ModelProto:
    proto = io.read_proto(source)
    if all(entry.key != METADATA_KEY for entry in proto.metadata_props):
        return append(source, images=images, target="tensorrt", **keywords)
    for option, value in keywords.items():
        if value is not None:
            raise PraeError(
                f"{option} cannot be changed on a fused model; "
                "omit it, or use the detector's original export"
            )
    return proto


def _write_models(directory: Path, model: EngineModel, options: BuildOptions) -> dict[str, str]:
    """Write the forms that `options.plugin` allows. Returns the variables that describe them."""
    settings = dict.fromkeys(["plugin_error", "standard_layers_error", "half_layers"], "")
    if options.plugin == "none":
        settings["plugin_error"] = "the bundle was written with --plugin none"
    else:
        network = model.lower_network("tensorrt", options.fp16)
        io.save_model(ir.to_proto(network), directory / _PLUGIN_MODEL)
    try:
        if options.plugin == "required":
            raise PraeError("the bundle was written with --plugin required")
        network = lower_to_standard_layers(model, options.fp16)
    except PraeError as error:
        if options.plugin == "none":
            raise
        return settings | {"standard_layers_error": str(error)}
    settings["half_layers"] = ",".join(f"{name}:fp16" for name in name_half_layers(network))
    io.save_model(ir.to_proto(network), directory / _STANDARD_MODEL)
    return settings


def _format_settings(settings: dict[str, str], model: EngineModel) -> str:
    """The variables that build.sh reads."""
    profile = format_profile(model.network, model.batch)
    flags = [f"--{selector}Shapes={shapes}" for selector, shapes in profile.items()]
    lines = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    return "\n".join([*lines, f"shape_flags=({shlex.join(flags)})", ""])


def _write_self_test(directory: Path, self_test: SelfTest, options: BuildOptions) -> None:
    _write_case(directory / "model", self_test.model_case)
    if self_test.postprocessing:
        model, case = self_test.postprocessing
        _write_case(directory / "postprocessing", case)
        # Its head tensors already have their final type.
        _write_models(directory / "postprocessing", model, replace(options, fp16=False))


def _write_case(directory: Path, case: SelfTestCase) -> None:
    directory.mkdir(parents=True)
    for name, array in case.inputs.items():
        (directory / f"{name}.bin").write_bytes(array.tobytes())
    if case.expectation:
        (directory / "expected.txt").write_text(case.expectation.format_text())


def _copy_sources(directory: Path, host: Host, has_plugin: bool) -> None:
    """Copies contents only, since an installation may be read-only."""
    shutil.copyfile(_TEMPLATES / "build.sh", script := directory / "build.sh")
    script.chmod(script.stat().st_mode | (script.stat().st_mode & 0o444) >> 2)
    projects = ["runner", *["deepstream"] * (host == "deepstream")]
    copies = {
        x.relative_to(_TEMPLATES): x for name in projects for x in _TEMPLATES.glob(f"{name}/*")
    }
    if has_plugin:
        root = sources_dir()
        for path in root / "CMakeLists.txt", *filter(Path.is_file, root.glob("plugins/**/*")):
            copies["plugin" / path.relative_to(root)] = path
    for relative_path, path in copies.items():
        (directory / "sources" / relative_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, directory / "sources" / relative_path)


@contextmanager
def _create_directory_atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose contents move to `path` only if the block succeeds."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise PraeError(f"{path} already exists and is not an empty directory; choose another")
    path = path.resolve()
    # An existing directory may be a mount point, which a rename cannot replace or cross.
    parent = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    with tempfile.TemporaryDirectory(dir=parent, prefix=".prae-") as temporary:
        yield Path(temporary)
        path.mkdir(parents=True, exist_ok=True)
        for entry in Path(temporary).iterdir():
            entry.rename(path / entry.name)
