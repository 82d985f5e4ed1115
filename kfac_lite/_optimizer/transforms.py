"""`kfac` and `scale_by_kfac`."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_lite._optimizer import migration, options, pytrees, step
from kfac_lite._optimizer.arguments import Arguments
from kfac_lite._optimizer.state import KfacState, counter, saturating_add
from kfac_lite._tracing import parameters
from kfac_lite._tracing.loss import LossFn
from kfac_lite.linalg._common import usual_promotion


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

    A layer with momentum $M$ and factors $A$ and $G$, whose mean
    eigenvalues are $\bar a$ and $\bar g$, moves against

    $$(A + \lambda \bar a I)^{-1} \, M \, (G + \lambda \bar g I)^{-1},$$

    rescaled to a root mean square of 0.2 times the learning rate, or less: see
    `step_rule`. A non-finite gradient gives a zero update, and is counted in
    `diagnostics`.

    Args:
        learning_rate: A number or a schedule. Start from 4 times Adam's.
        loss_fn: ``loss_fn(params, batch)``, returning a scalar. With it, `update`
            needs ``params`` and ``batch=``. Without it, factors are made from the
            gradients alone (`tnt` blocks), which is not K-FAC.
        example_batch: Stands in for a batch at `init`. Shapes are enough.
        damping: $\lambda$, relative to a mean eigenvalue. May be a schedule.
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
        step_rule: "rms" is the rule above. "polar" orthogonalises that step, and
            "orthogonal" does so half way, where the momentum is white. "natural" is
            the textbook step, not rescaled. "auto" is "orthogonal" for hidden layers,
            and "rms" for output layers and for plain networks with many outputs. It
            scales the damping to suit each, and fits the factors into a memory budget.
            Only "auto" may change between releases.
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
            `optax.partition`, all the parameters or their shapes. `update` then needs
            the same as ``full_params=``.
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
        >>> updates, state = tx.update(grads, tx.init(w), w, batch=batch)
        >>> print(f"{jnp.sqrt(jnp.mean(updates**2)):.3f}")
        0.100
    """
    given = dict(locals())
    chain = optax.chain(_scale_by_kfac(given), *after_direction(given))

    @usual_promotion
    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        if params is None and loss_fn is None:
            updates = _without_params(updates, weight_decay)
            params = jax.tree.map(jnp.zeros_like, updates)
        steps, new = chain.update(updates, state, params, **extra_args)
        moved = new[0].skipped_steps == state[0].skipped_steps
        return jax.tree.map(
            lambda x, like: jnp.where(moved, x, 0).astype(jnp.result_type(like)),
            steps,
            updates,
        ), new

    return optax.GradientTransformationExtraArgs(chain.init, update)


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
    return _scale_by_kfac(dict(locals()))


def after_direction(given: Mapping[str, Any]) -> list[optax.GradientTransformation]:
    """Returns what `kfac` chains after `scale_by_kfac`."""
    return [
        optax.add_decayed_weights(given["weight_decay"], given["mask"]),
        optax.scale_by_learning_rate(given["learning_rate"]),
    ]


def _scale_by_kfac(given: Mapping[str, Any]) -> optax.GradientTransformationExtraArgs:
    static, numbers = options.parse(given)
    arguments = Arguments(static, given["example_batch"], given["example_params"])
    sizes = pytrees.Sizes()

    @usual_promotion
    def init(params: optax.Params) -> KfacState:
        if pytrees.is_placeholder(params):
            return sizes.probe(KfacState, params)
        plan = arguments.plan(params)
        plan.warn_of_fallbacks()
        return sizes.note(step.init(plan, params, numbers.at(counter())))

    @usual_promotion
    def update(
        updates: optax.Updates,
        state: Any,
        params: Any = None,
        *,
        batch: Any = None,
        full_params: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, KfacState]:
        migration.check(state, static.step_rule)
        if not parameters.shapes(updates):
            return updates, state
        now = numbers.at(saturating_add(state.step, state.skipped_steps))
        for_model, whole, packed = arguments.at_update(
            updates, params, batch, full_params
        )
        empty = arguments.is_empty(batch)
        packed = arguments.blank_batch() if empty else packed
        given = updates, state, whole, packed
        return step.update(for_model, not empty, now, *given)

    return optax.GradientTransformationExtraArgs(init, update)


def _without_params(grads: optax.Updates, weight_decay: Any) -> optax.Updates:
    """Refuses weight decay, or if it is traced, has any step that needs it skipped."""
    if isinstance(weight_decay, jax.core.Tracer):  # As under `inject_hyperparams`.
        return jax.tree.map(lambda x: jnp.where(weight_decay == 0, x, jnp.inf), grads)
    if callable(weight_decay) or weight_decay != 0:
        raise ValueError(
            "`params` is missing, and `weight_decay` needs it: call "
            "`tx.update(grads, state, params)`."
        )
    return grads
