"""What a scientific problem and its contestants are."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks._optimizers import Knob


class Entrant(NamedTuple):
    """An optimizer on one problem.

    Attributes:
        build: Maps `start`'s values and the number of "steps", as tracers, to
            ``init(params)`` and a step in the form that the problem asks for.
        steps: The schedule on which it is tuned.
        start: The first values to try. One that is no knob is searched by factors.
    """

    build: Callable[[Mapping[str, Any]], tuple[Any, Any]]
    steps: int
    start: dict[str, float]
    knobs: Mapping[str, Knob] = {}


class Program(NamedTuple):
    """`start(seed, values)` gives a carry, which `step` maps to the next one."""

    start: Callable[[int, Mapping[str, Any]], Any]
    step: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Problem:
    """Something to solve to a given accuracy.

    Attributes:
        metric: What `score` makes of the last carry. Lower is better.
    """

    metric: str
    target: float
    entrants: Mapping[str, Entrant]
    program: Callable[[Entrant], Program]
    score: Callable[[Any], float]
