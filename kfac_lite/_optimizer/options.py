"""The optimizer's options, checked: those that shape the program, and the numbers."""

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
from kfac_lite._tracing.loss import Loss, LossFn
from kfac_lite.linalg._common import choose

INVERSES = ("auto", "cholesky", "newton_schulz", "eigh", "ekfac")
STEP_RULES = ("auto", "rms", "polar", "orthogonal", "natural")


@dataclasses.dataclass(frozen=True)
class Method:
    """The options that decide which program is compiled.

    Attributes:
        step_rule: One of `STEP_RULES`, or "adaptive" for `adaptive_kfac`.
        limit: The widest factor that is kept in full.
        axes: The mapped axes to average over.
    """

    loss: Loss | None
    estimator: str
    inverse: str
    step_rule: str
    limit: int
    axes: tuple[Hashable, ...]

    @property
    def keeps_scale(self) -> bool:
        """Whether the curvature sets the step's length as well as its direction."""
        return self.step_rule in ("natural", "adaptive")

    @classmethod
    def of(
        cls,
        loss_fn: LossFn | None,
        example_batch: Any,
        *,
        estimator: str,
        inverse: str,
        step_rule: str,
        max_factor_size: int | None,
        has_aux: bool,
        axis_name: Hashable | None,
    ) -> "Method":
        choose("estimator", estimator, ESTIMATORS)
        choose("inverse", inverse, INVERSES)
        loss = None if loss_fn is None else Loss(loss_fn, has_aux)
        if loss and example_batch is None:
            raise ValueError(
                "`example_batch` is missing. `init` gets no batch, so it traces "
                "`loss_fn` on this one; shapes are enough. If `loss_fn` ignores its "
                "batch, pass `()`."
            )
        needs_loss = {
            "`example_batch`": example_batch is not None,
            "`has_aux=True`": has_aux,
            f'`estimator="{estimator}"`': estimator != "auto",
            '`inverse="ekfac"`': inverse == "ekfac",
            '`step_rule="natural"`': step_rule == "natural",
        }
        for option, given in needs_loss.items():
            if given and not loss:
                raise ValueError(
                    f"{option} needs a `loss_fn`: without one, the optimizer sees only "
                    "gradients. Pass `loss_fn` and `example_batch`, or drop the option."
                )
        if step_rule == "natural" and estimator == "empirical":
            raise ValueError(
                '`step_rule="natural"` cannot be combined with `estimator="empirical"`:'
                " that Fisher shrinks with the gradient, so its inverse takes ever "
                'longer steps. Use "sampled" with a marked loss, or `step_rule="rms"`.'
            )
        if inverse == "newton_schulz" and step_rule in ("natural", "adaptive"):
            raise ValueError(
                '`inverse="newton_schulz"` is too rough for a step whose length comes '
                'from the curvature. Use "cholesky".'
            )
        axes = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
        return cls(
            loss,
            estimator,
            inverse,
            step_rule,
            _blocks.factor_limit(max_factor_size),
            tuple(axis for axis in axes if axis is not None),
        )


class Cadence(NamedTuple):
    """How the factors are kept up. Each number may be traced."""

    ema_decay: Any
    statistics_period: Any
    inverse_period: Any

    def checked(self) -> "Cadence":
        check_number("ema_decay", self.ema_decay, "in [0, 1]", lambda x: 0 <= x <= 1)
        for name in ("statistics_period", "inverse_period"):
            check_number(
                name,
                getattr(self, name),
                "a whole number of steps, from 1 to 2**31 - 1",
                lambda x: 1 <= x < 2**31 and x == int(x),
            )
        return self


def check_number(
    name: str,
    value: Any,
    expected: str = "finite and at least 0",
    holds: Callable[[float], bool] = lambda x: 0 <= x < math.inf,
    *,
    schedule: bool = False,
) -> None:
    """Checks what can be seen of a number: `inject_hyperparams` passes tracers."""
    if schedule and callable(value):
        return
    numeric = isinstance(value, int | float | np.number | np.ndarray | jax.Array)
    if not numeric or isinstance(value, bool) or np.ndim(value):
        kind = "a number or a schedule" if schedule else "a number"
        raise TypeError(f"`{name}` must be {kind}; got {value!r}.")
    if not isinstance(value, jax.core.Tracer) and not holds(float(value)):
        hint = ""
        if jnp.result_type(value).itemsize == 2:
            hint = (
                " It was rounded to half precision: give `optax.inject_hyperparams` "
                "`hyperparam_dtype=jnp.float32`."
            )
        raise ValueError(f"`{name}` must be {expected}; got {value}.{hint}")


def check_seed(seed: Any) -> None:
    check_number(
        "seed",
        seed,
        "a whole number from 0 to 2**32 - 1",
        lambda x: 0 <= x < 2**32 and x == int(x),
    )


def at_step(value: Any, step: Array) -> Any:
    """Evaluates a number or a schedule."""
    return value(step) if callable(value) else value
