"""Our lead on each job, as bars that start from a tie."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import _leads, _optimizers
from examples import _figures

_RIVALS = (["adam"], "#999999"), (_optimizers.MATRIX_PEERS, "#0072b2")


def races(records: Sequence[dict[str, Any]], path: Path) -> None:
    with _figures.drawing(path, (7.5, 1.4 + 0.5 * len(records))) as figure:
        panel = figure.subplots()
        for row, (peers, colour) in enumerate(_RIVALS):
            raced = [x for x in peers if any(x in r["optimizers"] for r in records)]
            label = f"over {' or '.join(raced)}" if raced else None
            panel.barh(0, 0, left=1, color=colour, label=label)
            for place, record in enumerate(records):
                if lead := _leads.over(record, "kfac", peers):
                    y = place + 0.4 * row - 0.2
                    panel.barh(y, lead.times - 1, 0.38, left=1, color=colour)
                    panel.text(max(lead.times, 1), y, f" {lead}", va="center")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.set_xlim(min(panel.get_xlim()[0], 0.7), 1.4 * panel.get_xlim()[1])
        panel.xaxis.set_major_formatter("{x:g}")
        names = [record["race"] for record in records]
        panel.set_yticks(range(len(records)), names, parse_math=False)
        panel.invert_yaxis()
        panel.set_xlabel("times sooner, in seconds (under 1, we lose)")
        panel.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
