"""Finds the curvature of the terms of a loss that `kfac_lite.losses` has not marked.

Priors, penalties and boundary conditions are often written in plain `jnp`, or taken
from Optax. They are found by walking back from the loss, through sums and the like:

- A square of a parameter's own entries adds to the diagonal.
- Any other square is marked, as if it were `losses.squared_error`.
- What is left has its Hessian taken, if the parameters are few.

The marks of `losses.custom` are also told to reweight, for the sake of robust losses.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from kfac_lite import linalg
from kfac_lite._custom_likelihood import REWEIGHTS
from kfac_lite._gauss_newton import jacobian
from kfac_lite._likelihoods import GAUSSIAN
from kfac_lite._tracing import jaxprs
from kfac_lite._tracing.graph import mark_of
from kfac_lite._tracing.loss import Call, Loss
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Leaves, Packed
from kfac_lite.linalg._common import matmul, nonzero

MOST_FOR_A_HESSIAN = 256
_MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy pvary reshape reshard
    slice squeeze stack transpose unstack""".split()  # noqa: SIM905
)
# These are linear in each of their pieces, and so have no curvature of their own.
_FLAT = _MOVES | {"abs", "add", "max", "min", "neg", "reduce_sum", "select_n", "sub"}
_FLAT |= {"psum", "psum_invariant", "real"}
# A square inside one of these is weighted by its slope, as in reweighted least squares.
_CONCAVE = frozenset(("log", "log1p", "sqrt"))


@dataclasses.dataclass(eq=False)
class _Value:
    """A value in the loss, with all the calls of jitted functions opened.

    Attributes:
        varies: Whether it has a gradient.
        separable: Whether each of its entries depends on one entry of one parameter.
        is_mark: Whether it is one of the zeros that marks add.
        is_marked: Whether it is a term to which such a zero has been added.
    """

    eqn: JaxprEqn | None = None
    operands: Sequence["_Value"] = ()
    constant: Any = None
    varies: bool = False
    separable: bool = False
    is_mark: bool = False
    is_marked: bool = False

    @property
    def name(self) -> str:
        return jaxprs.kind(self.eqn) if self.eqn else ""


