"""Checks the optimizers' options, and sorts them by whether they shape the program."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import _blocks
from kfac_lite._curvature.likelihood import ESTIMATORS
from kfac_lite._optimizer.rules import ABSOLUTE_NATURAL, RULES
from kfac_lite._optimizer.rules.base import StepRule
from kfac_lite.linalg._common import choose

INVERSES = ("auto", "cholesky", "newton_schulz", "eigh", "ekfac")
# The optimizers that have no `step_rule`, by the name that their state records.
EXACT = {"adaptive": "`adaptive_kfac`", "gauss_newton": "`gauss_newton`"}
# With less damping, the bound in `linalg.quick_inverse_root` would overrule the user.
_HEAVY_DAMPING = 0.05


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
            if isinstance(value, jax.core.Tracer) or self.holds(float(value)):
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
_DECAY = Range("in [0, 1]", lambda x: 0 <= x <= 1)
_SEED = Range(
    "a whole number from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32 and x == int(x)
)


class Numbers(NamedTuple):
    """The options that are numbers or schedules. Each may be traced."""

    damping: Any
    ema_decay: Any
    statistics_period: Any
    inverse_period: Any
    seed: Any
    momentum: Any = None
    norm_constraint: Any = None
    cg_iterations: Any = None

    def checked(self) -> "Numbers":
        NON_NEGATIVE.check(True, damping=self.damping)
        _DECAY.check(ema_decay=self.ema_decay)
        COUNT.check(statistics_period=self.statistics_period)
        COUNT.check(inverse_period=self.inverse_period)
        _SEED.check(seed=self.seed)
        if self.norm_constraint is not None:
            POSITIVE.check(True, norm_constraint=self.norm_constraint)
        return self


def at_step(numbers: Any, step: Array) -> Any:
    """Evaluates the schedules in a tree of numbers."""
    return jax.tree.map(lambda x: x(step) if callable(x) else x, numbers)


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that decide which program is compiled.

    Attributes:
        step_rule: The rule's name, which the state records, or a key of `EXACT`.
        inverse: As the user gave it. After `resolved`, "auto" means Newton-Schulz on an
            accelerator and an exact method on a CPU.
        axes: The mapped axes to average over.
    """

    step_rule: str
    axes: tuple[Hashable, ...]
    estimator: str = "auto"
    inverse: str = "auto"
    absolute_damping: bool = False
    max_factor_size: int | None = None

    def __post_init__(self) -> None:
        choose("estimator", self.estimator, ESTIMATORS)
        choose("inverse", self.inverse, INVERSES)
        _blocks.factor_limit(self.max_factor_size)
        if not isinstance(self.absolute_damping, bool):
            raise TypeError(
                "`absolute_damping` must be True or False, and says how to read "
                f"`damping`; got {self.absolute_damping!r}."
            )
        if self.step_rule == "natural" and self.estimator == "empirical":
            raise ValueError(
                '`step_rule="natural"` cannot be combined with `estimator="empirical"`:'
                " that Fisher shrinks with the gradient, so its inverse takes ever "
                'longer steps. Use "sampled" with a marked loss, or `step_rule="rms"`.'
            )
        if self.inverse == "newton_schulz" and self.natural:
            raise ValueError(
                '`inverse="newton_schulz"` is too rough for a step whose length comes '
                'from the curvature. Use "cholesky".'
            )

    @property
    def rule(self) -> StepRule:
        if self.step_rule == "gauss_newton":  # It has no preconditioner.
            return StepRule(lambda *_: None)
        return ABSOLUTE_NATURAL if self.absolute_damping else RULES[self.step_rule]

    @property
    def default(self) -> bool:
        return self.step_rule == "auto"

    @property
    def natural(self) -> bool:
        """Whether the step's length comes from the curvature.

        Such a step needs the true Fisher of the whole batch, in full precision.
        """
        return self.step_rule == "natural" or self.step_rule in EXACT

    @property
    def budgeted(self) -> bool:
        """Whether wide factors are split into blocks, and not kept diagonal."""
        return self.default and self.max_factor_size is None and self.inverse != "ekfac"

    @property
    def half_precision(self) -> bool:
        """Whether an accelerator may precondition in bfloat16."""
        return self.default and self.inverse == "auto"

    def resolved(self, damping: Any) -> "Options":
        """Turns "auto" into "cholesky" wherever an approximate inverse will not do."""
        known = isinstance(damping, int | float | np.number)
        heavy = self.default or (known and damping >= _HEAVY_DAMPING)
        if self.inverse == "auto" and (self.natural or not heavy):
            return dataclasses.replace(self, inverse="cholesky")
        return self


def axes_of(axis_name: Any) -> tuple[Hashable, ...]:
    names = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
    return tuple(name for name in names if name is not None)


def spell_rule(name: str) -> str:
    """Returns a rule as the user would have asked for it."""
    return EXACT.get(name, f'`step_rule="{name}"`')
