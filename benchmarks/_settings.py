"""The tuned settings: a JSON file for each size, with every run that led to them.

A file maps each race to its `slope` (see `_search.Problem`) and its `optimizers`. Two
fields of an optimizer are written by hand:

- `options`: keywords that stay fixed. Runs with other options are kept, but unused.
- `start`: `steps`, and a first guess for each value to search, such as `learning_rate`.

Tuning writes the rest: `tuned`, `status`, `grid` and `runs`, and for the race `source`,
`target` and `machines`.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import _optimizers, _records, _search
from benchmarks._runner import Runner
from benchmarks._workloads import Workload
from examples._errors import UserError

Entry = dict[str, Any]


def committed(size: str) -> Path:
    return Path(__file__).parent / "settings" / f"{size}.json"


def read(path: Path, races: Sequence[str]) -> dict[str, Any]:
    settings = _records.read(path)
    for race in races:
        section = settings.get(race)
        if not (
            isinstance(section, dict)
            and _positive(section.get("slope"))
            and isinstance(section.get("optimizers"), dict)
        ):
            raise UserError(
                f"{path} lacks {race}'s `slope` or `optimizers`. Copy them from "
                f"{committed('full')}, or leave {race} out of --races."
            )
        for name, entry in section["optimizers"].items():
            start = entry.get("start") if isinstance(entry, dict) else None
            if not (
                isinstance(start, dict)
                and "steps" in start
                and all(map(_positive, start.values()))
            ):
                raise UserError(
                    f"{race}/{name} in {path} needs a `start` of positive numbers, "
                    'such as {"steps": 100, "learning_rate": 0.01}.'
                )
            entry.setdefault("options", {})
            entry.setdefault("runs", [])
    return settings


def blank(size: str, races: Sequence[str]) -> dict[str, Any]:
    """The committed options and guesses, without the runs."""
    return {
        race: {
            "slope": section["slope"],
            "optimizers": {
                name: restarted(entry) for name, entry in section["optimizers"].items()
            },
        }
        for race, section in read(committed(size), races).items()
    }


def restarted(entry: Entry) -> Entry:
    """An entry with no runs, which starts from what it was tuned to."""
    start, tuned = entry["start"], entry.get("tuned")
    if tuned and tuned["met"] and _is_current(entry, tuned):
        start = {"steps": tuned["steps"], **tuned["values"]}
    return {"options": entry.get("options", {}), "start": start, "runs": []}


def chosen(section: dict[str, Any], race: str, names: Sequence[str]) -> list[str]:
    """`names`, or else the race's optimizers that are installed. Ours come first."""
    for name in names or section["optimizers"]:
        if names or _optimizers.installed(name):
            _optimizers.get(name)
        if name not in section["optimizers"]:
            raise UserError(
                f"The settings have no {race}/{name}. Add it under `optimizers` with a "
                "`start`, or leave it out of --optimizers."
            )
    wanted = names or section["optimizers"]
    return [
        n for n in _optimizers.CONTESTANTS if n in wanted and _optimizers.installed(n)
    ]


def start_values(entry: Entry) -> _search.Values:
    return {name: float(x) for name, x in entry["start"].items() if name != "steps"}


def runs(entry: Entry) -> list[_search.Run]:
    """The runs that were made with today's options."""
    return [
        _search.Run(run["steps"], run["values"], _records.or_infinity(run["score"]))
        for run in entry["runs"]
        if _is_current(entry, run)
    ]


def run_seconds(entry: Entry, steps: int) -> float:
    """What `steps` take, by the least disturbed run. Zero before there is one."""
    current = (run for run in entry["runs"] if _is_current(entry, run))
    return steps * min((run["seconds"] / run["steps"] for run in current), default=0.0)


def summarise(entry: Entry, target: float, trial: _search.Trial | None) -> None:
    """Derives `tuned`, `status` and `grid` from the runs and the next `trial`."""
    current = runs(entry)
    if not current:
        return
    best = _search.choice(current, target)
    met = best.score <= target
    entry["tuned"] = {
        "steps": best.steps,
        "values": best.values,
        "options": entry["options"],
        "score": _records.number(best.score),
        "met": met,
    }
    entry["status"] = trial.stage.value if trial else "done" if met else "gave up"
    entry["grid"] = {
        "steps": sorted({run.steps for run in current}),
        **{name: sorted({run.values[name] for run in current}) for name in best.values},
    }
    entry["runs"] = entry.pop("runs")  # The long list reads best at the end.


def runner(
    workload: Workload, name: str, options: Any, values: _search.Values
) -> Runner:
    """A runner whose `run` takes any `values` of these names with no recompiling."""
    swept = {key: x for key, x in values.items() if key != "learning_rate"}
    return Runner(workload, name, {**options, **swept})


def _is_current(entry: Entry, run: dict[str, Any]) -> bool:
    same_names = run["values"].keys() == start_values(entry).keys()
    return same_names and run.get("options", {}) == entry.get("options", {})


def _positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf
