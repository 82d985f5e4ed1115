"""The races as bars of seconds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import _optimizers, _standings
from examples import _figures


def races(records: Sequence[dict[str, Any]], path: Path) -> None:
    with _figures.drawing(path, (max(4.4 * len(records), 6), 3.8)) as figure:
        panels = figure.subplots(1, len(records), squeeze=False)[0]
        for panel, record in zip(panels, records):
            _race(panel, record)
        figure.supxlabel(
            "Median and range over seeds. Hatched: stopped short of the target.",
            fontsize="small",
        )


def _race(panel: Any, record: dict[str, Any]) -> None:
    standings = sorted(
        _standings.of_race(record).items(),
        key=lambda item: (not item[1].median.met, item[1].median.seconds),
    )
    for place, (name, standing) in enumerate(standings):
        time = standing.median
        colour = "#777777" if _optimizers.CONTESTANTS[name].peer else "#0072b2"
        hatch = None if time.met else "///"
        panel.barh(
            place, time.seconds, color=colour, fill=time.met, hatch=hatch, ec=colour
        )
        ends = [standing.fastest.seconds, standing.slowest.seconds, time.seconds]
        panel.hlines(place, min(ends), max(ends), color="black")
        bound = time.met and _standings.may_be_shorter(record["optimizers"][name])
        panel.text(max(ends), place, f" {'≤ ' * bound}{time} s", va="center")
    panel.set_yticks(range(len(standings)), [name for name, _ in standings])
    panel.invert_yaxis()
    panel.set_xlim(0, 1.25 * panel.get_xlim()[1])
    panel.set_xlabel(f"seconds to {record['metric']} ≤ {record['target']}")
    panel.set_title(
        f"{record['race']} ({record['size']})\n{record['machine']['device']}",
        fontsize="medium",
    )
    panel.spines[["top", "right"]].set_visible(False)
