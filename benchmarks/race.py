"""Races the tuned optimizers on new seeds, and says how much sooner we finish.

    python -m benchmarks.race --races=vae,my_job.py --output=runs/benchmarks

An optimizer that the settings have not tuned is tuned first. Each job replaces its own
JOB.json, and results.md and races.png cover the whole folder.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from absl import flags

from benchmarks import _cli, _leads, _records, _settings, report, tune
from benchmarks._budget import Budget
from benchmarks._cli import FLAGS
from benchmarks._settings import Entry
from examples import cli
from examples.errors import UserError

# A peer's step is timed over about this long, in whole multiples of SOAP's periods.
_TIMING_SECONDS, _TIMING_STEPS = 0.5, 40


def define_flags() -> None:
    _cli.define_flags(*_cli.JOBS, "optimizers", "settings", "output")
    _cli.define_flags("budget", "lock", "threads", "seeds")
    flags.DEFINE_list("tune", "", "Optimizers to tune further first, as `tune` would.")
    flags.DEFINE_float("tuning_budget", math.inf, "Seconds for that.", lower_bound=0)
    flags.DEFINE_bool("fresh", True, "If not, only ours run again, on the tuning seed.")


def main() -> None:
    path, budget = _cli.settings_path(), _cli.budget()
    settings, folder = _settings.read(path), _cli.output("").parent
    entries, records = [], {}
    for job in _cli.load_jobs():
        # Runs on other data say nothing about a peer's curve on this data.
        if settings.get(job.name, {}).get("source", job.source) != job.source:
            for fields in settings[job.name]["optimizers"].values():
                fields.pop("runs", None)
        entries += _settings.entries(settings, job, FLAGS.optimizers)
        if (
            FLAGS.tune
            and settings[job.name].setdefault("source", job.source) != job.source
        ):
            raise UserError(f"{path} has {job.name} on other data. Drop --tune.")
        about = {"metric": job.metric, "source": job.source, "steps": job.steps}
        about["tuning_seed"] = not FLAGS.fresh
        records[job.name] = _cli.record("race", race=job.name, **about, optimizers={})
    failed = _cli.compile_all([entry.runner for entry in entries])
    entries = [entry for entry in entries if entry.runner not in failed]
    further = [entry for entry in entries if entry.name in FLAGS.tune]
    own = Budget(FLAGS.tuning_budget, FLAGS.lock)
    tune.search(further, own, lambda: _records.write(path, settings))
    for kfac in (True, False):  # Our variants take the rate that `kfac` has found.
        untuned = [x for x in entries if not x.best and (x.name == "kfac") == kfac]
        tune.search(untuned, budget, lambda: None)
    for entry in (entry for entry in entries if not entry.best):
        print(f"{entry.runner} is left out, as the budget ran out before its tuning.")
    race([entry for entry in entries if entry.best], records, budget)
    if any(record["optimizers"] for record in records.values()):
        report.draw(folder)
    elif not failed:
        raise UserError("The budget ran out before the first run. Raise --budget.")
    _cli.check_compiled(failed)


def race(entries: Sequence[Entry], records: dict[str, Any], budget: Budget) -> None:
    """Fills the records, in an order that leaves the most to say if time runs out."""

    def save(entry: Entry, runs: list[_leads.Run], **fields: Any) -> None:
        record = records[entry.job.name]
        row = record["optimizers"].setdefault(entry.name, entry.row())
        row["compile_seconds"] = _records.number(entry.runner.compile_seconds)
        row.update(
            fields, memory_bytes=entry.runner.memory_bytes, runs=row["runs"] + runs
        )
        _records.write(_cli.output(entry.job.name), record)

    def schedules(entry: Entry) -> list[_leads.Run]:
        """Returns our best tuning run, or those of a peer's that bracket our score."""
        best = _leads.best_by_steps(entry.runs)
        ours = records[entry.job.name]["optimizers"].get("kfac", {}).get("runs")
        if not entry.contestant.peer or not ours:
            return [entry.best] if entry.best else []
        target = statistics.fmean(map(_leads.score, ours))
        return [best[n] for n in _leads.bracket(_leads.curve(entry.row()), target) if n]

    def run_seeds(entries: Sequence[Entry], seeds: range) -> None:
        for seed, entry in itertools.product(seeds, entries):
            wanted = schedules(entry)
            seconds = sum(x["steps"] for x in wanted) * _leads.pace(entry.runs)
            for x in wanted if seconds < budget.left else ():
                with budget.turn():
                    run = tune.run(entry.runner, x["steps"], seed, x["values"])
                save(entry, [{"seed": seed, **run}], noise=entry.runner.noise)

    ours = [entry for entry in entries if not entry.contestant.peer]
    peers = [entry for entry in entries if entry.contestant.peer]
    seeds = range(1, FLAGS.seeds + 1) if FLAGS.fresh else range(1)
    run_seeds(ours, seeds[:1])
    for entry in (entry for entry in peers if budget.left > 0):
        values = schedules(entry)[-1]["values"]
        period = max(_TIMING_STEPS, int(values.get("period", 0)))
        steps = period * math.ceil(_TIMING_SECONDS / _leads.pace(entry.runs) / period)
        with budget.turn():
            seconds = entry.runner.step_seconds(steps, skip=2, **values)
        save(entry, [], step_seconds=_records.number(seconds))
    if FLAGS.fresh:
        run_seeds(ours, seeds[1:])
        run_seeds(sorted(peers, key=lambda entry: _leads.pace(entry.runs)), seeds)


if __name__ == "__main__":
    cli.run(define_flags, main)
