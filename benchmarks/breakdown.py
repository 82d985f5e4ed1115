"""Splits a step into gradient, statistics, inverses and preconditioning.

    python -m benchmarks.breakdown --races=gpt --optimizers=kfac,kfac_best

One compiled step is timed with neither refresh, with statistics on every step, with
inverses as well, and on its own periods. Options come from the tuned settings.
"""

import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import kfac_lite
from benchmarks import _cli, _records, _settings, report
from benchmarks._runner import Runner
from benchmarks._workloads import Workload
from examples._errors import UserError

_SPLITTABLE = ("kfac", "kfac_best", "kfac_unmarked", "kfac_swap")
_PERIODS = ("statistics_period", "inverse_period")
_NEVER = 2**30
# Small, so that no run diverges: a step with a non-finite gradient skips its work.
_RATE = 1e-4
# A stretch of steps ends in a wait for the device, so compared ones are equally long.
_SHORT = 20


def main(argv: Sequence[str]) -> None:
    values = _cli.parse(
        argv,
        __doc__,
        "races optimizers size data_dir text settings output threads",
        optimizers=["kfac"],
    )
    if not values.optimizers or not set(values.optimizers) <= set(_SPLITTABLE):
        raise UserError(
            f"--optimizers cannot be {','.join(values.optimizers)!r}: only "
            f"{', '.join(_SPLITTABLE)} have these parts. Adam is always timed."
        )
    path = _cli.output(values, "breakdown.json")
    settings = _settings.read(Path(values.settings), values.races)
    references, subjects = {}, {}
    for race, workload in _cli.workloads(values).items():
        plain = Runner(workload, "sgd", {"momentum": None, "nesterov": False})
        references[race] = {"gradient": plain, "adam": Runner(workload, "adam")}
        for name in _settings.chosen(settings[race], race, values.optimizers):
            options = settings[race]["optimizers"][name]["options"]
            subjects[race, name] = _subject(workload, name, options)
    runners = [runner for pair in references.values() for runner in pair.values()]
    runners += [runner for runner, _ in subjects.values()]
    errors = _cli.compile_all(runners, values.threads, score=False)
    record: dict[str, Any] = {
        "size": values.size,
        "command": _cli.command("breakdown", argv),
        "machine": _records.machine(),
        "rows": [],
    }
    for (race, name), (runner, periods) in subjects.items():
        if errors.keys() & {runner, *references[race].values()}:
            continue
        lengths = {"gradient": _SHORT, "adam": _cycle(periods)}
        seconds = {
            part: reference.step_seconds(lengths[part], 5, 3, _RATE)
            for part, reference in references[race].items()
        }
        seconds |= split(runner, periods, seconds["gradient"])
        parts = {f"{part}_seconds": _records.number(x) for part, x in seconds.items()}
        record["rows"].append({"race": race, "optimizer": name, **periods, **parts})
        _records.write(path, record)
        _cli.say(f"Timed {race}/{name}.")
    if record["rows"]:
        report.draw(path.parent)
    _cli.check_compiled(errors)


def split(runner: Runner, periods: dict[str, int], gradient: float) -> dict[str, float]:
    """The seconds of each part, given those of the `gradient`."""

    def timed(statistics: int, inverse: int, steps: int, skip: int) -> float:
        options = dict(zip(_PERIODS, (statistics, inverse)))
        return runner.step_seconds(steps, skip, 3, _RATE, **options)

    # Whatever the periods, the first steps refresh often. By the 129th that is so rare
    # that the median leaves it out, and a period holds from four times its length.
    neither = timed(_NEVER, _NEVER, _SHORT, 129)
    statistics = timed(1, _NEVER, _SHORT, 129)
    own = periods["statistics_period"], periods["inverse_period"]
    return {
        "preconditioning": neither - gradient,
        "statistics": statistics - neither,
        "inverses": timed(1, 1, _SHORT, 2) - statistics,
        "step": timed(*own, _cycle(periods), 4 * max(own)),
    }


def _cycle(periods: dict[str, int]) -> int:
    """The steps of a stretch that holds the longer period a whole number of times."""
    longest = max(periods.values())
    return longest * math.ceil(_SHORT / longest)


def _subject(workload: Workload, name: str, options: Any) -> tuple[Runner, Any]:
    defaults = inspect.signature(kfac_lite.kfac).parameters
    periods = {key: options.get(key, defaults[key].default) for key in _PERIODS}
    # `kfac` takes no options, and `kfac_best` with none of its own is the same thing.
    contestant = "kfac_best" if name == "kfac" else name
    return Runner(workload, contestant, options | periods, traced=_PERIODS), periods


if __name__ == "__main__":
    _cli.run(main)
