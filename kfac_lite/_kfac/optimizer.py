"""`kfac` and `scale_by_kfac`."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._kfac import adam, default, effective, named
from kfac_lite._kfac import plan as planning
from kfac_lite._kfac.devices import Devices
from kfac_lite._kfac.factors import Refresh
from kfac_lite._kfac.matrices import Matrices
from kfac_lite._kfac.options import Hyperparameters, Options
from kfac_lite._kfac.state import DefaultState, KfacState
from kfac_lite._kfac.statistics import Statistics
from kfac_lite._tracing.loss import Call, LossFn
from kfac_lite._tracing.parameters import PyTree
from kfac_lite._transformation import options
from kfac_lite._transformation.arguments import Arguments
from kfac_lite._transformation.example import never_injected
from kfac_lite._transformation.state import spell
from kfac_lite._transformation.transformation import Source, transformation
from kfac_lite.linalg._common import choose, usual_promotion

_RULES = {"auto": default.RULE, **named.RULES}
# With less damping, the bound in `linalg.quick_inverse_root` would overrule the user.
_LEAST_FOR_QUICK_ROOT = 0.05


@never_injected
def kfac(
    learning_rate: optax.ScalarOrSchedule,
    loss_fn: LossFn | None = None,
    example_batch: Any = None,
    *,
    damping: optax.ScalarOrSchedule = 0.1,
    momentum: optax.ScalarOrSchedule = 0.85,
    weight_decay: float = 0.0,
    mask: Any | Callable[[optax.Params], Any] | None = None,
    estimator: str = "auto",
    inverse: str = "auto",
    step_rule: str = "auto",
    norm_constraint: optax.ScalarOrSchedule | None = None,
    absolute_damping: bool = False,
    ema_decay: float = 0.5,
    statistics_period: int = 32,
    inverse_period: int = 64,
    max_factor_size: int | None = None,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    example_params: optax.Params | None = None,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    r"""K-FAC (Martens and Grosse, 2015), with momentum and decoupled weight decay.

    A hidden layer has momentum $M$, and two factors: $A$ for its inputs and $G$ for
    its outputs. With each factor normalised and damped, the layer's direction is

    $$\operatorname{polar}(A^{-1} M G^{-1}),$$

    at a root mean square of 0.2 times the learning rate. Each layer measures how noisy
    its gradient is. With little noise it damps less, and adds the long average of its
    directions. docs/mathematics.md has the whole step. A non-finite gradient gives a
    zero update, and is counted in `diagnostics`.

    Args:
        learning_rate: A number or a schedule. Start from 4 times Adam's, and for a
            neural network from no more than 0.016.
        loss_fn: ``loss_fn(params, batch)``, returning a scalar. With it, `update`
            needs ``params``. Without it, factors are made from the gradients alone
            (`tnt` blocks), which is not K-FAC.
        example_batch: A batch of your data, on which the factors are measured. It is
            copied, and compiled into the step. If `update` is always given a
            ``batch=`` to measure instead, shapes are enough.
        damping: What is added to each factor's eigenvalues, relative to their mean.
            With a `loss_fn`, the default rule multiplies it by 10 times a layer's
            share of noise. May be a schedule.
        momentum: Nesterov's, before preconditioning. May be a schedule.
        weight_decay: As in `optax.adamw`, so the learning rate multiplies it. With 4
            times AdamW's rate, take a quarter of its decay.
        mask: Which parameters decay, as in `optax.adamw`.
        estimator: Where $G$ comes from: "sampled", "per_class" or "exact" for
            the Fisher, which needs a loss from `kfac_lite.losses`, or "empirical".
            "auto" is "sampled" for such a loss and "empirical" for any other.
        inverse: "cholesky"; "eigh" (the same result, more slowly); "ekfac" (the
            eigenbasis, with measured eigenvalues); or "newton_schulz" (see
            `linalg.quick_inverse_root`). "auto" is "newton_schulz" on an accelerator
            under the default step rule or a `damping` of 0.05 or more, and otherwise
            "cholesky".
        step_rule: "rms" is $A^{-1} M G^{-1}$, rescaled. "polar" orthogonalises that
            step, and "orthogonal" does so half way. "natural" is the textbook step, not
            rescaled. "auto" is the step above, with its factors fitted into a memory
            budget. Only "auto" may change between releases.
        norm_constraint: For "natural": the largest squared Fisher norm of a step,
            before the learning rate multiplies it. May be a schedule.
        absolute_damping: For "natural": whether `damping` is added to the curvature
            as it is, which is what kfac-jax means by it.
        ema_decay: What the factors' moving averages keep at each gathering.
        statistics_period: The steps between gatherings of statistics.
        inverse_period: The steps between inversions. Both periods start at 1 and
            lengthen to these values.
        max_factor_size: Wider factors are kept diagonal. Under a named rule, None
            means 4096. The default rule keeps to its memory budget either way.
        has_aux: Whether `loss_fn` returns ``(loss, aux)``.
        axis_name: The data-parallel axis of `pmap` or `shard_map`, or a tuple of them.
            Gradients must already be averaged over it. Pass `()` if each device trains
            a separate model.
        example_params: A whole NNX or Equinox model, which ``loss_fn(model, batch)``
            then gets with the trained parameters in place. Or, under `optax.masked` or
            `optax.partition`, all the parameters or their shapes. If any are frozen or
            masked, `update` needs the same as ``full_params=``.
        seed: For the sampled labels.

    Examples:
        >>> import jax, jax.numpy as jnp, optax
        >>> from kfac_lite import losses
        >>> def loss_fn(w, batch):
        ...     x, y = batch
        ...     return losses.l2_loss(x @ w, y).mean()
        >>> w, batch = jnp.zeros((2, 2)), (jnp.eye(2), jnp.ones((2, 2)))
        >>> tx = kfac(0.5, loss_fn, batch, step_rule="rms")
        >>> grads = jax.grad(loss_fn)(w, batch)
        >>> updates, state = tx.update(grads, tx.init(w), w)
        >>> print(f"{jnp.sqrt(jnp.mean(updates**2)):.3f}")
        0.100
    """
    options.NON_NEGATIVE.check(
        True, learning_rate=learning_rate, weight_decay=weight_decay
    )
    chain = optax.chain(
        transformation(*configure(**locals())),
        optax.add_decayed_weights(options.real(weight_decay), mask),
        optax.scale_by_learning_rate(options.real(learning_rate)),
    )

    @usual_promotion
    def apply(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        if params is None and loss_fn is None:
            _refuse_weight_decay(weight_decay)
            params = jax.tree.map(jnp.zeros_like, updates)
        steps, new = chain.update(updates, state, params, **extra_args)
        moved = new[0].skipped_steps == state[0].skipped_steps
        return jax.tree.map(
            lambda x, like: jnp.where(moved, x, 0).astype(jnp.result_type(like)),
            steps,
            updates,
        ), new

    return optax.GradientTransformationExtraArgs(chain.init, apply)


@never_injected
def scale_by_kfac(
    loss_fn: LossFn | None = None,
    example_batch: Any = None,
    *,
    damping: optax.ScalarOrSchedule = 0.1,
    momentum: optax.ScalarOrSchedule = 0.85,
    estimator: str = "auto",
    inverse: str = "auto",
    step_rule: str = "auto",
    norm_constraint: optax.ScalarOrSchedule | None = None,
    absolute_damping: bool = False,
    ema_decay: float = 0.5,
    statistics_period: int = 32,
    inverse_period: int = 64,
    max_factor_size: int | None = None,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    example_params: optax.Params | None = None,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """`kfac` without weight decay and the learning rate, for `optax.chain`.

    The result has the sign of the gradient. Arguments are as in `kfac`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> tx = optax.chain(scale_by_kfac(), optax.scale_by_learning_rate(0.1))
        >>> grads = jnp.eye(4)
        >>> updates, state = tx.update(grads, tx.init(jnp.zeros((4, 4))))
        >>> print(f"{updates[0, 0]:.3f}")
        -0.040
    """
    return transformation(*configure(**locals()))


def configure(**given: Any) -> tuple["Kfac", Hyperparameters, Arguments]:
    """Checks and sorts the arguments of `scale_by_kfac`. It ignores any others."""
    name, damping, inverse = given["step_rule"], given["damping"], given["inverse"]
    choose("step_rule", name, tuple(_RULES))
    rule = _RULES[name]
    hyper = Hyperparameters(*map(given.get, Hyperparameters._fields)).checked()
    options.FRACTION.check(True, momentum=hyper.momentum)
    heavy = (
        isinstance(damping, int | float | np.number)
        and damping >= _LEAST_FOR_QUICK_ROOT
    )
    if inverse == "auto" and name != "auto" and (rule.natural or not heavy):
        inverse = "cholesky"
    static = Options(
        name,
        rule,
        options.hashable(given["axis_name"]),
        given["estimator"],
        inverse,
        given["absolute_damping"],
        given["max_factor_size"],
    )
    for option in ("norm_constraint", "absolute_damping"):
        if (
            not rule.natural
            and given[option] is not None
            and given[option] is not False
        ):
            raise ValueError(
                f'`{option}` needs `step_rule="natural"`: under "{name}" the learning '
                "rate alone fixes the size of the step."
            )
    if rule.natural and static.estimator == "empirical":
        raise ValueError(
            '`step_rule="natural"` cannot be combined with `estimator="empirical"`: '
            "that Fisher shrinks with the gradient, so its inverse takes ever longer "
            'steps. Use "sampled" with a marked loss, or `step_rule="rms"`.'
        )
    arguments = Arguments(
        given["loss_fn"],
        given["example_batch"],
        given["has_aux"],
        given["example_params"],
        needs_batch=spell(name) if rule.natural else None,
    )
    arguments.require_loss(
        f'`estimator="{static.estimator}"`', static.estimator != "auto"
    )
    arguments.require_loss('`inverse="ekfac"`', inverse == "ekfac")
    if name == "auto" and arguments.loss:
        hyper = hyper._replace(
            damping=lambda step: (
                default.DAMPING_MULTIPLE * options.at_step(damping, step)
            )
        )
    return Kfac(static), hyper, arguments


@dataclasses.dataclass(frozen=True)
class Kfac:
    """Plans each step, and hands it to the default rule or to a named one."""

    options: Options

    @property
    def name(self) -> str:
        return self.options.name

    @property
    def axis_name(self) -> Any:
        return self.options.axis_name

    @property
    def state_type(self) -> type[KfacState]:
        return DefaultState if self.name == "auto" else KfacState

    def init(self, hyper: Any, params: PyTree, call: Call | None) -> KfacState:
        plan = planning.make(self.options, params, call)
        plan.warn_of_fallbacks()
        return self.state_type.fresh(plan, params, hyper)

    def update(
        self,
        hyper: Hyperparameters,
        grads: PyTree,
        state: KfacState,
        weights: list[Array] | None,
        call: Call | None,
        source: Source,
    ) -> tuple[PyTree, KfacState]:
        moments = state.first_moment
        plan = planning.make(self.options, grads if call else moments, call)
        state.check_fits(self.state_type.shapes(plan, moments), grads)
        state = state.started(hyper)._replace(first_moment=plan.leaves(moments))
        statistics = (
            None if source == "empty" else Statistics(plan, call, source == "example")
        )
        rule: Any
        more: Any
        if self.name == "auto":
            rule = default.step
            more = plan.leaves(weights or optax.tree.zeros_like(grads))
        else:
            rule, more = named.step, effective.slopes(plan, call)

        def step(hyper: Any, state: Any, gradient: Any, more: Any, call: Any) -> Any:
            if not plan.stacks:
                return adam.step_alone(plan, hyper, state, gradient)
            arrays = state, gradient, more, call
            matrices = Matrices(
                plan, Devices.of(plan.options.axes, arrays, state.sharded)
            )
            return rule(
                Refresh(matrices, hyper, statistics, call), state, gradient, more
            )

        gradient = plan.leaves(grads)
        steps, state = _sharding.automatic(
            step, hyper, state, gradient, more, call, like=(gradient, state)
        )
        moments = plan.tree(state.first_moment, moments)
        return plan.tree(steps, grads), state._replace(first_moment=moments)


def _refuse_weight_decay(weight_decay: Any) -> None:
    """A decay that is an array, as under `inject_hyperparams`, may yet change."""
    if not isinstance(weight_decay, int | float) or weight_decay != 0:
        raise ValueError(
            "`params` is missing, and `weight_decay` needs it: call `tx.update(grads, "
            "state, params)`. Under `optax.inject_hyperparams` with no decay, you can "
            'instead name "weight_decay" in `static_args`.'
        )
