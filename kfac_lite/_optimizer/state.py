"""What the optimizer keeps between steps. Changing any of it changes the format."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks.base import Factors
from kfac_lite.accumulators import MovingAverage

FORMAT_VERSION = 1
_KEY_KIND = "threefry2x32"


class Estimates(NamedTuple):
    """The curvature. Vectors have an entry for each block, in the order of their names.

    Attributes:
        factors: Their moving averages, by block.
        weights: The total weight of each block's average.
        measured_at: The step that last added to each block's average.
        inverted_from: What `measured_at` was when its preconditioner was last made.
        preconditioners: By group, each named after its first block.
    """

    factors: dict[str, Factors]
    weights: Array
    measured_at: Array
    inverted_from: Array
    preconditioners: dict[str, dict[str, Array]]
    skipped_statistics: Array
    failed_factorizations: Array


class UsualSizes(NamedTuple):
    """How large each layer's momentum tends to be, and how many steps have shown it.

    Under the natural rule, the sizes are those of its curvature.
    """

    logarithms: Array
    observations: Array


class KfacState(NamedTuple):
    """The state of `scale_by_kfac`.

    Attributes:
        step: The number of steps taken, without those skipped.
        key: Raw key data.
        first_moment: The average gradient, shaped like the parameters.
        second_moment: The root mean square gradient, where the step is Adam's.
    """

    format_version: Array
    step: Array
    skipped_steps: Array
    key: Array
    last_damping: Array
    first_moment: MovingAverage
    second_moment: dict[str, Array]
    usual_sizes: UsualSizes
    estimates: Estimates


class AdaptiveState(NamedTuple):
    """The state of `adaptive_kfac`. Fields are as in `KfacState`."""

    format_version: Array
    step: Array
    skipped_steps: Array
    rejected_steps: Array
    key: Array
    last_damping: Array
    last_update: Any
    estimates: Estimates


def counter(value: int = 0) -> Array:
    return jnp.full((), value, jnp.int32)


def placeholder() -> Any:
    """Stands for any part of the state, for `optax.tree_map_params`."""
    return jnp.zeros((), jnp.float32)


def key_data(seed: Any) -> Array:
    seed = jnp.asarray(seed, jnp.uint32)
    return jax.random.key_data(jax.random.key(seed, impl=_KEY_KIND))


def key_of(data: Array, step: Array) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(data, impl=_KEY_KIND), step)


def check_version(version: Any) -> None:
    if not isinstance(version, jax.core.Tracer) and (version != FORMAT_VERSION).any():
        raise ValueError(
            f"This optimizer state has format version {version}, and this release of "
            f"kfac_lite reads version {FORMAT_VERSION}. Upgrade kfac_lite."
        )
