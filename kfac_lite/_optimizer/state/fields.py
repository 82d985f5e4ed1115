"""What the optimizers keep between steps.

All of it but `cache` is promised: it is keyed by the parameters' names, has their own
shapes, and opens in every later release. CONTRIBUTING.md says how to change it.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import serialization
from jax import Array

from kfac_lite._blocks.base import Factors
from kfac_lite._optimizer.state import pytree, restoring
from kfac_lite._optimizer.state.versions import FORMAT_VERSION
from kfac_lite.accumulators import MovingAverage

_KEY_KIND = "threefry2x32"


class Estimates(NamedTuple):
    """The curvature. Vectors have an entry for each layer, in the order of their names.

    Attributes:
        factors: Their moving averages, by layer.
        eigenbases: For EKFAC, by layer: each factor's eigenvectors, the moving average
            of the "eigenvalues" measured along them, and its "weight".
        weights: The total weight of each layer's factors.
        example_rows: The rows of the last gathering, or 0 unless it measured
            `example_batch`.
        measured_at: One more than the step that last added to them, or 0.
        inverted_from: What `measured_at` was when the preconditioner was last built.
    """

    factors: dict[str, Factors]
    eigenbases: dict[str, dict[str, Array]]
    weights: Array
    example_rows: Array
    measured_at: Array
    inverted_from: Array
    skipped_statistics: Array
    failed_factorizations: Array


class UsualActivity(NamedTuple):
    """What `fading` remembers: a mean logarithm, and how many steps have shown it.

    There is an entry for each matrix of each layer, and then for each parameter that
    takes Adam's step, both in the order of their names.
    """

    logarithms: Array
    observations: Array


class Cache(NamedTuple):
    """What can be derived from the rest. Any release may change it.

    Attributes:
        layout: The `groups.fingerprint` that it was built under. With any other value,
            the next step builds it again.
        inverses: Each group's damped powers of its factors, stacked and padded.
        curvatures: The mean eigenvalue of each of their blocks when it was inverted.
    """

    layout: Array
    inverses: dict[str, Factors]
    curvatures: Array


@dataclasses.dataclass(frozen=True)
class State:
    """The fields that every optimizer has. A state of zeros counts as a fresh one.

    This is no NamedTuple, because Flax would not let one migrate itself on loading.

    Attributes:
        step: The number of steps taken, without those skipped. It stops at 2³¹ - 1.
        overflow: The number of steps taken since `step` stopped.
        key: Raw key data.
        rule: The "last_damping" in use, under the step rule's name. A name that is part
            of the tree's structure can be checked even under `jit`.
        sharded: The mesh axes over which the moments are sharded, and the factors.
            It is no part of the pytree: it is read off the arrays whenever they
            enter a `jit`, inside which it could not be seen.
    """

    format_version: Array
    step: Array
    overflow: Array
    skipped_steps: Array
    key: Array
    rule: dict[str, dict[str, Array]]
    estimates: Estimates
    cache: Cache
    sharded: pytree.Sharded = dataclasses.field(default=pytree.UNSHARDED, kw_only=True)

    def _replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def damping(self) -> Array:
        (record,) = self.rule.values()
        return record["last_damping"]

    def with_damping(self, damping: Array) -> Self:
        (name,) = self.rule
        return self._replace(rule={name: {"last_damping": damping}})

    @property
    def clock(self) -> Array:
        """Counts the steps taken, and goes on changing after `step` has stopped."""
        return self.step.astype(jnp.uint32) + self.overflow

    @property
    def calls(self) -> Array:
        """Counts the steps taken or skipped, which is what schedules go by."""
        return saturating_add(self.step, self.skipped_steps)

    @property
    def readable(self) -> Array:
        """Under `jit` a newer format cannot raise an error, so it takes no step."""
        return self.format_version == FORMAT_VERSION

    def step_key(self) -> Array:
        key = jax.random.wrap_key_data(self.key, impl=_KEY_KIND)
        return jax.random.fold_in(key, self.clock)

    def started(self, seed: Any, damping: Any) -> Self:
        """Fills in the three fields that are not zero in a fresh state, if they are."""
        blank = self.format_version == 0
        # This is the data of `jax.random.key(seed)`.
        key = jnp.asarray(seed, jnp.uint32) * jnp.arange(2, dtype=jnp.uint32)
        damping = jnp.asarray(damping, self.damping.dtype)
        return self._replace(
            format_version=jnp.where(blank, FORMAT_VERSION, self.format_version),
            key=jnp.where(blank, key, self.key),
        ).with_damping(jnp.where(blank, damping, self.damping))

    def counted(self, taken: Array) -> Self:
        """Returns the state with one more step, either taken or skipped."""
        full = self.step == jnp.iinfo(jnp.int32).max
        return self._replace(
            step=self.step + (taken & ~full),
            overflow=self.overflow + (taken & full),
            skipped_steps=saturating_add(self.skipped_steps, ~taken),
        )


@dataclasses.dataclass(frozen=True)
class KfacState(State):
    """The state of `scale_by_kfac`.

    Attributes:
        first_moment: The average gradient, shaped like the parameters.
        second_moment: The root mean square gradient, where the step is Adam's.
    """

    first_moment: MovingAverage
    second_moment: dict[str, Array]
    usual_activity: UsualActivity


@dataclasses.dataclass(frozen=True)
class ExactState(State):
    """The state of `adaptive_kfac`, and that of `gauss_newton`, which has no factors.

    Attributes:
        excess_slope: Along the last update, that of the part of the gradient which did
            not come from `loss_fn`.
        excess_curvature: That part's curvature along the last step that was taken.
        rounded_steps: The steps of `gauss_newton` that rounding has limited.
    """

    excess_slope: Array
    excess_curvature: Array
    rejected_steps: Array
    rounded_steps: Array
    last_update: Any


def saturating_add(count: Array, more: Array | int) -> Array:
    """Adds counts, stopping at the largest int32."""
    return count + jnp.minimum(more, jnp.iinfo(jnp.int32).max - count).astype(jnp.int32)


def _to_dict(state: State) -> dict[str, Any]:
    return serialization.to_state_dict(pytree.children(state))


for _kind in (KfacState, ExactState):
    pytree.register(_kind)
    serialization.register_serialization_state(_kind, _to_dict, restoring.restore)
