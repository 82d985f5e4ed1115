"""Finds each optimizer's learning rate and the shortest schedule that meets the target.

    python -m benchmarks.tune --races=autoencoder --budget=600

Every run is saved as it ends, and the same command goes on where it stopped. Under a
budget, the runs that decide most for their seconds go first.
"""

import dataclasses
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import _cli, _optimizers, _records, _search, _settings
from benchmarks._runner import Runner
from benchmarks._search import Stage
from benchmarks._workloads import Workload
from examples._errors import UserError

SEED = 0
# With no time of ours to go by, a search ends at this multiple of its first schedule.
_LONGEST = 8
# For the leading optimizers, and for the rest.
_WEIGHTS = {
    Stage.FIND: (0, 1),
    Stage.CONFIRM: (1, 4),
    Stage.MATCH: (4, 16),
    Stage.GIVE_UP: (4, 16),
}


@dataclasses.dataclass(eq=False)
class Search:
    """One optimizer's tuning on one race. It records into the race's `section`."""

    workload: Workload
    section: dict[str, Any]
    name: str

    @property
    def entry(self) -> _settings.Entry:
        return self.section["optimizers"][self.name]

    def trial(self) -> _search.Trial | None:
        entry, runs = self.entry, _settings.runs(self.entry)
        most_steps, least_runs = _LONGEST * entry["start"]["steps"], 0
        limit = self._limit()
        if runs and math.isfinite(limit) and self.name not in _optimizers.HEADLINE:
            most_steps = limit / _settings.run_seconds(entry, 1)
        if _optimizers.CONTESTANTS[self.name].peer:
            least_runs = max((len(ours["runs"]) for ours in self._ours()), default=0)
        problem = _search.Problem(
            self.workload.target,
            self.section["slope"],
            entry["start"]["steps"],
            _settings.start_values(entry),
            most_steps,
            least_runs,
        )
        return _search.next_trial(problem, runs)

    def urgency(self, trial: _search.Trial) -> tuple[float, bool]:
        """Lower goes first: a run's seconds, weighted by how little it decides."""
        leading = self.name in _optimizers.LEADING
        weight = _WEIGHTS[trial.stage][0 if leading else 1]
        seconds = _settings.run_seconds(self.entry, trial.steps)
        return weight * seconds, self.name not in _optimizers.HEADLINE

    def runner(self) -> Runner:
        options, values = self.entry["options"], _settings.start_values(self.entry)
        return _settings.runner(self.workload, self.name, options, values)

    def run(self, runner: Runner, trial: _search.Trial) -> None:
        score, seconds = runner.run(trial.steps, SEED, **trial.values)
        self.entry["runs"].append(
            {
                "steps": trial.steps,
                "values": trial.values,
                **({"options": self.entry["options"]} if self.entry["options"] else {}),
                "score": _records.number(score),
                "seconds": _records.number(seconds),
            }
        )
        machines = self.section.setdefault("machines", [])
        if _records.machine() not in machines:
            machines.append(_records.machine())
        values = " ".join(f"{name}={x:g}" for name, x in trial.values.items())
        _cli.say(f"{runner} {trial.steps} steps {values}: {score:g} in {seconds:.2f} s")

    def _ours(self) -> list[_settings.Entry]:
        entries = self.section["optimizers"]
        return [entries[name] for name in _optimizers.HEADLINE if name in entries]

    def _limit(self) -> float:
        seconds = [
            _settings.run_seconds(entry, run.steps)
            for entry in self._ours()
            for run in _settings.runs(entry)
            if run.score <= self.workload.target
        ]
        return _optimizers.PATIENCE * min(seconds, default=math.inf)


def main(argv: Sequence[str]) -> None:
    began = time.monotonic()
    values = _cli.parse(
        argv,
        __doc__,
        "races optimizers size data_dir text settings budget threads restart",
        threads=min(_records.cores(), 8),
    )
    path = Path(values.settings)
    if path.exists():
        settings = _settings.read(path, values.races)
    else:
        settings = _settings.blank(values.size, values.races)
    everyone: list[Search] = []
    chosen: list[Search] = []
    for race, workload in _cli.workloads(values).items():
        section, entries = settings[race], settings[race]["optimizers"]
        names = _settings.chosen(section, race, values.optimizers)
        if values.restart:
            entries |= {name: _settings.restarted(entries[name]) for name in names}
        _claim(section, workload, path)
        known = [name for name in _optimizers.CONTESTANTS if name in entries]
        searches = {name: Search(workload, section, name) for name in known}
        everyone += searches.values()
        chosen += [searches[name] for name in names]

    def save() -> None:
        for search in everyone:
            _settings.summarise(search.entry, search.workload.target, search.trial())
        _records.write(path, settings)

    save()
    runners = {search: search.runner() for search in chosen}
    pending = [runner for search, runner in runners.items() if search.trial()]
    errors = _cli.compile_all(pending, values.threads)
    working = [search for search in chosen if runners[search] not in errors]
    while pick := _most_urgent(working, began + values.budget - time.monotonic()):
        search, trial = pick
        search.run(runners[search], trial)
        save()
    for search in chosen:
        _cli.say(f"{runners[search]}: {_outcome(search.entry)}")
    _cli.say(f"Wrote {path} after {time.monotonic() - began:.0f} s.")
    _cli.check_compiled(errors)


def _most_urgent(
    searches: Sequence[Search], seconds_left: float
) -> tuple[Search, _search.Trial] | None:
    picks = [
        (search, trial)
        for search in searches
        if (trial := search.trial())
        and _settings.run_seconds(search.entry, trial.steps) < seconds_left
    ]
    return min(picks, key=lambda pick: pick[0].urgency(pick[1]), default=None)


def _claim(section: dict[str, Any], workload: Workload, path: Path) -> None:
    """Notes what the runs are made on, so that those on other data never join them."""
    if not any(entry["runs"] for entry in section["optimizers"].values()):
        section.update(source=workload.source, target=workload.target, machines=[])
        section["optimizers"] = section.pop("optimizers")
    elif (section["source"], section["target"]) != (workload.source, workload.target):
        raise UserError(
            f"{path} has {workload.name} tuned to {section['target']} on "
            f"{section['source']}, not to {workload.target} on {workload.source}. "
            "Give --settings the name of a new file."
        )


def _outcome(entry: _settings.Entry) -> str:
    if not _settings.runs(entry):
        return "not run"
    tuned = entry["tuned"]
    return (
        f"{tuned['score']} at {tuned['steps']} steps with {tuned['values']}, "
        f"after {len(entry['runs'])} runs ({entry['status']})"
    )


if __name__ == "__main__":
    _cli.run(main)
