"""The fields that every optimizer's state has, and the checks that guard them.

A state is *promised*: it is keyed by the parameters' names, has their own shapes, and
opens in every later release. CONTRIBUTING.md says how to change one.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape

from kfac_lite import _blocks, _sharding
from kfac_lite._tracing import parameters
from kfac_lite._tracing.parameters import PyTree

FORMAT_VERSION = 4
# The optimizers that have no `step_rule`, by the name that their state records.
_SPELLINGS = {"adaptive": "`adaptive_kfac`", "gauss_newton": "`gauss_newton`"}

_Kind = TypeVar("_Kind", bound=type["State"])


@dataclasses.dataclass(frozen=True)
class Sharded:
    """The mesh axes over which a state's moments are cut up, and its cache.

    They are read off the arrays whenever they enter a `jit`, inside which they could
    not be seen. They affect only speed, so all instances are equal.
    """

    moments: frozenset[Hashable] = dataclasses.field(default=frozenset(), compare=False)
    cache: frozenset[Hashable] = dataclasses.field(default=frozenset(), compare=False)


@dataclasses.dataclass(frozen=True)
class State:
    """A state of zeros counts as a fresh one.

    This is no NamedTuple, because Flax would not let one migrate itself on loading.

    Attributes:
        step: The number of steps taken, without those skipped. It stops at 2³¹ - 1.
        overflow: The number of steps taken since `step` stopped.
        rule: The "last_damping" in use, under the optimizer's name. A name that is part
            of the tree's structure can be checked even under `jit`.
    """

    # The field that is a tree like the parameters.
    MOMENTS: ClassVar[str]

    format_version: Array
    step: Array
    overflow: Array
    skipped_steps: Array
    rule: dict[str, dict[str, Array]]
    sharded: Sharded = dataclasses.field(default=Sharded(), kw_only=True, repr=False)

    @classmethod
    def names(cls) -> list[str]:
        return [x.name for x in dataclasses.fields(cls) if x.name != "sharded"]

    @classmethod
    def template(cls, placeholder: Any) -> Self:
        """Tells `optax.tree_map_params` which field is like the parameters."""
        return cls(**dict.fromkeys(cls.names(), 0) | {cls.MOMENTS: placeholder})  # type: ignore[arg-type]

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.names()}

    @property
    def moments(self) -> PyTree:
        return getattr(self, self.MOMENTS)

    @property
    def damping(self) -> Array:
        (record,) = self.rule.values()
        return record["last_damping"]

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

    def report(self, spectra: bool) -> dict[str, Any]:
        """Returns those fields of `Diagnostics` that this optimizer knows."""
        names = "step", "skipped_steps", "damping"
        return {name: getattr(self, name) for name in names}

    def _replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_damping(self, damping: Any) -> Self:
        (name,) = self.rule
        damping = jnp.asarray(damping, self.damping.dtype)
        return self._replace(rule={name: {"last_damping": damping}})

    def started(self, hyper: Any) -> Self:
        """Fills in the fields that are not zero in a fresh state, if they are."""
        blank = self.format_version == 0
        version = jnp.where(blank, FORMAT_VERSION, self.format_version)
        damping = jnp.where(blank, hyper.damping, self.damping)
        return self._replace(format_version=version).with_damping(damping)

    def counted(self, taken: Array) -> Self:
        """Returns the state with one more step, either taken or skipped."""
        full = self.step == jnp.iinfo(jnp.int32).max
        return self._replace(
            step=self.step + (taken & ~full),
            overflow=self.overflow + (taken & full),
            skipped_steps=saturating_add(self.skipped_steps, ~taken),
        )

    def check_fits(self, shapes: dict[str, Any], grads: PyTree) -> None:
        """Refuses a state that was cast, or whose fields do not have these shapes."""
        sizes = [jnp.shape(x) for x in jax.tree.leaves(self.moments)]
        parameters.leaves_like(grads, parameters.names(self.moments), sizes, "updates")
        like = jax.tree.map(
            lambda x: Shape(x.shape, _blocks.wide_dtype(x)), self.moments
        )
        wanted, found = (
            dict(zip(parameters.paths(x), jax.tree.leaves(x)))
            for x in (shapes | {self.MOMENTS: like}, self.fields)
        )
        for path in sorted(found | wanted, key=lambda x: ("/factors/" not in x, x)):
            has, needs = (
                jnp.shape(x[path]) if path in x else None for x in (found, wanted)
            )
            if has != needs:
                raise ValueError(
                    f"The optimizer's state does not fit: its '{path}' has shape {has},"
                    f" and this step needs {needs}. The state must come from `init` "
                    "with the same options and parameters, or from `kfac_lite.restore`,"
                    " and `example_batch` must take the same path through `loss_fn` as "
                    "`batch`."
                )
        for path, x in found.items():
            if jnp.result_type(x) != wanted[path].dtype:
                raise TypeError(
                    f"The optimizer's state has been cast: its '{path}' is "
                    f"{jnp.result_type(x)}, and must be {wanted[path].dtype}. Keep the "
                    "types that `init` gave. After averaging states, cast each array "
                    "back to its own type."
                )

    def _read_sharding(self) -> Sharded:
        # This runs on every call of a jitted step, so one device is told apart at once.
        if isinstance(self.step, jax.core.Tracer):
            return self.sharded
        if isinstance(self.step, jax.Array) and self.step.sharding.num_devices == 1:
            return State.sharded
        seen = map(_sharding.cut_over, (self.moments, vars(self).get("cache")))
        known = self.sharded.moments, self.sharded.cache
        return Sharded(*(old if new is None else new for new, old in zip(seen, known)))


def register(kind: _Kind) -> _Kind:
    """Makes a subclass of `State` a pytree."""
    names = kind.names()
    keys = [jax.tree_util.GetAttrKey(name) for name in names]

    def flatten(state: State) -> tuple[list[Any], Sharded]:
        return [getattr(state, name) for name in names], state._read_sharding()

    def flatten_with_keys(state: State) -> tuple[list[Any], Sharded]:
        children, sharded = flatten(state)
        return list(zip(keys, children)), sharded

    jax.tree_util.register_pytree_with_keys(
        kind, flatten_with_keys, lambda aux, x: kind(*x, sharded=aux), flatten
    )
    return kind


def common_shapes(name: str, dtype: Any) -> dict[str, Any]:
    """Returns the shapes of the fields that every state has."""
    return {
        **dict.fromkeys(
            ("format_version", "step", "skipped_steps"), Shape((), "int32")
        ),
        "overflow": Shape((), jnp.uint32),
        "rule": {name: {"last_damping": Shape((), dtype)}},
    }


def zeros_like(x: Any, real: bool = False) -> Array:
    """Returns zeros shaped and sharded like a parameter, in float32 or wider."""
    dtype = _blocks.wide_dtype(x)
    result = jnp.zeros_like(x, jnp.finfo(dtype).dtype if real else dtype)
    # Under `jit`, a sharding flows only through an operation that reads its array.
    hidden = isinstance(x, jax.core.Tracer) and _sharding.mesh_of(x)
    return jnp.where(x == 0, result, 0) if hidden else result


def saturating_add(count: Array, more: Array | int) -> Array:
    """Adds counts, stopping at the largest int32."""
    return count + jnp.minimum(more, jnp.iinfo(jnp.int32).max - count).astype(jnp.int32)


def check_state(state: Any, name: str) -> None:
    """Checks a state that was given to the `update` of the optimizer with this name."""
    if not isinstance(state, State):
        raise ValueError(
            f"`state` ({type(state).__name__}) is not this optimizer's state. Pass "
            "what `init` returned. If it comes from a checkpoint, open it with "
            "`kfac_lite.restore(tx.init(params), stored)`."
        )
    check_version(state.format_version, oldest=0)
    check_name(next(iter(state.rule)), name)


def check_version(version: Any, oldest: int) -> None:
    """Refuses a format that cannot be read. A traced version cannot be seen."""
    (version,) = jax.tree.leaves(version)
    if isinstance(version, jax.core.Tracer):
        return
    found = np.max(np.asarray(version))
    if not oldest <= found <= FORMAT_VERSION:
        fix = "No release wrote that, so the state is damaged."
        if found > FORMAT_VERSION:
            fix = "Upgrade kfac_lite."
        raise ValueError(
            f"This optimizer state has format version {found}, and this release of "
            f"kfac_lite uses version {FORMAT_VERSION}. {fix}"
        )


def check_name(stored: str, wanted: str) -> None:
    if stored != wanted:
        raise ValueError(
            f"This optimizer state was made under {spell(stored)}, and the optimizer "
            f"has {spell(wanted)}. Build the optimizer as it was, or start from a "
            "fresh state with `init`."
        )


def spell(name: str) -> str:
    """Returns an optimizer as the user would have asked for it."""
    return _SPELLINGS.get(name, f'`step_rule="{name}"`')
