"""What an optimizer's runs in a race add up to."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks import _records
from benchmarks._search import Stage


class Time(NamedTuple):
    """Seconds to the target or, if it was not `met`, seconds that were too few."""

    seconds: float
    met: bool

    def __str__(self) -> str:
        return f"{'' if self.met else '> '}{figure(self.seconds)}"


class Standing(NamedTuple):
    """Medians over seeds, each seed counting with its last and longest run.

    If the median seed missed the target, `score` is the best of all the runs.
    """

    median: Time
    fastest: Time
    slowest: Time
    seeds: int
    steps: float
    step_seconds: float
    score: float


def figure(value: float) -> str:
    """Three digits, and no exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def meets(run: dict[str, Any], target: float) -> bool:
    return _records.or_infinity(run["score"]) <= target


def may_be_shorter(row: dict[str, Any]) -> bool:
    """Whether tuning left it open that a shorter schedule meets the target."""
    return not row["tuned"]["met"] or row["tuning"]["status"] == Stage.CONFIRM.value


def standing(runs: Sequence[dict[str, Any]], target: float) -> Standing | None:
    last = list({run["seed"]: run for run in runs}.values())
    if not last:
        return None
    times = [Time(run["seconds"], meets(run, target)) for run in last]
    times.sort(key=lambda time: (not time.met, time.seconds))
    if times[len(times) // 2].met:
        ranked = [time.seconds if time.met else math.inf for time in times]
        median = Time(statistics.median(ranked), True)
        score = statistics.median(_records.or_infinity(run["score"]) for run in last)
    else:
        median = Time(statistics.median(time.seconds for time in times), False)
        score = min(_records.or_infinity(run["score"]) for run in runs)
    return Standing(
        median,
        times[0],
        times[-1],
        len(last),
        statistics.median(run["steps"] for run in last),
        statistics.median(run["seconds"] / run["steps"] for run in last),
        score,
    )


def of_race(record: dict[str, Any]) -> dict[str, Standing]:
    """The standings of those that have run."""
    return {
        name: found
        for name, row in record["optimizers"].items()
        if (found := standing(row["runs"], record["target"]))
    }
