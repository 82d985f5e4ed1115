"""What a step rule is."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._blocks.base import Block
from kfac_lite._tracing.layers import Layer
from kfac_lite.linalg._common import nonzero

RuleState = dict[str, Array]

# The root mean square of a typical step of Adam's, so that learning rates carry over.
STEP_RMS = 0.2


class Preconditioner(Protocol):
    """A matrix P: each factor over its mean eigenvalue, damped, raised to its power."""

    def __call__(self, x: Array) -> Array:
        """Returns ``P x``."""

    def whiten(self, x: Array) -> Array:
        """Returns ``R x``, where ``RᵀR = P``. Only for a rule that `whitens`."""

    def unwhiten(self, x: Array) -> Array:
        """Returns ``Rᵀ x``."""


class Orthogonalization(NamedTuple):
    """How a rule's stack is orthogonalised.

    Attributes:
        row_axes: How many of the block's axes make up the rows of the matrix.
        iterations: The number of Newton-Schulz iterations.
    """

    row_axes: int
    iterations: int


class Measured(NamedTuple):
    """What is known of a stack of layers when their damping is chosen.

    Attributes:
        means: Each factor's mean eigenvalue.
        scarcity: Each factor's width, over the number of rows in its moving average.
    """

    means: Mapping[str, Array]
    scarcity: Mapping[str, Array]
    step: Array


@dataclasses.dataclass(frozen=True)
class Rule:
    """How a layer's momentum becomes its step.

    The class is what `step_rule` names, and an instance holds what `choose` decided
    for one layer. The first axis of every array runs over independent matrices, and
    the others may end in zeros that must stay zero.

    The defaults here describe a step of fixed size, with damping that is relative to
    each factor's mean eigenvalue.

    Attributes:
        powers: The power of each factor in the preconditioner. A factor whose power
            is 0 is neither measured nor stored.
        orthogonalization: What happens between `apply` and `finish`, if anything.
        step_multiple: What the step is multiplied by. Layers that differ in nothing
            else still share a stack.
    """

    # Whether the step's length comes from the curvature. Such a rule needs the true
    # Fisher, at the scale of the whole batch, and its exact inverse.
    natural: ClassVar[bool] = False
    # Whether its factors may be split into diagonal blocks, to fit the memory budget.
    splits_factors: ClassVar[bool] = False
    # Whether `inverse="auto"` is Newton-Schulz on an accelerator at any damping.
    always_quick: ClassVar[bool] = False

    powers: tuple[float, ...]
    orthogonalization: Orthogonalization | None = dataclasses.field(
        default=None, kw_only=True
    )
    step_multiple: float = dataclasses.field(
        default=1, compare=False, repr=False, kw_only=True
    )

    @classmethod
    def adapt(cls, block: Block) -> Block:
        """Returns the block in the form that this rule works on."""
        return block

    @classmethod
    def choose(cls, block: Block, layer: Layer, estimator: str) -> "Rule | None":
        """Returns the rule for one layer, or None to give it Adam's step."""
        raise NotImplementedError

    @classmethod
    def adam_multiple(cls, layer: Layer) -> float:
        """Returns what to multiply Adam's step by, where `choose` gave no rule."""
        return 1

    @property
    def whitens(self) -> bool:
        """Whether `apply` calls the preconditioner's two halves, and not the whole."""
        return False

    @property
    def label(self) -> str:
        """What `describe` calls it."""
        return type(self).__name__.lower()

    def init(self, block: Block) -> RuleState:
        """Returns the rule's own state for one layer, which starts at zero."""
        return {}

    def refresh(
        self, state: RuleState, measured: Measured, damping: Array
    ) -> tuple[dict[str, Array], RuleState]:
        """Returns each factor's damping, as a multiple of its mean eigenvalue.

        It is called when the preconditioner is rebuilt.
        """
        return {k: jnp.full_like(x, damping) for k, x in measured.means.items()}, state

    def apply(
        self,
        state: RuleState,
        preconditioner: Preconditioner,
        momentum: Array,
        magnitude: Array,
    ) -> tuple[Array, RuleState]:
        """Returns the step's direction. `magnitude` is the mean of ``|momentum|``."""
        raise NotImplementedError

    def finish(self, preconditioner: Preconditioner, x: Array) -> Array:
        """Completes the direction that `apply` began, once it is orthogonalised."""
        return x

    def length(self, state: RuleState, rms: Array, damping: Array) -> Array:
        """Returns what to multiply a direction by, given its root mean square."""
        return jnp.where(rms > 0, STEP_RMS / nonzero(rms), 0)

    def activity(self, state: RuleState, magnitude: Array) -> Array:
        """Returns the quantity whose dying away makes the step fade."""
        return magnitude

    @property
    def precision(self) -> jax.lax.PrecisionLike:
        """That of the preconditioner's matrix products."""
        return "highest" if self.natural else None


def safe_powers(
    block: Block, layer: Layer, estimator: str, empirical_power: float = 0.0
) -> tuple[float, ...]:
    """Returns the most negative powers that the layer's factors are safe to take.

    Only the true Fisher may be inverted whole. A factor made from real gradients
    shrinks along the directions that are nearly solved, so its inverse overshoots.

    Args:
        empirical_power: The power of G under the empirical Fisher.
    """
    if not layer.uses:
        return (-0.5,) * len(block.factors)
    return -1.0, empirical_power if estimator == "empirical" else -1.0
