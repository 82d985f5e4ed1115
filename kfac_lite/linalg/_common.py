"""Argument checks and one-liners that the linear algebra shares."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_Function = TypeVar("_Function", bound=Callable[..., Any])


def usual_promotion(function: _Function) -> _Function:
    """Lets a function broadcast and mix types as NumPy does, whatever is set."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return cast(_Function, call)


def nan_unless(ok: Array, x: Array) -> Array:
    """Marks failures as 0/0. A NaN in a `where` would alarm `jax.debug_nans` always."""
    return jnp.where(ok, x, 0) / ok.astype(x.dtype)


def square(matrix: ArrayLike) -> Array:
    """Returns a stack of square matrices, in float32 or wider."""
    matrix = jnp.asarray(matrix)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(
            f"Expected square matrices of shape (..., n, n), got {matrix.shape}."
        )
    return matrix.astype(jnp.promote_types(matrix.dtype, jnp.float32))


def choose(name: str, value: object, allowed: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"`{name}` must be one of {choices}; got {value!r}.")


@jax.jit(inline=True)  # The iterations call this often, and it is then traced once.
def add_diagonal(matrix: Array, value: ArrayLike) -> Array:
    """Adds `value`, a scalar or one number per matrix, to the diagonals."""
    value = jnp.asarray(value, matrix.dtype)[..., None, None]
    return matrix + value * jnp.eye(matrix.shape[-1], dtype=matrix.dtype)


def join(stacks: Sequence[Array]) -> Array:
    """Concatenates in a kernel of its own.

    Fused into each of its readers, a long concatenation takes seconds to compile.
    """
    if len(stacks) == 1:
        return stacks[0]
    return jax.lax.optimization_barrier(jnp.concatenate(stacks))


def end_to_end(counts: Sequence[int]) -> list[slice]:
    """Returns where stacks of these lengths lie once they are joined."""
    ends = itertools.accumulate(counts)
    return [slice(end - count, end) for count, end in zip(counts, ends)]


def places_by_key(keys: np.ndarray, count: int = 0) -> np.ndarray:
    """Returns a row for each key from 0, with the places that hold it and then -1.

    There are at least `count` rows. Negative keys are left out.
    """
    places = np.flatnonzero(keys >= 0)
    counts = np.bincount(keys[places], minlength=count)
    table = np.full((len(counts), max(counts.max(), 1)), -1, np.int32)
    order = np.argsort(keys[places], kind="stable")
    table[np.arange(table.shape[1]) < counts[:, None]] = places[order]
    return table


def pad(x: Array, shape: Sequence[int]) -> Array:
    """Extends the axes after the first with zeros."""
    if x.shape[1:] == tuple(shape):
        return x
    edges = [(0, 0, 0), *((0, n - size, 0) for n, size in zip(shape, x.shape[1:]))]
    return jax.lax.pad(x, np.zeros((), x.dtype), edges)


def matmul(a: Array, b: Array) -> Array:
    """Multiplies at full precision, which accelerators do not by default."""
    return jnp.matmul(a, b, precision="highest")


def wants_full_precision() -> bool:
    """Whether the user has asked JAX for matrix products in full precision."""
    asked = jax.config.values["jax_default_matmul_precision"]
    presets = "F32_F32_F32", "F64_F64_F64", "TF32_TF32_F32_X3"
    return asked in (
        "highest",
        "float32",
        "BF16_BF16_F32_X6",
        "BF16_BF16_F32_X9",
        *presets,
    )


def in_half_precision(function: Callable[..., Any], *arguments: Any) -> Any:
    """Has an accelerator run a function of float32 arrays in bfloat16."""

    def cast(tree: Any, dtype: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(dtype), tree)

    def halved(*arguments: Any) -> Any:
        return cast(function(*cast(arguments, jnp.bfloat16)), jnp.float32)

    single = all(x.dtype == jnp.float32 for x in jax.tree.leaves(arguments))
    if wants_full_precision() or not single:
        return function(*arguments)
    return jax.lax.platform_dependent(*arguments, cpu=function, default=halved)


def adjoint(x: Array) -> Array:
    """Returns the conjugate transpose, which for real matrices is the transpose."""
    return x.mT.conj()


def abs_square(x: Array) -> Array:
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else x * x


@jax.jit
def nonzero(x: Array) -> Array:
    """Replaces zeros with ones, to make a divisor."""
    return jnp.where(x == 0, 1, x)


@jax.jit
def safe_sqrt(x: Array) -> Array:
    """A square root whose derivative at 0 is 0, since a step may be differentiated."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


def drop_rounding_noise(values: Array) -> Array:
    """Zeroes the eigenvalues that rounding cannot tell from zero."""
    cutoff = 8 * values.shape[-1] ** 0.5 * jnp.finfo(values.dtype).eps
    return jnp.where(values <= cutoff * values.max(-1, keepdims=True), 0, values)


def pseudo_power(values: Array, exponent: ArrayLike) -> Array:
    """Raises to a power, leaving zero at zero where the power is negative."""
    at_zero = jnp.asarray(exponent) == 0
    result = jnp.where(values == 0, at_zero, nonzero(values) ** exponent)
    return result.astype(values.dtype)
