"""Checks and evaluates the options that are numbers or schedules."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Range(NamedTuple):
    """The values that a numeric option may have."""

    description: str
    holds: Callable[[float], bool]

    def check(self, schedules: bool = False, **options: Any) -> None:
        """Checks what can be seen of numbers: `inject_hyperparams` passes tracers."""
        for name, value in options.items():
            if schedules and callable(value):
                continue
            numeric = isinstance(value, int | float | np.number | np.ndarray | Array)
            if not numeric or isinstance(value, bool) or np.ndim(value):
                kind = "a number or a schedule" if schedules else "a number"
                raise TypeError(f"`{name}` must be {kind}; got {value!r}.")
            if isinstance(value, jax.core.Tracer):
                continue
            if not (number := complex(value)).imag and self.holds(number.real):
                continue
            problem = f"`{name}` must be {self.description}; got {value}."
            if jnp.result_type(value).itemsize == 2:
                problem += (
                    " It was rounded to half precision: give "
                    "`optax.inject_hyperparams` `hyperparam_dtype=jnp.float32`."
                )
            raise ValueError(problem)


NON_NEGATIVE = Range("finite and at least 0", lambda x: 0 <= x < math.inf)
POSITIVE = Range("finite and above 0", lambda x: 0 < x < 1e38)
FRACTION = Range("in [0, 1)", lambda x: 0 <= x < 1)
COUNT = Range(
    "a whole number from 1 to 2**31 - 1", lambda x: 1 <= x < 2**31 and x == int(x)
)
DECAY = Range("in [0, 1]", lambda x: 0 <= x <= 1)
SEED = Range(
    "a whole number from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32 and x == int(x)
)


def real(x: Any) -> Any:
    """Undoes `inject_hyperparams`, which makes a number complex if the weights are."""
    return x.real if isinstance(x, Array) else x


def at_step(options: Any, step: Array) -> Any:
    """Evaluates the schedules in a tree of options."""
    return jax.tree.map(
        lambda x: real(x(step) if callable(x) else x), options, is_leaf=callable
    )


def hashable(axis_name: Any) -> Any:
    return tuple(axis_name) if isinstance(axis_name, list) else axis_name


def axes_of(axis_name: Any) -> tuple[Hashable, ...]:
    names = axis_name if isinstance(axis_name, tuple) else [axis_name]
    return tuple(name for name in names if name is not None)
