"""Reduces tensors to a few numbers on the device, so that logging copies only those."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kfac_lite.tree import _name, _scale, _widen, nan_fraction, norms


class Statistics(NamedTuple):
    """Scalars that describe one tensor.

    The first five cover the finite entries only. Without any, ``norm`` is 0 and the
    other four are NaN. The fractions are shares of all entries.
    """

    mean: jax.Array
    std: jax.Array
    min: jax.Array
    max: jax.Array
    norm: jax.Array
    zero_fraction: jax.Array
    nan_fraction: jax.Array
    inf_fraction: jax.Array


class Histogram(NamedTuple):
    """Buckets, made by `histograms` or by hand.

    Attributes:
        edges: ``n + 1`` ascending edges. A bucket includes its left edge, and the last
            one its right edge too, as in ``numpy.histogram``.
        counts: ``n`` counts, which need not be whole.
    """

    edges: ArrayLike
    counts: ArrayLike

    @classmethod
    def gaussian(
        cls, mean: ArrayLike, std: ArrayLike, buckets: int = 30
    ) -> "Histogram":
        """Returns a Gaussian's probability mass, out to four deviations each way.

        Examples:
            >>> edges, mass = Histogram.gaussian(1.0, 0.5, buckets=4)
            >>> print(edges, mass.round(2))
            [-1.  0.  1.  2.  3.] [0.02 0.48 0.48 0.02]
        """
        _check_buckets(buckets)
        if jnp.ndim(mean) or jnp.ndim(std):
            raise ValueError(
                "`mean` and `std` must be scalars, got shapes "
                f"{jnp.shape(mean)} and {jnp.shape(std)}."
            )
        if not isinstance(std, jax.core.Tracer) and jnp.less(std, 0):
            raise ValueError(f"`std` must not be negative, got {std}.")
        z = jnp.linspace(-4.0, 4.0, buckets + 1)
        return cls(mean + std * z, jnp.diff(jax.scipy.stats.norm.cdf(z)))


def statistics(tree: Any) -> Any:
    """Replaces each leaf by its `Statistics`, in at least float32. Works under ``jit``.

    A complex leaf is described by its absolute values.

    Examples:
        >>> w = statistics({"w": jnp.array([0.0, 2.0, 4.0, jnp.nan])})["w"]
        >>> print(w.mean, w.max, w.zero_fraction, w.nan_fraction)
        2.0 4.0 0.25 0.25
    """
    return _map_real(_statistics, tree)


def histograms(tree: Any, buckets: int = 30) -> Any:
    """Replaces each leaf by a `Histogram` of its finite entries. Works under ``jit``.

    The buckets are of equal width and span the entries. They have no width if all
    entries are equal, and the last one then holds them all. A complex leaf is counted
    by its absolute values.

    Examples:
        >>> edges, counts = histograms(jnp.array([0.0, 1.0, 4.0, jnp.inf]), buckets=2)
        >>> print(edges, counts)
        [0. 2. 4.] [2 1]
    """
    _check_buckets(buckets)
    return _map_real(functools.partial(_histogram, buckets=buckets), tree)


def _map_real(function: Callable[[Any], Any], tree: Any) -> Any:
    def apply(path: tuple[Any, ...], leaf: Any) -> Any:
        dtype = jax.typeof(leaf).dtype
        kinds = (jnp.inexact, jnp.integer, jnp.bool_)
        if not any(jnp.issubdtype(dtype, kind) for kind in kinds):
            raise TypeError(
                f"Only numbers can be summarised, but {_name(path)} has dtype "
                f"{dtype}. Convert it or leave it out."
            )
        return function(jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf)

    return jax.tree.map_with_path(apply, tree)


def _check_buckets(buckets: int) -> None:
    if buckets < 1:
        raise ValueError(f"`buckets` must be at least 1, got {buckets}.")


def _extremes(x: jax.Array, if_none: float) -> tuple[jax.Array, jax.Array]:
    """Returns the least and the greatest finite entry."""
    finite = jnp.isfinite(x)
    low = jnp.min(x, where=finite, initial=jnp.inf)
    high = jnp.max(x, where=finite, initial=-jnp.inf)
    return jnp.where(low <= high, low, if_none), jnp.where(low <= high, high, if_none)


@jax.jit
def _statistics(leaf: ArrayLike) -> Statistics:
    x = _widen(leaf)
    finite = jnp.isfinite(x)
    clean = jnp.where(finite, x, 0)
    scale = _scale([clean])
    low, high = _extremes(x, if_none=jnp.nan)
    size = float(max(x.size, 1))
    return Statistics(
        mean=scale * jnp.mean(clean / scale, where=finite),
        std=scale * jnp.std(clean / scale, where=finite),
        min=low,
        max=high,
        norm=norms(clean),
        zero_fraction=jnp.sum(x == 0, dtype=jnp.float32) / size,
        nan_fraction=nan_fraction(x),
        inf_fraction=jnp.sum(jnp.isinf(x), dtype=jnp.float32) / size,
    )


@functools.partial(jax.jit, static_argnames="buckets")
def _histogram(leaf: ArrayLike, buckets: int) -> Histogram:
    x = _widen(leaf)
    low, high = _extremes(x, if_none=0.0)
    # `high - low` could overflow, and rounding must not put the edges out of order.
    share = jnp.linspace(0, 1, buckets + 1, dtype=x.dtype)
    edges = jax.lax.cummax(jnp.clip((1 - share) * low + share * high, low, high))
    # One pass for each edge needs no scratch memory and keeps the tensor's sharding.
    above = jax.lax.map(lambda edge: jnp.sum(jnp.isfinite(x) & (x >= edge)), edges[:-1])
    return Histogram(edges, above - jnp.pad(above[1:], (0, 1)))
