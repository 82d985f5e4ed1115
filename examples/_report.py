"""The result line, the comparison table and the comparison plot."""

from pathlib import Path

from examples import _figures, _files

Histories = dict[str, list[dict[str, float]]]


def summary(histories: Histories) -> str:
    """A line for one optimizer, a table for several."""
    if len(histories) > 1:
        return table({name: rows[-1] for name, rows in histories.items()}, "optimizer")
    [(name, rows)] = histories.items()
    cells = (f"{key}={_number(value)}" for key, value in rows[-1].items())
    return f"Result: optimizer={name} {' '.join(cells)}"


def table(rows: dict[str, dict[str, float]], heading: str) -> str:
    """A Markdown table with one line for each entry of `rows`."""
    columns = list(next(iter(rows.values())))
    lines = [[heading, *columns]]
    lines += [[name, *(_number(row[c]) for c in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines
    )


def save(histories: Histories, score: str, workdir: Path) -> None:
    """Writes the table, and plots the loss and `score` against steps and seconds."""
    last = {name: rows[-1] for name, rows in histories.items()}
    text = table(last, "optimizer") + "\n"
    _files.write_whole(workdir / "comparison.md", text.encode())

    labels = {"loss": "training loss", "seconds": "seconds, without compilation"}
    with _figures.drawing(workdir / "comparison.png", size=(10, 7)) as figure:
        grid = figure.subplots(2, 2, sharex="col", sharey="row")
        for panels, y in zip(grid, ("loss", score)):
            for panel, x in zip(panels, ("step", "seconds")):
                for name, rows in histories.items():
                    xs, ys = ([row[key] for row in rows] for key in (x, y))
                    panel.plot(xs, ys, ".-", label=name, color=_figures.COLOURS[name])
                _figures.log_axis(panel)
                panel.set_xlabel(labels.get(x, x))
                panel.set_ylabel(labels.get(y, y.replace("_", " ")))
                panel.label_outer()
        grid[0, 0].legend()


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"
