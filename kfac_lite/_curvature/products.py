"""Exact products with the Hessian and the Gauss-Newton matrix.

They use reverse mode alone, so they pass through `jax.custom_vjp`. For a complex
parameter they follow Optax, whose gradient is the conjugate of what `jax.grad` returns.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._curvature import likelihood
from kfac_lite._likelihoods import GAUSSIAN
from kfac_lite._tracing import interpreter, parameters
from kfac_lite._tracing import model as tracing
from kfac_lite._tracing.eager import compiled_when_eager
from kfac_lite._tracing.loss import Call, Loss, LossFn
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Packed

Leaves = dict[int, Array]


def hessian_vector_product(
    loss_fn: LossFn, params: Any, batch: Any, v: Any, *, has_aux: bool = False
) -> Any:
    r"""Returns $\nabla^2 L \, v$, shaped like `params`.

    Examples:
        >>> def loss_fn(w, batch):
        ...     return jnp.sum(batch * w**2)
        >>> hessian_vector_product(loss_fn, jnp.ones(2), jnp.arange(2.0), jnp.ones(2))
        Array([0., 2.], dtype=float32)
    """
    return _hessian_product(
        (), Call(Loss(loss_fn, has_aux), params, Packed.of(batch)), v
    )


def ggn_vector_product(
    loss_fn: LossFn, params: Any, batch: Any, v: Any, *, has_aux: bool = False
) -> Any:
    r"""Returns $J^T H J v$, shaped like `params`.

    $J$ is the Jacobian of the predictions given to `kfac_lite.losses`, and
    $H$ the Hessian of those terms in the predictions, as `loss_fn` weighs them.
    Unmarked terms add nothing.

    Examples:
        >>> from kfac_lite import losses
        >>> def loss_fn(w, batch):
        ...     return losses.l2_loss(batch * w**2).sum()
        >>> ggn_vector_product(loss_fn, jnp.ones(2), jnp.arange(2.0), jnp.ones(2))
        Array([0., 4.], dtype=float32)
    """
    return _ggn_product((), Call(Loss(loss_fn, has_aux), params, Packed.of(batch)), v)


@compiled_when_eager
def _hessian_product(_: Any, call: Call, v: Any) -> Any:
    loss, params, batch = call.loss, call.params, call.batch
    parameters.shapes(params)
    gradient, pull = jax.vjp(lambda p: jax.grad(loss)(p, batch.unpack()), params)
    leaves, treedef = jax.tree.flatten(gradient)
    (product,) = pull(jax.tree.unflatten(treedef, _cast(v, params, leaves)))
    return jax.tree.map(jnp.conj, product)


@compiled_when_eager
def _ggn_product(_: Any, call: Call, v: Any) -> Any:
    loss, params, batch = call.loss, call.params, call.batch
    model = tracing.trace(loss, params, batch)
    if not model.priors:
        model.require_marks("`ggn_vector_product`")
    leaves, treedef = jax.tree.flatten(params)
    linear = Linearisation.of(model, [*leaves, *batch.arrays], range(len(leaves)))
    whitened = linear.push(dict(enumerate(_cast(v, params, leaves))))
    return jax.tree.unflatten(treedef, linear.pull(whitened).values())


def _cast(v: Any, params: Any, leaves: Sequence[Array]) -> list[Array]:
    shapes = [jnp.shape(leaf) for leaf in leaves]
    found = parameters.leaves_like(v, parameters.names(params), shapes, "v")
    return [x.astype(jnp.result_type(leaf)) for x, leaf in zip(found, leaves)]


@dataclasses.dataclass(frozen=True)
class Linearisation:
    """A loss near its parameters, with the Gauss-Newton matrix as ``RᵀR``.

    Attributes:
        loss: Its value on this device.
        gradient: Returns this device's part of the gradient of all devices' loss.
        push: Maps ``v`` to ``R v``.
        pull: Applies ``Rᵀ``.
        roots: As in `likelihood.root_weights`.
        residuals: For a sum of squares, the r whose ``Rᵀ r`` is the gradient. It is
            only a guess for other Gaussian marks, and zero for the rest.
    """

    loss: Array
    gradient: Callable[[], Leaves]
    push: Callable[[Mapping[int, Array]], list[Array]]
    pull: Callable[[list[Array]], Leaves]
    roots: list[Array]
    residuals: list[Array]

    @classmethod
    def of(
        cls,
        model: Model,
        inputs: Sequence[Array],
        owned: Sequence[int],
        axes: Sequence[Hashable] = (),
    ) -> "Linearisation":
        marks = (*model.marks, *model.priors)
        roots = likelihood.root_weights(model, marks, inputs, axes)

        def forward(own: Leaves) -> tuple[Array, list[Array]]:
            probes = dict(zip(marks, likelihood.blank_probes(marks, axes)))
            values = [own.get(i, x) for i, x in enumerate(inputs)]
            return interpreter.run(model, values, {}, probes)

        outputs, backward = jax.vjp(forward, {i: inputs[i] for i in owned})
        zeros = jax.tree.map(jnp.zeros_like, outputs)
        _, tangents_of = jax.vjp(backward, zeros)
        loss, predictions = outputs
        terms = list(zip(marks, roots, map(likelihood.widen, predictions)))

        def push(v: Mapping[int, Array]) -> list[Array]:
            ((_, tangents),) = tangents_of((dict(v),))
            return [
                likelihood.weigh(root, mark.likelihood.root_transpose(z, tangent))
                for (mark, root, z), tangent in zip(terms, tangents)
            ]

        def pull(whitened: list[Array]) -> Leaves:
            cotangents = [
                likelihood.weigh(root, mark.likelihood.root(z, u)).astype(mark.dtype)
                for (mark, root, z), u in zip(terms, whitened)
            ]
            return jax.tree.map(jnp.conj, backward((zeros[0], cotangents))[0])

        def gradient() -> Leaves:
            (found,) = backward((likelihood.share(loss, axes), zeros[1]))
            return jax.tree.map(jnp.conj, found)

        residuals = [
            likelihood.weigh(
                root, z if mark.likelihood is GAUSSIAN else jnp.zeros_like(z)
            )
            for mark, root, z in terms
        ]
        return cls(loss, gradient, push, pull, roots, residuals)
