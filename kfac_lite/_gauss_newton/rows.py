"""A batch's Jacobian in the model's own precision, before it is scaled."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite import _blocks, _sharding, parallel
from kfac_lite._curvature import mapped
from kfac_lite._curvature.quadratic import Quadratic
from kfac_lite._gauss_newton import gram, jacobian
from kfac_lite._gauss_newton.jacobian import Structure
from kfac_lite._tracing.jaxprs import shape_of, unpack
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Leaves
from kfac_lite._transformation.trained import Trained
from kfac_lite.linalg._common import abs_square, nonzero

# Products that are taken side by side hold about this many of the model's numbers. A
# CPU has no launches to share, and is faster on what fits in its cache.
_NUMBERS_AT_ONCE, _CPU_NUMBERS = 2**26, 2**22


class Rows:
    """The layers' rows, and products with the model for what those leave out.

    Vectors of residuals are joined over the devices. The parameters make one vector of
    real numbers too, so that a step has no more kernels for a model of more leaves.

    Attributes:
        layered, plain: The shapes and types of the leaves that have layers' rows, and
            of the others that the residuals depend on.
        like: The same for all leaves, in the order of a vector of parameters.
        plain_rows: The Jacobian in the `plain` leaves, if it is small enough to hold.
        shared: An orthonormal basis of what sums over all examples do to the residuals.
    """

    def __init__(
        self,
        trained: Trained,
        model: Model,
        call: Call,
        quadratic: Quadratic,
        axes: Sequence[Hashable],
    ) -> None:
        self.axes, self.dtype, self._quadratic = axes, trained.dtype, quadratic
        blocks = _blocks.build(model.layers, call.params, None)
        self._structure = structure = Structure.of(model, blocks, call)
        self._devices, inputs = parallel.sum(1, axes), quadratic.inputs
        self.count = self._devices * structure.residuals
        self.residuals = self._joined(quadratic.residuals)

        self.parts = []
        for block, own in structure.places(inputs, quadratic.roots, axes).items():
            through = structure.layers[block].map
            pull = through and _sharding.replicated(
                mapped.pullback(block, through, inputs)
            )
            self.parts.append(gram.Part(block, self._gathered(own), {}, pull))
        layered = sorted({i for part in self.parts for i in part.block.leaves})
        self.like = {
            i: jax.ShapeDtypeStruct(trained.shapes[i], _blocks.wide_dtype(inputs[i]))
            for i in dict.fromkeys([*layered, *structure.plain, *trained.shapes])
        }
        self.layered = {i: self.like[i] for i in layered}
        self.plain = {i: self.like[i] for i in structure.plain}
        results = (x for eqn in unpack(model.jaxpr)[0].eqns for x in eqn.outvars)
        self._numbers = sum(math.prod(shape_of(x)) for x in results) + size(self.like)
        self.plain_rows, self.shared = self._plain_rows(), self._shared()

    def join(self, x: Mapping[int, Any]) -> Array:
        """Returns a vector of parameters, from an array or a number for each leaf."""
        x = _sharding.replicated(x)
        whole = {i: jnp.full(y.shape, x[i], y.dtype) for i, y in self.like.items()}
        # Fused into each of its readers, a long concatenation is slow to compile.
        return jax.lax.optimization_barrier(vector(whole, self.like))

    def spread(self, x: Mapping[int, Any]) -> Array:
        """Is like `join`, but gives a real number to both parts of a complex entry."""
        both = {i for i, y in self.like.items() if y.dtype.kind == "c"}
        return self.join({i: x[i] * (1 + 1j) if i in both else x[i] for i in x})

    def split(self, x: Array) -> Leaves:
        """Undoes `join`."""
        return leaves(x, self.like)

    def push(self, x: Leaves) -> Array:
        """Returns ``J x``. Leaves that `x` lacks are 0."""
        return self._joined(self._quadratic.push(x))

    def pull(self, r: Array) -> Leaves:
        """Returns ``Jᵀ r``."""
        like = self._quadratic.residuals
        parts = map(
            _sharding.reshard_like, jacobian.unflatten(self._own(r), like), like
        )
        return _sharding.replicated(self._quadratic.pull(list(parts)))

    def after(self, step: Array) -> tuple[Array, Array]:
        """Returns the loss after a step, and how far the residuals move."""
        loss, moved = self._quadratic.after(self.split(step))
        return loss, self._joined(moved)

    def column_squares(self) -> Leaves:
        """Returns about the diagonal of ``JᵀJ``, or zeros where it is not at hand."""
        found = {i: jnp.zeros(x.shape, self.dtype) for i, x in self.like.items()}
        shapes = {i: x.shape for i, x in self.like.items()}
        for part in self.parts:
            for i, x in part.column_squares(shapes).items():
                found[i] += x.astype(self.dtype)
        if self.plain_rows is not None:
            norms = jnp.linalg.norm(self.plain_rows, axis=0)
            found |= {i: abs_square(x) for i, x in leaves(norms, self.plain).items()}
        return found

    def for_each_unit(self, function: Callable[[Array], Array], count: int) -> Array:
        """Applies a function to each unit vector, and returns a row for each."""
        return self.map(
            lambda i: function(jax.nn.one_hot(i, count, dtype=self.dtype)),
            jnp.arange(count, dtype=jnp.int32),
        )

    def map(self, function: Callable[[Array], Array], xs: Array) -> Array:
        """Maps a function that runs the model, on as many at once as memory allows."""
        most = _CPU_NUMBERS if jax.default_backend() == "cpu" else _NUMBERS_AT_ONCE
        turns = -(-len(xs) * self._numbers // most)
        if turns == 1:
            return jax.vmap(function)(xs)
        # Equal turns spare compiling a shorter last one.
        each = -(-len(xs) // turns)
        padded = xs[np.arange(len(xs) + -len(xs) % each) % len(xs)]
        return jax.lax.map(function, padded, batch_size=each)[: len(xs)]

    def _plain_rows(self) -> Array | None:
        count = size(self.plain)
        if not count or (count > self.count and count * self.count > _NUMBERS_AT_ONCE):
            return None
        if count <= self.count:
            return self.for_each_unit(
                lambda x: self.push(leaves(x, self.plain)), count
            ).T
        return self.for_each_unit(
            lambda r: vector(self.pull(r), self.plain), self.count
        )

    def _shared(self) -> Array | None:
        structure, model = self._structure, self._quadratic
        count = sum(map(jacobian.real_size, structure.sums.values()))
        if not (count and self.parts):
            return None
        push = structure.moved_by_sums(model.inputs, model.roots, self.axes)
        columns = self.for_each_unit(
            lambda x: self._joined(push(self._own(x))), count * self._devices
        )
        if len(columns) == 1:
            return columns.T / nonzero(jnp.linalg.norm(columns))
        return jnp.linalg.qr(columns.T)[0]

    def _joined(self, residuals: list[Array]) -> Array:
        own = jacobian.flatten(_sharding.replicated(residuals))
        return self._gathered(own).astype(self.dtype)

    def _gathered(self, tree: Any) -> Any:
        """Joins the devices' residuals, along the first axis."""
        if not self.axes:
            return tree
        tree = _sharding.vary(tree, _sharding.checked(self.axes))
        return jax.lax.all_gather(tree, self.axes, tiled=True, to="invarying")

    def _own(self, x: Array) -> Array:
        """Undoes `_gathered`."""
        if not self.axes:
            return x
        return x.reshape(self._devices, -1)[jax.lax.axis_index(self.axes)]


def size(like: Mapping[int, Any]) -> int:
    return sum(map(jacobian.real_size, like.values()))


def vector(x: Leaves, like: Collection[int]) -> Array:
    """Joins these leaves into a vector of real numbers."""
    return jacobian.flatten([x[i] for i in like])


def leaves(x: Array, like: Mapping[int, Any]) -> Leaves:
    """Undoes `vector`."""
    return dict(zip(like, jacobian.unflatten(x, [*like.values()])))