class Terms:
    """The unmarked terms of one traced loss."""

    def __init__(self, model: Model, owned: Collection[int]) -> None:
        self._owned = owned
        count = len(jaxprs.unpack(model.jaxpr)[0].invars)
        self._inputs = [_Value(varies=i in owned, separable=True) for i in range(count)]
        self._program: list[Sequence[_Value]] = []
        self._reweights = False
        (self._loss,) = self._open(model.jaxpr, self._inputs)
        # Each square with the value that it squares, and whether any term is neither.
        self._squares: dict[_Value, _Value] = {}
        self._has_others = False
        todo, seen = [self._loss], set()
        while todo:
            value = todo.pop()
            if value.varies and value.eqn and not value.is_marked and value not in seen:
                seen.add(value)
                todo += self._look_into(value)

    def marked(self, call: Call) -> Call | None:
        """Returns the call with marks for these terms, or None if they need none."""
        leaves = jax.tree.leaves(call.params)
        few = (
            sum(jacobian.real_size(leaves[i]) for i in self._owned)
            <= MOST_FOR_A_HESSIAN
        )
        squares = {x: root for x, root in self._squares.items() if not root.separable}
        if not (squares or self._reweights or (few and self._has_others)):
            return None

        def with_mark(value: _Value, x: Array, known: Any) -> Array:
            if value not in squares:
                return x
            return _added(x, 2 * GAUSSIAN.mark(jnp.asarray(known[squares[value]])))

        def loss(params: Any, batch: Any) -> Array:
            inputs = [*jax.tree.leaves(params), *Packed.of(batch).arrays]
            found = self._run(inputs, with_mark)[self._loss]
            if few and self._has_others:
                found = _added(found, self._mark_of_the_rest(inputs))
            return found

        return dataclasses.replace(call, loss=Loss(loss, False))

    def diagonal(self, inputs: Sequence[Any]) -> Leaves:
        """Returns the curvature of the squares of single entries, if there are any."""
        squares = {x: root for x, root in self._squares.items() if root.separable}
        if not squares:
            return {}

        def loss(own: Leaves) -> Array:
            moved = self._run([own.get(i, x) for i, x in enumerate(inputs)])

            def with_change(value: _Value, x: Array, known: Any) -> Array:
                if value not in squares:
                    return x
                return _added(x, (moved[squares[value]] - known[squares[value]]) ** 2)

            return self._run(inputs, with_change)[self._loss]

        own = {i: inputs[i] for i in self._owned}
        slopes, product = jax.vjp(jax.grad(loss), own)
        (found,) = product(jax.tree.map(jnp.ones_like, slopes))
        return {i: jnp.maximum(jnp.nan_to_num(x.real), 0) for i, x in found.items()}

    def _mark_of_the_rest(self, inputs: Sequence[Any]) -> Array:
        """Marks ``R θ``, where ``RᵀR`` is the positive part of the others' Hessian."""
        own = [inputs[i] for i in self._owned]
        fixed, flat = jax.lax.stop_gradient(list(inputs)), jacobian.flatten(own)

        def held(value: _Value, x: Array, _: Any) -> Array:
            counted = value.is_marked or value in self._squares
            return jax.lax.stop_gradient(x) if counted else x

        def rest(vector: Array) -> Array:
            leaves = dict(zip(self._owned, jacobian.unflatten(vector, own)))
            values = [leaves.get(i, x) for i, x in enumerate(fixed)]
            return self._run(values, held, marks=False)[self._loss]

        hessian = jax.jacrev(jax.grad(rest))(jax.lax.stop_gradient(flat))
        hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
        units = nonzero(jnp.sqrt(jnp.abs(hessian.diagonal())))
        values, vectors = linalg.eigh(hessian / units / units[:, None])
        root = jnp.sqrt(values)[:, None] * vectors.T * units
        # The value of this mark is 0, since it stands for no residual of the loss.
        change = flat - jax.lax.stop_gradient(flat)
        return GAUSSIAN.mark(matmul(jax.lax.stop_gradient(root), change))

    def _look_into(self, value: _Value) -> Sequence[_Value]:
        """Sorts a term, and returns those that it is made of."""
        varying = [x for x in value.operands if x.varies]
        if root := _squared(value):
            if root.name == "sqrt":  # This is the square of a norm.
                return root.operands
            self._squares[value] = root
            return ()
        scaled = value.name in ("mul", "dot_general") and len(varying) == 1
        scaled |= value.name == "div" and not value.operands[1].varies
        if scaled or value.name in _FLAT:
            return varying
        self._has_others = True
        return varying if value.name in _CONCAVE else ()

    def _open(self, closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr, consts = jaxprs.unpack(closed)
        env = {var: _Value(constant=x) for var, x in zip(jaxpr.constvars, consts)}
        env.update(zip(jaxpr.invars, inputs))

        def read(var: Any) -> _Value:
            return _Value(constant=var.val) if isinstance(var, Literal) else env[var]

        for eqn in jaxpr.eqns:
            operands = [*map(read, eqn.invars)]
            if eqn.params.get("name") == REWEIGHTS:
                outputs, self._reweights = [_Value(constant=np.True_)], True
            elif jaxprs.kind(eqn) == "jit" and not mark_of(eqn):
                outputs = self._open(jaxprs.called(eqn), operands)
            else:
                outputs = [_result(eqn, operands, var) for var in eqn.outvars]
                self._program += [outputs] if outputs else []
            env.update(zip(eqn.outvars, outputs))
        return [*map(read, jaxpr.outvars)]

    def _run(
        self,
        inputs: Sequence[Any],
        change: Callable[[_Value, Array, Any], Array] = lambda value, x, known: x,
        marks: bool = True,
    ) -> dict[_Value, Any]:
        """Returns every value. `change` sees each, with those known so far."""
        known = dict(zip(self._inputs, inputs))
        for outputs in self._program:
            eqn, operands = outputs[0].eqn, outputs[0].operands
            assert eqn is not None
            with eqn.ctx.manager:
                found = jaxprs.bind(eqn, [known.get(x, x.constant) for x in operands])
            for value, x in zip(outputs, found):
                blank = value.is_mark and not marks
                known[value] = jnp.zeros_like(x) if blank else change(value, x, known)
        return known


def _result(eqn: JaxprEqn, operands: Sequence[_Value], var: Any) -> _Value:
    name, varying = jaxprs.kind(eqn), [x for x in operands if x.varies]
    if mark_of(eqn) or (any(x.is_mark for x in operands) and not varying):
        return _Value(eqn, operands, is_mark=True)
    one_each = name in _MOVES or (name in jaxprs.ENTRYWISE and len(varying) == 1)
    return _Value(
        eqn,
        operands,
        varies=bool(varying) and jaxprs.is_float(var) and name != "stop_gradient",
        separable=one_each and all(x.separable for x in varying),
        is_marked=any(x.is_mark for x in operands)
        or any(map(mark_of, jaxprs.nested(eqn))),
    )


def _squared(value: _Value) -> _Value | None:
    """Returns the real value whose square, or sum of squares, this is."""
    assert value.eqn is not None
    name, (first, *others) = value.name, value.operands
    if jaxprs.is_complex(value.eqn.outvars[0]):
        return None
    if name == "pow":
        return (
            first
            if jnp.ndim(others[0].constant) == 0
            and isinstance(
                exponent := others[0].constant, int | float | jnp.ndarray | jnp.number
            )
            and not isinstance(exponent, jax.core.Tracer)
            and exponent == 2
            else None
        )
    whole = name == "dot_general" and not jaxprs.shape_of(value.eqn.outvars[0])
    if name == "mul" or whole:
        return first if _same(first, others[0]) else None
    return first if name == "square" or value.eqn.params.get("y") == 2 else None


def _same(a: _Value, b: _Value) -> bool:
    """Whether two values are one, or are one that was flattened twice, as by `vdot`."""
    flattened = a.name == b.name == "reshape" and a.operands[0] is b.operands[0]
    return a is b or flattened


def _added(x: Array, more: Array) -> Array:
    return x + (more if jnp.ndim(x) else more.sum()).astype(x.dtype)
