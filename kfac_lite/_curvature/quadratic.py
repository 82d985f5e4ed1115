"""The exact quadratic model of a batch's loss."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding, parallel
from kfac_lite._curvature import likelihood
from kfac_lite._curvature.products import Linearisation
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Leaves
from kfac_lite.linalg._common import nonzero


class Quadratic:
    """The model ``gᵀδ + ½ δᵀ(F + λI)δ``, where ``F = JᵀJ`` is the Gauss-Newton matrix.

    Attributes:
        loss: That of all devices, before the step.
        inputs: The parameters' leaves, and then the batch's arrays.
        roots, residuals: As in `Linearisation`.
    """

    def __init__(
        self, model: Model, call: Call, owned: Iterable[int], axes: Sequence[Hashable]
    ) -> None:
        self._model, self._axes = model, axes
        self._checked = _sharding.checked(self._axes)
        params = _sharding.vary(call.params, self._checked)
        self.inputs = [*map(jnp.asarray, jax.tree.leaves(params)), *call.batch.arrays]
        self._owned = list(owned)
        self._linear = Linearisation.of(model, self.inputs, self._owned, self._axes)
        self.loss = parallel.mean(self._linear.loss, self._axes)
        self.roots, self.residuals = self._linear.roots, self._linear.residuals

    def gradient(self, like: Leaves) -> Leaves:
        """Returns the gradient of the batch's own loss."""
        return jax.tree.map(
            _sharding.reshard_like, self._summed(self._linear.gradient()), like
        )

    def push(self, direction: Leaves) -> list[Array]:
        """Returns this device's part of ``J direction``. Leaves that it lacks are 0."""
        tangent = {i: jnp.zeros_like(self.inputs[i]) for i in self._owned}
        for i, x in direction.items():
            tangent[i] = _sharding.reshard_like(x.astype(tangent[i].dtype), tangent[i])
        return self._linear.push(_sharding.vary(tangent, self._checked))

    def pull(self, residuals: list[Array]) -> Leaves:
        """Applies ``Jᵀ``, summing over the devices."""
        return self._summed(self._linear.pull(residuals))

    def solve(
        self,
        gradient: Leaves,
        damping: Array,
        precondition: Callable[[Leaves], Leaves],
        iterations: Any,
    ) -> Leaves:
        """Approaches a multiple of ``(F + λI)⁻¹ gradient`` by conjugate gradients."""

        def iterate(_: Array, carry: tuple) -> tuple:
            x, residual, direction, before = carry
            preconditioned = precondition(residual)
            size = dot(residual, preconditioned)
            direction = optax.tree.add_scale(
                preconditioned, size / nonzero(before), direction
            )
            image = self.pull(self.push(direction))
            image = jax.tree.map(_sharding.reshard_like, image, gradient)
            image = optax.tree.add_scale(image, damping, direction)
            length = size / nonzero(dot(direction, image))
            # Once the residual is only rounding, the next step can be anything.
            length = jnp.where(jnp.isfinite(length) & (length > 0), length, 0)
            return (
                optax.tree.add_scale(x, length, direction),
                optax.tree.add_scale(residual, -length, image),
                direction,
                size,
            )

        residual = unit(gradient)
        zeros = jax.tree.map(jnp.zeros_like, residual)
        start = zeros, residual, zeros, dot(residual, zeros)
        return jax.lax.fori_loop(0, iterations, iterate, start)[0]

    def minimise(
        self, gradient: Leaves, damping: Array, plane: Sequence[Leaves]
    ) -> tuple[Leaves, Array]:
        """Returns the best step in two directions' plane, and its predicted change."""
        u, v = map(unit, plane)

        def products(x: Any, y: Any) -> Array:
            return jnp.stack([dot(x, x), dot(x, y), dot(y, y)]).astype(damping.dtype)

        s, t = dot(gradient, u), dot(gradient, v)
        curvatures = parallel.sum(products(self.push(u), self.push(v)), self._axes)
        a, b, c = curvatures + damping * products(u, v)
        # Make v conjugate to u, and drop it if little is left of it.
        overlap = b / nonzero(a)
        left = c - overlap * b
        beta = jnp.where(left > 1e-4 * c, (overlap * s - t) / nonzero(left), 0)
        alpha = -s / nonzero(a) - beta * overlap
        step = {i: (alpha * u[i] + beta * v[i]).astype(u[i].dtype) for i in u}
        return step, (alpha * s + beta * t) / 2

    def after(self, step: Leaves) -> tuple[Array, list[Array]]:
        """Returns the loss after a step, and how far this device's residuals move."""
        inputs = [
            _sharding.reshard_like((x + step[i]).astype(x.dtype), x) if i in step else x
            for i, x in enumerate(self.inputs)
        ]
        loss, moved = self._linear.after(inputs)
        return parallel.mean(loss, self._axes), moved

    def _summed(self, parts: Leaves) -> Leaves:
        return parallel.sum(jax.tree.map(likelihood.widen, parts), self._axes)


def dot(x: Any, y: Any) -> Array:
    """Unlike `optax.tree.vdot`, this does not flatten arrays, which may be sharded."""
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(y))
    return jnp.asarray(sum(jnp.sum(a.conj() * b).real for a, b in pairs))


def unit(direction: Any) -> Any:
    """Scales the largest entry to 1, so that products stay in range."""
    scale = nonzero(optax.tree.max(jax.tree.map(jnp.abs, direction)))
    return jax.tree.map(lambda x: x / scale.astype(x.dtype), direction)
