"""Chooses the next tuning run from those so far. It keeps no state of its own.

The search looks for the shortest schedule that meets the target. It is over when the
rung below that one misses with its best values, and those lie inside their grid.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Values = dict[str, float]

# Rounded powers of 10^0.1, so that neighbours are at most 1.3 times apart.
_DECADE = (100, 125, 160, 200, 250, 320, 400, 500, 630, 800)
LADDER = tuple(math.ceil(n * 10**k / 10) for k in range(7) for n in _DECADE)
_LONGEST_JUMP = 4
# How far a grid may widen, either way, before its edge counts as a plateau.
_WIDEST = 1000


class Run(NamedTuple):
    steps: int
    values: Values
    score: float


class Stage(enum.Enum):
    """What a run is for, in the words of a search that stops short of it."""

    FIND = "target not reached yet"
    CONFIRM = "a shorter schedule is not ruled out"
    MATCH = "fewer runs than ours"
    GIVE_UP = "far from the target; longer runs not tried"


class Trial(NamedTuple):
    stage: Stage
    steps: int
    values: Values


class Problem(NamedTuple):
    """One optimizer's search.

    Attributes:
        target: The highest score that finishes the race.
        slope: A guess of `p` in `score ~ steps ** -p`. It only saves runs.
        steps: The first schedule to try.
        values: The first values to try: positive numbers, each searched by factors.
        most_steps: Where to give up.
        least_runs: A finished search with fewer runs goes on with a finer grid.
    """

    target: float
    slope: float
    steps: int
    values: Values
    most_steps: float
    least_runs: int = 0


def rung(steps: float) -> int:
    """The shortest schedule of the ladder that has at least `steps`."""
    return next((n for n in LADDER if n >= steps), LADDER[-1])


def choice(runs: Sequence[Run], target: float) -> Run:
    """The shortest run that met the target or, if none did, the best run."""
    met = [run for run in runs if run.score <= target]
    if met:
        return min(met, key=lambda run: (run.steps, run.score))
    return min(runs, key=lambda run: run.score)


def next_trial(problem: Problem, runs: Sequence[Run]) -> Trial | None:
    """The run to make next, or `None` if the search is over."""
    if not runs:
        return Trial(Stage.FIND, rung(problem.steps), problem.values)
    best = choice(runs, problem.target)
    if best.score > problem.target:
        return _climb(problem, runs)
    if best.steps <= LADDER[0]:
        return None
    below = max(n for n in LADDER if n < best.steps)
    missed = max((run.steps for run in runs if run.steps < best.steps), default=0)
    if missed < below:
        other = _best_at(runs, missed) if missed else None
        guess = max(_predict(problem, best, other), best.steps / _LONGEST_JUMP)
        return Trial(
            Stage.CONFIRM, min(rung(max(guess, missed + 1)), below), best.values
        )
    return _explore(Stage.CONFIRM, problem, runs, missed) or _refine(
        problem, runs, missed
    )


def _climb(problem: Problem, runs: Sequence[Run]) -> Trial | None:
    *shorter, top = sorted({run.steps for run in runs})
    best, overall = _best_at(runs, top), choice(runs, problem.target)
    if overall.score < best.score and (trial := _back_off(problem, runs, overall)):
        return trial
    before = _best_at(runs, shorter[-1]) if shorter else None
    needed = _predict(problem, best, before)
    if top >= problem.most_steps or top >= LADDER[-1]:
        trial = _explore(Stage.GIVE_UP, problem, runs, top)
        return trial or _refine(problem, runs, top)
    # Bad values are cheaper to find out about now than on a longer schedule.
    suspect = best.score >= before.score if before else needed > 3 * top
    if suspect and (trial := _explore(Stage.FIND, problem, runs, top)):
        return trial
    steps = rung(max(min(needed, _LONGEST_JUMP * top, problem.most_steps), top + 1))
    hopeless = needed > 2 * problem.most_steps and steps > problem.most_steps / 4
    return Trial(Stage.GIVE_UP if hopeless else Stage.FIND, steps, best.values)


def _back_off(problem: Problem, runs: Sequence[Run], best: Run) -> Trial | None:
    """Looks at and below `best`, where longer runs did worse: they may overfit."""
    below = max((n for n in LADDER if n < best.steps), default=best.steps)
    if trial := _explore(Stage.FIND, problem, runs, best.steps):
        return trial
    if all(run.steps != below for run in runs):
        return Trial(Stage.FIND, below, best.values)
    return None


def _best_at(runs: Sequence[Run], steps: int) -> Run:
    return min((run for run in runs if run.steps == steps), key=lambda run: run.score)


def _predict(problem: Problem, run: Run, other: Run | None) -> float:
    """The steps that would meet the target, by a power law through `run`."""
    if not 0 < run.score < math.inf:
        return run.score
    slope = problem.slope
    if other and 0 < other.score < math.inf:
        seen = math.log(other.score / run.score) / math.log(run.steps / other.steps)
        slope = min(max(seen, slope / 2), slope * 2)
    return run.steps * math.exp(min(math.log(run.score / problem.target) / slope, 50))


def _lines(runs: Sequence[Run], best: Run) -> Iterator[tuple[str, list[float]]]:
    """For each name, what was tried for it with all else as in `best`."""
    for name, value in best.values.items():
        yield (
            name,
            [
                run.values[name]
                for run in runs
                if run.steps == best.steps and run.values | {name: value} == best.values
            ],
        )


def _explore(
    stage: Stage, problem: Problem, runs: Sequence[Run], steps: int
) -> Trial | None:
    """Widens the grid at `steps` wherever the best run is at its edge."""
    best = _best_at(runs, steps)
    for name, tried in _lines(runs, best):
        factor = 2 if name == "learning_rate" else 4
        value, first = best.values[name], problem.values[name]
        if math.isinf(best.score):
            # Everything diverged, so head for smaller steps.
            wider = [min(tried) / 4 if name == "learning_rate" else max(tried) * 4]
        else:
            wider = [value / factor] if value == min(tried) else []
            wider += [value * factor] if value == max(tried) else []
        for value in wider:
            if first / _WIDEST < value < first * _WIDEST:
                return Trial(stage, steps, best.values | {name: value})
    return None


def _refine(problem: Problem, runs: Sequence[Run], steps: int) -> Trial | None:
    """Halves the widest gap beside the best run, while more runs are owed."""
    best = _best_at(runs, steps)
    gaps = []
    for name, tried in _lines(runs, best):
        value = best.values[name]
        lower = max((x for x in tried if x < value), default=value / 2)
        higher = min((x for x in tried if x > value), default=value * 2)
        gaps += [(value / lower, name, lower), (higher / value, name, higher)]
    if len(runs) >= problem.least_runs or not gaps:
        return None
    _, name, neighbour = max(gaps)
    middle = float(f"{math.sqrt(best.values[name] * neighbour):.4g}")
    return Trial(Stage.MATCH, steps, best.values | {name: middle})
