"""Tables, and Matplotlib figures that need no display."""

import contextlib
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from examples import files

Row = dict[str, float]
COLOURS = {"kfac": "#0072b2", "adam": "#d55e00", "sgd": "#009e73"}


def summary(rows: dict[str, Row]) -> str:
    """Returns a line for one optimizer, or a table for several."""
    if len(rows) > 1:
        return table(rows, "optimizer")
    [(name, row)] = rows.items()
    cells = (f"{key}={_number(value)}" for key, value in row.items())
    return f"Result: optimizer={name} {' '.join(cells)}"


def table(rows: dict[str, Row], heading: str) -> str:
    """Returns a Markdown table with one line for each entry of `rows`."""
    columns = list(next(iter(rows.values())))
    lines = [[heading, *columns]]
    lines += [[name, *(_number(row[c]) for c in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, x, widths))} |" for x in lines)


def plot(histories: dict[str, list[Row]], columns: Sequence[str], path: Path) -> None:
    """Plots the size of each column against steps and against seconds."""
    from matplotlib.ticker import LogFormatter

    with drawing(path, size=(10, 7)) as figure:
        grid = figure.subplots(len(columns), 2, sharex="col", sharey="row")
        for panels, y in zip(grid, columns):
            for panel, x in zip(panels, ("step", "seconds")):
                for name, rows in histories.items():
                    xs, ys = ([abs(row[key]) for row in rows] for key in (x, y))
                    panel.plot(xs, ys, ".-", label=name, color=COLOURS.get(name))
                if any(0 < v < math.inf for a in panel.lines for v in a.get_ydata()):
                    panel.set_yscale("log")
                    panel.yaxis.set_major_formatter("{x:g}")
                    panel.yaxis.set_minor_formatter(LogFormatter())
                panel.set(xlabel=x, ylabel=y.replace("_", " "))
                panel.grid(alpha=0.3, which="both")
                panel.label_outer()
        grid[0, 0].legend()


@contextlib.contextmanager
def drawing(path: Path, size: tuple[float, float]) -> Iterator[Any]:
    """Yields an empty figure of `size` inches, then saves it and says where."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    yield figure
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    files.write_whole(path, image.getvalue())
    print(f"Wrote {path}")


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"
