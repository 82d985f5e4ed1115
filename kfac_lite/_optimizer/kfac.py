"""`kfac` and `scale_by_kfac`."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_lite._optimizer import options, update
from kfac_lite._optimizer.inputs import Inputs
from kfac_lite._optimizer.options import Numbers, Options
from kfac_lite._optimizer.rules import RULES, auto
from kfac_lite._optimizer.shell import Optimizer
from kfac_lite._optimizer.state.fields import KfacState
from kfac_lite._tracing.loss import LossFn
from kfac_lite.linalg._common import choose, usual_promotion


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
    its outputs. With each factor normalised and damped, the layer moves against

    $$A^{-1/2} \operatorname{polar}(A^{-1/2} M G^{-1/2}) \, G^{-1/2},$$

    rescaled to a root mean square of about 0.2 times the learning rate, or less.
    docs/mathematics.md has the whole step. A non-finite gradient gives a zero update,
    and is counted in `diagnostics`.

    Args:
        learning_rate: A number or a schedule. Start from 4 times Adam's.
        loss_fn: ``loss_fn(params, batch)``, returning a scalar. With it, `update`
            needs ``params``. Without it, factors are made from the gradients alone
            (`tnt` blocks), which is not K-FAC.
        example_batch: A batch of your data, on which the factors are measured. It is
            copied, and compiled into the step. If `update` is always given a
            ``batch=`` to measure instead, shapes are enough.
        damping: What is added to each factor's eigenvalues, relative to their mean.
            With a `loss_fn`, the default rule multiplies it by 10. May be a schedule.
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
            step, and "orthogonal" does so half way, as above. "natural" is the textbook
            step, not rescaled. "auto" is "orthogonal" for hidden layers and "rms" for
            output layers, and fits the factors into a memory budget. Only "auto" may
            change between releases.
        norm_constraint: For "natural": the largest squared Fisher norm of a step,
            before the learning rate multiplies it. May be a schedule.
        absolute_damping: For "natural": whether `damping` is added to the curvature
            as it is, which is what kfac-jax means by it.
        ema_decay: What the factors' moving averages keep at each gathering.
        statistics_period: The steps between gatherings of statistics.
        inverse_period: The steps between inversions. Both periods start at 1 and
            lengthen to these values.
        max_factor_size: Wider factors are kept diagonal. None means 4096, or under
            the default step rule, diagonal blocks that fit the memory budget.
        has_aux: Whether `loss_fn` returns ``(loss, aux)``.
        axis_name: The data-parallel axis of `pmap` or `shard_map`, or a tuple of them.
            Gradients must already be averaged over it.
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
    direction = scale_by_kfac(
        loss_fn,
        example_batch,
        damping=damping,
        momentum=momentum,
        estimator=estimator,
        inverse=inverse,
        step_rule=step_rule,
        norm_constraint=norm_constraint,
        absolute_damping=absolute_damping,
        ema_decay=ema_decay,
        statistics_period=statistics_period,
        inverse_period=inverse_period,
        max_factor_size=max_factor_size,
        has_aux=has_aux,
        axis_name=axis_name,
        example_params=example_params,
        seed=seed,
    )
    chain = optax.chain(
        direction,
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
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
    choose("step_rule", step_rule, tuple(RULES))
    axes = options.axes_of(axis_name)
    static = Options(
        step_rule, axes, estimator, inverse, absolute_damping, max_factor_size
    )
    numbers = Numbers(
        damping,
        ema_decay,
        statistics_period,
        inverse_period,
        seed,
        momentum,
        norm_constraint,
    ).checked()
    options.FRACTION.check(True, momentum=momentum)
    given = {
        "norm_constraint": norm_constraint is not None,
        "absolute_damping": absolute_damping,
    }
    for option in (x for x in given if given[x] and step_rule != "natural"):
        raise ValueError(
            f'`{option}` needs `step_rule="natural"`: under "{step_rule}" the learning '
            "rate alone fixes the size of the step."
        )
    inputs = Inputs(static, loss_fn, example_batch, has_aux, example_params)
    if static.default and loss_fn is not None:
        numbers = numbers._replace(
            damping=lambda step: auto.HEAVY_DAMPING * options.at_step(damping, step)
        )
    return Optimizer(
        static.resolved(damping), numbers, inputs, KfacState, update.take
    ).transformation()


def _refuse_weight_decay(weight_decay: Any) -> None:
    """A decay that is an array, as under `inject_hyperparams`, may yet change."""
    if not isinstance(weight_decay, int | float) or weight_decay != 0:
        raise ValueError(
            "`params` is missing, and `weight_decay` needs it: call `tx.update(grads, "
            "state, params)`. Under `optax.inject_hyperparams` with no decay, you can "
            'instead name "weight_decay" in `static_args`.'
        )
