"""Races the tuned optimizers on new seeds, and says how much sooner we finish.

    python -m benchmarks.race --races=vae,my_job.py --output=runs/benchmarks

An optimizer that the settings have not tuned is tuned first. Each job replaces its own
JOB.json, and results.md and races.png cover the whole folder.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import _cli, _leads, _records, _settings, report, tune
from benchmarks._runner import Runner
from benchmarks._settings import Entry
from examples._errors import UserError

# A peer's step is timed over about this long, in whole multiples of SOAP's periods.
_TIMING_SECONDS, _TIMING_STEPS = 0.5, 40


def main(argv: Sequence[str]) -> None:
    began = time.monotonic()
    values = _cli.parse(
        argv, __doc__, "DATA optimizers settings output budget threads seeds"
    )
    settings = _settings.read(Path(values.settings))
    runners: dict[Entry, Runner] = {}
    records = {}
    for job in _cli.load_jobs(values):
        # Runs on other data say nothing about a peer's curve on this data.
        if settings.get(job.name, {}).get("source", job.source) != job.source:
            for fields in settings[job.name]["optimizers"].values():
                fields.pop("runs", None)
        entries = _settings.entries(settings, job, values.optimizers)
        runners |= {entry: entry.runner() for entry in entries}
        records[job.name] = {
            "race": job.name,
            "size": values.size,
            "metric": job.metric,
            "source": job.source,
            "steps": job.steps,
            "command": _cli.command("race", argv),
            "machine": _records.machine(),
            "threads": values.threads,
            "optimizers": {},
        }
    paths = {name: _cli.new_file(values, "output", f"{name}.json") for name in records}
    errors = _cli.compile_all(list(runners.values()), values.threads)
    runners = {entry: x for entry, x in runners.items() if x not in errors}

    def left() -> float:
        return began + values.budget - time.monotonic()

    tune.search({k: x for k, x in runners.items() if not k.best}, left, lambda: None)
    for runner in (runner for entry, runner in runners.items() if not entry.best):
        _cli.say(f"{runner} is left out, as the budget ran out before its tuning.")
    runners = {entry: runner for entry, runner in runners.items() if entry.best}
    race(
        runners,
        records,
        values.seeds,
        left,
        lambda x: _records.write(paths[x], records[x]),
    )
    if any(record["optimizers"] for record in records.values()):
        report.draw(Path(values.output))
    elif not errors:
        raise UserError("The budget ran out before the first run. Raise --budget.")
    _cli.check_compiled(errors)


def race(
    runners: Mapping[Entry, Runner],
    records: Mapping[str, Any],
    seeds: int,
    left: Callable[[], float],
    save: Callable[[str], None],
) -> None:
    """Fills the records, in an order that leaves the most to say if time runs out."""

    def row(entry: Entry) -> dict[str, Any]:
        fresh = {
            "tuning": entry.runs,
            "finished_tuning": entry.next_trial() is None,
            "compile_seconds": _records.number(runners[entry].compile_seconds),
            "memory_bytes": runners[entry].memory_bytes,
            "runs": [],
        }
        return records[entry.job.name]["optimizers"].setdefault(entry.name, fresh)

    def lengths(entry: Entry) -> list[int]:
        """Our own schedule, or those of a peer's that bracket our score."""
        ours = records[entry.job.name]["optimizers"].get("kfac", {}).get("runs")
        if not entry.contestant.peer or not ours:
            return [entry.steps]
        target = statistics.fmean(map(_leads.score, ours))
        curve = _leads.curve({"tuning": entry.runs, "runs": []})
        return [steps for steps in _leads.bracket(curve, target) if steps]

    def run_seeds(entries: Sequence[Entry], chosen: range) -> None:
        for seed, entry in itertools.product(chosen, entries):
            best, wanted = _leads.best_by_steps(entry.runs), lengths(entry)
            if sum(wanted) * _leads.pace(entry.runs) < left():
                for steps in wanted:
                    run = tune.run(runners[entry], steps, seed, best[steps]["values"])
                    row(entry)["runs"].append({"seed": seed, **run})
                save(entry.job.name)

    ours = [entry for entry in runners if not entry.contestant.peer]
    peers = [entry for entry in runners if entry.contestant.peer]
    run_seeds(ours, range(1, 2))
    for entry in (entry for entry in peers if left() > 0):
        values = _leads.best_by_steps(entry.runs)[lengths(entry)[-1]]["values"]
        period = max(_TIMING_STEPS, int(values.get("period", 0)))
        steps = period * math.ceil(_TIMING_SECONDS / _leads.pace(entry.runs) / period)
        seconds = runners[entry].step_seconds(steps, skip=2, **values)
        row(entry)["step_seconds"] = _records.number(seconds)
        save(entry.job.name)
    run_seeds(ours, range(2, seeds + 1))
    run_seeds(sorted(peers, key=lambda x: _leads.pace(x.runs)), range(1, seeds + 1))


if __name__ == "__main__":
    _cli.run(main)
