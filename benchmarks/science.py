"""Races physics-informed networks and a wavefunction, and times the exact step.

    python -m benchmarks.science --problems=poisson,lih --budget=600

Each optimizer gets an equal part of the budget. One with a rate is tuned, runs longer
or shorter schedules until two of them bracket the first target, and repeats those on
fresh seeds. Any other is scored as it runs. Results join those already in the folder.
"""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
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
from benchmarks.sciences import equations, lih
from benchmarks.sciences.problem import Problem
from examples import cli, reports
from examples.errors import check_choice

# Each maps a size to the problem. With a width in its name, a step is only timed.
PROBLEMS: dict[str, Any] = {
    **{x: functools.partial(equations.load, x) for x in equations.TARGETS},
    "lih": lih.load,
    **{
        f"{x}-{width}": functools.partial(equations.load, x, widths=(width,) * depth)
        for x in ("regression", "burgers")
        for depth, width in ((5, 40), (4, 256), (5, 1000))
    },
    **{f"lih-{x}": functools.partial(lih.load, width=x) for x in (32, 256)},
}
_LABELS = {
    "gauss_newton": "gauss_newton",
    "jacobian": "Gauss-Newton by hand",
    "adaptive_kfac": "adaptive_kfac",
    "kfac": "kfac",
    "soap": "SOAP",
    "lbfgs": "L-BFGS",
}
_ABOUT = (
    "An equation scores the decimal logarithm of the relative L2 error, and `lih` the "
    "energy above the exact one, in hartree. Semicolons separate seeds. "
    f"{_tables.MARKS} The command is that of the last row to be measured."
)


class Runner:
    """One optimizer on one problem, compiled once for all its runs."""

    def __init__(self, problem: Problem, name: str) -> None:
        self.problem, self.name, self.entrant = problem, name, problem.entrants[name]
        self._program = problem.program(self.entrant)
        carry = self.start(1, 0, self.entrant.start)
        began = time.perf_counter()
        step = jax.jit(self._program.step, donate_argnums=0)
        self._step = step.lower(carry).compile()
        self.compile_seconds = time.perf_counter() - began

    def __str__(self) -> str:
        return self.name

    def run(self, steps: int, seed: int = 0, **values: float) -> Result:
        carry, seconds = self.advance(self.start(steps, seed, values), steps)
        return Result(self.score(carry), seconds)

    def advance(self, carry: Any, steps: int) -> tuple[Any, float]:
        began = time.perf_counter()
        for _ in range(steps):
            carry = self._step(carry)
        return jax.block_until_ready(carry), time.perf_counter() - began

    def score(self, carry: Any) -> float:
        score = self.problem.score(carry)
        return score if math.isfinite(score) else math.inf

    def start(self, steps: int, seed: int, values: Mapping[str, float]) -> Any:
        arrays = {
            k: jnp.asarray(x, float) for k, x in {**values, "steps": steps}.items()
        }
        return jax.block_until_ready(self._program.start(seed, arrays))


def race(runner: Runner, seeds: int, seconds: float) -> dict[str, Any]:
    """Tunes an optimizer that has a schedule, for about `seconds`."""
    entrant, (target, *_) = runner.entrant, runner.problem.targets.values()
    search = _search.Search(entrant.steps, entrant.start, entrant.knobs, [target])
    end = time.monotonic() + seconds
    tuning: list[_leads.Run] = []
    fresh: list[_leads.Run] = []

    def fits(steps: int) -> bool:
        needed = steps * _leads.pace(tuning)
        return not tuning or (not FLAGS.schedules and time.monotonic() + needed < end)

    for length in map(int, FLAGS.schedules):
        if not tuning or time.monotonic() + length * _leads.pace(tuning) < end:
            tuning.append(tune.run(runner, length, tune.SEED, entrant.start))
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
    row = {"tuning": tuning, "finished_tuning": trial is None, "runs": fresh}
    pace = _leads.pace(tuning, _leads.tuned(tuning))
    points = [[n * pace, _records.number(x)] for n, x in _leads.curve(row).items()]
    return row | {"cells": _tables.details(runner.name, row), "curves": [points]}


