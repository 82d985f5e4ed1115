"""What a scientific problem and its contestants are."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optax

from benchmarks._optimizers import Knob, schedule

# What a run is tuned by, and its number of "steps".
Values = Mapping[str, Any]


def rate(values: Values) -> optax.Schedule:
    return schedule(values["learning_rate"], values["steps"])


class Entrant(NamedTuple):
    """An optimizer on one problem.

    Attributes:
        build: Maps `start`'s values and the number of "steps", as tracers, to
            ``init(params)`` and a step in the form that the problem asks for.
        steps: The schedule on which it is tuned, or with nothing to tune, its limit.
        start: The first values to try. One that is no knob is searched by factors.
    """

    build: Callable[[Values], tuple[Any, Any]]
    steps: int
    start: dict[str, float]
    knobs: Mapping[str, Knob] = {}


class Program(NamedTuple):
    """`start(seed, values)` gives a carry, which `step` maps to the next one."""

    start: Callable[[int, Values], Any]
    step: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Problem:
    """Something to solve to a given accuracy.

    Attributes:
        score: Judges the last carry. Lower is better.
        targets: Scores by their labels, the easiest first. With none, a step is only
            timed.
    """

    targets: Mapping[str, float]
    entrants: Mapping[str, Entrant]
    program: Callable[[Entrant], Program]
    score: Callable[[Any], float]
