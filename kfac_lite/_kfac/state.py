"""What K-FAC keeps between steps. All of it but `cache` is promised."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax import ShapeDtypeStruct as Shape

from kfac_lite import _blocks, _sharding, linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Factors
from kfac_lite._kfac import devices
from kfac_lite._kfac.plan import Plan
from kfac_lite._tracing.parameters import Leaves, PyTree
from kfac_lite._transformation.diagnostics import BlockDiagnostics
from kfac_lite._transformation.state import State, common_shapes, register, zeros_like

_COUNT: Any = Shape((), jnp.int32)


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


class Activity(NamedTuple):
    """What `fading` remembers: a mean logarithm, and how many steps have shown it.

    There is an entry for each matrix of each layer, and then for each parameter that
    takes Adam's step, both in the order of their names.
    """

    logarithms: Array
    observations: Array


class Cache(NamedTuple):
    """What can be derived from the rest. A release or a device may change it.

    Attributes:
        layout: The `stacks.fingerprint` that it was built under. With any other value,
            the next step builds it again.
        inverses: Each stack's damped powers of its factors.
        curvatures: The mean eigenvalue of each matrix's block when it was inverted.
    """

    layout: Array
    inverses: dict[str, Factors]
    curvatures: Array


@dataclasses.dataclass(frozen=True)
class FactorState(State):
    """The fields of every optimizer that has Kronecker factors.

    Attributes:
        key: Raw key data.
    """

    key: Array
    estimates: Estimates
    cache: Cache

    @classmethod
    def shapes(cls, plan: Plan, params: PyTree) -> dict[str, Any]:
        """Returns the shapes of all the fields but the tree of moments."""
        factors: dict[str, Any] = {}
        eigenbases: dict[str, Any] = {}
        for block, direction in plan.directions.items():
            shapes = block.stored_shapes(plan.factors(block))
            factors[block.name] = {k: Shape(x, block.dtype) for k, x in shapes.items()}
            if direction.ekfac:
                count, real = block.stack, jnp.finfo(block.dtype).dtype
                eigenbases[block.name] = {
                    **{
                        x.name: Shape(x.shape(count), block.dtype)
                        for x in block.factors
                    },
                    "eigenvalues": Shape((count, *block.dims), real),
                    "weight": Shape((count,), real),
                }
        amounts, steps = (_vector(len(factors), x) for x in (plan.dtype, jnp.int32))
        inverted = [x for x in plan.stacks if not x.direction.ekfac]
        inverses: Any = {x.name: x.inverse_shapes for x in inverted}
        curvatures = _vector(sum(x.count for x in plan.stacks), plan.dtype)
        return common_shapes(plan.options.name, plan.dtype) | {
            "key": Shape((2,), jnp.uint32),
            "estimates": Estimates(
                factors, eigenbases, amounts, amounts, steps, steps, _COUNT, _COUNT
            ),
            "cache": Cache(_COUNT, inverses, curvatures),
        }

    @classmethod
    def fresh(cls, plan: Plan, params: PyTree, hyper: Any) -> Self:
        """Returns the state before any step, on the devices that hold `params`."""
        like_params = cls._by_parameter(plan, params, zeros_like)
        like_params[cls.MOMENTS] = jax.tree.map(zeros_like, params)
        shapes = {
            k: x for k, x in cls.shapes(plan, params).items() if k not in like_params
        }
        fields, cache = devices.zeros(shapes, shapes.pop("cache"), params)
        return cls(**fields, **like_params, cache=cache).started(hyper)

    @classmethod
    def _by_parameter(cls, plan: Plan, params: PyTree, like: Any) -> dict[str, Any]:
        """Returns the fields that have ``like(leaf)`` for only some of the leaves."""
        return {}

    def started(self, hyper: Any) -> Self:
        # This is the data of `jax.random.key(seed)`.
        key = jnp.asarray(hyper.seed, jnp.uint32) * jnp.arange(2, dtype=jnp.uint32)
        key = jnp.where(self.format_version == 0, key, self.key)
        return super().started(hyper)._replace(key=key)

    def step_key(self) -> Array:
        key = jax.random.wrap_key_data(self.key, impl="threefry2x32")
        return jax.random.fold_in(key, self.clock)

    def report(self, spectra: bool) -> dict[str, Any]:
        def eigenvalues(x: Array) -> Array:
            values = x.real if x.ndim == 2 else linalg.eigh(x)[0]
            return jnp.sort(values.reshape(len(x), -1))

        estimates, blocks = self.estimates, {}
        ages = self.step - estimates.inverted_from
        for age, (name, factors) in zip(ages, sorted(estimates.factors.items())):
            whole = kronecker.with_bias(factors) if spectra else None
            found = jax.tree.map(eigenvalues, whole)
            blocks[name] = BlockDiagnostics(kronecker.traces(factors), age, found)
        return super().report(spectra) | {
            "skipped_statistics": estimates.skipped_statistics,
            "failed_factorizations": estimates.failed_factorizations,
            "used_example_batch": (estimates.example_rows > 0).any(),
            "blocks": blocks,
        }


@register
@dataclasses.dataclass(frozen=True)
class KfacState(FactorState):
    """The state of `scale_by_kfac` under a named rule.

    Attributes:
        first_moment: The average gradient, shaped like the parameters.
        first_moment_weight: The total weight in that average.
        second_moment: The root mean square gradient, where the step is Adam's.
    """

    MOMENTS = "first_moment"

    first_moment: Any
    first_moment_weight: Array
    second_moment: dict[str, Array]
    usual_activity: Activity

    @classmethod
    def shapes(cls, plan: Plan, params: PyTree) -> dict[str, Any]:
        def shape(x: Any, real: bool = False) -> Shape:
            dtype = _blocks.wide_dtype(x)
            return Shape(jnp.shape(x), jnp.finfo(dtype).dtype if real else dtype)

        size = sum(x.count for x in plan.stacks) + len(plan.adam)
        return super().shapes(plan, params) | {
            **cls._by_parameter(plan, params, shape),
            "first_moment_weight": Shape((), plan.dtype),
            "usual_activity": Activity(
                *(_vector(size, x) for x in (plan.dtype, "int32"))
            ),
        }

    @classmethod
    def _by_parameter(cls, plan: Plan, params: PyTree, like: Any) -> dict[str, Any]:
        leaves = plan.leaves(params)
        return {
            "second_moment": {x: like(leaves[i], True) for i, x in plan.adam.items()}
        }

    def stepped(self, ok: Array, steps: Leaves, **new: Any) -> tuple[Leaves, Self]:
        """Returns the steps, and the state with its `new` fields, if they are `ok`."""
        # XLA merges GPU kernels that read the same array, unless it is a scalar. With
        # the flag in a pair, one kernel moves a parameter and stores its momentum.
        ok = jax.lax.optimization_barrier(jnp.stack([ok, ok]))[0]
        kept = optax.tree.where(ok, new, {name: getattr(self, name) for name in new})
        steps = {i: jnp.where(ok, x, 0) for i, x in steps.items()}
        old = self.first_moment
        steps, kept["first_moment"] = _sharding.shard_like(
            (steps, kept["first_moment"]), (old, old)
        )
        return steps, self._replace(**kept).counted(ok)

    def report(self, spectra: bool) -> dict[str, Any]:
        found = super().report(spectra)
        for name, root in self.second_moment.items():
            traces, age = {"diagonal": jnp.square(root).sum()[None]}, 0 * self.step
            found["blocks"][name] = BlockDiagnostics(
                traces, age, {} if spectra else None
            )
        return found


@register
@dataclasses.dataclass(frozen=True)
class DefaultState(KfacState):
    """The state under the default rule. Vectors are as the first part of `Activity`.

    Attributes:
        drift: The running average of each preconditioned parameter's direction.
        quietness: One less the share of each matrix's gradient that is noise.
        gradient_size: The running size of that gradient, which for a head is taken
            after preconditioning.
    """

    drift: dict[str, Array]
    quietness: Array
    gradient_size: Array

    @classmethod
    def shapes(cls, plan: Plan, params: PyTree) -> dict[str, Any]:
        vector = _vector(sum(x.count for x in plan.stacks), plan.dtype)
        return super().shapes(plan, params) | {
            "quietness": vector,
            "gradient_size": vector,
        }

    @classmethod
    def _by_parameter(cls, plan: Plan, params: PyTree, like: Any) -> dict[str, Any]:
        leaves = plan.leaves(params)
        drift = {name: like(leaves[i]) for i, name in plan.preconditioned.items()}
        return super()._by_parameter(plan, params, like) | {"drift": drift}

    def report(self, spectra: bool) -> dict[str, Any]:
        return super().report(spectra) | {"noise": 1 - self.quietness.mean()}


def _vector(size: int, dtype: Any) -> Any:
    return Shape((max(size, 1),), dtype)  # Orbax stores no empty array.
