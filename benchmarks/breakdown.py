"""Splits a step into gradient, statistics, inverses and preconditioning.

    python -m benchmarks.breakdown --races=lm --step_rules=auto,rms

One compiled step is timed with neither refresh, with statistics on every step, with
inverses as well, and on its own periods.
"""

import inspect
import itertools
import math
from typing import Any

from absl import flags

import kfac_lite
from benchmarks import _cli, _records, report
from benchmarks._cli import FLAGS
from benchmarks._runner import Runner
from examples import cli
from examples.errors import UserError, check_choice

ABOUT = (
    "In milliseconds. The gradient is a step of plain SGD, and preconditioning is all "
    "that a step with no refresh adds to it. Statistics and inverses are the cost of "
    "one refresh, for which the mean step pays once a period."
)
_PERIODS = ("statistics_period", "inverse_period")
_NEVER = 2**30
# Small, so that no run diverges: a step with a non-finite gradient skips its work.
_RATE = 1e-4
# A stretch of steps ends in a wait for the device, which must be a small part of it.
_LEAST_STEPS, _LEAST_SECONDS = 16, 0.1


def define_flags() -> None:
    _cli.define_flags(*_cli.JOBS, "output", "threads", optimizers="kfac")
    flags.DEFINE_list("step_rules", "auto", "The values of `step_rule` to time.")


def main() -> None:
    for name in FLAGS.optimizers or [""]:
        check_choice("--optimizers", name, ["kfac", "kfac_unmarked", "kfac_swap"])
    for rule in FLAGS.step_rules:
        try:
            kfac_lite.kfac(_RATE, lambda params, batch: 0.0, (), step_rule=rule)
        except ValueError as error:
            raise UserError(f"Mend --step_rules: {error}") from error
    path, rows = _cli.output("breakdown"), []
    defaults = inspect.signature(kfac_lite.kfac).parameters
    periods = {name: defaults[name].default for name in _PERIODS}
    trios = []
    for job in _cli.load_jobs():
        references = Runner(job, "sgd", {"momentum": None}), Runner(job, "adam")
        for name, rule in itertools.product(FLAGS.optimizers, FLAGS.step_rules):
            trios.append((Runner(job, name, {"step_rule": rule}, periods), *references))
    failed = _cli.compile_all(list(dict.fromkeys(itertools.chain(*trios))))
    for runner, *others in (trio for trio in trios if set(trio).isdisjoint(failed)):
        times = {part: 1000 * x for part, x in split(runner, periods, *others).items()}
        row = {"job": runner.job.name, "optimizer": runner.optimizer, **runner.options}
        ratio = times["mean step"] / times["Adam's step"]
        rows.append({**row, **periods, **times, "× Adam": ratio})
        _records.write(path, _cli.record("breakdown", about=ABOUT, rows=rows))
        print(f"Timed {runner} with {runner.options}.")
    if rows:
        report.draw(path.parent)
    _cli.check_compiled(failed)


def split(runner: Runner, periods: Any, plain: Runner, adam: Runner) -> dict[str, Any]:
    """Returns the seconds of each part, of the mean step and of Adam's."""
    pace = adam.step_seconds(_LEAST_STEPS, 5, 3, learning_rate=_RATE)
    stretch = 2 ** math.ceil(math.log2(max(_LEAST_SECONDS / pace, _LEAST_STEPS)))

    def timed(statistics: int, inverse: int, steps: int, skip: int) -> float:
        options = dict(zip(_PERIODS, (statistics, inverse)))
        return runner.step_seconds(steps, skip, 3, learning_rate=_RATE, **options)

    # Whatever the periods, one step is due in each quarter between two powers of 2, and
    # the inverses are built on a step that gathers. These stretches hold at most one
    # such step, which their median leaves out. A period holds from 4 times its length.
    quiet = 16 * stretch + 1
    own = periods["statistics_period"], periods["inverse_period"]
    cycle = max(own) * math.ceil(stretch / max(own))
    gradient = plain.step_seconds(stretch, 5, 3, learning_rate=_RATE)
    neither = timed(_NEVER, _NEVER, stretch, quiet)
    statistics = timed(1, _NEVER, stretch, quiet)
    return {
        "gradient": gradient,
        "preconditioning": neither - gradient,
        "statistics": statistics - neither,
        "inverses": timed(1, 1, stretch, 2) - statistics,
        "mean step": timed(*own, cycle, 4 * max(own)),
        "Adam's step": adam.step_seconds(cycle, 5, 3, learning_rate=_RATE),
    }


if __name__ == "__main__":
    cli.run(define_flags, main)
