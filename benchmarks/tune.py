"""Tunes each optimizer, and runs each peer for as long as it needs to pass our score.

    python -m benchmarks.tune --races=vae --budget=600

Every run is saved as it ends, and the same command goes on where it stopped. Under a
budget, the runs that decide most go first.
"""

from collections.abc import Callable, Mapping
from typing import Any

from absl import flags

from benchmarks import _cli, _leads, _records, _search, _settings
from benchmarks._budget import Budget
from benchmarks._cli import FLAGS
from benchmarks._settings import Entry
from examples import cli
from examples.errors import UserError

SEED = 0
# The seconds that a step is taken to need, before any has been timed.
_LEAST_PACE = 1e-5


def define_flags() -> None:
    threads = min(_records.cores(), 8)
    _cli.define_flags(*_cli.JOBS, "optimizers", "settings", "budget", "lock")
    _cli.define_flags(threads=threads)
    flags.DEFINE_bool("restart", False, "Forget the chosen optimizers' runs first.")


def main() -> None:
    path = _cli.settings_path()
    settings = _settings.read(path) if path.exists() else {}
    entries = []
    for job in _cli.load_jobs():
        own = _settings.entries(settings, job, FLAGS.optimizers)
        for entry in own if FLAGS.restart else ():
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

    failed = _cli.compile_all([x.runner for x in entries if x.next_trial()])
    working = [entry for entry in entries if entry.runner not in failed]
    search(working, _cli.budget(), save=lambda: _records.write(path, settings))
    for entry in entries:
        state = "unfinished" if entry.next_trial() else "finished"
        best = entry.best and f"{entry.best['score']} with {entry.best['values']}"
        print(
            f"{entry.runner}: {best or 'not run'}, {state} after {len(entry.runs)} runs"
        )
    _cli.check_compiled(failed)


def search(entries: list[Entry], budget: Budget, save: Callable[[], None]) -> None:
    """Makes tuning runs until none is wanted that the budget has room for."""
    while wanted := [
        ((trial.stage, seconds), entry, trial)
        for entry in entries
        if (trial := entry.next_trial())
        and (seconds := trial.steps * (_leads.pace(entry.runs) or _LEAST_PACE))
        < budget.left
    ]:
        _, entry, trial = min(wanted, key=lambda each: each[0])
        with budget.turn():
            entry.add(run(entry.runner, trial.steps, SEED, trial.values))
        save()


def search_rate(runner: Any, steps: int, values: _search.Values) -> list[_leads.Run]:
    """Returns the runs of a search that starts at `values`, and moves only the rate."""
    plan = _search.Search(steps, {"learning_rate": values["learning_rate"]}, {})
    runs: list[_leads.Run] = []
    while trial := plan.next_trial(runs):
        runs.append(run(runner, steps, SEED, values | trial.values))
    return runs


def run(runner: Any, steps: int, seed: int, values: Mapping[str, float]) -> _leads.Run:
    """Makes one run of anything that has `Runner.run`, and returns its record."""
    score, seconds = map(_records.number, runner.run(steps, seed, **values))
    spelled = " ".join(f"{name}={x:g}" for name, x in values.items())
    print(f"{runner} seed {seed}, {steps} steps {spelled}: {score} in {seconds} s")
    return {"steps": steps, "values": dict(values), "score": score, "seconds": seconds}


if __name__ == "__main__":
    cli.run(define_flags, main)
