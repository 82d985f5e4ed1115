"""Exact products with the Hessian and the Gauss-Newton matrix.

They use reverse mode alone, so they pass through `jax.custom_vjp`. For a complex
parameter they follow Optax, whose gradient is the conjugate of what `jax.grad` returns.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from kfac_lite._curvature import likelihood
from kfac_lite._likelihoods import GAUSSIAN
from kfac_lite._tracing import interpreter, jaxprs, parameters
from kfac_lite._tracing import model as tracing
from kfac_lite._tracing.eager import compiled_when_eager
from kfac_lite._tracing.loss import Call, Loss, LossFn
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Leaves, Packed

_ROWS_AT_ONCE = 128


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
        after: Maps other inputs to the loss there, and to the change in the
            predictions, weighed as `push` weighs it.
        roots: As in `likelihood.root_weights`.
        residuals: For a sum of squares, the r whose ``Rᵀ r`` is the gradient. It is
            only a guess for other Gaussian marks, and zero for the rest.
    """

    loss: Array
    gradient: Callable[[], Leaves]
    push: Callable[[Mapping[int, Array]], list[Array]]
    pull: Callable[[list[Array]], Leaves]
    after: Callable[[Sequence[Array]], tuple[Array, list[Array]]]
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

        def run(values: Sequence[Array]) -> tuple[Array, list[Array]]:
            probes = dict(zip(marks, likelihood.blank_probes(marks, axes)))
            return interpreter.run(model, values, {}, probes)

        def forward(own: Leaves) -> tuple[Array, list[Array]]:
            return run([own.get(i, x) for i, x in enumerate(inputs)])

        outputs, backward = jax.vjp(forward, {i: inputs[i] for i in owned})
        zeros = jax.tree.map(jnp.zeros_like, outputs)
        loss, predictions = outputs
        terms = list(zip(marks, roots, map(likelihood.widen, predictions)))

        def whiten(tangents: Iterable[Array]) -> list[Array]:
            return [
                likelihood.weigh(root, mark.likelihood.root_transpose(z, tangent))
                for (mark, root, z), tangent in zip(terms, tangents)
            ]

        transposed = _transposed(backward, zeros)

        def push(v: Mapping[int, Array]) -> list[Array]:
            return whiten(transposed(dict(v)))

        def after(values: Sequence[Array]) -> tuple[Array, list[Array]]:
            loss, moved = run(values)
            return loss, whiten(map(jnp.subtract, moved, predictions))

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
        return cls(loss, gradient, push, pull, after, roots, residuals)


def _transposed(backward: Any, zeros: Any) -> Callable[[Leaves], list[Array]]:
    """Returns the map from a change in the parameters to that in the predictions."""
    traced = jaxprs.unpack(jax.make_jaxpr(backward)(zeros))[0]
    every = (x for eqn in traced.eqns for x in (eqn, *jaxprs.nested(eqn)))
    if not any(x.primitive.name == "while" for x in every):
        _, transposed = jax.vjp(backward, zeros)
        return lambda v: transposed((v,))[0][1]

    # JAX cannot transpose a loop of unknown length, such as an ODE solver's adjoint. So
    # each prediction takes a backward pass of its own.
    flat, unravel = ravel_pytree(zeros[1])

    def by_rows(v: Leaves) -> list[Array]:
        def one(i: Array) -> Array:
            chosen = unravel(jax.nn.one_hot(i, flat.size, dtype=flat.dtype))
            (row,) = backward((zeros[0], chosen))
            total = sum(jnp.sum(row[k] * x).real for k, x in v.items())
            return jnp.asarray(total, flat.dtype)

        return unravel(
            jax.lax.map(one, jnp.arange(flat.size), batch_size=_ROWS_AT_ONCE)
        )

    return by_rows
