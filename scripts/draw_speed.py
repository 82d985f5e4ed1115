"""Draws the README's picture, docs/speed.png, from the results in docs/results.

python -m scripts.draw_speed
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import _leads, _optimizers, _records, jobs
from examples import reports

DOCS = Path(__file__).parents[1] / "docs"
RIVALS = {"AdamW": ["adam"], "the better of NorMuon and SOAP": _optimizers.MATRIX_PEERS}
SOLVERS = {"gauss_newton": "gauss_newton", "soap": "SOAP", "lbfgs": "L-BFGS"}


def leads(panel: Any, title: str, names: Sequence[str]) -> None:
    """Draws a job's race on the GPU or, if it has none, on the CPU."""
    records = {}
    for name in names:
        for folder, label in ("full", name), ("cpu", f"{name} (CPU)"):
            if (path := DOCS / "results" / folder / f"{name}.json").exists():
                records[label] = _records.read(path)
                break
    for (rival, peers), shift in zip(RIVALS.items(), (-0.2, 0.2)):
        for row, record in enumerate(records.values()):
            lead = _leads.over(record, "kfac", peers)
            assert lead is not None
            style = {
                "color": f"C{int(shift > 0)}",
                "label": "" if row else f"against {rival}",
            }
            panel.barh(row + shift, lead.times - 1, 0.38, left=1, **style)
            text = f" {lead.times:.1f}{'+' * (lead.bound == 'over ')}"
            panel.text(max(lead.times, 1), row + shift, text, va="center", size=8)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xscale("log", base=2)
    panel.set(title=title, xlabel="times as fast (under 1, we lose)", xlim=(0.45, 24))
    panel.xaxis.set_major_formatter("{x:g}")
    panel.set_yticks(range(len(records)), records)
    panel.invert_yaxis()


def equation(panel: Any) -> None:
    runs = _records.read(DOCS / "results/cpu/science.json")["runs"]
    for i, (name, label) in enumerate(SOLVERS.items()):
        points = [(t, 10**x) for t, x in runs[f"poisson/{name}"]["curves"][0]]
        panel.loglog(*zip(*points), color=f"C{i + 2}", label=label)
    panel.set(title="Poisson's equation (CPU)", xlabel="seconds", ylabel="error")
    panel.set_xlim(0.05, None)
    panel.xaxis.set_major_formatter("{x:g}")
    panel.legend(frameon=False)


if __name__ == "__main__":
    with reports.drawing(DOCS / "speed.png", (11, 3.8)) as figure:
        quiet, noisy, exact = figure.subplots(1, 3)
        leads(quiet, "kfac on quiet jobs", jobs.QUIET)
        leads(noisy, "kfac on noisy jobs", jobs.NOISY)
        equation(exact)
        figure.legend(
            *quiet.get_legend_handles_labels(),
            loc="outside lower left",
            ncols=2,
            frameon=False,
        )
