"""Works out how much sooner we reach our score than a peer does."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks import _optimizers

# One training run, as the JSON files hold it: "steps", "values", "score" and "seconds".
Run = dict[str, Any]


class Lead(NamedTuple):
    """A ratio. `bound` is "over ", "under " or "about " if the runs leave it open."""

    times: float
    bound: str = ""

    @property
    def undecided(self) -> bool:
        """Whether the rival stopped short of our score, in less time than we took."""
        return self.bound == "over " and self.times < 1

    def __str__(self) -> str:
        digits = 2 if self.times < 3 else 1
        return f"{self.bound}{self.times:.{digits}f}"


def score(run: Run) -> float:
    return math.inf if run["score"] is None else run["score"]


def best_by_steps(runs: Sequence[Run]) -> dict[int, Run]:
    """Returns the best run of each length, shortest first.

    A shorter `period` makes a step slower. It is charged what that time would have
    gained if it had been spent on more steps.
    """
    lengths = sorted({run["steps"] for run in runs})
    lowest = [min(score(run) for run in runs if run["steps"] == n) for n in lengths]
    slope = 0.0
    if len(lengths) > 1 and math.isfinite(lowest[0] + lowest[-1]):
        slope = max(lowest[0] - lowest[-1], 0) / math.log(lengths[-1] / lengths[0])

    def cost(run: Run) -> float:
        return score(run) + slope * math.log(pace(runs, run))

    return {n: min((x for x in runs if x["steps"] == n), key=cost) for n in lengths}


def pace(runs: Sequence[Run], like: Run | None = None) -> float:
    """Returns a step's seconds in the least disturbed run with the period of `like`."""
    if like:
        period = like["values"].get("period")
        runs = [run for run in runs if run["values"].get("period") == period]
    return min((run["seconds"] / run["steps"] for run in runs), default=0.0)


def bracket(curve: Mapping[int, float], target: float) -> tuple[int | None, int | None]:
    """Returns the length that first reaches `target`, after the one before it."""
    before = None
    for steps, value in curve.items():
        if value <= target:
            return before, steps
        before = steps
    return before, None


def steps_to(curve: Mapping[int, float], target: float) -> Lead:
    """Interpolates in the logarithm of the steps, and never extrapolates."""
    before, after = bracket(curve, target)
    if after is None:
        # Schedules that only overfit say nothing of how far behind the peer is.
        return Lead(min(curve, key=curve.__getitem__), "over ")
    if before is None or math.isinf(curve[before]):
        return Lead(after, "under ")
    part = (curve[before] - target) / (curve[before] - curve[after])
    return Lead(before * (after / before) ** part)


def curve(row: Mapping[str, Any]) -> dict[int, float]:
    """Returns each length's score: the mean of fresh seeds, or else the tuning's."""
    found = {}
    for steps, best in best_by_steps(row["tuning"]).items():
        fresh = [score(run) for run in row["runs"] if run["steps"] == steps]
        found[steps] = statistics.fmean(fresh or [score(best)])
    return found


def tuned(runs: Sequence[Run]) -> Run:
    """Returns the best run on the schedule that was tuned, which has the most runs."""
    lengths = [run["steps"] for run in runs]
    return best_by_steps(runs)[max(lengths, key=lengths.count)]


def knobs(run: Run) -> dict[str, float]:
    """Returns the values that are tuned once, and then carried to every schedule."""
    rechecked = "learning_rate", "period"
    return {name: x for name, x in run["values"].items() if name not in rechecked}


def is_stale(runs: Sequence[Run], steps: int, best: Run) -> bool:
    """Returns whether no run of this length has the knobs of the `best` run."""
    return not any(x["steps"] == steps and knobs(x) == knobs(best) for x in runs)


def steps_needed(row: Mapping[str, Any], target: float) -> Lead:
    """Returns a peer's steps to `target`. With stale schedules, it may need fewer."""
    scores, runs = curve(row), row["tuning"]
    steps, bound = steps_to(scores, target)
    lengths = [int(steps)] if bound == "over " else bracket(scores, target)
    if any(n and is_stale(runs, n, tuned(runs)) for n in lengths):
        bound = "about " if bound == "over " else "under "
    return Lead(steps, bound)


def over(
    record: Mapping[str, Any], ours: str, peers: Sequence[str], target: Any = None
) -> Lead | None:
    """Returns our lead over the best of `peers`, at our mean score or at `target`."""
    rows = record["optimizers"]
    if not (runs := rows.get(ours, {}).get("runs")):
        return None
    target = statistics.fmean(map(score, runs)) if target is None else target
    seconds = statistics.median(run["seconds"] for run in runs)
    leads = []
    for row in (rows[name] for name in peers if "step_seconds" in rows.get(name, {})):
        steps, bound = steps_needed(row, target)
        leads.append(Lead(steps * row["step_seconds"] / seconds, bound))
    return min(leads, default=None)


def in_steps(record: Mapping[str, Any], ours: str, peers: Sequence[str]) -> Lead | None:
    """Returns the same lead, as if every step took the same time."""
    rows = record["optimizers"]
    if not (runs := rows.get(ours, {}).get("runs")):
        return None
    target = statistics.fmean(map(score, runs))
    needed = (steps_needed(rows[name], target) for name in peers if name in rows)
    return min((Lead(n / runs[0]["steps"], bound) for n, bound in needed), default=None)


def geometric_mean(leads: Sequence[Lead]) -> str:
    bounds = {lead.bound for lead in leads} - {""}
    mean = statistics.geometric_mean(lead.times for lead in leads)
    return str(Lead(mean, "about " if len(bounds) > 1 else "".join(bounds)))


def untuned(adam: Sequence[Run]) -> list[float]:
    """Returns half, once and twice the rate advised after these runs of AdamW."""
    if not adam:
        return []
    rate = tuned(adam)["values"]["learning_rate"] * _optimizers.RATE_MULTIPLE
    rate = min(rate, _optimizers.HIGHEST_RATE)
    return [rate / 2, rate, rate * 2]
