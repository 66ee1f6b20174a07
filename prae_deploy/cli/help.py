"""The layout of a command's `--help`: examples first, then the options in sections."""

from typing import Any

from typer.core import TyperCommand

COMMON_SECTION = "Common options"
# The arguments of each command's examples.
EXAMPLES = {
    "demo": [""],
    "inspect": ["yolo11n.onnx", "unknown.onnx --images images/ --save-head head.json"],
    "append": [
        "yolo11n.onnx -o fused.onnx --conf 0.25",
        "unknown.onnx -o fused.onnx --images images/",
    ],
    "detect": [
        "fused.onnx images/ clip.mp4 --draw out/ --json out.json",
        "yolo11n.onnx clip.mp4 --conf 0.4 --classes person --frame-stride 5",
    ],
    "evaluate": ["yolo11n.onnx --annotations data.yaml --compare"],
    "calibrate": ["yolo11n.onnx --annotations data.yaml -o table.json"],
    "ensemble": ["a.onnx b.onnx --annotations data.yaml -o both.onnx"],
    "build": ["fused.onnx -o model.engine --fp16 --images images/"],
    "build-plugin": ["--architectures 87"],
    "deploy": [
        "tensorrt yolo11n.onnx -o bundle --fp16",
        "triton fused.onnx -o server --max-batch 16",
    ],
    "benchmark": ["yolo11n.onnx --images images/"],
    "doctor": [""],
}


class SectionedHelpCommand(TyperCommand):
    """Plain help, with one section for each `rich_help_panel`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the examples, the arguments and the options' sections to `formatter`."""
        with formatter.section("Examples"):
            for example in EXAMPLES[ctx.info_name]:
                formatter.write(f"  {ctx.command_path} {example}".rstrip() + "\n")
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], COMMON_SECTION: []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                title = getattr(parameter, "rich_help_panel", None) or COMMON_SECTION
                sections.setdefault("Arguments" if is_argument else title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
