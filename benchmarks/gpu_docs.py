"""Writes the GPU tables of docs/benchmarks.md from the report of `make gpu-check`.

python -m benchmarks.gpu_docs gpu-report/report.json
"""

import argparse
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

DOCS_PATH = Path(__file__).parents[1] / "docs" / "benchmarks.md"
STORED_REPORT_PATH = DOCS_PATH.with_name("gpu-report.json")
LATENCY_TITLE, BATCHES_TITLE = "Head tensor to detections", "Batches"
BOX_BRANCHES_TITLE = "The network in half precision"
KERNELS, EAGER, PIPELINE = "Kernels", "postprocess", "torchvision pipeline"
_GENERATED_REGION = re.compile(r"(?<=<!-- gpu-report -->\n).*(?=<!-- /gpu-report -->)", re.DOTALL)


def _format_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] + ["---:"] * (len(heading) - 1), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _format_microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def _format_latency_rows(rows: Iterable[dict[str, Any]]) -> Iterator[list[str]]:
    for row in rows:
        medians = [row["timings"][method]["median"] for method in (KERNELS, EAGER, PIPELINE)]
        speedups = [f"{medians[2] / median:.1f}×" for median in medians[:2]]
        yield [row["name"], *map(_format_microseconds, medians), *speedups]


def format_report(report: dict[str, Any]) -> str:
    """The Markdown for a report that has at least the `latency` step's table."""
    machine, tables = (
        report["machine"],
        {table["title"]: table["rows"] for table in report["tables"]},
    )
    versions = [f"{name} {machine[name]}" for name in machine if name.startswith(("cupy", "torch"))]
    heading = ["Input", "Kernels, µs", "`postprocess`, µs", "torchvision, µs"]
    heading += ["Speed-up of the kernels", "Speed-up of `postprocess`"]
    rows = tables[LATENCY_TITLE] + tables.get(BATCHES_TITLE, [])
    parts = [
        f"Measured on an {machine['GPU']}, with {', '.join(versions)}.\n",
        _format_table(heading, _format_latency_rows(rows)),
    ]
    if branch_rows := tables.get(BOX_BRANCHES_TITLE):
        heading = [f"{BOX_BRANCHES_TITLE}, µs", *branch_rows[0]["timings"], "Ratio"]
        cells = [
            [
                row["name"],
                *(_format_microseconds(timing["median"]) for timing in row["timings"].values()),
                row["notes"]["Ratio"],
            ]
            for row in branch_rows
        ]
        parts.append(_format_table(heading, cells))
    return "\n".join(parts)


def insert_report(docs: str, report: dict[str, Any]) -> str:
    return _GENERATED_REGION.sub(lambda _: format_report(report), docs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", type=Path)
    report = json.loads(parser.parse_args().report.read_text(encoding="utf-8"))
    if not any(table["title"] == LATENCY_TITLE for table in report["tables"]):
        parser.error("the report has no timings from the `latency` step")
    docs = insert_report(DOCS_PATH.read_text(encoding="utf-8"), report)
    DOCS_PATH.write_text(docs, encoding="utf-8")
    STORED_REPORT_PATH.write_text(json.dumps(report, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
