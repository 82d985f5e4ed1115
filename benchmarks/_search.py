"""Chooses the next tuning run from those so far. It keeps no state of its own.

Everyone is tuned on the job's own schedule, one value at a time, until the best lies
between two that are worse. A peer then runs longer or shorter schedules until two of
them bracket our score, and has its rate checked again there.
"""

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks import _leads
from benchmarks._leads import Run
from benchmarks._optimizers import Knob

Values = dict[str, float]

# A peer gives up at this multiple of the job's steps, and a grid at this factor.
_LONGEST, _WIDEST = 16, 1000


class Stage(enum.IntEnum):
    """What a run is for. Under a budget, earlier stages go first."""

    RATE = 0
    KNOBS = 1
    SCHEDULE = 2
    RECHECK = 3


class Trial(NamedTuple):
    stage: Stage
    steps: int
    values: Values


class Search(NamedTuple):
    """One optimizer's tuning on one job.

    Attributes:
        steps: The schedule on which it is tuned.
        start: The first values to try. One that is no knob is searched by factors.
        targets: The scores that its schedules must bracket, the most important first.
        rates: Learning rates that must be tried, whatever the best is.
    """

    steps: int
    start: Values
    knobs: Mapping[str, Knob]
    targets: Sequence[float] = ()
    rates: Sequence[float] = ()

    def next_trial(self, runs: Sequence[Run]) -> Trial | None:
        """Returns the run to make next, or None if the search is over."""
        made = [(run["steps"], run["values"]) for run in runs]
        return next((x for x in self._wanted(runs) if x[1:] not in made), None)

    def _wanted(self, runs: Sequence[Run]) -> Iterator[Trial]:
        best = _leads.best_by_steps(runs)
        if self.steps not in best:
            yield Trial(Stage.RATE, self.steps, self.start)
            return
        for name in (name for name in self.start if name != "period"):
            tried = {run["values"][name] for run in runs if run["steps"] == self.steps}
            stage = Stage.RATE if name == "learning_rate" else Stage.KNOBS
            for trial in self._around(stage, best[self.steps], name, runs):
                if trial.values[name] not in tried:
                    yield trial
        for rate in self.rates:
            values = best[self.steps]["values"] | {"learning_rate": rate}
            yield Trial(Stage.KNOBS, self.steps, values)

        curve = {steps: _leads.score(run) for steps, run in best.items()}
        knobs = _leads.knobs(best[self.steps])
        for rank, target in enumerate(self.targets):
            stage = Stage.RECHECK if rank else Stage.SCHEDULE
            if steps := self._next_length(curve, target):
                nearest = min(best, key=lambda n: abs(math.log(n / steps)))
                yield Trial(stage, steps, best[nearest]["values"] | knobs)
            # A search that goes on may find better knobs than its schedules ran with.
            for length in filter(None, _leads.bracket(curve, target)):
                if _leads.is_stale(runs, length, best[self.steps]):
                    yield Trial(stage, length, best[length]["values"] | knobs)
        if self.targets:
            before, after = _leads.bracket(curve, self.targets[0])
            for name in (x for x in ("period", "learning_rate") if x in self.start):
                run = best[before or after or self.steps]
                yield from self._around(Stage.RECHECK, run, name, runs)

    def _around(
        self, stage: Stage, best: Run, name: str, runs: Sequence[Run]
    ) -> Iterator[Trial]:
        """Yields the best run's neighbours in one value."""
        value, factor = best["values"][name], 2 if name == "learning_rate" else 4
        if name in self.knobs:
            choices = self.knobs[name].choices
            near = [x for x in choices if x < value][-1:]
            near += [x for x in choices if x > value][:1]
        else:
            near = [value / factor, value * factor]
            if math.isinf(_leads.score(best)) and name == "learning_rate":
                # All the runs of this length diverged.
                alike = (run for run in runs if run["steps"] == best["steps"])
                near = [min(run["values"][name] for run in alike) / 4]
            near = [x for x in near if 1 / _WIDEST < x / self.start[name] < _WIDEST]
        for x in near:
            yield Trial(stage, best["steps"], best["values"] | {name: x})

    def _next_length(self, curve: Mapping[int, float], target: float) -> int | None:
        """Returns a schedule that brings a bracket closer, or makes one tighter."""
        before, after = _leads.bracket(curve, target)
        if before and after:
            return round(math.sqrt(before * after)) if after > 2.1 * before else None
        if after:
            return round(after / 2) if after > max(self.steps / 3, 1) else None
        assert before is not None
        worsening = math.isinf(curve[before]) or curve[before] > min(curve.values())
        if worsening or before >= _LONGEST * self.steps:
            return None
        return round(before * math.sqrt(2)) if len(curve) == 1 else before * 2