def watch(runner: Runner, seeds: int, seconds: float) -> dict[str, Any]:
    """Scores an optimizer with no schedule until its last target, or until a seed has
    spent its part of the seconds."""
    paces = []
    curves: list[list[Any]] = []
    for seed in range(1, seeds + 1):
        carry, steps, spent = runner.start(1, seed, {}), 0, 0.0
        curves.append([])
        while steps < runner.entrant.steps:
            more = min(1 + steps // 10, 100)
            carry, took = runner.advance(carry, more)
            steps, spent, score = steps + more, spent + took, runner.score(carry)
            curves[-1].append([spent, _records.number(score)])
            if score <= min(runner.problem.targets.values()) or spent > seconds / seeds:
                break
        paces.append(spent / steps)
    return {"cells": {"ms a step": 1000 * min(paces)}, "curves": curves}


def time_step(runner: Runner, *_: Any) -> dict[str, Any]:
    """Returns the quickest of three means over five steps."""
    starts = (runner.start(100, 0, runner.entrant.start) for _ in range(3))
    seconds = min(runner.advance(carry, 5)[1] for carry in starts)
    return {"cells": {"ms a step": 1000 * seconds / 5}, "curves": []}


def seconds_to(curve: list[Any], target: float) -> str:
    scores = {t: math.inf if x is None else x for t, x in curve}
    seconds, bound = _leads.steps_to(scores, target)
    return f"{bound}{max(scores) if bound == 'over ' else seconds:.3g}"


def measure(runner: Runner, seconds: float, path: Path, name: str) -> None:
    """Adds an optimizer's results on the problem `name` to the record at `path`."""
    problem = runner.problem
    method = race if runner.entrant.start else watch
    row = (method if problem.targets else time_step)(runner, FLAGS.seeds, seconds)
    cells: dict[str, Any] = {"problem": name, "optimizer": runner.name}
    for label, target in problem.targets.items():
        each = (seconds_to(curve, target) for curve in row["curves"])
        cells[f"seconds to {label}"] = "; ".join(each)
    cells |= row.pop("cells") | {"compile s": runner.compile_seconds}
    if problem.targets:
        scores = (x for curve in row["curves"] for _, x in curve if x is not None)
        cells |= {"best score": min(scores, default=None)}
        cells |= {"budget s": _records.number(seconds)}
    row["curves"] = [[[round(t, 4), x] for t, x in each] for each in row["curves"]]

    record = _cli.record("science", about=_ABOUT, rows=[], runs={})
    old = _records.read(path) if path.exists() else {}
    if all(old.get(key) == record[key] for key in ("size", "machine", "about")):
        record["rows"], record["runs"] = old["rows"], old["runs"]
    rows = {(x["problem"], x["optimizer"]): x for x in [*record["rows"], cells]}
    record["rows"] = [rows[key] for key in sorted(rows)]
    record["runs"][f"{name}/{runner.name}"] = row
    _records.write(path, record)


def plot(runs: Mapping[str, Any], path: Path) -> None:
    """Draws each equation's error against seconds, for the first seed."""
    with reports.drawing(path, (10, 6)) as figure:
        panels = figure.subplots(2, len(equations.TARGETS) // 2, sharey=True).ravel()
        for panel, name in zip(panels, equations.TARGETS):
            for i, (optimizer, label) in enumerate(_LABELS.items()):
                row = runs.get(f"{name}/{optimizer}", {"curves": [[]]})
                points = [(t, 10**x) for t, x in row["curves"][0] if x is not None]
                style = {"lw": 1.2 if i else 2.4, "marker": "." * ("tuning" in row)}
                panel.plot(*zip(*points), color=f"C{i}", label=label, **style)
            panel.set(title=name, xlabel="seconds", xscale="log")
            panel.set(yscale="log", xlim=(0.05, None))
            panel.xaxis.set_major_formatter("{x:g}")
            panel.tick_params("x", which="minor", labelbottom=False)
            panel.grid(alpha=0.3)
        figure.supylabel("relative L2 error")
        lines = {x.get_label(): x for panel in panels for x in panel.lines}
        figure.legend(handles=lines.values(), loc="outside upper center", ncols=6)


@contextlib.contextmanager
def _precision(problem: str) -> Iterator[None]:
    """A GPU's default products have 10 bits, which would limit a float32 network."""
    single = problem.startswith("lih") or problem.endswith("float32")
    with jax.enable_x64(not single), jax.default_matmul_precision("highest"):
        yield


def define_flags() -> None:
    _cli.define_flags("optimizers", "size", "output", "budget", "lock", "seeds")
    flags.DEFINE_list("problems", list(PROBLEMS), "The problems to race on.")
    flags.DEFINE_list("schedules", "", "Steps to run with the stored rates, untuned.")
    flags.register_validator(
        "schedules", lambda x: all(n.isdigit() and int(n) for n in x), "Give integers."
    )


def main() -> None:
    budget, path, problems = _cli.budget(), _cli.output("science"), {}
    for name in FLAGS.problems or [""]:
        check_choice("--problems", name, PROBLEMS)
        with _precision(name):
            problems[name] = PROBLEMS[name](_cli.size())
    known = [x for problem in problems.values() for x in problem.entrants]
    for optimizer in FLAGS.optimizers:
        check_choice("--optimizers", optimizer, known)
        _optimizers.require(optimizer)
    wanted = FLAGS.optimizers or list(filter(_optimizers.installed, known))
    pairs = [(k, x) for k, one in problems.items() for x in one.entrants if x in wanted]
    for done, (name, optimizer) in enumerate(pairs):
        with _precision(name):
            runner = Runner(problems[name], optimizer)
            start = runner.start(1, 0, runner.entrant.start)
            runner.score(runner.advance(start, 2)[0])  # This warms everything up.
            with budget.turn():
                measure(runner, budget.left / (len(pairs) - done), path, name)
    report.draw(path.parent)
    if problems.keys() & equations.TARGETS:
        plot(_records.read(path)["runs"], path.with_suffix(".png"))


if __name__ == "__main__":
    cli.run(define_flags, main)
