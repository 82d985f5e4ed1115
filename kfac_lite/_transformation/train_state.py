"""Linen's `TrainState`, able to pass a batch on."""

import functools
from typing import Any, Self

import optax
from flax.training import train_state


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, whose `apply_gradients` takes the batch.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from kfac_lite import kfac
        >>> def loss_fn(params, x):
        ...     return jnp.mean((x @ params["w"]) ** 2)
        >>> params, x = {"w": jnp.ones((2, 2))}, jnp.eye(2)
        >>> tx = kfac(1e-2, loss_fn, x)
        >>> state = TrainState.create(apply_fn=None, params=params, tx=tx)
        >>> state = state.apply_gradients(grads=jax.grad(loss_fn)(params, x), batch=x)
        >>> int(state.step)
        1
    """

    def apply_gradients(
        self, *, grads: Any, batch: Any = None, full_params: Any = None, **kwargs: Any
    ) -> Self:
        """Takes a step.

        Args:
            grads: Shaped like `params`.
            batch: Passed to the optimizer's `update`.
            full_params: Likewise. By default `params`, which suits `optax.masked`.
            **kwargs: Fields to replace.
        """
        tx, extra = self.tx, {}
        if isinstance(tx, optax.GradientTransformation):
            tx = optax.with_extra_args_support(tx)
        if batch is not None or full_params is not None:
            whole = self.params if full_params is None else full_params
            extra = {"batch": batch, "full_params": whole}
        bound = optax.GradientTransformation(
            tx.init, functools.partial(tx.update, **extra)
        )
        return train_state.TrainState.apply_gradients(
            self.replace(tx=bound), grads=grads, **{"tx": self.tx, **kwargs}
        )
