"""Matplotlib figures that need no display."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from examples import _files

COLOURS = {"kfac": "#0072b2", "adam": "#d55e00", "sgd": "#009e73"}


@contextlib.contextmanager
def drawing(path: Path, size: tuple[float, float]) -> Iterator[Any]:
    """Yields an empty figure of `size` inches, then saves it and says where."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    yield figure
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    _files.write_whole(path, image.getvalue())
    print(f"Wrote {path}", flush=True)


def log_axis(panel: Any) -> None:
    """Gives a panel a grid and, if its curves allow, a logarithmic y axis."""
    from matplotlib import ticker

    panel.grid(alpha=0.3)
    values = [y for line in panel.lines for y in line.get_ydata() if math.isfinite(y)]
    if values and min(values) > 0:
        panel.set_yscale("log")
        narrow = max(values) < 300 * min(values)
        marks = (1, 1.5, 2, 3, 5, 7) if narrow else (1,)
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=marks))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_locator(ticker.NullLocator())
