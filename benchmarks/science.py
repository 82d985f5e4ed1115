"""Races a physics-informed network and a wavefunction, each to a given accuracy.

    python -m benchmarks.science --problems=poisson,lih --budget=600

Each optimizer gets an equal part of the budget. It is tuned, runs longer or shorter
schedules until two of them bracket the target, and repeats those on fresh seeds.
"""

import itertools
import math
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags

from benchmarks import (
    _cli,
    _leads,
    _optimizers,
    _records,
    _search,
    _tables,
    report,
    tune,
)
from benchmarks._cli import FLAGS
from benchmarks._runner import Result
from benchmarks.sciences import lih, poisson
from benchmarks.sciences.problem import Problem
from examples import cli
from examples.errors import check_choice

# How to load each problem, and whether it runs in float64.
PROBLEMS = {"poisson": (poisson.load, True), "lih": (lih.load, False)}


class Runner:
    """One optimizer on one problem, compiled once for all its runs."""

    def __init__(self, problem: Problem, name: str) -> None:
        self.problem, self.name, self.entrant = problem, name, problem.entrants[name]
        self._program = problem.program(self.entrant)
        carry = self._start(1, 0, self.entrant.start)
        began = time.perf_counter()
        jax.block_until_ready(self._program.step(self._program.step(carry)))
        self.compile_seconds = time.perf_counter() - began

    def __str__(self) -> str:
        return self.name

    def run(self, steps: int, seed: int = 0, **values: float) -> Result:
        carry = self._start(steps, seed, values)
        began = time.perf_counter()
        for _ in range(steps):
            carry = self._program.step(carry)
        jax.block_until_ready(carry)
        seconds, score = time.perf_counter() - began, self.problem.score(carry)
        return Result(score if math.isfinite(score) else math.inf, seconds)

    def _start(self, steps: int, seed: int, values: Mapping[str, float]) -> Any:
        arrays = {
            k: jnp.asarray(x, float) for k, x in {**values, "steps": steps}.items()
        }
        return jax.block_until_ready(self._program.start(seed, arrays))


def race(runner: Runner, seeds: int, seconds: float) -> dict[str, Any]:
    """Returns an optimizer's row of the record, after about `seconds` of runs."""
    entrant, target = runner.entrant, runner.problem.target
    search = _search.Search(entrant.steps, entrant.start, entrant.knobs, [target])
    end = time.monotonic() + seconds
    tuning: list[_leads.Run] = []
    fresh: list[_leads.Run] = []

    def fits(steps: int) -> bool:
        return not tuning or time.monotonic() + steps * _leads.pace(tuning) < end

    while (trial := search.next_trial(tuning)) and fits(trial.steps):
        tuning.append(tune.run(runner, trial.steps, tune.SEED, trial.values))
    best = _leads.best_by_steps(tuning)
    for seed, _ in itertools.product(range(1, seeds + 1), best):
        # Fresh seeds may move the bracket, so it is found again after each run.
        curve = _leads.curve({"tuning": tuning, "runs": fresh})
        before, after = _leads.bracket(curve, target)
        done = {run["steps"] for run in fresh if run["seed"] == seed}
        steps = next((x for x in (before, after) if x and x not in done), None)
        if steps and after and fits(steps):
            run = tune.run(runner, steps, seed, best[steps]["values"])
            fresh.append({"seed": seed, **run})
    return {
        "tuning": tuning,
        "finished_tuning": trial is None,
        "compile_seconds": _records.number(runner.compile_seconds),
        "runs": fresh,
    }


def define_flags() -> None:
    _cli.define_flags("optimizers", "size", "output", "budget", "seeds")
    flags.DEFINE_list("problems", list(PROBLEMS), "The problems to race on.")


def main() -> None:
    end, path, problems = time.monotonic() + FLAGS.budget, _cli.output("science"), {}
    about = _tables.MARKS
    for name in FLAGS.problems or [""]:
        check_choice("--problems", name, PROBLEMS)
        with jax.enable_x64(PROBLEMS[name][1]):
            x = problems[name] = PROBLEMS[name][0](_cli.size())
        about += f" `{name}` scores the {x.metric}, and its target is {x.target:.3g}."
    known = [x for problem in problems.values() for x in problem.entrants]
    for optimizer in FLAGS.optimizers:
        check_choice("--optimizers", optimizer, known)
        _optimizers.require(optimizer)
    wanted = FLAGS.optimizers or list(filter(_optimizers.installed, known))
    pairs = [(k, x) for k, one in problems.items() for x in one.entrants if x in wanted]
    record = _cli.record("science", about=about, rows=[], runs={})
    for done, (name, optimizer) in enumerate(pairs):
        with jax.enable_x64(PROBLEMS[name][1]):
            runner = Runner(problems[name], optimizer)
            share = (end - time.monotonic()) / (len(pairs) - done)
            row = race(runner, FLAGS.seeds, share)
        steps, bound = _leads.steps_needed(row, problems[name].target)
        seconds = f"{bound}{steps * _leads.pace(row['tuning']):.3g}"
        cells = {**_tables.details(optimizer, row), "seconds to the target": seconds}
        record["rows"].append({"problem": name, **cells})
        record["runs"][f"{name}/{optimizer}"] = row
        _records.write(path, record)
    report.draw(path.parent)


if __name__ == "__main__":
    cli.run(define_flags, main)
