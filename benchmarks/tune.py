"""Tunes each optimizer, and runs each peer for as long as it needs to pass our score.

    python -m benchmarks.tune --races=vae --budget=600

Every run is saved as it ends, and the same command goes on where it stopped. Under a
budget, the runs that decide most go first.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import _cli, _leads, _records, _settings
from benchmarks._runner import Runner
from benchmarks._settings import Entry
from examples._errors import UserError

SEED = 0


def main(argv: Sequence[str]) -> None:
    began = time.monotonic()
    values = _cli.parse(
        argv,
        __doc__,
        "DATA optimizers settings budget threads restart",
        threads=min(_records.cores(), 8),
    )
    path = Path(values.settings)
    settings = _settings.read(path) if path.exists() else {}
    entries = []
    for job in _cli.load_jobs(values):
        own = _settings.entries(settings, job, values.optimizers)
        for entry in own if values.restart else ():
            entry.fields.pop("runs", None)
        section = settings[job.name]
        if not any(x.get("runs") for x in section["optimizers"].values()):
            section.update(source=job.source, machines=[])
        elif section.get("source") != job.source:
            raise UserError(
                f"{path} has {job.name} tuned on {section.get('source')}, not on "
                f"{job.source}. Give --settings the name of a new file."
            )
        entries += own
    _records.write(path, settings)

    runners = {entry: entry.runner() for entry in entries}
    pending = [runner for entry, runner in runners.items() if entry.next_trial()]
    errors = _cli.compile_all(pending, values.threads)
    search(
        {entry: runner for entry, runner in runners.items() if runner not in errors},
        left=lambda: began + values.budget - time.monotonic(),
        save=lambda: _records.write(path, settings),
    )
    for entry, runner in runners.items():
        state = "unfinished" if entry.next_trial() else "finished"
        best = entry.best and f"{entry.best['score']} with {entry.best['values']}"
        _cli.say(f"{runner}: {best or 'not run'}, {state} after {len(entry.runs)} runs")
    _cli.say(f"Wrote {path} after {time.monotonic() - began:.0f} s.")
    _cli.check_compiled(errors)


def search(
    runners: Mapping[Entry, Runner], left: Callable[[], float], save: Callable[[], None]
) -> None:
    """Makes tuning runs until none is wanted that fits in the seconds `left`."""
    while True:
        wanted = [
            ((trial.stage, seconds), entry, trial)
            for entry in runners
            if (trial := entry.next_trial())
            and (seconds := trial.steps * _leads.pace(entry.runs)) < left()
        ]
        if not wanted:
            return
        _, entry, trial = min(wanted, key=lambda each: each[0])
        entry.add(run(runners[entry], trial.steps, SEED, trial.values))
        save()


def run(runner: Any, steps: int, seed: int, values: Mapping[str, float]) -> _leads.Run:
    """Makes one run of anything that has `Runner.run`, and returns its record."""
    score, seconds = runner.run(steps, seed, **values)
    spelled = " ".join(f"{name}={x:g}" for name, x in values.items())
    _cli.say(
        f"{runner} seed {seed}, {steps} steps {spelled}: {score:g} in {seconds:.2f} s"
    )
    return {
        "steps": steps,
        "values": dict(values),
        "score": _records.number(score),
        "seconds": _records.number(seconds),
    }


if __name__ == "__main__":
    _cli.run(main)
