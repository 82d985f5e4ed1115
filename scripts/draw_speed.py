"""Draws the README's picture, docs/speed.png, from the results on the GPU.

python -m scripts.draw_speed
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import _records, jobs, report
from examples import reports

DOCS = Path(__file__).parents[1] / "docs"
RESULTS = DOCS / "results/full"
RIVALS = "against AdamW", "against the better of NorMuon and SOAP"
SOLVERS = {"gauss_newton": "gauss_newton", "soap": "SOAP", "lbfgs": "L-BFGS"}


def leads(panel: Any, title: str, names: Sequence[str]) -> None:
    paths = (RESULTS / f"{name}.json" for name in names)
    report.draw_leads(panel, {x.stem: _records.read(x) for x in paths if x.exists()})
    panel.set_title(title)


def equation(panel: Any) -> None:
    runs = _records.read(RESULTS / "science.json")["runs"]
    for i, (name, label) in enumerate(SOLVERS.items()):
        points = [(t, 10**x) for t, x in runs[f"poisson/{name}"]["curves"][0]]
        panel.loglog(*zip(*points), color=f"C{i + 2}", label=label)
    panel.set(title="Poisson's equation", xlabel="seconds", ylabel="error")
    panel.set_xlim(0.05, None)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.legend(frameon=False)


if __name__ == "__main__":
    with reports.drawing(DOCS / "speed.png", (11, 4.6)) as figure:
        quiet, noisy, exact = figure.subplots(1, 3)
        leads(quiet, "kfac on quiet jobs", jobs.QUIET + jobs.QUIET_CHECK)
        leads(noisy, "kfac on noisy jobs", jobs.NOISY + jobs.NOISY_CHECK)
        equation(exact)
        bars = quiet.containers
        figure.legend(bars, RIVALS, loc="outside lower left", ncols=2, frameon=False)
