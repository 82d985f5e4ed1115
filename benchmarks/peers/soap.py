"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of the gradient's two factors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.peers import _matrices

_DECAY = 0.99
# A wider side, such as a vocabulary, is not rotated.
_WIDEST = 4096


class _State(NamedTuple):
    """`factors` and `bases` have an entry for each axis that is rotated."""

    first: Array
    second: Array
    factors: dict[int, Array]
    bases: dict[int, Array]


def scale_by_soap(
    as_matrices: Any, momentum: Any, period: Any, orthogonal: bool
) -> optax.GradientTransformation:
    """With `orthogonal`, the step is also orthogonalised and rescaled, as in Muon."""

    def init(stack: Array) -> _State:
        sides = {axis: n for axis in (1, 2) if (n := stack.shape[axis]) <= _WIDEST}
        bases = {
            axis: jnp.tile(jnp.eye(n, dtype=stack.dtype), (len(stack), 1, 1))
            for axis, n in sides.items()
        }
        zeros = jnp.zeros_like(stack)
        return _State(zeros, zeros.real, optax.tree.zeros_like(bases), bases)

    def update(g: Array, state: _State, count: Array) -> tuple[Array, _State]:
        factors = {
            axis: _DECAY * x + (1 - _DECAY) * (g @ _h(g) if axis == 1 else _h(g) @ g)
            for axis, x in state.factors.items()
        }
        # The first step finds the eigenvectors, and later ones refine them.
        work = jnp.where(count == 1, 1, 2 * (count % period == 0))
        bases, second = jax.lax.switch(
            work,
            [_unchanged, _eigenvectors, _refined],
            *(factors, state.bases, state.second),
        )
        first = momentum * state.first + (1 - momentum) * g
        second = _DECAY * second + (1 - _DECAY) * _matrices.squares(_rotate(g, bases))
        x = _rotate(first, bases) / (1 - momentum**count)
        x /= jnp.sqrt(second / (1 - _DECAY**count)) + 1e-8
        x = _rotate(x, {axis: _h(basis) for axis, basis in bases.items()})
        # As in the paper, the first gradient only sets the bases: it is diagonal there.
        started = count > 1
        return x * started, _State(first, second * started, factors, bases)

    def finish(x: Array, state: _State) -> tuple[Array, _State]:
        return _matrices.at_adams_size(x), state

    return _matrices.stacked(as_matrices, init, update, finish if orthogonal else None)


def _h(x: Array) -> Array:
    """Returns the conjugate transpose."""
    return x.mT.conj()


def _rotate(x: Array, bases: dict[int, Array]) -> Array:
    for axis, basis in bases.items():
        x = _h(basis) @ x if axis == 1 else x @ basis
    return x


def _unchanged(factors: Any, bases: Any, second: Array) -> tuple[Any, Array]:
    return bases, second


def _eigenvectors(factors: Any, bases: Any, second: Array) -> tuple[Any, Array]:
    def descending(x: Array) -> Array:
        return jnp.linalg.eigh(_normalised(x))[1][:, ::-1]

    return {axis: jax.lax.map(descending, x) for axis, x in factors.items()}, second


def _refined(factors: Any, bases: Any, second: Array) -> tuple[Any, Array]:
    """One step of subspace iteration, with the directions sorted by eigenvalue."""
    refined = {}
    for axis, basis in bases.items():
        x = jnp.matmul(_normalised(factors[axis]), basis, precision="highest")
        order = jnp.argsort(-jnp.sum(basis.conj() * x, 1).real, 1)
        second = jnp.take_along_axis(second, jnp.expand_dims(order, 3 - axis), axis)
        x, basis = (jnp.take_along_axis(y, order[:, None], 2) for y in (x, basis))
        x = _orthonormal(x)
        refined[axis] = jnp.where(jnp.isfinite(x).all((1, 2), keepdims=True), x, basis)
    return refined, second


def _normalised(factor: Array) -> Array:
    """Scales to a trace of 1, and lifts what rounding could not tell from zero."""
    trace = jnp.trace(factor, axis1=-2, axis2=-1)[..., None, None]
    return factor / (trace + 1e-30) + 1e-6 * jnp.eye(factor.shape[-1])


def _orthonormal(x: Array) -> Array:
    """Returns the Q of a QR decomposition, which a GPU is slow to compute in a batch.

    This is shifted Cholesky QR (Fukaya et al., 2020).
    """
    if jax.default_backend() == "cpu":
        return jax.lax.map(lambda one: jnp.linalg.qr(one)[0], x)
    return cholesky_qr(x)


def cholesky_qr(x: Array) -> Array:
    for shift in (1e-4, 1e-5, 0.0):
        x /= jnp.linalg.norm(x, axis=1, keepdims=True)
        gram = jnp.matmul(_h(x), x, precision="highest") + shift * jnp.eye(x.shape[-1])
        lower = jnp.linalg.cholesky(gram)
        x = jax.lax.linalg.triangular_solve(
            lower, x, lower=True, transpose_a=True, conjugate_a=True
        )
    return x
