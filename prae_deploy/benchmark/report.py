"""Timings as a table, as JSON and as a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import rich.box
import rich.table

from ..data.files import REPORT, PathLike, check_output, write_atomic
from ..data.plots import check_plot_path, save_figure
from .machine import describe_machine
from .timing import Timing

_UNITS = {"µs": 1e-6, "ms": 1e-3, "s": 1.0}


@dataclass
class TimingRow:
    """The timings of one workload, by method name."""

    name: str
    timings: dict[str, Timing]
    notes: dict[str, str] = field(default_factory=dict)
    """Further columns, such as a ratio and its target."""


@dataclass
class TimingTable:
    """Rows under a title. `unit` is the display unit: "µs", "ms" or "s"."""

    title: str
    unit: str
    rows: list[TimingRow]

    def get_method_names(self) -> list[str]:
        """Return the method names of all rows, in order of first occurrence."""
        return list(dict.fromkeys(name for row in self.rows for name in row.timings))

    def format_cells(self) -> list[list[str]]:
        """Return the header and the rows as text. A timing is formatted as "median (p99)"."""
        methods = self.get_method_names()
        notes = list(dict.fromkeys(name for row in self.rows for name in row.notes))
        has_p99 = any(timing.p99 for row in self.rows for timing in row.timings.values())
        cells = [[f"Median{' (p99)' * has_p99}, {self.unit}", *methods, *notes]]
        for row in self.rows:
            timings = [self._format_timing(row.timings.get(name)) for name in methods]
            cells.append([row.name, *timings, *(row.notes.get(name, "") for name in notes)])
        return cells

    def to_markdown(self) -> str:
        """Return the title and the table as Markdown."""
        heading, *rows = self.format_cells()
        lines = [heading, ["---"] + ["---:"] * (len(heading) - 1), *rows]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def to_rich_table(self) -> rich.table.Table:
        """Return the table, without its title, for a terminal."""
        (first, *headings), *rows = self.format_cells()
        columns = [rich.table.Column(heading, justify="right") for heading in headings]
        table = rich.table.Table(first, *columns, box=rich.box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*row)
        return table

    def _format_timing(self, timing: Timing | None) -> str:
        if timing is None:
            return ""
        unit = _UNITS[self.unit]
        decimals = 0 if timing.median >= 100 * unit else 1 if timing.median >= 10 * unit else 2
        p99_suffix = f" ({timing.p99 / unit:,.{decimals}f})" if timing.p99 else ""
        return f"{timing.median / unit:,.{decimals}f}{p99_suffix}"


def check_outputs(json: Path | None, plot: Path | None, inputs: Sequence[PathLike]) -> None:
    """Raise PraeError if `json` or `plot` is unwritable or would replace one of `inputs`."""
    if json:
        check_output(json, REPORT, inputs)
    if plot:
        check_plot_path(plot, json, inputs)


def save_json(tables: Sequence[TimingTable], path: PathLike) -> None:
    """Write `tables` and the machine description to `path`, with all timings in seconds."""

    def encode_row(row: TimingRow) -> dict[str, object]:
        return asdict(row, dict_factory=lambda pairs: {k: v for k, v in pairs if k != "each_call"})

    stored = [{"title": table.title, "rows": [*map(encode_row, table.rows)]} for table in tables]
    text = json.dumps({"machine": describe_machine(), "tables": stored}, indent=1)
    write_atomic(path, REPORT, f"{text}\n".encode())


def save_plot(tables: Sequence[TimingTable], path: Path) -> None:
    """Write a bar chart of the medians to `path`, with whiskers to the 99th percentiles."""
    from matplotlib.figure import Figure

    tables = [table for table in tables if table.rows]
    heights = [
        1.2 + 0.2 * len(table.rows) * (len(table.get_method_names()) + 1) for table in tables
    ]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axes, table in zip(panels, tables, strict=True):
        methods, unit = table.get_method_names(), _UNITS[table.unit]
        group_height = len(methods) + 1
        for offset, method in enumerate(methods):
            timings_by_row = {
                index: row.timings[method]
                for index, row in enumerate(table.rows)
                if method in row.timings
            }
            medians = [timing.median / unit for timing in timings_by_row.values()]
            whiskers = [
                ((timing.p99 or timing.median) - timing.median) / unit
                for timing in timings_by_row.values()
            ]
            positions = [index * group_height + offset for index in timings_by_row]
            axes.barh(
                positions,
                medians,
                xerr=[[0] * len(whiskers), whiskers],
                ecolor="grey",
                label=method,
            )
        tick_positions = [
            index * group_height + (len(methods) - 1) / 2 for index in range(len(table.rows))
        ]
        axes.set_yticks(tick_positions, [row.name for row in table.rows], parse_math=False)
        axes.set_title(table.title, parse_math=False)
        axes.set_xlabel(f"Median and any 99th percentile, {table.unit}")
        medians = [timing.median for row in table.rows for timing in row.timings.values()]
        axes.set_xscale("log" if max(medians) > 30 * min(medians) else "linear")
        axes.invert_yaxis()
        if len(methods) > 1:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    save_figure(figure, path)
