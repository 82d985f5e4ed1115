"""Races the tuned optimizers to each target, in seconds, on new seeds.

    python -m benchmarks.race --races=autoencoder,gpt --output=runs/benchmarks

A seed that misses the target runs again on the next longer schedule. An optimizer that
never met it in tuning gets one run of ten times our seconds, or what the budget leaves.
Each race replaces its own RACE.json; results.md and races.png cover the whole folder.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import (
    _cli,
    _optimizers,
    _records,
    _search,
    _settings,
    _standings,
    report,
)
from benchmarks._runner import Runner
from examples._errors import UserError

FIRST_SEED = 1
# With no time of ours to go by, a seed gives up at this multiple of the tuned schedule.
_LONGEST = 4


@dataclasses.dataclass(eq=False)
class Lane:
    """One optimizer in one race. It adds its runs to the race's `record`."""

    runner: Runner
    entry: _settings.Entry
    record: dict[str, Any]

    @property
    def row(self) -> dict[str, Any]:
        return self.record["optimizers"][self.runner.optimizer]

    @property
    def is_long_shot(self) -> bool:
        """Whether its first run is yet to come, and will be sized by our seconds."""
        open_ended = not self.entry["tuned"]["met"] and not self.row["runs"]
        return open_ended and math.isfinite(self.limit())

    def limit(self) -> float:
        """The seconds after which to give up."""
        ours = [
            standing.median.seconds
            for name, standing in _standings.of_race(self.record).items()
            if name in _optimizers.HEADLINE and standing.median.met
        ]
        return _optimizers.PATIENCE * min(ours, default=math.inf)

    def next_steps(self, seed: int) -> int | None:
        """The schedule that `seed` runs next, or `None` if it is through."""
        runs, tuned = self.row["runs"], self.entry["tuned"]
        own = [run for run in runs if run["seed"] == seed]
        if not tuned["met"]:
            # Other seeds follow only if the first one got there after all.
            through = own or (
                seed != FIRST_SEED and not (runs and self._meets(runs[0]))
            )
            return None if through else (runs[0] if runs else tuned)["steps"]
        if not own:
            return tuned["steps"]
        last = own[-1]
        if math.isfinite(self.limit()):
            given_up = last["seconds"] >= self.limit()
        else:
            given_up = last["steps"] >= _LONGEST * tuned["steps"]
        return (
            None if given_up or self._meets(last) else _search.rung(last["steps"] + 1)
        )

    def seconds_for(self, steps: int) -> float:
        if runs := self.row["runs"]:
            return steps * runs[-1]["seconds"] / runs[-1]["steps"]
        return _settings.run_seconds(self.entry, steps)

    def steps_in(self, seconds: float) -> int:
        tuned = self.entry["tuned"]
        probe = max(tuned["steps"] // 20, 10)
        # The first steps can be slower, which would cut the run short.
        pace = self.runner.step_seconds(probe, skip=probe, **tuned["values"])
        return math.ceil(seconds / pace)

    def run(self, seed: int, steps: int) -> None:
        score, seconds = self.runner.run(steps, seed, **self.entry["tuned"]["values"])
        self.row["runs"].append(
            {
                "seed": seed,
                "steps": steps,
                "score": _records.number(score),
                "seconds": _records.number(seconds),
            }
        )
        _cli.say(
            f"{self.runner} seed {seed}, {steps} steps: {score:g} in {seconds:.2f} s"
        )

    def _meets(self, run: dict[str, Any]) -> bool:
        return _standings.meets(run, self.record["target"])


def main(argv: Sequence[str]) -> None:
    began = time.monotonic()
    values = _cli.parse(
        argv,
        __doc__,
        "races optimizers size data_dir text settings output budget threads seeds",
    )
    lanes = _line_up(values, _cli.command("race", argv))
    paths = {race: _cli.output(values, f"{race}.json") for race in values.races}
    errors = _cli.compile_all([lane.runner for lane in lanes], values.threads)
    for lane in lanes:
        if lane.runner in errors:
            lane.row["not_raced"] = errors[lane.runner]
        else:
            lane.row["compile_seconds"] = _records.number(lane.runner.compile_seconds)
            lane.row["memory_bytes"] = lane.runner.memory_bytes
    lanes = [lane for lane in lanes if lane.runner not in errors]

    _race(
        lanes,
        values.seeds,
        left=lambda: began + values.budget - time.monotonic(),
        save=lambda record: _records.write(paths[record["race"]], record),
    )
    if any(lane.row["runs"] for lane in lanes):
        report.draw(Path(values.output))
    elif not errors:
        raise UserError("The budget ran out before the first run. Raise --budget.")
    _cli.check_compiled(errors)


def _race(
    lanes: Sequence[Lane],
    seed_count: int,
    left: Callable[[], float],
    save: Callable[[Any], None],
) -> None:
    """Makes the runs, in an order that leaves the most to say if time runs out."""

    def finish(group: Sequence[Lane], seeds: Sequence[int]) -> None:
        for seed, lane in itertools.product(seeds, group):
            while not lane.is_long_shot and (steps := lane.next_steps(seed)):
                if lane.seconds_for(steps) >= left():
                    break
                lane.run(seed, steps)
                save(lane.record)

    others = range(FIRST_SEED + 1, FIRST_SEED + seed_count)
    leading = [lane for lane in lanes if lane.runner.optimizer in _optimizers.LEADING]
    finish(leading, [FIRST_SEED])
    finish(lanes, [FIRST_SEED])
    finish(leading, others)
    long_shots = sorted((lane for lane in lanes if lane.is_long_shot), key=Lane.limit)
    for done, lane in enumerate(long_shots):
        seconds = min(lane.limit(), left() / (len(long_shots) - done))
        # A miss in less than our own time would show nothing.
        if seconds > lane.limit() / _optimizers.PATIENCE:
            lane.run(FIRST_SEED, lane.steps_in(seconds))
            save(lane.record)
    finish(lanes, others)


def _line_up(values: Any, command: str) -> list[Lane]:
    settings = _settings.read(Path(values.settings), values.races)
    lanes = []
    for race, workload in _cli.workloads(values).items():
        section = settings[race]
        entries = {
            name: section["optimizers"][name]
            for name in _settings.chosen(section, race, values.optimizers)
        }
        tuned = {name: entry for name, entry in entries.items() if "tuned" in entry}
        if not tuned:
            raise UserError(
                f"{values.settings} has no tuned settings for {race}. First run "
                "`python -m benchmarks.tune` with the same flags."
            )
        record = {
            "race": race,
            "size": values.size,
            "metric": workload.metric,
            "target": workload.target,
            "source": workload.source,
            "tuned_on": section["source"],
            "command": command,
            "machine": _records.machine(),
            "threads": values.threads,
            "optimizers": {name: _row(entry) for name, entry in entries.items()},
        }
        for name, entry in tuned.items():
            options, swept = entry["tuned"]["options"], entry["tuned"]["values"]
            runner = _settings.runner(workload, name, options, swept)
            lanes.append(Lane(runner, entry, record))
    return lanes


def _row(entry: _settings.Entry) -> dict[str, Any]:
    if "tuned" not in entry:
        return {"not_raced": "not tuned", "runs": []}
    tuning = {
        "status": entry["status"],
        "runs": len(entry["runs"]),
        "grid": entry["grid"],
    }
    return {"tuned": entry["tuned"], "tuning": tuning, "runs": []}


if __name__ == "__main__":
    _cli.run(main)
