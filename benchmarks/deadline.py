"""Gives each optimizer the same number of seconds, with its compilation counted.

    python -m benchmarks.deadline --races=surrogate --seconds=60

Each runs as many steps as fit. It starts from the values that were best on its longest
schedule in --settings, has its rate tuned again, and is then scored on a fresh seed.
"""

from typing import Any

from absl import flags

from benchmarks import _cli, _leads, _records, _settings, report, tune
from benchmarks._cli import FLAGS
from benchmarks._settings import Entry
from examples import cli
from examples.errors import UserError

ABOUT = "The score on a fresh seed, after the same seconds of compiling and training."


def define_flags() -> None:
    _cli.define_flags(*_cli.JOBS, "optimizers", "settings", "output")
    FLAGS.set_default("races", "surrogate")
    flags.DEFINE_float("seconds", 60, "The length of each run.", lower_bound=0)


def main() -> None:
    settings, path = _settings.read(_cli.settings_path()), _cli.output("deadline")
    rows = []
    for job in _cli.load_jobs():
        for entry in _settings.entries(settings, job, FLAGS.optimizers):
            rows.append(race(entry, FLAGS.seconds))
            _records.write(path, _cli.record("deadline", about=ABOUT, rows=rows))
    report.draw(path.parent)


def race(entry: Entry, seconds: float) -> dict[str, Any]:
    """Returns one optimizer's row of the table."""
    runner, runs = entry.runner.compile(), _leads.best_by_steps(entry.runs)
    values = runs[max(runs)]["values"] if runs else entry.start
    pace = runner.step_seconds(entry.job.steps, skip=entry.job.steps, **values)
    steps = int((seconds - runner.compile_seconds) / pace)
    if steps < 1:
        raise UserError(
            f"{runner} takes {runner.compile_seconds:.1f} s to compile, which leaves "
            "no time to train. Raise --seconds."
        )
    tuning = tune.search_rate(runner, steps, values)
    best = min(tuning, key=_leads.score)["values"]
    run = tune.run(runner, steps, tune.SEED + 1, best)
    return {
        "job": entry.job.name,
        "optimizer": entry.name,
        "score": run["score"],
        "compile s": _records.number(runner.compile_seconds),
        "training s": run["seconds"],
        "steps": steps,
        "rate": best["learning_rate"],
        "rates tried": len(tuning),
    }


if __name__ == "__main__":
    cli.run(define_flags, main)
