"""The tuning runs: a JSON file for each size, which maps each job to its `optimizers`.

An optimizer has `runs`, which tuning writes, and two fields that you may add:

- `options`: keywords that stay fixed. Runs with other options are kept, but unused.
- `start`: a first guess for each value to tune, such as `learning_rate`, and for
  `steps` if a peer is to be tuned on another schedule than the job's.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import _leads, _optimizers, _records, _search
from benchmarks._leads import Run
from benchmarks._runner import Runner
from benchmarks.jobs.job import Job
from examples.errors import UserError


def read(path: Path) -> dict[str, Any]:
    settings = _records.read(path)
    for job, section in settings.items():
        entries = section.get("optimizers") if isinstance(section, dict) else None
        if not isinstance(entries, dict):
            raise UserError(f"{job} in {path} has no `optimizers`. Mend or delete it.")
        for name, entry in entries.items():
            start = entry.get("start", {}) if isinstance(entry, dict) else None
            if not (isinstance(start, dict) and all(map(_positive, start.values()))):
                raise UserError(
                    f"{job}/{name} in {path} needs a `start` of positive numbers, "
                    'such as {"learning_rate": 0.01}.'
                )
    return settings


@dataclasses.dataclass(eq=False)
class Entry:
    """One optimizer on one job. It records into the job's `section` of the settings."""

    job: Job
    section: dict[str, Any]
    name: str

    def __post_init__(self) -> None:
        self.contestant = _optimizers.CONTESTANTS[self.name]
        self.fields = self.section["optimizers"].get(self.name, {})
        self.options = self.fields.get("options", {})
        rate, knobs = self.contestant.rate, self.contestant.knobs.items()
        self.start = {}
        if not self.options.get("adaptive"):
            self.start["learning_rate"] = rate * self.job.rate
        self.start |= {k: x.start for k, x in knobs if k not in self.options}
        self.start |= self.fields.get("start", {})
        steps = int(self.start.pop("steps", self.job.steps))
        self.steps = steps if self.contestant.peer else self.job.steps

    @property
    def runs(self) -> list[Run]:
        """The runs that were made with today's options."""
        return [
            run
            for run in self.fields.get("runs", [])
            if run["values"].keys() == self.start.keys()
            and run.get("options", {}) == self.options
        ]

    @property
    def best(self) -> Run | None:
        """A variant of ours that has no runs of its own takes the rate of `kfac`."""
        if not self.runs and self.name.startswith("kfac_") and not self.contestant.peer:
            return self._other("kfac").best
        return _leads.best_by_steps(self.runs).get(self.steps)

    @functools.cached_property
    def runner(self) -> Runner:
        return Runner(self.job, self.name, self.options, self.start)

    def row(self) -> dict[str, Any]:
        """Returns its part of a race's record, before any run on a fresh seed."""
        finished = self.next_trial() is None
        return {"tuning": self.runs, "finished_tuning": finished, "runs": []}

    def next_trial(self) -> _search.Trial | None:
        targets, rates = [], []
        if self.contestant.peer:
            ours = [x.best for x in map(self._other, _OURS) if x.runs and x.best]
            targets = [x for x in map(_leads.score, ours) if math.isfinite(x)]
        elif self.name == "kfac":
            rates = _leads.untuned(self._other("adam").runs)
        knobs = self.contestant.knobs
        search = _search.Search(self.steps, self.start, knobs, targets, rates)
        return search.next_trial(self.runs)

    def add(self, run: Run) -> None:
        self.section["optimizers"][self.name] = self.fields
        options = {"options": self.options} if self.options else {}
        self.fields.setdefault("runs", []).append(run | options)
        machines = self.section.setdefault("machines", [])
        if _records.machine() not in machines:
            machines.append(_records.machine())

    def _other(self, name: str) -> "Entry":
        return Entry(self.job, self.section, name)


_OURS = [name for name, x in _optimizers.CONTESTANTS.items() if not x.peer]


def entries(settings: dict[str, Any], job: Job, names: Sequence[str]) -> list[Entry]:
    """Returns `names`, or else the job's optimizers that are installed, ours first."""
    section = settings.setdefault(job.name, {"optimizers": {}})
    for name in names:
        _optimizers.get(name)
    wanted = names or [*_optimizers.USUAL, *section["optimizers"]]
    return [
        Entry(job, section, name)
        for name in _optimizers.CONTESTANTS
        if name in wanted and _optimizers.installed(name)
    ]


def _positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf
